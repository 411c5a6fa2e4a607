"""The request "export": what the caller may see, as it was at one moment, as a stream of Parquet files."""

import contextlib
import os
from typing import IO

from jobacct.collector.core.errors import UnavailableError
from jobacct.collector.hub.store import HubStore
from jobacct.collector.usage import export_stream
from jobacct.collector.usage.export_parquet import month_files
from jobacct.collector.usage.scope import ReaderScope
from jobacct.collector.usage.tables import TABLES

_LONGEST_S = 1800
_BYTES_A_VALUE = 8  # before compression


def export(store: HubStore, scope: ReaderScope, question: object) -> IO[bytes]:
    """All is written before any is sent, so a slow reader keeps no transaction open.

    An export stops before it has taken half of the free room, so that several still leave some for the nodes' records.
    """
    try:
        with store.scratch() as folder, contextlib.ExitStack() as on_failure:
            stream = on_failure.enter_context(open(os.path.join(folder, "stream"), "w+b"))

            def check_room(table: str, rows: int) -> None:
                store.check_room(stream.tell() + 2 * rows * len(TABLES[table]) * _BYTES_A_VALUE)

            with (
                store.reading(_LONGEST_S) as sql,
                contextlib.closing(month_files(sql, scope, folder, check_room)) as files,
            ):
                export_stream.send(files, stream)
            stream.seek(0)
            on_failure.pop_all()
            return stream
    except OSError as error:
        raise UnavailableError(f"it cannot write the export in {store.folder}: {error.strerror}") from error
