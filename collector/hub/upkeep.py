"""Root's requests, and the work that the hub does by the clock."""

import logging
import os
from typing import Any

from jobacct.collector.config import Settings
from jobacct.collector.core.errors import InputError, describe_fault
from jobacct.collector.host.worker import Worker
from jobacct.collector.hub import backup, retention, schema
from jobacct.collector.hub.requests import Route
from jobacct.collector.hub.store import HubStore
from jobacct.collector.usage.scope import ReaderScope

_PERIOD_S = 6 * 3600


class Upkeep:
    def __init__(self, store: HubStore, settings: Settings) -> None:
        self._store, self._settings = store, settings
        self._worker = Worker("upkeep", lambda error: logging.error("upkeep failed: %s", describe_fault(error)))
        self.routes = {
            "status": Route(_status, "lookup", for_root=True),
            "backup": Route(lambda store, *_: backup.back_up(store), "upkeep", for_root=True),
            "restore": Route(_restore, "upkeep", for_root=True, takes_file=True),
            "forget": Route(_forget, "upkeep", for_root=True),
            "expire": Route(self._expire_now, "upkeep", for_root=True),
        }

    def start(self) -> None:
        self._worker.submit(self._run)

    def _run(self) -> None:
        self._worker.submit(self._run, _PERIOD_S)
        if jobs := retention.expire(self._store, self._settings, patient=True)["jobs"]:
            logging.info("%d old jobs are now only in the monthly totals", jobs)
        backup.erase_deleted(self._store)

    def _expire_now(self, store: HubStore, scope: ReaderScope, question: object) -> object:
        if not (self._settings.hub_max_age_days or self._settings.hub_details_days):
            raise InputError("the hub keeps everything", "set hub_max_age_days or hub_details_days, and restart it")
        return retention.expire(store, self._settings)


def _restore(store: HubStore, scope: ReaderScope, path: str) -> object:
    logging.info("restoring a backup")
    return backup.restore(store, path)


def _forget(store: HubStore, scope: ReaderScope, question: Any) -> object:
    if not isinstance(question, dict) or type(uid := question.get("uid")) is not int or not 0 <= uid < 2**32:
        raise InputError("that is not a uid")
    logging.info("forgetting uid %d", uid)
    return {"records": backup.forget(store, uid)}


def _status(store: HubStore, scope: ReaderScope, question: object) -> object:
    queries = {
        "records": "count(*) FROM records WHERE piece = 0",
        "records_with_details": "count(*) FROM details WHERE piece = 0",
        "steps": "count(*) FROM steps",
        "jobs": "count(*) FROM jobs",
        "jobs_not_joined": "count(*) FROM jobs WHERE scheduled AND NOT joined",
        "jobs_being_summed": "count(*) FROM stale",
        "jobs_in_monthly_totals": "count(*) FROM folded",
        "last_change_unix_s": "max(changed_unix_s) FROM jobs",
    }
    with store.reading() as sql:
        found = {name: sql.execute(f"SELECT {query}").fetchall()[0][0] for name, query in queries.items()}
        found["kept_since_unix_s"] = schema.fact(sql, "kept_since_unix_s")
    return found | {"file": store.path, "file_bytes": os.path.getsize(store.path)}
