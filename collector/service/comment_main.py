"""Given an allocation's NAME, its UID and the service's POLICY as JSON, prints its job's summary.

It reads only what root keeps: a user can edit their own records.
"""

import contextlib
import json
import sys
from collections.abc import Iterator

from jobacct.collector.core.errors import InputError
from jobacct.collector.history.database import Selection, parse_record
from jobacct.collector.history.grouping import each_once, group_jobs
from jobacct.collector.history.jobs import Stored
from jobacct.collector.history.journal import Policy, job_of, policy_from, step_name
from jobacct.collector.history.places import kept_by_root, shared_place
from jobacct.collector.history.store import Store
from jobacct.collector.service.comment import LACKING_STATUS, summary


def _stored(uid: int, job_id: str, policy: Policy) -> Iterator[Stored]:
    for place in (kept_by_root(uid), *([shared_place(policy.spool, uid, 0)] if policy.spool else [])):
        for record in Store(place).records(Selection(frozenset([job_id]))):
            yield Stored(record, place, step_name(record))
    if policy.hub:
        from jobacct.collector.history.hub_source import HubSource

        for found in HubSource(policy.hub, None, []).rows([(uid, job_id)]):
            with contextlib.suppress(InputError):
                yield Stored(parse_record(found.text), found.place, found.name)


def main(name: str, uid: str, policy: str) -> int:
    for job in group_jobs(each_once(_stored(int(uid), job_of(name), policy_from(json.loads(policy))))):
        if job.allocation and job.allocation.name == name and not job.allocation.author and job.steps:
            print(summary(job.total, len(job.nodes)))
            return LACKING_STATUS if job.gaps else 0
    return LACKING_STATUS


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
