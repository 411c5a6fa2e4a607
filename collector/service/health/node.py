"""The checks of the node service, and of the disk that it writes."""

import contextlib
import glob
import os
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
        if os.geteuid():
            connect(service_socket(), patience_s).close()
            return {}, [Verdict("service", "ok", "it listens; only root can ask how it is")]
        status = ask_service("status", patience_s)
    except OlderServiceError as error:
        return {}, [Verdict("service", "ok", "it answers"), Verdict("version", "warning", error.cause, error.fix)]
    except UnavailableError as error:
        is_absent = isinstance(error, NoServiceError) and not expected
        return {}, [Verdict("service", "absent" if is_absent else "fault", error.cause, error.fix)]
    return status, list(_findings(status, settings))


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
    if status.get("tracker", "bpf") != "bpf" and settings.tracker == "auto":
        cause = f"the latest step was followed by {status['tracker']}: {clipped(status.get('tracker_reason', ''), 300)}"
        yield Verdict("steps", "warning", cause, "'jobacct doctor' says what the bpf tracker lacks")
    else:
        counts = f"missed since the start: {status['missed']}; faults in its log: {status['faults']}"
        yield Verdict("steps", "ok", f"messages from the plugins: {status['messages']}; {counts}")


def _configuration(status: Status) -> Verdict:
    if problem := status.get("bad_settings"):
        return Verdict("configuration", "warning", f"the service could not start again: {problem}", "mend the file")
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
    """Nothing, until there is a history."""
    with contextlib.suppress(FileNotFoundError):
        disk = os.statvfs(folder := system_state_dir())
        room, has_inodes = disk.f_bavail * disk.f_frsize, disk.f_ffree or not disk.f_files
        if disk.f_flag & os.ST_RDONLY:
            yield Verdict("disk", "fault", f"{folder} is read-only, so a reboot loses new records", "see dmesg for why")
        elif not (disk.f_bfree and has_inodes):
            yield Verdict("disk", "fault", f"{folder} is full, so a reboot loses new records", "make room there")
        else:
            level: Level = "warning" if room < _LITTLE_ROOM else "ok"
            yield Verdict("disk", level, f"{format_bytes(room)} is free for {folder}", "make room there")
