"""The stages of scripts/test, and their common tally."""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

from guest import kernels, slurm_releases
from guest.suite import NO_TESTS
from guest.tools import GuestError

_LINT = """
status=0
scripts/lint || status=1
MYPYPATH=scripts .venv/bin/mypy --no-error-summary scripts/vm scripts/guest || status=1
MYPYPATH=scripts:.venv/source .venv/bin/mypy --no-error-summary --explicit-package-bases --follow-imports=silent \
    --untyped-calls-exclude=tests scripts/bench scripts/benchmarks || status=1
MYPYPATH=scripts:.venv/source .venv/bin/mypy --no-error-summary --explicit-package-bases --follow-imports=silent \
    scripts/packager || status=1
shellcheck scripts/package scripts/packager/stage scripts/packager/files/maintain || status=1
shellcheck scripts/test scripts/guest/*.sh scripts/provision/* .ci/run || status=1
exit $status
"""
_PYTEST_FLAGS = ("-q", "--durations=5")
_HUB_TESTS = ("tests/hub/test_slurm.py", "tests/hub/test_full_disk.py")
# What these test does not depend on the kernel's release, or they take the longest for the least that does.
_ONCE_IS_ENOUGH = (
    *("tests/history", "tests/service", "tests/launch/test_advice.py"),
    *("tests/launch/test_surroundings.py", "tests/launch/test_users.py"),
)
_KERNEL_STAGES = ("guest", "kernel", "brief", "libbpf", "smp")
_OLDEST_LIBBPF = "bullseye"
_RESULTS = "junit.xml"


@dataclass(frozen=True)
class Outcome:
    passed: int
    failed: int

    def __str__(self) -> str:
        return f"{self.passed} passed, {self.failed} failed"


def tally(status: int, results: Path) -> Outcome:
    """Count a pytest run. One that went wrong with no failed test, as when a guest dies, counts as one failure."""
    try:
        files = (results, *results.parent.glob(f"*-{results.name}"))  # a stage may run pytest in two places
        cases = [case for file in files for case in ElementTree.parse(file).iter("testcase")]
    except (OSError, ElementTree.ParseError):
        return Outcome(0, int(status != NO_TESTS))
    failed = sum(any(child.tag in ("failure", "error", "skipped") for child in case) for case in cases)
    return Outcome(len(cases) - failed, failed or int(status not in (0, NO_TESTS)))


def _command(stage: str, full: bool, out: Path) -> list[str]:
    if stage == "lint":
        return ["sh", "-c", _LINT]
    if stage == "package":
        return ["scripts/packager/stage", str(out), *_PYTEST_FLAGS]
    if stage == "host":
        pytest = [".venv/bin/pytest", *_PYTEST_FLAGS, "--continue-on-collection-errors", f"--junitxml={out / _RESULTS}"]
        return [*pytest, "--full"] if full else pytest
    vm, tests = ["scripts/vm", f"--out={out}"], ["--pytest", *_PYTEST_FLAGS]
    if stage == "systemd":
        return [*vm, "--systemd", *tests, "--full"]
    if stage == "hub":
        return [*vm, "--avx2", "--systemd", "--mem=3072", *tests, "--full", *_HUB_TESTS]
    kind, _, version = stage.partition("-")
    if kind == "slurm":
        vm += ["--mem=3072", "--timeout=3600"] if full else ["--mem=3072"]
        if version:
            vm.append(f"--slurm={version}")
        return [*vm, *tests, "--slurm", *(["--full"] if full else [])]
    if version:
        vm.append(f"--kernel={version}")
    if kind == "libbpf":
        vm.append(f"--libbpf={_OLDEST_LIBBPF}")
    if kind in ("brief", "libbpf"):
        return [*vm, *tests, "--full", "-m", "brief"]
    if kind == "kernel":
        ignored = [f"--ignore={path}" for path in _ONCE_IS_ENOUGH]
        return [*vm, "--headers", "--timeout=5400", *tests, "--full", *ignored]
    if kind == "smp":
        return [*vm, "--cpus=8", *tests, "--full", "tests/bpf/test_memory.py"]
    return [*vm, "--headers", "--timeout=5400", *tests, "--full"] if full else [*vm, *tests]


def _run(stage: str, full: bool, live: bool) -> tuple[Outcome, str]:
    """Return a stage's outcome, and what of its output has not been shown yet."""
    print(f"== {stage}: started\n", end="", flush=True)  # in one write, as two stages may start at once
    start = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="jobacct-stage-") as out, tempfile.TemporaryFile() as log:
        command = _command(stage, full, Path(out))
        status = subprocess.call(
            command, stdin=subprocess.DEVNULL, stdout=None if live else log, stderr=subprocess.STDOUT
        )
        outcome = Outcome(int(status == 0), int(status != 0)) if stage == "lint" else tally(status, Path(out, _RESULTS))
        log.seek(0)
        text = log.read().decode(errors="replace")
    heading = f"== {stage}: output\n" if text else ""
    return outcome, f"{heading}{text}== {stage}: {outcome} in {time.monotonic() - start:.0f} s"


def _kernel_stages() -> tuple[list[str], list[str]]:
    """The slow ones and the quick ones. Every series boots; the oldest and the host's own get more."""
    every, own = list(kernels.available()), list(kernels.own())
    whole = list(dict.fromkeys((every[0], own[0])))
    slow = [*(f"guest-{series}" for series in whole), *(f"kernel-{series}" for series in own[1:])]
    quick = [f"brief-{series}" for series in every if series not in (*whole, *own)]
    quick += (f"libbpf-{series}" for series in dict.fromkeys((every[0], every[-1])))
    return slow, [*quick, *(f"smp-{series}" for series in own)]


def _choose(named: Sequence[str], full: bool) -> list[str]:
    """Slow stages come first, so that two lanes end together."""
    releases = [f"slurm-{release}" for release in slurm_releases.SUITES]
    if named and set(named) <= {"lint", "host", "guest", "systemd", "hub", "package", "slurm", *releases}:
        return list(dict.fromkeys(named))
    if not named and not full:
        return ["host", "guest", "slurm", "lint"]
    slow, quick = _kernel_stages()
    known = [*slow, "lint", "host", "slurm", *releases, "package", "hub", "systemd"]
    known += quick
    on_request = [f"{kind}-{series}" for kind in _KERNEL_STAGES for series in kernels.available()]
    for stage in named:
        if stage not in (*known, *on_request, "guest"):
            raise GuestError(f"there is no stage {stage}; choose from guest, {', '.join(known)}")
    return list(dict.fromkeys(named)) or [stage for stage in known if stage != f"slurm-{slurm_releases.installed()}"]


def _run_all(stages: Sequence[str], full: bool, jobs: int) -> Outcome:
    outcomes = {}
    pool = ThreadPoolExecutor(jobs)
    try:
        live = jobs == 1 or len(stages) == 1
        running = {pool.submit(_run, stage, full, live): stage for stage in stages}
        for done in as_completed(running):
            outcomes[running[done]], report = done.result()
            print(report, flush=True)
    finally:
        pool.shutdown(cancel_futures=True)
    if failing := [stage for stage in stages if outcomes[stage].failed]:
        print("== failing stages:", *failing)
    return Outcome(sum(each.passed for each in outcomes.values()), sum(each.failed for each in outcomes.values()))


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/test", description="Install what the tests need, and run them.")
    parser.add_argument("--full", action="store_true", help="add the slow tests, every kernel and Slurm, and systemd")
    parser.add_argument("--jobs", type=int, default=2, metavar="N", help="stages at a time (default: %(default)s)")
    names = "lint, host, guest, {guest,kernel,brief,libbpf,smp}-SERIES, systemd, hub, package, slurm or slurm-RELEASE"
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=names)
    args = parser.parse_intermixed_args()
    if args.jobs < 1:
        parser.error("--jobs must be at least 1")
    try:
        stages = _choose(args.stages, args.full)
        groups = ["tests", "slurm", "full"] if args.full or {"systemd", "package"} & {*stages} else ["tests", "slurm"]
        if subprocess.call(["scripts/provision/packages", *groups]):
            raise GuestError("the packages that the tests need could not be installed")
        total = _run_all(stages, args.full, args.jobs)
    except GuestError as error:
        print(f"test: {error}", file=sys.stderr)
        total = Outcome(0, 1)
    except KeyboardInterrupt:
        return 130
    print(total)
    return 1 if total.failed else 0
