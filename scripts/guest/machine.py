"""One run of a command in a throw-away QEMU guest."""

import os
import platform
import re
import selectors
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from guest import database, kernels, libbpf, slurm_releases
from guest.tools import CHECKOUT, PYTHON, need, output

TIMED_OUT = 124
FAILED = 125

# Importing hypothesis's plugin alone takes several seconds in the guest.
PYTEST_ENV = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_PLUGINS": "pytest_timeout"}


@dataclass(frozen=True)
class Options:
    kernel: str | None
    systemd: bool
    headers: bool
    slurm: str | None
    libbpf: str | None
    swap: int
    bmc: int | None
    out: Path | None
    mem: int
    cpus: int
    avx2: bool
    disk: int
    timeout: int


@dataclass(frozen=True)
class _Board:
    package: str
    flags: tuple[str, ...]
    console: str
    kcs: str


_BOARDS = {
    # Nehalem is the oldest model with x86-64-v2, which numpy needs; wider vectors are slower to emulate.
    "x86_64": _Board("qemu-system-x86", ("-cpu", "Nehalem"), "ttyS0", "isa-ipmi-kcs"),
    "aarch64": _Board("qemu-system-arm", ("-machine", "virt", "-cpu", "cortex-a72"), "ttyAMA0", "pci-ipmi-kcs"),
}
_WITH_AVX2 = "-cpu", "Nehalem,level=13,+xsave,+xsaveopt,+avx,+avx2,+fma,+f16c,+bmi1,+bmi2,+abm,+movbe"  # x86-64-v3


def run(options: Options, command: Sequence[str]) -> int:
    """Return the command's status, or TIMED_OUT, or FAILED if the guest died."""
    kernel = kernels.fetch(options.kernel, headers=options.headers)
    slurm = slurm_releases.fetch(options.slurm) if options.slurm else None
    emulator = f"qemu-system-{platform.machine()}"
    tools = {emulator: _BOARDS[platform.machine()].package, "mkfs.ext4": "e2fsprogs", "modprobe": "kmod"}
    need(tools | ({"systemctl": "systemd", "dbus-daemon": "dbus"} if options.systemd else {}))
    if options.out:
        options.out.mkdir(parents=True, exist_ok=True)

    with tempfile.TemporaryDirectory(prefix="jobacct-vm-") as name:
        work = Path(name)
        out = work / "control/out"
        out.mkdir(parents=True)
        out.chmod(0o1777)
        _write_initramfs(work, kernel, _settings(options, kernel, slurm, command))
        try:
            emulator_status = _emulate([emulator, *_hardware(work, kernel, options)], work, options.timeout)
        finally:
            if options.out:
                output("cp", "-R", f"{out}/.", options.out)
        status = work / "control/status"
        if status.exists() and (text := status.read_text()):
            return int(text)
        timed_out = emulator_status == TIMED_OUT
        console = work / "console"
        if console.exists():
            print(console.read_text(errors="replace")[-4000:], end="", file=sys.stderr)
        reason = f"timed out after {options.timeout} s" if timed_out else "ended before the command did"
        print(f"vm: the guest {reason}", file=sys.stderr)
        return TIMED_OUT if timed_out else FAILED


def _settings(options: Options, kernel: kernels.Kernel, slurm: Path | None, command: Sequence[str]) -> dict[str, str]:
    passed = re.compile("LANG|LC_.*|PYTEST_ADDOPTS|PYTHON(?!DONTWRITEBYTECODE).*")
    env = {name: value for name, value in os.environ.items() if passed.fullmatch(name)} | PYTEST_ENV
    env |= {"JOBACCT_GUEST": "1", "SCRATCH": "/scratch", "OUT": "/out", "HOME": "/root", "USER": "root"}
    # Not the host's PATH: each miss on it, and a version manager's shims, are slow over 9p.
    env["PATH"] = f"{PYTHON.parent}:/usr/sbin:/usr/bin:/usr/local/bin"
    used = [path.resolve() for path in (CHECKOUT / "scripts", PYTHON, kernel.folder) if path.exists()]
    closed = {str(folder) for path in used for folder in path.parents if not folder.stat().st_mode & 0o001}
    return {
        "CHECKOUT": str(CHECKOUT),
        "DIRECTORY": os.getcwd(),
        "COMMAND": shlex.join([*(f"{name}={value}" for name, value in env.items()), *command]),
        "TRAVERSED": shlex.join(["/", *sorted(closed)]),
        "RELEASE": kernel.release,
        "KERNEL": str(kernel.folder),
        "HEADERS": str(kernel.headers or ""),
        "SLURM": str(slurm or ""),
        "LIBBPF": str(libbpf.fetch(options.libbpf) if options.libbpf else ""),
        "DATABASE": str(database.empty() or ""),
        "SWAP": str(options.swap or ""),
        "BMC": str(options.bmc or ""),
        "SYSTEMD": "1" if options.systemd else "",
    }


def _write_initramfs(work: Path, kernel: kernels.Kernel, settings: dict[str, str]) -> None:
    tree = shutil.copytree(kernel.folder / "initramfs", work / "initramfs")
    here = Path(__file__).parent
    for name in "boot.sh", "job.sh", "job.service":
        shutil.copyfile(here / name, tree / name)
    shutil.copyfile(here / "init.sh", tree / "init")
    (tree / "init").chmod(0o755)
    lines = (f"{name}={shlex.quote(value)}\n" for name, value in settings.items())
    (tree / "settings").write_bytes(os.fsencode("".join(lines)))
    output("sh", "-c", 'find . | "$0" cpio -o -H newc > ../initrd', kernel.folder / "initramfs/busybox", cwd=tree)


def _hardware(work: Path, kernel: kernels.Kernel, options: Options) -> list[str]:
    """Make the disks and return QEMU's flags. Paths are relative to `work`, since QEMU splits its flags at commas."""
    board = _BOARDS[platform.machine()]
    # With norandmaps a program is always at one address, so QEMU can reuse its translation from the last run.
    faster = "mitigations=off cryptomgr.notests norandmaps"
    # jobacct_guest is what tests/support/guest.py looks for.
    cmdline = f"console={board.console} quiet panic=-1 cgroup_no_v1=all {faster} jobacct_guest"
    flags = [
        *(_WITH_AVX2 if options.avx2 and "Nehalem" in board.flags else board.flags),
        # With a thread for each CPU, one can translate kernel code while another patches it, as to attach a hook.
        # QEMU then keeps the patch's temporary breakpoint, and every CPU that gets there traps for ever.
        *("-accel", "tcg,thread=single", "-smp", str(options.cpus), "-m", str(options.mem)),
        *("-nodefaults", "-no-reboot", "-nic", "none", "-display", "none", "-serial", "file:console"),
        *("-kernel", str(kernel.folder / "vmlinuz"), "-initrd", "initrd", "-append", cmdline),
        *("-virtfs", "local,mount_tag=jobacct-host,path=/,security_model=none,readonly=on,multidevs=remap"),
        *("-virtfs", "local,mount_tag=jobacct-control,path=control,security_model=none"),
        *("-device", "virtio-serial-pci", "-device", "virtio-rng-pci"),
    ]
    for disk, mib in ("scratch", options.disk), ("swap", options.swap):
        if mib:
            with open(work / disk, "wb") as image:
                image.truncate(mib << 20)
            flags += ["-drive", f"file={disk},if=virtio,format=raw,cache=unsafe"]
    # Otherwise the guest zeroes the inode tables in the background, under the tests' I/O measurements.
    output("mkfs.ext4", "-qF", "-m0", "-E", "assume_storage_prezeroed=1", work / "scratch")
    if options.bmc:
        # ipmi-bmc-extern insists on a socket that reconnects.
        flags += ["-chardev", f"socket,id=link,host=127.0.0.1,port={options.bmc},reconnect=1"]
        flags += ["-device", "ipmi-bmc-extern,id=bmc,chardev=link", "-device", f"{board.kcs},bmc=bmc"]
    return flags


def _emulate(argv: list[str], work: Path, timeout_s: int) -> int:
    """Run QEMU, copying the guest's two streams to ours."""
    with selectors.DefaultSelector() as streams:
        ends = []
        for name, sink in ("stdout", sys.stdout.buffer), ("stderr", sys.stderr.buffer):
            source, end = os.pipe()
            streams.register(source, selectors.EVENT_READ, sink)
            ends.append(end)
            argv = [*argv, "-chardev", f"file,id={name},path=/dev/fd/{end}"]
            argv += ["-device", f"virtserialport,chardev={name},name={name}"]
        # timeout(1) keeps the deadline even if this process is killed.
        limited = ["timeout", "--foreground", "--kill-after=5", str(timeout_s), *argv]
        with subprocess.Popen(limited, cwd=work, stdin=subprocess.DEVNULL, pass_fds=ends) as emulator:
            try:
                for end in ends:
                    os.close(end)
                while streams.get_map():
                    for stream, _ in streams.select():
                        if data := os.read(stream.fd, 1 << 16):
                            stream.data.write(data)
                            stream.data.flush()
                        else:
                            streams.unregister(stream.fd)
                            os.close(stream.fd)
                return emulator.wait()
            finally:
                emulator.terminate()
