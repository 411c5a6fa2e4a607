"""Given an allocation's NAME, UID and [SPOOL], prints its job's summary.

It reads only what root keeps: a user can edit their own records.
"""

import sys

from jobacct.collector.history.database import Selection
from jobacct.collector.history.grouping import each_once, group_jobs
from jobacct.collector.history.jobs import Stored
from jobacct.collector.history.journal import job_of, step_name
from jobacct.collector.history.places import kept_by_root, shared_place
from jobacct.collector.history.store import Store
from jobacct.collector.service.comment import LACKING_STATUS, summary


def main(name: str, uid: str, *spools: str) -> int:
    stored = (
        Stored(record, place, step_name(record))
        for place in (kept_by_root(int(uid)), *(shared_place(spool, int(uid), 0) for spool in spools))
        for record in Store(place).records(Selection(frozenset([job_of(name)])))
    )
    for job in group_jobs(each_once(stored)):
        if job.allocation and job.allocation.name == name and job.steps:
            print(summary(job.total, len(job.nodes)))
            return LACKING_STATUS if job.gaps else 0
    return LACKING_STATUS


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
