"""Which tracker a host and a user get, and what they are told."""

import json
import shlex
import subprocess

import pytest

from jobacct.bpf import bcc_loader
from jobacct.bpf.libbpf import BpfError
from tests.support.guest import in_guest
from tests.support.steps import JOBACCT, near, run_here
from tests.support.trackers import NOT_POLLED
from tests.support.unprivileged import NOBODY, as_nobody, for_nobody, own_cgroup
from tests.support.workloads import MIB, WORKLOAD

on_host = pytest.mark.host
pytestmark = pytest.mark.kernel


def run(command):
    return subprocess.run(
        list(map(str, command)), stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=280
    )


def record_of(command):
    done = run(command)
    assert done.stdout, done.stderr
    return json.loads(done.stdout)


@on_host
def test_without_btf_or_headers_it_is_netlink_and_says_why(monkeypatch, tmp_path):
    monkeypatch.setattr("jobacct.bpf.kernel_types.PATH", str(tmp_path / "none"))
    monkeypatch.setattr(bcc_loader, "_BUILT_IN_HEADERS", str(tmp_path / "none"))
    monkeypatch.setenv("BCC_KERNEL_SOURCE", str(tmp_path / "none"))
    quality = run_here(["true"])[0].quality
    assert quality.tracker == "netlink"
    assert "no BTF" in quality.tracker_reason
    assert "headers are missing" in quality.tracker_reason


@on_host
def test_pypis_bcc_is_not_taken_for_the_real_one(monkeypatch, tmp_path):
    (tmp_path / "bcc.py").write_text("")
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\nshift\nPYTHONPATH={tmp_path} exec /usr/bin/python3 "$@"\n')
    python.chmod(0o755)
    monkeypatch.setattr(bcc_loader, "_PYTHONS", (str(python),))
    monkeypatch.setenv("BCC_KERNEL_SOURCE", str(tmp_path))
    with pytest.raises(BpfError, match="install python3-bpfcc"):
        bcc_loader.BccLoader().load()


@on_host
@pytest.mark.parametrize(
    ("unshare", "cause"), [("--pid --fork --mount-proc", "initial pid namespace"), ("--net", "network namespace")]
)
def test_netlink_refuses_outside_the_initial_namespaces(unshare, cause):
    done = run(["unshare", *unshare.split(), *JOBACCT, "run", "--tracker", "netlink", "--", "true"])
    assert (done.returncode, done.stderr.count("\n")) == (125, 1)
    assert cause in done.stderr


@on_host
@pytest.mark.parametrize("options", ["--tracker bpf", "--tracker bcc", "--tracker netlink", "--cpus 1", "--pids 5"])
def test_missing_privilege_is_one_line(options):
    done = run([*as_nobody(), "run", *options.split(), "--", "echo", "it ran"])
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (125, "", 1)
    assert options.split()[0] in done.stderr


@on_host
def test_a_user_with_no_cgroup_gets_an_honest_record():
    program = for_nobody(WORKLOAD)
    record = record_of([*as_nobody(), "run", "--json", "-", "sh", "-c", f"{program} spike 100; {program} burn 300"])
    assert (record["state"], record["uid"], record["quality"]["tracker"]) == ("COMPLETED", NOBODY.pw_uid, "proc")
    assert record["cpu"]["total_s"] >= 0.3
    assert near(record["memory"]["peak_bytes"], 100 * MIB, 0.03)
    assert {key for key, source in record["quality"]["sources"].items() if source != "sampled"} <= NOT_POLLED
    assert not record["quality"]["complete"]


@on_host
def test_a_user_with_no_cgroup_can_still_set_a_memory_limit():
    record = record_of([*as_nobody(), "run", "--json", "-", "--mem", "50M", for_nobody(WORKLOAD), "hog", 100])
    assert (record["state"], record["oom"]["enforced_by"]) == ("OUT_OF_MEMORY", "collector")


def check_delegated(start, with_memory):
    program = for_nobody(WORKLOAD)
    limit, script = ["--mem", "64M"] * with_memory, f"{program} daemon 500" + f"; exec {program} hog 200" * with_memory
    record = record_of(start(["run", "--json", "-", "--no-history", *limit, "sh", "-c", script]))
    assert (record["quality"]["tracker"], record["quality"]["sources"]["cpu.total_s"]) == ("proc", "exact")
    assert record["cpu"]["total_s"] >= 0.5  # though no poll saw the daemon, and nobody waited for it
    if with_memory:
        assert (record["oom"]["enforced_by"], record["oom"]["victims"][0]["comm"]) == ("kernel", "workload")
        assert near(record["memory"]["charged_peak_bytes"], 64 * MIB, 0.02)
    return record


def test_a_delegated_cgroup_gives_a_user_exact_totals():
    with own_cgroup(delegated=True) as cgroup:
        record = check_delegated(lambda words: [*as_nobody(cgroup), *words], with_memory=in_guest())
        assert record["container"]["path"].startswith(f"{cgroup}/")
        assert not [path for path in cgroup.iterdir() if path.is_dir()]


@pytest.mark.systemd
def test_a_systemd_user_session_gives_a_user_exact_totals():
    uid = NOBODY.pw_uid
    session = [f"XDG_RUNTIME_DIR=/run/user/{uid}"]
    # The guest has no login manager, whose PAM module would set this.
    script = f"""
        mkdir -p /run/systemd/system/user@{uid}.service.d
        printf '[Service]\\nEnvironment={session[0]}\\nPAMName=\\n' > /run/systemd/system/user@{uid}.service.d/test.conf
        systemctl daemon-reload && systemctl start user@{uid}.service"""
    assert (started := run(["sh", "-ec", script])).returncode == 0, started.stderr
    try:

        def in_session(words):
            command = as_nobody()
            at = command.index("env")
            unit = [
                "systemd-run",
                "--user",
                "--pipe",
                "--wait",
                "--quiet",
                "-p",
                "Delegate=yes",
                "-p",
                "OOMPolicy=continue",
            ]
            return [*command[:at], "env", *session, *unit, "sh", "-c", "exec " + shlex.join([*command[at:], *words])]

        record = check_delegated(in_session, with_memory=True)
        assert f"/user@{uid}.service/" in record["container"]["path"]
    finally:
        run(["systemctl", "stop", f"user@{uid}.service"])
