"""The checks of the node service, and of the disk that it writes."""

import glob
import os
import shutil
import tempfile
import time
from collections.abc import Iterator, Mapping
from importlib.metadata import version

from jobacct.collector.config import Settings
from jobacct.collector.core.errors import UnavailableError
from jobacct.collector.core.text import clipped, format_bytes, format_seconds
from jobacct.collector.host.folders import service_socket, system_state_dir
from jobacct.collector.service.control_client import RESTART, NoServiceError, OlderServiceError, ask_service, connect
from jobacct.collector.service.health.verdict import Level, Verdict

Status = Mapping[str, str]

_LITTLE_ROOM = 64 << 20


def is_deployed() -> bool:
    """Whether a service should be running: one is enabled, or has run and was not stopped in order."""
    enabled = "JOBACCT_STATE_DIR" not in os.environ and glob.glob("/etc/systemd/system/*.wants/jobacct.service")
    return bool(enabled) or os.path.lexists(service_socket())


def check_service(settings: Settings, expected: bool, patience_s: float) -> tuple[Status, list[Verdict]]:
    """The status is empty unless the service gave one, which it does only to root."""
    try:
        if not (status := _status(patience_s, may_be_restarting=expected)):
            return {}, [Verdict("service", "ok", "it listens; only root can ask how it is")]
    except OlderServiceError as error:
        return {}, [Verdict("service", "ok", "it answers"), Verdict("version", "warning", error.cause, error.fix)]
    except UnavailableError as error:
        is_absent = isinstance(error, NoServiceError) and not expected
        return {}, [Verdict("service", "absent" if is_absent else "fault", error.cause, error.fix)]
    return status, list(_findings(status, settings))


def _status(patience_s: float, may_be_restarting: bool) -> Status:
    deadline = time.monotonic() + patience_s
    while True:
        try:
            if not os.geteuid():
                return ask_service("status", patience_s)
            connect(service_socket(), patience_s).close()
            return {}
        except NoServiceError:
            if not may_be_restarting or time.monotonic() > deadline:
                raise
        time.sleep(0.1)


def _findings(status: Status, settings: Settings) -> Iterator[Verdict]:
    age = format_seconds(int(status["uptime_ms"]) / 1000)
    yield Verdict("service", "ok", f"pid {status['pid']}, up for {age}; steps running: {status['steps']}")
    if (running := status["release"]) == (installed := version("jobacct")):
        yield Verdict("version", "ok", f"{running} is installed, and runs")
    else:
        yield Verdict("version", "warning", f"the service runs {running}, but this jobacct is {installed}", RESTART)
    yield _configuration(status)
    if refused := int(status.get("refused", 0)):
        cause = f"records that the hub has refused, and that only this node keeps: {refused:,}"
        yield Verdict("hub refusals", "warning", cause, "see 'journalctl -u jobacct'; then run 'jobacct hub --import'")
    if status["watching"] == "0":
        cause = "the service polls for Slurm's cgroups, so it may miss steps: the slice is missing, or inotify is full"
        yield Verdict("cgroups", "warning", cause, "check the setting slice, and fs.inotify.max_user_watches")
    if status.get("tracker", "bpf") != "bpf" and settings.tracker == "auto":
        cause = f"the latest step was followed by {status['tracker']}: {clipped(status.get('tracker_reason', ''), 300)}"
        yield Verdict("steps", "warning", cause, "'jobacct doctor' says what the bpf tracker lacks")
    else:
        counts = f"missed since the start: {status['missed']}; faults in its log: {status['faults']}"
        yield Verdict("steps", "ok", f"messages from the plugins: {status['messages']}; {counts}")


def _configuration(status: Status) -> Verdict:
    if problem := status.get("bad_settings"):
        return Verdict(
            "configuration",
            "warning",
            f"the service keeps its old settings, and a restart would fail: {problem}",
            "mend the file",
        )
    for need in ("restart", "reload"):
        if keys := status.get(f"needs_{need}"):
            cause = f"the service has not taken the new {keys.replace(',', ', ')}"
            return Verdict("configuration", "warning", cause, f"run 'systemctl {need} jobacct'")
    return Verdict("configuration", "ok", "the service has the settings that its file has")


def check_file(path: str | None, settings: Settings) -> Iterator[Verdict]:
    if path and {"hub", "spool"} & settings.origins.keys() and not os.stat(path).st_mode & 0o004:
        cause = f"users cannot read {path}, so their commands do not find the hub or the spool folder"
        yield Verdict("configuration file", "warning", cause, "move any password to a file of its own; run 'chmod a+r'")


def check_disk() -> Iterator[Verdict]:
    """By writing, since a file system may refuse even root while it still counts blocks as free."""
    if os.geteuid() or not os.path.isdir(folder := system_state_dir()):
        return
    try:
        with tempfile.TemporaryFile(dir=folder) as trial:
            trial.write(bytes(64 << 10))
    except OSError as error:
        cause = f"{folder} cannot be written ({error.strerror}), so a reboot loses new records"
        yield Verdict("disk", "fault", cause, "make room there, or mend its file system")
    else:
        room = shutil.disk_usage(folder).free
        level: Level = "warning" if room < _LITTLE_ROOM else "ok"
        yield Verdict("disk", level, f"{format_bytes(room)} is free for {folder}", "make room there")
