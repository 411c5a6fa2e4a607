"""Builds what is not Python: the BPF objects, the cffi module and two programs. Run it to build in place."""

import importlib.util
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import cffi

ROOT = Path(__file__).resolve().parent.parent
_STATIC = ["-static", "-s"]


def _compilers() -> tuple[list[str], list[str]]:
    """The commands that compile for BPF and for this machine."""
    if importlib.util.find_spec("ziglang"):
        zig = [sys.executable, "-m", "ziglang", "cc", "-target"]
        order = "el" if sys.byteorder == "little" else "eb"
        machine = platform.machine().replace("ppc", "powerpc")
        return [*zig, f"bpf{order}-freestanding"], [*zig, f"{machine}-linux-musl", *_STATIC]
    if clang := shutil.which("clang"):
        return [clang, "-target", "bpf"], [clang, *_STATIC]
    sys.exit("jobacct needs a compiler for BPF: run 'pip install ziglang', or install clang")


def _compile(command: list[str], source: str, output: Path) -> None:
    draft = output.with_name(f"{os.getpid()}.{output.name}")
    common = ["-O2", "-Wall", f"-ffile-prefix-map={ROOT}=."]
    subprocess.run([*command, *common, source, "-o", str(draft.resolve())], check=True, cwd=ROOT)
    draft.replace(output)


def build_front(folder: Path) -> None:
    """Write the `jobacct` program, which must lie beside the script python-jobacct."""
    _compile(_compilers()[1], "collector/cli/front.c", folder / "jobacct")


def build(package: Path) -> None:
    """Write the native parts below `package`, the folder that holds bpf/ and collector/."""
    for_bpf, for_host = _compilers()
    # Version 2 of the instruction set has no fetching atomics, which kernels before 5.12 (5.18 on arm64) refuse.
    flags = ["-c", "-g", "-mcpu=v2", "-fno-unwind-tables", "-fno-asynchronous-unwind-tables"]
    _compile([*for_bpf, *flags], "bpf/tracker.bpf.c", package / "bpf/tracker.bpf.o")
    _compile([*for_bpf, *flags, "-DDIRECT_READS"], "bpf/tracker.bpf.c", package / "bpf/direct.bpf.o")
    _compile([*for_bpf, *flags, "-DSCALAR_ARGUMENTS"], "bpf/tracker.bpf.c", package / "bpf/scalar.bpf.o")
    _compile(for_host, "collector/host/start_task.c", package / "collector/host/start-task")

    # Out of line, because parsing the declarations at run time would add 55 ms to every launch.
    ffi = cffi.FFI()
    ffi.cdef((ROOT / "bpf/records.h").read_text() + (ROOT / "bpf/libbpf.h").read_text())
    ffi.set_source("_ffi", None)
    ffi.emit_python_code(str(package / "bpf/_ffi.py"))


if __name__ == "__main__":
    build(ROOT)
    build_front(Path(sys.executable).parent)
