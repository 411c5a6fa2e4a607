import json
import os
import pty
import resource
import signal
import subprocess
from pathlib import Path
from unittest import mock

import pytest

from tests.support.steps import JOBACCT, jobacct, run_cli, started, wait_until
from tests.support.unprivileged import NOBODY, as_nobody
from tests.support.workloads import workload

pytestmark = [pytest.mark.kernel, pytest.mark.host]


def test_a_real_build(tmp_path):
    for number in range(4):
        (tmp_path / f"part{number}.c").write_text(f"#include <stdio.h>\nint part{number}(void) {{ return puts(0); }}\n")
    (tmp_path / "Makefile").write_text("all: part0.o part1.o part2.o part3.o\n")
    done, record, tree = run_cli([], ["make", "-j2"], cwd=tmp_path)
    assert (done.returncode, record["state"], record["quality"]["tracker"]) == (0, "COMPLETED", "bpf")
    assert {command["comm"]: command["count"] for command in record["commands"]} == {
        "make": 1,
        "cc": 4,
        "cc1": 4,
        "as": 4,
    }
    by_id = {process["id"]: process for process in tree}
    assert {by_id[process["parent"]]["comm"] for process in tree if process["comm"] == "cc1"} == {"cc"}
    for word in ("COMPLETED", "cpu", "peak", "wrote", "processes  13", "cc1"):
        assert word in done.stderr


def test_the_job_has_the_pipes_descriptors_and_environment_that_we_were_given():
    environment = {"PATH": os.environ["PATH"], "ODD.NAME": "a\nb", "JOBACCT_STATE_DIR": os.environ["JOBACCT_STATE_DIR"]}
    done = jobacct("run", "-q", "--job", "7", "--", "env", "-0", env=environment)
    ours = {"JOBACCT_JOB": "7", "JOBACCT_STEP": "0", "JOBACCT_RANK": "0", "JOBACCT_NTASKS": "1"}
    ours["JOBACCT_RECORDER"] = mock.ANY
    assert dict(item.split("=", 1) for item in done.stdout.split("\0")[:-1]) == environment | ours
    with open(os.devnull) as extra:
        script = "tr a-z A-Z; ls /proc/$$/fd; grep -E 'Sig(Blk|Ign)' /proc/self/status; echo err >&2"
        through = jobacct("run", "-q", "--", "sh", "-c", script, input="in\n", pass_fds=[extra.fileno()])
        direct = subprocess.run(
            ["sh", "-c", script], input="in\n", pass_fds=[extra.fileno()], capture_output=True, text=True
        )
    assert (through.stdout, through.stderr) == (direct.stdout, direct.stderr)


@pytest.mark.parametrize(
    ("options", "script", "status", "state"),
    [
        ([], "exit 3", 3, "FAILED"),
        ([], "kill -USR1 $$", -10, "CANCELLED"),
        ([], "kill -SEGV $$", -11, "FAILED"),
        (["--time", "0.2s"], "sleep 100", 124, "TIMEOUT"),
        (["--mem", "50M"], f"exec {' '.join(workload('hog', 300))}", -9, "OUT_OF_MEMORY"),
        (["-n", "3"], "exit $JOBACCT_RANK", 2, "FAILED"),
    ],
)
def test_exit_status(options, script, status, state):
    done, record, _ = run_cli(options, ["sh", "-c", script])
    assert (done.returncode, record["state"]) == (status, state)


@pytest.mark.parametrize(
    ("words", "status", "cause"),
    [
        (["--mem", "4X", "--", "MARK"], 125, "'4X' is not a size"),
        (["--user", "no-such-user", "--", "MARK"], 125, "no user"),
        (["--json", "/no/such/folder/out", "--", "MARK"], 125, "cannot write"),
        (["--json", "a", "--tree", "./a", "--", "MARK"], 125, "two outputs"),
        (["--job", "../x", "--", "MARK"], 125, "not a job id"),
        (["-n", "0", "--", "MARK"], 125, "--ntasks"),
        (["--vsize-factor", "200", "--", "MARK"], 125, "--mem"),
        (["--no-such-option", "--", "MARK"], 125, "--no-such-option"),
        ([], 125, "no command"),
        (["--", "no-such-command"], 127, "not found"),
        (["--", ""], 127, "not found"),
        (["--", "/etc/passwd"], 126, "Permission denied"),
    ],
)
def test_bad_input_gets_one_line(words, status, cause, tmp_path):
    words = [part for word in words for part in (["touch", "ran"] if word == "MARK" else [word])]
    done = jobacct("run", *words, cwd=tmp_path)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (status, "", 1)
    assert cause in done.stderr
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("options", [["--tracker", "bpf"], ["--user", "root"]])
def test_missing_privilege_gets_one_line(options):
    done = subprocess.run([*as_nobody(), "run", *options, "--", "echo", "ran"], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (125, "", 1)
    assert "root" in done.stderr


def test_user():
    done, record, _ = run_cli(["--user", "nobody"], ["sh", "-c", "id -u; id -G; echo $USER"], cwd="/")
    assert done.stdout.split() == [str(NOBODY.pw_uid), str(NOBODY.pw_gid), "nobody"]
    assert (record["user"], record["uid"]) == ("nobody", NOBODY.pw_uid)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1])
def test_a_signal_reaches_the_job_and_the_record_is_written(number, tmp_path):
    command = [*JOBACCT, "run", "-q", "--json", tmp_path / "out", "--", *workload("hold")]
    with started(command, preexec_fn=lambda: signal.signal(number, signal.SIG_DFL)) as process:
        process.send_signal(number)
        assert process.wait(60) == -number
    record = json.loads((tmp_path / "out").read_text())
    assert (record["state"], record["exit"]["signal"]) == ("CANCELLED", number)


def test_an_interactive_program_has_the_terminal_and_gets_ctrl_c_once(tmp_path):
    script = """trap 'echo interrupted' INT; printf 'name? '; read name < /dev/tty; echo "hello $name"
                while ! read line; do :; done; sleep 0.3; echo bye"""
    pid, terminal = pty.fork()
    if pid == 0:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        os.execv(JOBACCT[0], [*JOBACCT, "run", "--json", str(tmp_path / "out"), "--", "sh", "-c", script])
    screen = bytearray()

    def expect(text):
        wait_until(lambda: text in screen or screen.extend(os.read(terminal, 4096)), text)

    for awaited, typed in (b"name? ", b"ann\n"), (b"hello ann", b"\x03"), (b"interrupted", b"\n"), (b"COMPLETED", b""):
        expect(awaited)
        os.write(terminal, typed)
    assert os.waitpid(pid, 0)[1] == 0
    os.close(terminal)
    assert screen.count(b"interrupted\r\n") == 1


def test_a_jobs_names_cannot_drive_the_terminal(tmp_path):
    (hostile := tmp_path / os.fsdecode(b"\x1b[2J\n\xff")).symlink_to("/bin/true")
    done, record, tree = run_cli([], ["sh", "-c", '"$0"; "$0"; :', hostile])
    assert "\x1b" not in done.stderr
    assert r"\x1b[2J\n\xff" in done.stderr
    assert tree[0]["comm"] == hostile.name or tree[1]["comm"] == hostile.name
    assert record["command"][-1] == str(hostile)


def test_an_output_that_fails_late_hides_nothing():
    done = jobacct("run", "-q", "--json", "/dev/full", "--", "true")
    assert done.returncode == 125
    assert "COMPLETED" in done.stderr
    assert "No space left" in done.stderr


def test_steps_of_a_job_are_numbered_and_run_at_once(tmp_path):
    hold = [*JOBACCT, "run", "-q", "--job", "many", "--", *workload("hold")]
    with started(hold), started(hold):
        assert jobacct("stat", "many", "-nP", "-o", "JobID").stdout.split() == ["many.0", "many.1"]
        clash = jobacct("run", "--job", "many", "--step", "1", "--", "true")
        assert (clash.returncode, "already running" in clash.stderr) == (125, True)
    assert run_cli(["--job", "many"], ["true"])[1]["step"] == "2"


def test_a_refused_launch_uses_up_no_step_number():
    assert jobacct("run", "--job", "again", "--vsize-factor", "200", "true").returncode == 125
    assert run_cli(["--job", "again"], ["true"])[1]["step"] == "0"


def test_a_refusal_stays_out_of_the_jobs_output_when_stderr_is_closed():
    done = jobacct("run", "--mem", "x", "true", preexec_fn=lambda: os.close(2))
    assert (done.returncode, done.stdout) == (125, "")


def test_a_packed_record_and_json_merge_alike(tmp_path):
    done = jobacct("run", "--pack", "packed", "--json", "plain", "-n", "2", "--", *workload("spike", 20), cwd=tmp_path)
    assert done.returncode == 0
    assert (tmp_path / "packed").stat().st_size == 1029
    assert jobacct("merge", "plain", "--pack", "again", cwd=tmp_path).returncode == 0
    assert (tmp_path / "again").read_bytes() == (tmp_path / "packed").read_bytes()


def test_doctor_agrees_with_a_run():
    findings = {finding["topic"]: finding for finding in json.loads(jobacct("doctor", "--json").stdout)}
    record = run_cli([], ["true"])[1]
    assert "chosen" in findings[f"tracker {record['quality']['tracker']}"]["detail"]
    assert findings["memory peak"]["detail"].startswith(record["quality"]["sources"]["memory.peak_bytes"])
    assert findings["file i/o"]["ok"] == (record["quality"]["sources"]["io.read_bytes"] == "exact")
    assert findings["network"]["ok"] == (record["network"]["sent_bytes"] is not None)
    assert findings["memory controller"]["ok"] == (record["memory"]["charged_peak_bytes"] is not None)
    assert all(finding["fix"] for finding in findings.values() if not finding["ok"])


def test_ctrl_z_suspends_what_the_terminal_does_not_reach(tmp_path):
    job = ["sh", "-c", 'setsid "$0" hog 0 & exec "$0" hold', workload()[0]]
    with started([*JOBACCT, "run", "-q", "--json", tmp_path / "out", "--", *job], process_group=0) as process:
        (folder,) = (record["container"]["path"] for record in json.loads(jobacct("stat", "--json").stdout))
        os.killpg(process.pid, signal.SIGTSTP)
        assert os.waitid(os.P_PID, process.pid, os.WSTOPPED).si_status == signal.SIGTSTP
        assert "frozen 1" in Path(folder, "cgroup.events").read_text()
        os.killpg(process.pid, signal.SIGCONT)
    record = json.loads((tmp_path / "out").read_text())
    assert (record["state"], record["suspended_s"] > 0) == ("COMPLETED", True)


@pytest.mark.parametrize("read_at_last", [True, False])
def test_an_unread_tree_holds_up_neither_the_step_nor_its_record(read_at_last, tmp_path):
    script = f'"$0" brief 1000; echo > {tmp_path}/busy; exec "$0" hold > /dev/null'
    words = ["run", "-q", "--job", "j", "--tree", "-", "--json", tmp_path / "out", "sh", "-c", script, workload()[0]]
    with started([*JOBACCT, *words], 0, preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL)) as process:
        wait_until((tmp_path / "busy").exists)
        assert jobacct("cancel", "j").returncode == 0
        wait_until((tmp_path / "out").exists)
        if read_at_last:
            assert len(process.stdout.readlines()) == 1002
        else:
            process.send_signal(signal.SIGHUP)
        assert process.wait(60) == -(signal.SIGTERM if read_at_last else signal.SIGHUP)


def test_many_tasks_under_a_low_descriptor_limit_which_they_keep():
    def lower():
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))

    assert jobacct("run", "-q", "-n", "100", "sh", "-c", "ulimit -n", preexec_fn=lower).stdout.split() == ["64"] * 100


def test_a_profile_that_fails_is_reported_under_quiet(tmp_path):
    limited = ["sh", "-c", 'ulimit -f 1; exec "$@"', "sh", *JOBACCT]
    words = ["run", "-q", "--no-history", "--freq", "0.01", "--profile", tmp_path / "p.jsonl", "sleep", "0.3"]
    # The environment must fit under the limit too, and Python would leave byte code that the limit had cut short.
    small = {name: os.environ[name] for name in ("JOBACCT_STATE_DIR", "JOBACCT_CONFIG")}
    small |= {"PATH": "/usr/bin:/bin", "PYTHONDONTWRITEBYTECODE": "1"}
    done = subprocess.run([*limited, *words], capture_output=True, text=True, env=small)
    assert (done.returncode, "p.jsonl" in done.stderr) == (125, True)
