"""Root's requests to the running service, on the plugins' socket (docs/protocol.md)."""

import os
import socket

from jobacct.collector.core.errors import UnavailableError
from jobacct.collector.core.packets import LARGEST, pack_fields, unpack_fields
from jobacct.collector.host.folders import runtime_dir
from jobacct.collector.host.sockets import short_address

RESTART = "run 'systemctl restart jobacct', which disturbs no job"


class NoServiceError(UnavailableError):
    def __init__(self) -> None:
        super().__init__("the node service is not running", "start it with 'systemctl enable --now jobacct'")


class OlderServiceError(UnavailableError):
    def __init__(self) -> None:
        super().__init__("the service that runs is of an older release than this jobacct", RESTART)


def connect(path: str, patience_s: float) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    try:
        connection.settimeout(patience_s)
        with short_address(path) as address:
            connection.connect(address)
    except OSError as error:
        connection.close()
        if isinstance(error, FileNotFoundError | ConnectionRefusedError):
            raise NoServiceError from error
        raise UnavailableError(f"the node service takes no call: {error.strerror or error}", RESTART) from error
    return connection


def ask_service(event: str, patience_s: float) -> dict[str, str]:
    with connect(os.path.join(runtime_dir(0), "slurm/socket"), patience_s) as connection:
        try:
            connection.send(pack_fields([("event", event)]))
            reply = dict(unpack_fields(connection.recv(LARGEST)))
        except ConnectionError as error:
            raise NoServiceError from error
        except OSError as error:
            raise UnavailableError(f"the node service gave no answer within {patience_s:g} s", RESTART) from error
    if reply.get("error") == "unavailable":
        raise UnavailableError(reply["message"])
    if reply.get("status") != "ok":  # it does not know the event
        raise OlderServiceError
    return reply
