"""The one thread that takes records in. All that has come while it wrote goes into its next transaction."""

import json
import logging
import queue
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from typing import NamedTuple

from jobacct.collector.core.errors import InputError, UnavailableError, describe_fault
from jobacct.collector.history.hub_protocol import MOST_RECORDS_A_REQUEST, Parcel, from_text
from jobacct.collector.hub.keeping import Arrival, Keeper
from jobacct.collector.hub.store import HubStore

Refusals = list[tuple[int, str]]  # the index of a record, and the cause

_MOST_AT_ONCE = 2000
_CATCH_UP_S, _SUMMING_S = 1.0, 0.02
# The hub is busy once records have come faster than this for long enough to be a burst ahead.
_EASY_RECORDS_A_SECOND, _BURST_S = 200, 10


class _Submission(NamedTuple):
    parcels: Sequence[Parcel]
    outcome: "Future[Refusals]"


def parcels_in(body: bytes) -> list[Parcel]:
    if body.count(b"[") + body.count(b"{") + body.count(b",") > 4 * (MOST_RECORDS_A_REQUEST + 1):
        raise InputError(f"a request may have {MOST_RECORDS_A_REQUEST:,} records", "send fewer at a time")
    try:
        pairs = json.loads(body)["records"]
        parcels = [Parcel(from_text(record), details and from_text(details)) for record, details in pairs]
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise InputError("the request is not a list of records", "see docs/hub-protocol.md") from error
    if len(parcels) > MOST_RECORDS_A_REQUEST:
        raise InputError(f"a request may have {MOST_RECORDS_A_REQUEST:,} records", "send fewer at a time")
    return parcels


class Intake:
    def __init__(self, store: HubStore) -> None:
        self._store, self._keeper = store, Keeper()
        self._waiting = queue.SimpleQueue[_Submission]()
        self._stopped = False
        self._problem: str | None = None
        self._thread = threading.Thread(target=self._run, name="jobacct-intake", daemon=True)
        self._thread.start()

    def submit(self, parcels: Sequence[Parcel]) -> "Future[Refusals]":
        """It is done when the records are on the disk."""
        self._waiting.put(submission := _Submission(parcels, Future()))
        return submission.outcome

    def stop(self) -> None:
        self._stopped = True

    def _run(self) -> None:
        catch_up_at = eased_at = 0.0
        while not self._stopped:
            taken, arrivals = self._take(max(catch_up_at - time.monotonic(), 0))
            now = time.monotonic()
            eased_at = min(max(eased_at, now) + len(arrivals) / _EASY_RECORDS_A_SECOND, now + 2 * _BURST_S)
            busy = eased_at > now + _BURST_S
            try:
                if taken:
                    self._store.check_room_for_records()
                    with self._store.writing() as sql:
                        self._keeper.keep(sql, arrivals, busy)
                    self._tell(None)
                    while taken:
                        outcome, refusals = taken.pop()
                        outcome.set_result(refusals)
                if time.monotonic() >= catch_up_at:
                    with self._store.writing() as sql:
                        is_summing = self._keeper.stale.catch_up(sql, busy)
                    catch_up_at = time.monotonic() + (_SUMMING_S if is_summing else _CATCH_UP_S)
            except Exception as error:
                catch_up_at = time.monotonic() + _CATCH_UP_S
                self._tell(problem := describe_fault(error))
                for outcome, _ in taken:
                    outcome.set_exception(UnavailableError(problem))
        self._keeper.stale.close()

    def _take(self, patience_s: float) -> tuple[list[tuple["Future[Refusals]", Refusals]], list[Arrival]]:
        taken, arrivals = list[tuple[Future[Refusals], Refusals]](), list[Arrival]()
        while len(arrivals) < _MOST_AT_ONCE:
            try:
                parcels, outcome = self._waiting.get(block=not taken, timeout=patience_s)
            except queue.Empty:
                break
            if outcome.set_running_or_notify_cancel():
                taken.append((outcome, refusals := Refusals()))
                for index, parcel in enumerate(parcels):
                    try:
                        arrivals.append(Arrival.of(parcel))
                    except Exception as error:
                        refusals.append((index, describe_fault(error)))
        return taken, arrivals

    def _tell(self, problem: str | None) -> None:
        if problem and not self._problem and not self._stopped:
            logging.error("records stay on their nodes, since %s", problem)
        elif self._problem and not problem:
            logging.info("records are taken again")
        self._problem = problem
