"""Given JOB UID [SPOOL], prints the job's summary. It reads only what root keeps: a user can edit their own records."""

import sys

from jobacct.collector.history.database import Selection
from jobacct.collector.history.jobs import Stored, each_once, group_jobs
from jobacct.collector.history.journal import step_name
from jobacct.collector.history.places import kept_by_root, shared_place
from jobacct.collector.history.store import Store
from jobacct.collector.service.comment import summary


def main(job: str, uid: str, *spools: str) -> None:
    stored = (
        Stored(record, place, step_name(record))
        for place in (kept_by_root(int(uid)), *(shared_place(spool, int(uid), 0) for spool in spools))
        for record in Store(place).records(Selection(frozenset([job])))
    )
    if runs := group_jobs(each_once(stored)):
        print(summary(runs[-1].total))


if __name__ == "__main__":
    main(*sys.argv[1:])
