"""Reads back the BPF program by which Slurm, under ConstrainDevices, keeps a cgroup to its devices. It takes root."""

import contextlib
import ctypes
import os
import struct

_SYSCALLS = {"x86_64": 321, "aarch64": 280, "riscv64": 280, "ppc64le": 361}
_GET_FD_BY_ID, _GET_INFO, _QUERY = 13, 15, 16
_CGROUP_DEVICE, _EFFECTIVE = 6, 1
_NAME = b"Slurm_Cgroup_v2\0"
_MOST_PROGRAMS, _MOST_BYTES = 64, 1 << 18
_LOAD, _AND, _SHIFT, _SKIP_UNLESS, _SET, _EXIT = 0x61, 0x54, 0x74, 0x55, 0xB7, 0x95
_OPENING_A_CHARACTER_DEVICE = 6 << 16 | 2


def _bpf(command: int, fields: bytes) -> int:
    attributes = ctypes.create_string_buffer(fields, 128)
    number = _SYSCALLS[os.uname().machine]
    result: int = ctypes.CDLL(None, use_errno=True).syscall(number, command, attributes, len(attributes))
    if result < 0:
        raise OSError(ctypes.get_errno(), "bpf")
    return result


def read_program(cgroup: str) -> bytes | None:
    """The instructions of the one that is in force there, if any."""
    ids, code = (ctypes.c_uint32 * _MOST_PROGRAMS)(), ctypes.create_string_buffer(_MOST_BYTES)
    with contextlib.suppress(OSError, KeyError), contextlib.ExitStack() as opened:
        opened.callback(os.close, folder := os.open(cgroup, os.O_RDONLY | os.O_DIRECTORY))
        _bpf(_QUERY, struct.pack("IIIIQI", folder, _CGROUP_DEVICE, _EFFECTIVE, 0, ctypes.addressof(ids), len(ids)))
        for program_id in filter(None, ids):
            opened.callback(os.close, program := _bpf(_GET_FD_BY_ID, struct.pack("I", program_id)))
            info = ctypes.create_string_buffer(struct.pack("20xI8xQ", len(code), ctypes.addressof(code)), 80)
            _bpf(_GET_INFO, struct.pack("IIQ", program, len(info), ctypes.addressof(info)))
            if info.raw[64:] == _NAME:
                return code.raw[: struct.unpack_from("20xI", info)[0]]
    return None


def verdict(program: bytes, major: int, minor: int) -> bool | None:
    """Whether a rule allows this character device. None if no rule names it, or the program is of another shape."""
    instructions = list(struct.iter_unpack("<BBhi", program))
    context, registers, at = {0: _OPENING_A_CHARACTER_DEVICE, 4: major, 8: minor}, [0] * 16, 0
    while at < len(instructions) - 2:  # the last two are the default, which allows what is no GRES
        operation, operands, offset, value = instructions[at]
        target, at = operands & 15, at + 1
        if operation == _LOAD and offset in context:
            registers[target] = context[offset]
        elif operation == _AND:
            registers[target] &= value
        elif operation == _SHIFT:
            registers[target] >>= value & 31
        elif operation == _SET:
            registers[target] = value
        elif operation == _SKIP_UNLESS and offset >= 0:
            at += offset * (registers[target] != value)
        else:
            return bool(registers[0]) if operation == _EXIT else None
    return None
