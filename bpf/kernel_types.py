"""The running kernel's BTF: what it names, and a copy that an older libbpf can read.

The format is in the kernel's Documentation/bpf/btf.rst.
"""

import array
import os
import struct
from collections.abc import Callable
from typing import TypeVar

from jobacct.bpf.libbpf import BpfError, check, library

PATH = "/sys/kernel/btf/vmlinux"

_HEADER = struct.Struct("HBBIIIII")  # magic, version, flags, its length, then offset and length of types and strings
_INT, _STRUCT, _UNION, _CONST, _FLOAT, _DECL_TAG, _TYPE_TAG, _ENUM64 = 1, 4, 5, 10, 16, 17, 18, 19
# By kind, the words that follow a type's first three: once, and for each of its members.
_ONCE = {1: 1, 3: 3, 14: 1, 17: 1}
_EACH = {4: 3, 5: 3, 6: 2, 13: 2, 15: 3, 19: 3}
_CLONE_NEWNS, _MS_REC, _MS_PRIVATE = 0x20000, 0x4000, 0x40000

_Result = TypeVar("_Result")


def names_among(*names: str) -> set[str]:
    """Those that some type, function, field or enumerator has. This is far quicker than to parse the types."""
    with open(PATH, "rb") as file:
        *_, start, _, _, strings_at, size = _HEADER.unpack(file.read(_HEADER.size))
        file.seek(start + strings_at)
        strings = file.read(size)
    return {name for name in names if f"\0{name}\0".encode() in strings}


def in_old_kinds(btf: bytes) -> bytes:
    """Replace each kind that came after Linux 5.12 with an old one of the same length, so that every id stays."""
    magic, version, _, start, types_at, types_size, strings_at, strings_size = _HEADER.unpack_from(btf)
    words, at = array.array("I", btf[start + types_at :][:types_size]), 0
    while at < len(words):
        kind, members = words[at + 1] >> 24 & 0x7F, words[at + 1] & 0xFFFFFF
        end = at + 3 + _ONCE.get(kind, 0) + _EACH.get(kind, 0) * members
        if kind == _FLOAT:
            words[at : at + 2] = array.array("I", [0, _STRUCT << 24])
        elif kind == _DECL_TAG:
            words[at:end] = array.array("I", [0, _INT << 24, 1, 8])
        elif kind == _TYPE_TAG:
            words[at : at + 2] = array.array("I", [0, _CONST << 24])
        elif kind == _ENUM64:
            words[at:end] = array.array("I", [0, _UNION << 24 | members, words[at + 2], *[0, 1, 0] * members])
        elif kind > _ENUM64:
            raise BpfError(f"this kernel's BTF has a kind, {kind}, that its libbpf does not know", "upgrade libbpf")
        at = end
    header = _HEADER.pack(magic, version, 0, _HEADER.size, 0, types_size, types_size, strings_size)
    return header + words.tobytes() + btf[start + strings_at :][:strings_size]


def has_new_kinds() -> bool:
    with open(PATH, "rb") as file:
        btf = file.read()
    return in_old_kinds(btf) != btf


def with_old_kinds(work: Callable[[], _Result]) -> _Result:
    """Do the work in a thread that finds such a copy at PATH, since libbpf will look for hooks in no other file.

    The thread has a mount namespace of its own, which goes with it.
    """

    def in_thread() -> _Result:
        lib, action = library(), "show this libbpf the types of a kernel that is too new for it"
        with open(PATH, "rb") as file:
            copy = in_old_kinds(file.read())
        check(lib.unshare(_CLONE_NEWNS), action)
        check(lib.mount(b"none", b"/", b"none", _MS_REC | _MS_PRIVATE, b""), action)
        check(lib.mount(b"jobacct", os.path.dirname(PATH).encode(), b"tmpfs", 0, b"mode=700"), action)
        with open(PATH, "xb") as file:
            file.write(copy)
        return work()

    from concurrent.futures import ThreadPoolExecutor  # not on every launch

    with ThreadPoolExecutor(1, "jobacct-btf") as thread:
        return thread.submit(in_thread).result()
