"""MUNGE credentials, which tell another host of the cluster who made them. libmunge asks this host's munged."""

import contextlib
import ctypes
import functools
import os
from collections.abc import Iterator
from ctypes import POINTER, byref, c_char_p, c_int, c_uint, c_void_p
from typing import NamedTuple

from jobacct.collector.core.errors import InputError, UnavailableError

_OPT_SOCKET = 8
_LOCAL_FAULTS = range(1, 8)  # munge.h, from EMUNGE_SNAFU to EMUNGE_TIMEOUT. The later ones are a credential's


class Credential(NamedTuple):
    uid: int
    payload: bytes


@functools.cache
def _library() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL("libmunge.so.2")
    except OSError as error:
        raise UnavailableError("MUNGE is not installed", "install it, with the cluster's key") from error
    library.munge_ctx_create.restype = c_void_p
    library.munge_ctx_destroy.argtypes = library.munge_ctx_strerror.argtypes = library.free.argtypes = [c_void_p]
    library.munge_ctx_set.argtypes = [c_void_p, c_int]
    library.munge_ctx_strerror.restype = c_char_p
    library.munge_encode.argtypes = [POINTER(c_void_p), c_void_p, c_char_p, c_int]
    library.munge_decode.argtypes = [c_char_p, c_void_p, POINTER(c_void_p), POINTER(c_int), POINTER(c_uint), c_void_p]
    return library


@contextlib.contextmanager
def _call(socket: str | None) -> Iterator[tuple[int, c_void_p]]:
    """A context, and a place for what the library allocates."""
    library, result = _library(), c_void_p()
    if not (context := library.munge_ctx_create()):
        raise MemoryError
    try:
        if socket:
            library.munge_ctx_set(context, _OPT_SOCKET, c_char_p(os.fsencode(socket)))
        yield context, result
    finally:
        library.free(result)
        library.munge_ctx_destroy(context)


def _check(status: int, context: int) -> None:
    if not status:
        return
    said = (_library().munge_ctx_strerror(context) or b"error %d" % status).decode(errors="replace")
    if status in _LOCAL_FAULTS:
        raise UnavailableError(f"munged does not answer ({said})", "start it, or name its socket in munge_socket")
    raise InputError(f"MUNGE refuses the credential ({said})", "check that both hosts have one key and one time")


def encode(payload: bytes, socket: str | None) -> str:
    with _call(socket) as (context, text):
        _check(_library().munge_encode(byref(text), context, payload, len(payload)), context)
        return ctypes.string_at(text).decode()


def decode(text: str, socket: str | None) -> Credential:
    """Raises InputError for one that is forged, expired or used before, and UnavailableError without munged."""
    length, uid = c_int(), c_uint()
    with _call(socket) as (context, payload):
        given = text.encode(errors="replace").replace(b"\0", b"") or b"?"
        _check(_library().munge_decode(given, context, byref(payload), byref(length), byref(uid), None), context)
        return Credential(uid.value, ctypes.string_at(payload, length.value) if payload else b"")
