"""An empty MariaDB data folder, made on the host. In the guest, making it is half of the Slurm cluster's start."""

import shutil
from pathlib import Path

from guest.tools import GuestError, cached, output, search_path


def empty() -> Path | None:
    """Return None if the host cannot make one, which leaves it to the guest. No server is started."""
    server = shutil.which("mariadbd", path=search_path())
    if not server:
        return None
    built = Path(server).stat()
    try:
        return cached(f"database-{built.st_size}-{built.st_mtime:.0f}", _fill)
    except GuestError:
        return None


def _fill(draft: Path) -> None:
    small = ("--innodb-log-file-size=8M", "--innodb-buffer-pool-size=32M")
    output("mariadb-install-db", "--no-defaults", f"--datadir={draft}", *small, "--skip-test-db", "--skip-name-resolve")
