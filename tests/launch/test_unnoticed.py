"""The same commands, bare and under `run`: the job and its caller see only what docs/run-reference.md names."""

import contextlib
import ctypes
import fcntl
import os
import pty
import re
import resource
import signal
import subprocess
import termios
from pathlib import Path

import pytest

from jobacct.collector.host import procfs
from tests.support.steps import JOBACCT, wait_until
from tests.support.unprivileged import own_cgroup

pytestmark = [pytest.mark.kernel, pytest.mark.host]

LIBC = ctypes.CDLL(None)
NAMED_IN_THE_DOCS = re.compile(rb"^env JOBACCT_(JOB|STEP|RANK|NTASKS|RECORDER|TASK_\w+)=.*\n", re.MULTILINE)
CATCHABLE = sorted(signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP})
STOPPING = {signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU}


def outcome(way, words, prepare=lambda: None, entries=(), **popen):
    """The status and both outputs. The environment may have entries that no mapping could hold."""
    environment = [*(f"{name}={value}".encode() for name, value in way.variables.items()), *entries]

    def execute():
        way.become()
        prepare()
        lists = ((ctypes.c_char_p * (len(some) + 1))(*some) for some in (list(map(os.fsencode, words)), environment))
        LIBC.execve(os.fsencode(words[0]), *lists)

    popen = {"stdin": subprocess.DEVNULL, "cwd": way.folder, "close_fds": False} | popen
    done = subprocess.run(["false"], preexec_fn=execute, capture_output=True, timeout=120, **popen)
    return done.returncode, NAMED_IN_THE_DOCS.sub(b"", done.stdout), done.stderr


def assert_unnoticed(way, command, *more, before=(), **options):
    bare = outcome(way, [*before, *command], *more, **options)
    job = os.urandom(4).hex()
    assert outcome(way, [*before, way.jobacct, "run", "-q", "--job", job, "--", *command], *more, **options) == bare
    listed = way.call("acct", "-XnP", "-j", job, "-o", "JobID")
    assert (listed.stdout, listed.stderr) == (f"{job}\n", "")
    return bare


@pytest.mark.parametrize(
    "entries",
    [
        [b"B=2", b"A=1", b"A=twice", b"no equals sign", b"=nameless", b"EMPTY=", b"BYTES=\xff\xfe\n\x1b"],
        [b"LC_ALL=C", b"LANG=no_SUCH.locale", b"TZ=:/nonexistent", b"HOME=", b"TMPDIR=/nonexistent"],
        [b"LC_CTYPE=POSIX", b"COLUMNS=x", b"SLURM_JOB_ID=not a number"],
        [b"PYTHONPATH=lib", b"PYTHONSTARTUP=lib/enum.py"],
        [b"PYTHONHOME=/nonexistent", b"PYTHONIOENCODING=bad", b"PYTHONINSPECT=1", b"PYTHONVERBOSE=1"],
        [b"PYTHONWARNINGS=error", b"PYTHONMALLOC=bad", b"PYTHONHASHSEED=bad", b"PYTHONOPTIMIZE=2"],
        [b"LD_PRELOAD=/nonexistent.so", b"LD_LIBRARY_PATH=lib", b"LD_DEBUG=libs", b"MALLOC_PERTURB_=1"],
        [b"_JOBACCT_0=forged", b"_JOBACCT_CALLER=blocked=1", b"_JOBACCT_PYTHONPATH=lib"],
        [b"V%d=%b" % (number, b"x" * 100_000) for number in range(12)],
    ],
    ids=["odd", "locale", "ctype", "modules", "python", "more python", "loader", "ours", "large"],
)
def test_environments(way, entries):
    (lib := way.folder / "lib").mkdir(exist_ok=True)
    for name in ("enum.py", "json.py", "sitecustomize.py", "libc.so.6", "libm.so.6"):
        (lib / name).write_text("broken(")
    assert b"env " + entries[-1] in assert_unnoticed(way, [way.probe, "", "a b", "--mem"], entries=entries)[1]


@pytest.mark.parametrize(
    "ulimit",
    [
        "-s 1000000 -v 2000000",
        "-s 128",
        "-s unlimited",
        "-v 100000",
        "-d 50000",
        "-S -v 20000",
        "-n 48",
        "-S -n 8",
        "-S -f 0",
        "-S -t 1",
        "-S -u 1",
        "-l 0 -c 0 -i 0 -q 0",
    ],
)
def test_limits(way, ulimit):
    assert_unnoticed(way, [way.probe], before=["/bin/bash", "-c", f'ulimit {ulimit} && exec "$@"', "bash"])


@pytest.mark.parametrize("ulimit", ["-v 20000", "-d 2000", "-n 8", "-s 32", "-u 1", "-u 3", "-f 0"])
def test_under_a_limit_that_leaves_no_room_the_command_still_runs(way, ulimit):
    before = ["/bin/bash", "-c", f'ulimit {ulimit} && exec "$@"', "bash"]
    status, seen, said = outcome(way, [*before, way.jobacct, "run", "-q", "--", way.probe])
    assert (status, seen) == outcome(way, [*before, way.probe])[:2]
    assert not said or (said.startswith(b"jobacct: ") and b"Traceback" not in said)


@pytest.mark.parametrize("mask", [0, 0o077, 0o277, 0o777])
def test_umasks(way, mask):
    assert b"umask %o\n" % mask in assert_unnoticed(way, [way.probe], lambda: os.umask(mask))[1]


@pytest.mark.parametrize("how", ["blocked", "ignored", "default"])
def test_the_state_of_signals(way, how):
    def prepare():
        for number in CATCHABLE:
            signal.signal(number, signal.SIG_IGN if how == "ignored" else signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, CATCHABLE if how == "blocked" else ())

    assert (b"ignored 17\n" in assert_unnoticed(way, [way.probe], prepare)[1]) == (how == "ignored")


@pytest.mark.parametrize("redirections", ["<&-", "2>&-", "<&- 2>&-", "</", "3</ 7>>/dev/null 1000<>/dev/zero", "0>&1"])
def test_descriptors(way, redirections):
    assert_unnoticed(way, [way.probe], before=["/bin/bash", "-c", f'exec "$@" {redirections}', "bash"])


def test_a_folder_that_has_gone_and_a_lower_priority(way):
    def prepare():
        os.mkdir(folder := way.new_file())
        os.chdir(folder)
        os.rmdir(folder)
        os.nice(3)

    assert b"folder gone" in assert_unnoticed(way, [way.probe], prepare)[1]


def test_a_script_with_no_first_line_is_run_as_a_shell_would(way):
    (script := way.new_file()).write_text("echo $1")
    script.chmod(0o755)
    assert assert_unnoticed(way, [str(script), "hello"], before=["/usr/bin/env"])[1] == b"hello\n"


@pytest.mark.parametrize("flags", ["--user", "-r --net --uts --ipc", "-r --cgroup", "-r -pf --mount-proc", "-r -pf"])
def test_namespaces(way, flags):
    words = ["/usr/bin/unshare", *flags.split()]
    words = ["/usr/bin/env", f"JOBACCT_STATE_DIR={way.new_file()}", *words] if way.name != "served" else words
    bare, wrapped = (outcome(way, [*words, *more, way.probe]) for more in ([], [way.jobacct, "run", "-q", "--"]))
    assert (bare[0], bare[:2]) == (0, wrapped[:2]), wrapped[2]
    assert b"Traceback" not in wrapped[2]


@pytest.mark.parametrize(
    "script", ["exit 0", "exit 130", *(f"kill -{number} $$" for number in (2, 3, 9, 11, 13, 15, 37))]
)
def test_the_caller_sees_the_jobs_death(way, script):
    def prepare():
        for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGPIPE):
            signal.signal(number, signal.SIG_DFL)

    status = assert_unnoticed(way, ["/bin/sh", "-c", script], prepare)[0]
    assert status == int(script.split()[1])


def test_jobacct_leaves_no_core_file_of_its_own(way):
    limit = resource.RLIMIT_CORE, (resource.RLIM_INFINITY,) * 2
    words = [way.jobacct, "run", "-q", "sh", "-c", "ulimit -c 0; kill -ABRT $$"]
    process = subprocess.Popen(words, preexec_fn=lambda: resource.setrlimit(*limit), **way.popen)
    assert os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT).si_code == os.CLD_KILLED
    assert process.wait() == -signal.SIGABRT


def defaults():
    for number in CATCHABLE:
        signal.signal(number, signal.SIG_DFL)


def heard(process, count):
    """That many lines, and then all that come before a last signal, which jobacct passes on in its turn."""
    lines = [process.stdout.readline() for _ in range(count)]
    process.send_signal(signal.SIGRTMAX)
    lines += iter(process.stdout.readline, b"%d 0\n" % signal.SIGRTMAX)
    return sorted(tuple(map(int, line.split())) for line in lines)


@pytest.mark.parametrize("target", ["process", "group", "group that the job has left", "cgroup"])
def test_every_signal_arrives_once(way, target):
    def send(number):
        if target == "cgroup":  # as Slurm and systemd do
            for pid in [pid for file in Path(home).rglob("cgroup.procs") for pid in file.read_text().split()]:
                os.kill(int(pid), number)
        else:
            (os.kill if target == "process" else os.killpg)(process.pid, number)

    def prepare():
        (home / "cgroup.procs").write_text("0")
        way.become()
        defaults()

    job = [way.probe, "signals", *["own"] * target.endswith("left")]
    unchanged = dict.fromkeys(("user", "group", "extra_groups"))
    with own_cgroup() as home, way.started([], job, preexec_fn=prepare, **unchanged) as process:
        for numbers in (set(CATCHABLE) - STOPPING - {signal.SIGRTMAX}, STOPPING):  # SIGCONT cancels the latter
            for number in numbers:
                send(number)
            assert heard(process, len(numbers)) == [(number, 0) for number in sorted(numbers)]
    assert (process.returncode, process.record()["state"]) == (0, "COMPLETED")


def test_real_time_signals_keep_their_number_and_their_value(way):
    number = signal.SIGRTMIN + 3
    with way.started([], [way.probe, "signals"]) as process:
        for value in range(1, 21):
            LIBC.sigqueue(process.pid, number, ctypes.c_long(value))
            os.killpg(process.pid, number + 1)
        assert heard(process, 40) == [(number, value) for value in range(1, 21)] + [(number + 1, 0)] * 20


def test_an_ending_signal_wakes_a_stopped_job(way):
    with way.started([], ["sh", "-c", "echo $$; kill -STOP $$; sleep 100"], ready=0, preexec_fn=defaults) as process:
        pid = int(process.stdout.readline())
        wait_until(lambda: procfs.status(pid).state == "T")
        process.terminate()
        assert process.wait(60) == -signal.SIGTERM


def test_a_signal_that_the_caller_ignores_ends_nothing(way):
    ignore = {"preexec_fn": lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN)}
    with way.started([], [way.probe, "signals"], **ignore) as process:
        process.send_signal(signal.SIGHUP)
        assert heard(process, 1) == [(signal.SIGHUP, 0)]
    assert process.returncode == 0


@contextlib.contextmanager
def on_a_terminal(way, words):
    """A function that types some keys, and waits for a text."""
    ours, theirs = pty.openpty()
    screen = bytearray()

    def prepare():
        defaults()
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)

    def converse(keys, awaited):
        del screen[:]
        os.write(ours, keys)
        os.set_blocking(ours, False)

        def shown():
            with contextlib.suppress(BlockingIOError):
                screen.extend(os.read(ours, 1 << 16))
            return awaited in screen

        wait_until(shown, awaited, 60)
        return bytes(screen)

    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    with subprocess.Popen(words, start_new_session=True, preexec_fn=prepare, **streams, **way.popen) as process:
        try:
            yield process, converse
        finally:
            os.close(ours)
            os.close(theirs)
            process.kill()


def test_the_job_has_the_terminal(way):
    screens = []
    for wrapper in ([], [way.jobacct, "run", "-q"]):
        with on_a_terminal(way, [*wrapper, way.probe]) as (_, converse):
            screens.append(NAMED_IN_THE_DOCS.sub(b"", converse(b"", b"folder")).partition(b"folder")[0])
    assert screens[0] == screens[1]
    assert b"foreground 1" in screens[0]


def test_ctrl_c_ends_a_shells_loop(way):
    loop = f"for i in 1 2 3; do {way.jobacct} run -q -- sh -c 'echo round; exec sleep 100'; done"
    with on_a_terminal(way, ["bash", "-c", loop]) as (shell, converse):
        converse(b"", b"round")
        converse(b"\x03", b"^C")
        assert shell.wait(60) == -signal.SIGINT


def test_ctrl_z_and_fg(way):
    job = f"{way.jobacct} run -q -- sh -c 'echo $((6 * 7)); read line; echo got $line; exit 5'\n"
    with on_a_terminal(way, ["bash", "--norc", "-i"]) as (_, converse):
        converse(job.encode(), b"42\r\n")
        converse(b"\x1a", b"Stopped")
        converse(b"fg; echo status $?\n", b"exit 5'")
        assert b"got this" in converse(b"this\n", b"status 5")


def test_a_pipe_sees_the_job_close_it(way):
    with way.started([], ["sh", "-c", "echo; exec >&-; read line"]) as process:
        assert process.stdout.read() == b""
        assert process.poll() is None


def test_as_a_containers_first_process_it_reaps_orphans():
    script = """(sleep 0.1 & echo $! > /tmp/orphan); until [ ! -e /proc/$(cat /tmp/orphan) ]; do sleep 0.05; done
                kill -TERM $$"""
    inside = ["sh", "-c", 'mount -t tmpfs none /tmp && exec "$@"', "sh", *JOBACCT, "run", "-q", "--time", "60s"]
    words = ["unshare", "-pf", "--mount-proc", *inside, "--no-history", "sh", "-c", script]
    assert subprocess.run(words, env=os.environ | {"JOBACCT_CONFIG": "/dev/null"}).returncode == 128 + signal.SIGTERM


def test_another_users_job_can_reopen_its_pipes_but_not_their_other_ends():
    script = (
        "cat /dev/stdin > /dev/stdout; (: < /dev/stdout) 2> /dev/null || (: > /dev/stdin) 2> /dev/null || echo closed"
    )
    words = [*JOBACCT, "run", "-q", "--user", "nobody", "sh", "-c", script]
    assert subprocess.run(words, input=b"in\n", stdout=subprocess.PIPE, cwd="/").stdout == b"in\nclosed\n"
