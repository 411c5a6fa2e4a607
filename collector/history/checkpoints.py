"""What recovery needs: the last that was written of a step, and a way to end it."""

from jobacct.collector.core.record import StepRecord
from jobacct.collector.history.database import Selection
from jobacct.collector.history.journal import step_name
from jobacct.collector.history.places import place_to_write
from jobacct.collector.history.store import Store
from jobacct.collector.history.writer import HistoryWriter


def last_checkpoint(uid: int | None, node: str, job: str, step: str, start_unix_s: float | None) -> StepRecord | None:
    """What this user's collectors last wrote of a step that `uid` owns: its final record, if they got that far."""
    records = Store(place_to_write(uid)).records(Selection(frozenset([job])))
    plain = records.get(step_name(node, job, step, start_unix_s))
    return None if plain is None else StepRecord.from_dict(plain)


def replace_checkpoint(record: StepRecord, max_age_days: float = 0, max_bytes: int = 0) -> None:
    """Make `record` the step's final one, keeping its series and tree. By default nothing old is dropped."""
    HistoryWriter(max_age_days, max_bytes).finished(record)
