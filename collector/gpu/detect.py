"""Which makers' GPUs to meter. All that a launch pays for on a host with no GPU is in this file."""

import contextlib
import os
import stat

from jobacct.collector.config import Settings
from jobacct.collector.core.errors import UnavailableError
from jobacct.collector.host.folders import sysfs

_LIBRARY = "libnvidia-ml.so.1"
_NVIDIA_SIGNS = ("/dev/nvidiactl", f"/usr/lib/wsl/lib/{_LIBRARY}")
_ABSENT = {"nvidia": f"neither NVIDIA's driver nor {_LIBRARY} is here", "amd": "AMD's compute driver is not loaded"}


def callers_variables() -> dict[str, str]:
    """The environment that cli/front.c has put away for the job, or else our own."""
    entries = (os.environ[name] for name in os.environ if name.startswith("_JOBACCT_") and name[9:].isdecimal())
    return dict(entry.partition("=")[::2] for entry in entries) if "_JOBACCT_CALLER" in os.environ else dict(os.environ)


def named_library() -> str | None:
    """The one on the caller's LD_LIBRARY_PATH, where the system has none. That path often holds CUDA's stub."""
    for folder in callers_variables().get("LD_LIBRARY_PATH", "").split(":"):
        with contextlib.suppress(OSError):
            if folder.startswith("/") and os.path.exists(f"{folder}/{_LIBRARY}") and not _has_library():
                parts = (path := os.path.realpath(f"{folder}/{_LIBRARY}")).split("/")
                if os.geteuid() or all(_is_roots_alone("/".join(parts[: n + 1])) for n in range(1, len(parts))):
                    return path
    return None


def _is_roots_alone(path: str) -> bool:
    info = os.stat(path)
    is_sticky_folder = stat.S_ISDIR(info.st_mode) and info.st_mode & stat.S_ISVTX
    return not info.st_uid and bool(is_sticky_folder or not info.st_mode & (stat.S_IWGRP | stat.S_IWOTH))


def _has_nvidia() -> bool:
    """A node that has just booted may have no /dev/nvidiactl yet."""
    return any(map(os.path.exists, (sysfs("module/nvidia"), *_NVIDIA_SIGNS))) or named_library() is not None


def _has_library() -> bool:
    with contextlib.suppress(OSError), open("/etc/ld.so.cache", "rb") as cache:
        return _LIBRARY.encode() in cache.read()
    return False


def find_vendors(settings: Settings) -> list[str]:
    """Raises UnavailableError if the settings name one that is absent."""
    wanted, found = settings.gpu, []
    if (wanted in ("auto", "nvidia") and _has_nvidia()) or (wanted == "nvidia" and _has_library()):
        found.append("nvidia")
    if wanted in ("auto", "amd") and os.path.exists(sysfs("class/kfd/kfd")):
        found.append("amd")
    if wanted in _ABSENT and not found:
        raise UnavailableError(f"cannot meter {wanted} GPUs: {_ABSENT[wanted]}", "install it, or use --gpu auto")
    return found
