"""Submits finished steps to the hub, in batches."""

from collections.abc import Callable, Iterable
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from jobacct.collector.core.errors import JobacctError
from jobacct.collector.core.text import clipped
from jobacct.collector.history import hub_protocol as protocol
from jobacct.collector.history import journal
from jobacct.collector.history.delivery import AwayError, Outgoing
from jobacct.collector.history.hub_address import HubAddress
from jobacct.collector.history.hub_protocol import Parcel

if TYPE_CHECKING:
    from jobacct.collector.history.hub_client import HubClient

_BATCH_BYTES = 8 << 20  # packed. A larger step goes alone, and is then within the hub's limit for a request


class _Packed(NamedTuple):
    parcel: Parcel
    label: str
    settled: Callable[[], object]


class HubDelivery:
    patience_s, rest_s, longest_pause_s = 2.0, 60.0, 120.0
    idle_s: float | None = 300.0

    def __init__(self, address: HubAddress, warn: Callable[[str], None]) -> None:
        self.name = f"the hub at {address}"
        self.taken = self.refused = 0
        self._address, self._warn = address, warn

    @cached_property
    def _client(self) -> "HubClient":
        from jobacct.collector.history.hub_client import HubClient  # TLS is slow to load, and a launch must not wait

        return HubClient(self._address)

    def deliver(self, steps: Iterable[Outgoing]) -> None:
        batch, size = list[_Packed](), 0
        for packed in filter(None, map(self._pack, steps)):
            its_size = len(packed.parcel.record) + len(packed.parcel.details or b"")
            if batch and (size + its_size > _BATCH_BYTES or len(batch) == protocol.MOST_RECORDS_A_REQUEST):
                self._submit(batch)
                batch, size = [], 0
            batch.append(packed)
            size += its_size
        if batch:
            self._submit(batch)

    def close(self) -> None:
        if "_client" in vars(self):
            self._client.close()

    def _pack(self, step: Outgoing) -> _Packed | None:
        record, details, settled = step
        label = clipped(f"step {record.job}.{record.step} of uid {record.uid or 0}", 200)
        if len(journal.to_json(record.to_dict())) > protocol.LARGEST_RECORD:
            self._tell_refusal(label, f"its record is over {protocol.LARGEST_RECORD >> 20} MiB")
            settled()
            return None
        parcel = Parcel.of(record, details)
        if len(parcel.details or b"") > protocol.LARGEST_DETAILS:
            self._warn(f"{label} goes to the hub without its tree, which is over {protocol.LARGEST_DETAILS >> 20} MiB")
            parcel = Parcel.of(record, {"series": details.get("series"), "folds": [], "rows": []})
        if len(parcel.details or b"") > protocol.LARGEST_DETAILS:  # no collector makes such a series
            parcel = parcel._replace(details=None)
        return _Packed(parcel, label, settled)

    def _submit(self, batch: list[_Packed]) -> None:
        try:
            refused = self._client.submit([packed.parcel for packed in batch])
        except JobacctError as error:  # even an InputError says nothing against any one record, so all are kept
            raise AwayError(error.cause if self.name in error.cause else f"{self.name}: {error}") from error
        for index, packed in enumerate(batch):
            if index in refused:
                self._tell_refusal(packed.label, refused[index])
            else:
                self.taken += 1
            packed.settled()

    def _tell_refusal(self, label: str, cause: str) -> None:
        self.refused += 1
        self._warn(f"{self.name} does not take {label}: {clipped(cause, 300)}")
