"""The parts of scripts/package that need no build, and the choice of a ready-made plugin."""

import hashlib
import importlib
import itertools
import os
import re
import shutil
import subprocess
import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from jobacct.collector.cli.main import main
from jobacct.collector.service.plugins import copies
from jobacct.collector.service.plugins.build import ENERGY, GATHER, SPANK
from tests.support.packages import CHECKOUT, call

PACKAGER = CHECKOUT / "scripts/packager"


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(CHECKOUT / "scripts")
    return lambda name: importlib.import_module(f"packager.{name}")


def test_the_lock_has_what_the_project_asks_for_and_names_no_host():
    lock, project = (PACKAGER / "requirements.lock").read_text(), (CHECKOUT / "pyproject.toml").read_text()
    pinned, project = dict(re.findall(r"(?m)^([\w-]+)==(\S+) \\\n +--hash", lock)), tomllib.loads(project)["project"]
    for wanted in map(Requirement, project["dependencies"] + project["optional-dependencies"]["hub"]):
        assert pinned[canonicalize_name(wanted.name)] in wanted.specifier
    assert "://" not in lock


def test_versions_rise_from_commit_to_commit_even_if_the_clock_does_not(load, tmp_path):
    (tmp_path / "pyproject.toml").write_text('[project]\nversion = "0.2.0"\n')
    git, versions = ("git", "-C", tmp_path, "-c", "user.name=a", "-c", "user.email=a@localhost"), []
    call(*git, "init")
    call(*git, "add", ".")
    for second in 5, 5, 2, 9:
        dated = os.environ | {"GIT_COMMITTER_DATE": f"2026-01-01T00:00:0{second}Z"}
        call(*git, "commit", "--allow-empty", "-m", "a", env=dated)
        versions += [load("version").this_build(is_local, tmp_path).version for is_local in (False, True)]
    assert re.fullmatch(r"0\.2\.0\+20260101000009\.4\.g[0-9a-f]{7}", versions[-2])
    for earlier, later in itertools.pairwise(versions):
        assert Version(earlier) < Version(later)
        call("dpkg", "--compare-versions", earlier, "lt", later)


def test_a_library_that_needs_a_newer_glibc_fails_the_build(load, tmp_path):
    def check(function):
        source = f"extern int {function}(void); int f(void) {{ return {function}(); }}"
        command = ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "a.so"]
        subprocess.run(command, input=source, text=True, check=True)
        load("elf").check(tmp_path)

    check("statx")  # 2.28
    with pytest.raises(load("elf").GuestError, match=r"a\.so needs GLIBC_2\.30, which RHEL 8"):
        check("gettid")
    needs = ("GLIBC_2.4", "GLIBCXX_3.4.25", "GLIBCXX_3.4.26", "CXXABI_1.3.13", "GLIBC_ABI_DT_RELR")
    assert [load("elf")._is_too_new(need) for need in needs] == [False, False, True, True, True]


def test_a_folder_without_slurm_s_headers_is_refused_in_one_line(load, tmp_path):
    with pytest.raises(load("plugins").GuestError, match=r"has no slurm/slurm\.h"):
        load("plugins").release_of(tmp_path)
    (tmp_path / "slurm").mkdir()
    (tmp_path / "slurm/slurm_version.h").write_text("#define SLURM_VERSION_NUMBER 0x170207\n")
    assert load("plugins").release_of(tmp_path) == "23.02"


@pytest.mark.parametrize("unit", ["service/jobacct.service", "hub/jobacct-hub.service"])
def test_the_package_knows_today_s_units_for_unedited_ones(unit):
    """If this fails, add the new digest to the script, and keep the old ones."""
    lines = re.sub(r"(?m)^#.*\n", "", (CHECKOUT / "collector" / unit).read_text())
    assert hashlib.sha256(lines.encode()).hexdigest() in (PACKAGER / "files/maintain").read_text()


@pytest.fixture
def package(tmp_path, monkeypatch):
    """Plugins for two releases, and no compiler. Returns a function that sets what a stand-in for slurmd says."""
    for release, name in itertools.product(("24.11", "26.05"), (SPANK, GATHER, ENERGY)):
        (tmp_path / "prebuilt" / release).mkdir(parents=True, exist_ok=True)
        (tmp_path / "prebuilt" / release / name).write_text(f"{name} {release}")
    monkeypatch.setattr(copies, "PREBUILT", tmp_path / "prebuilt")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)

    def install_slurm(version):
        (tmp_path / "slurmd").write_text(f"#!/bin/sh\necho slurm-wlm {version}\n")
        (tmp_path / "slurmd").chmod(0o755)

    return install_slurm


def test_a_release_without_a_plugin_is_named_with_those_that_have_one(package, tmp_path, capfd):
    package("23.02.7")
    assert main(["spank-plugin", "--output", str(tmp_path / "a.so")]) == 125
    assert re.fullmatch(r".*Slurm 24\.11, 26\.05 and not for 23\.02.*install gcc.*\n", capfd.readouterr().err)
    assert not (tmp_path / "a.so").exists()


@pytest.mark.kernel
@pytest.mark.host
def test_root_s_copies_follow_jobacct_and_slurm_until_somebody_changes_them(package, tmp_path):
    spank, gather, energy = tmp_path / "a.so", tmp_path / "b" / GATHER, tmp_path / "b" / ENERGY
    package("24.11.5")
    assert (
        main(["spank-plugin", "--output", str(spank)]) == main(["gather-plugin", "--output", str(gather.parent)]) == 0
    )
    assert (gather.read_text(), copies.renew()) == (f"{GATHER} 24.11", [])
    (copies.PREBUILT / "24.11" / SPANK).write_text("newer")
    assert (copies.renew(), spank.read_text()) == ([f"renewed {spank}"], "newer")
    energy.write_text("the site's own")
    spank.unlink()
    package("25.05.0")
    (line,) = copies.renew()
    assert "not for 25.05" in line and gather.read_text() == f"{GATHER} 24.11"
    package("26.05.1")
    os.chown(slurmd := shutil.which("slurmd"), 65534, -1)
    assert "a user could change" in copies.renew()[0]
    os.chown(slurmd, 0, -1)
    assert copies.renew() == [f"renewed {gather}"]
    assert (gather.read_text(), energy.read_text(), spank.exists()) == (f"{GATHER} 26.05", "the site's own", False)
