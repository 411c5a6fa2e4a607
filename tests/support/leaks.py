"""What a collector could leave behind."""

import os
from pathlib import Path

from jobacct.bpf.libbpf import ffi, library
from jobacct.bpf.loader import LibbpfLoader
from jobacct.bpf.registry import FOLDER, open_by_id


def private_hooks(tmp_path):
    """A program that is jobacct with a registry of its own, so that other steps on this machine keep no hook alive."""
    program = tmp_path / "private-jobacct"
    program.write_text(
        "import sys\nfrom jobacct.bpf import registry\n"
        f"registry.FOLDER = {str(tmp_path / 'registry/v1')!r}\n"
        "from jobacct.collector.cli.main import main\nsys.exit(main())\n"
    )
    return program, tmp_path / "registry/v1"


def published(folder=FOLDER):
    """The kernel ids in a registry, by name."""
    line = Path(folder, LibbpfLoader().build_name()).read_text().partition("\n")[0]
    return {name: int(number) for name, _, number in (entry.partition("=") for entry in line.split()[1:])}


def alive(ids):
    """The names of those objects that still exist."""
    found = []
    for name, number in ids.items():
        if (fd := open_by_id(name, number)) is not None:
            os.close(fd)
            found.append(name)
    return found


def keys_in(map_id, key_size):
    """How many entries a map has."""
    fd, count = open_by_id("map:", map_id), 0
    key = ffi.new("char[]", key_size)
    while library().bpf_map_get_next_key(fd, key if count else ffi.NULL, key) == 0:
        count += 1
    os.close(fd)
    return count


def rings_in(map_id):
    fd = open_by_id("map:", map_id)
    lookup = library().bpf_map_lookup_elem
    count = sum(lookup(fd, ffi.new("uint32_t *", slot), ffi.new("uint32_t *")) == 0 for slot in range(512))
    os.close(fd)
    return count


def open_descriptors():
    return len(os.listdir("/proc/self/fd"))


def cgroups_below(folder):
    return [str(path) for path in Path(folder).rglob("*") if path.is_dir()]
