"""What becomes of a job's processes as its step ends, in each way of measuring."""

import gzip
import os
import signal
import subprocess
import time

import pytest

from jobacct.collector.host import procfs
from tests.support.steps import wait_until

pytestmark = [pytest.mark.kernel, pytest.mark.host]

SAVES_SLOWLY = '(trap "sleep 1; touch $0; exit" TERM HUP; echo; sleep 100 & wait); true'


def defaults():
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)


def test_leftovers_that_work_finish_the_output(way):
    done, record = way.run([], ["bash", "-c", 'seq 300000 > >(sort -n | gzip > "$0")', out := way.new_file()])
    assert gzip.decompress(out.read_bytes()).split() == [b"%d" % number for number in range(1, 300001)]
    assert (done.returncode, record["state"], record["processes"]["killed"]) == (0, "COMPLETED", 0)


def test_an_idle_leftover_is_ended_and_named_without_the_grace_period(way):
    done, record = way.run(["-q", "--grace", "3600"], ["sh", "-c", "setsid sleep 3600 > /dev/null 2>&1 & echo $!"])
    assert (record["state"], record["processes"]["killed"]) == ("COMPLETED", 1)
    assert f"sleep[{int(done.stdout)}]" in done.stderr
    assert f"sleep[{int(done.stdout)}]" in record["quality"]["notes"][-1]
    assert not (left := procfs.status(int(done.stdout))) or left.ended


def test_a_leftover_that_never_rests_is_ended_after_the_grace_period(way):
    _, record = way.run(["--grace", "1"], ["sh", "-c", '"$0" burn 100000 & :', way.workload])
    assert (record["state"], record["processes"]["killed"]) == ("COMPLETED", 1)
    assert record["elapsed_s"] >= 1


def test_a_leftover_may_save_its_work_as_it_is_ended(way):
    way.run([], ["sh", "-c", f"({SAVES_SLOWLY}) & sleep 0.2", saved := way.new_file()])
    assert saved.exists()


@pytest.mark.parametrize("cause", ["time", "cancel", "signal", "signal to the group", "hang-up"])
def test_every_process_gets_the_grace_period(way, cause):
    job, saved = os.urandom(4).hex(), way.new_file()
    options = ["--job", job, *["--time", "1s"] * (cause == "time")]
    script = f"setsid sh -c '{SAVES_SLOWLY}' $0 & wait" if "group" in cause else SAVES_SLOWLY
    with way.started(options, ["sh", "-c", script, saved], preexec_fn=defaults) as process:
        if cause == "cancel":
            assert way.call("cancel", job).returncode == 0
        elif cause != "time":
            (os.killpg if "group" in cause else os.kill)(process.pid, 1 if cause == "hang-up" else 15)
        process.wait(60)
    assert saved.exists()
    assert process.record()["state"] == ("TIMEOUT" if cause == "time" else "CANCELLED")
    assert process.returncode == {"time": 124, "hang-up": -1}.get(cause, -15)


def test_what_outlasts_the_grace_period_is_killed_and_named(way):
    script = "(trap '' TERM; exec sleep 100) & wait"
    done, record = way.run(["--time", "0.3s", "--grace", "0.5"], ["sh", "-c", script])
    assert (done.returncode, record["processes"]["killed"], record["elapsed_s"] >= 0.8) == (124, 1, True)
    assert "sleep[" in done.stderr


def test_a_second_signal_cuts_the_wait_for_leftovers_short(way):
    script = "(trap '' TERM; echo; exec sleep 3600) & wait"
    with way.started(["--grace", "3600"], ["sh", "-c", script], stderr=subprocess.DEVNULL) as process:
        wait_until(lambda: process.terminate() or process.poll() is not None, pause_s=0.3)
    assert (process.returncode, process.record()["processes"]["killed"]) == (-signal.SIGTERM, 1)


@pytest.mark.parametrize("stop", [signal.SIGTSTP, signal.SIGSTOP])
def test_time_that_leftovers_spend_stopped_is_not_idleness(way, stop):
    """The leftover does nothing that shows from just before the stop until just after it."""
    script = "(sleep 0.2; /bin/echo; read line <&3; echo whole) &"
    with way.started([], ["sh", "-c", f"exec 3<&0; {script}"]) as process:
        time.sleep(0.12)
        os.killpg(process.pid, stop)
        assert os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT).si_code == os.CLD_STOPPED
        time.sleep(0.7)
        os.killpg(process.pid, signal.SIGCONT)
        time.sleep(0.05)
        os.write(process.stdin.fileno(), b"\n")
        assert process.stdout.readline() == b"whole\n"


def test_a_hang_up_that_the_job_survives_earns_an_idle_leftover_no_grace(way):
    script = "trap 'sleep 3600 & exit 0' HUP; echo; read line"
    with way.started(["--grace", "3600"], ["sh", "-c", script], preexec_fn=defaults) as process:
        process.send_signal(signal.SIGHUP)
        assert process.wait(60) == 0


def test_a_task_that_fails_is_shown_while_the_others_wait(way):
    script = "[ $JOBACCT_RANK = 0 ] || exit 3; echo; read line; :"
    with way.started(["-n", "2"], ["sh", "-c", script], stderr=subprocess.PIPE) as process, process.stderr:
        assert process.stderr.readline() == b"jobacct: task 1 has ended with exit code 3, and 1 still runs\n"
    assert (process.returncode, process.record()["state"]) == (3, "FAILED")


@pytest.mark.parametrize(("failure", "status"), [("exit 3", 3), ("kill -SEGV $$", -11)])
def test_kill_on_bad_exit(way, failure, status):
    script = f"[ $JOBACCT_RANK != 1 ] || {failure}; sleep 100"
    done, record = way.run(["-n", "3", "--kill-on-bad-exit"], ["sh", "-c", script])
    assert (done.returncode, record["state"]) == (status, "FAILED")
    assert "task 1 failed" in record["reason"]
    assert [task["exit"]["signal"] for task in record["tasks"]][::2] == [signal.SIGTERM] * 2


def test_a_name_and_tags_are_kept_and_select_the_job(way):
    way.run([], ["true"])
    _, record = way.run(["--name", "solve", "--tag", "solver=cg", "--tag", "mesh=a=b c"], ["sh", "-c", "kill -SEGV $$"])
    assert (record["name"], record["tags"]) == ("solve", {"solver": "cg", "mesh": "a=b c"})
    row = f"{record['job']}|solve|solver=cg,mesh=a=b c|FAILED\n"
    for wanted in (["--tag", "solver=cg"], ["--name", "solve", "-s", "FAILED"]):
        assert way.call("acct", "-XnP", "-o", "JobID,JobName,Tags,State", *wanted).stdout == row
    assert way.call("acct", "-n", "--tag", "solver=other").stdout == ""
    for command in ("report", "tree"):
        assert record["job"] in way.call(command, "last").stdout


@pytest.mark.parametrize("words", [["--tag", "plain"], ["--tag", "a b=c"], ["--tag=a=1", "--tag=a=2"], ["--name", ""]])
def test_a_bad_label_gets_one_line(way, words):
    done = way.call("run", *words, "--", "echo", "ran")
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (125, "", 1)
