"""What the hub and its peers agree on. docs/hub-protocol.md describes each request.

The hub makes a new TLS key at every start, and no authority signs it. Instead, each side puts the certificate's digest
in a MUNGE credential, so a credential is of no use on a connection to anybody else.
"""

import base64
import binascii
import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from jobacct.collector.core.errors import InputError
from jobacct.collector.core.record import StepRecord
from jobacct.collector.history import journal

PREFIX = "/v1/"
SCHEME = "MUNGE"
MOST_RECORDS_A_REQUEST = 1000
MOST_JOBS_A_REQUEST = 1000
LARGEST_SUBMISSION = 64 << 20  # a request's body
LARGEST_RECORD = 16 << 20  # as JSON
LARGEST_DETAILS = 32 << 20  # packed
LARGEST_QUESTION = 1 << 20


def hub_proof(certificate: bytes) -> bytes:
    return b"jobacct hub " + hashlib.sha256(certificate).digest()


def peer_proof(certificate: bytes) -> bytes:
    return b"jobacct peer " + hashlib.sha256(certificate).digest()


def to_text(packed: bytes | None) -> str | None:
    return None if packed is None else base64.b64encode(packed).decode()


def from_text(text: object) -> bytes:
    try:
        if isinstance(text, str):
            return base64.b64decode(text, validate=True)
    except (binascii.Error, ValueError):
        pass
    raise InputError("packed data must be text in base 64")


class Parcel(NamedTuple):
    """One finished step or allocation on its way. Both parts are zlib-compressed JSON."""

    record: bytes
    details: bytes | None  # "series", "folds" and "rows"

    @classmethod
    def of(cls, record: StepRecord, details: dict[str, Any] | None = None) -> "Parcel":
        has_details = details and any(details.values())
        return cls(journal.pack(record.to_dict()), journal.pack(details) if has_details else None)


def submission(parcels: Sequence[Parcel]) -> dict[str, object]:
    return {"records": [[to_text(parcel.record), to_text(parcel.details)] for parcel in parcels]}
