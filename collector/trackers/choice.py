"""Picks a tracker by trying each, best first."""

import contextlib
import importlib
from collections.abc import Callable
from typing import Any

from jobacct.collector.config import Settings
from jobacct.collector.core.errors import UnavailableError
from jobacct.collector.trackers.base import Setup, Tracker

# By name, which is also the module's: each is imported only if those before it fail.
TRACKERS = {"bpf": "BpfTracker", "bcc": "BccTracker", "netlink": "NetlinkTracker", "proc": "ProcTracker"}


def _class_named(name: str) -> Any:
    return getattr(importlib.import_module(f"{__package__}.{name}"), TRACKERS[name])


def open_named(name: str, setup: Setup) -> Tracker:
    try:
        tracker: Tracker = _class_named(name)(setup)
    except (ImportError, OSError) as error:
        raise UnavailableError(str(error)) from error
    return tracker


def keep_ready(settings: Settings) -> Callable[[], None]:
    """So that no step waits for its tracker to load. Returns what lets it go."""
    for name in TRACKERS if settings.tracker == "auto" else (settings.tracker,):
        with contextlib.suppress(ImportError, OSError, UnavailableError):  # each step's record will say why
            release: Callable[[], None] = _class_named(name).keep_ready(settings)
            return release
    return lambda: None


def open_tracker(setup: Setup) -> tuple[Tracker, str]:
    """The tracker, and why it is this one."""
    wanted = setup.settings.tracker
    refusals: list[str] = []
    for name in TRACKERS if wanted == "auto" else (wanted,):
        try:
            tracker = open_named(name, setup)
        except UnavailableError as error:
            if wanted != "auto":
                raise UnavailableError(f"--tracker {name} is unavailable: {error}; or use --tracker auto") from error
            refusals.append(f"{name}: {error}")
            continue
        return tracker, "it was asked for" if wanted != "auto" else " | ".join(refusals) or "it is the best there is"
    raise UnavailableError(f"no tracker works here ({' | '.join(refusals)}); see 'jobacct doctor'")
