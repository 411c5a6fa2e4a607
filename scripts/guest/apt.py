"""An apt that knows one of Debian's suites, and leaves the host's own state alone."""

import platform
from pathlib import Path

from guest.tools import GuestError, output

# The host's proxies and keys still apply, but not its hooks, which act on the host's own state.
_APT_CONF = """
Dir::Etc::SourceList "{folder}/sources.list";
Dir::Etc::SourceParts "-";
Dir::Etc::Preferences "-";
Dir::Etc::PreferencesParts "-";
Dir::State "{folder}";
Dir::State::status "{folder}/status";
Dir::Cache "{folder}";
Dir::Cache::pkgcache "pkgcache.bin";
Dir::Log "{folder}";
APT::Default-Release "";
APT::Sandbox::User "root";
APT::Install-Recommends "false";
Acquire::Languages "none";
Acquire::GzipIndexes "false";
#clear APT::Update;
#clear DPkg;
"""


class NoSuiteError(GuestError):
    """The host's archives do not have this suite."""


def private(folder: Path, suite: str) -> Path:
    """Return the configuration of an apt that knows only this suite, and takes nothing for installed."""
    for name in "lists", "archives":
        (folder / name / "partial").mkdir(parents=True, exist_ok=True)
    (folder / "status").touch()
    architecture = output("dpkg", "--print-architecture").strip()
    source = f"deb [arch={architecture} target=Packages] {_archive(suite)} {suite} main\n"
    (folder / "sources.list").write_text(source)
    conf = folder / "apt.conf"
    conf.write_text(_APT_CONF.format(folder=folder))
    try:
        output("apt-get", "-c", conf, "-qq", "--error-on=any", "update")
    except GuestError as error:
        if "does not have a Release file" in str(error):  # apt has no status of its own for this
            raise NoSuiteError("the archive no longer has it") from error
        raise
    return conf


def _archive(suite: str) -> str:
    """The address from which the host gets its own suite, or its own security updates."""
    kind = "-security" if suite.endswith("-security") else ""
    own = platform.freedesktop_os_release().get("VERSION_CODENAME")
    targets = output("apt-get", "indextargets", "--no-release-info", "--format", "$(RELEASE) $(REPO_URI)")
    for name, _, address in (line.partition(" ") for line in targets.splitlines()):
        if name in (f"{base}{kind}" for base in (own, "oldstable", "stable", "testing", "unstable", "sid")):
            return address
    raise (NoSuiteError if kind else GuestError)(f"apt has no source for {own}{kind} to look beside")
