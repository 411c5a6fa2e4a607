"""Trino, over the tables that `jobacct export` writes. Only the extra `jobacct[trino]` brings its client."""

import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self
from urllib.parse import unquote

from jobacct.collector.core.errors import InputError, UnavailableError
from jobacct.collector.core.text import clipped
from jobacct.collector.host.libraries import how_to_add
from jobacct.collector.host.users import user_name
from jobacct.collector.usage.dialects import TRINO, Engine

FORM = "trino[+https]://[USER@]HOST[:PORT]/CATALOG/SCHEMA"
_ADDRESS = re.compile(
    r"trino(\+https)?://(?:([\w.%+-]+)@)?([\w.-]+|\[[0-9a-fA-F:]+\])(?::([0-9]{1,5}))?/([\w-]+)/([\w-]+)/?", re.ASCII
)
_PATIENCE_S = (10, 60)  # to connect, and for each reply; a long query is polled


class TrinoAddress(NamedTuple):
    scheme: str
    user: str
    host: str
    port: int
    catalog: str
    schema: str

    @classmethod
    def parse(cls, text: str) -> Self:
        """The text is never repeated in an error, as it may hold a password."""
        if re.search(r"//[^/]*:.*@", text):
            raise InputError("other users can read a password on a command line", "put it in TRINO_PASSWORD")
        if not (match := _ADDRESS.fullmatch(text)) or not 0 < int(match[4] or 1) < 65536:
            raise InputError("--engine is not the address of a Trino schema", f"write {FORM}")
        secure, user, host, port, catalog, schema = match.groups()
        user = unquote(user) if user else user_name(os.geteuid()) or str(os.geteuid())
        return cls("https" if secure else "http", user, host, int(port or (443 if secure else 8080)), catalog, schema)

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"


@contextlib.contextmanager
def trino_engine(address: TrinoAddress) -> Iterator[Engine]:
    try:
        import trino
    except ImportError:
        raise UnavailableError("--engine needs Trino's client", how_to_add("trino")) from None
    password = os.environ.get("TRINO_PASSWORD") if address.scheme == "https" else None
    connection = trino.dbapi.connect(
        f"{address.scheme}://{address}",
        user=address.user,
        catalog=address.catalog,
        schema=address.schema,
        source="jobacct",
        auth=trino.auth.BasicAuthentication(address.user, password) if password else None,
        timezone="UTC",  # no time is sent as a date, and Trino may not know the caller's zone
        legacy_prepared_statements=False,  # those travel in a header, which a long statement overflows
        max_attempts=1,
        request_timeout=_PATIENCE_S,
    )

    def fetch(text: str, values: list[object]) -> Sequence[Sequence[Any]]:
        try:
            rows: Sequence[Sequence[Any]] = connection.cursor().execute(text, values).fetchall()
        except trino.exceptions.TrinoQueryError as error:
            cause = f"Trino at {address} cannot answer: {clipped(str(error.message), 300)}"
            raise UnavailableError(cause, "export again, and run the new trino.sql in that schema") from error
        except (trino.exceptions.Error, trino.exceptions.HttpError, OSError, ValueError, KeyError) as error:
            cause = f"Trino at {address} does not answer ({clipped(str(error), 300)})"
            raise UnavailableError(cause, "check the address, and that Trino runs there") from error
        return rows

    with contextlib.closing(connection):
        yield Engine(TRINO, fetch)
