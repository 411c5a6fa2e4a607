"""The service's protocol as docs/protocol.md has it, spoken by a launcher that is not Slurm's plugin."""

import contextlib
import re
import signal
from pathlib import Path

import pytest

from jobacct.bpf.registry import FOLDER
from jobacct.collector.core.record import Request
from tests.support.leaks import published
from tests.support.sensors import Powercap
from tests.support.service import MockStep, ended_job, leave, send
from tests.support.stepd import fields_of, packet_of
from tests.support.steps import near, wait_until
from tests.support.workloads import MIB, workload

pytestmark = [pytest.mark.kernel, pytest.mark.host]


def ask(daemon, event, step=None, *more):
    named = [("cgroup", step.user), ("cgroup_id", step.id)] if step else []
    reply = fields_of(send(daemon, packet_of([("version", 1), ("event", event), *named, *more])))
    assert (reply[0], reply[-1]) == (("version", "1"), ("end", ""))
    return reply


def sections(reply):
    found = [{}]
    for key, value in reply:
        found += [{}] * (key == "task")
        found[-1][key] = value
    return found


def test_a_reading_has_the_step_and_the_tasks_that_were_asked_for_in_documented_keys(top, daemon):
    daemon.start("--freq=600")
    step = MockStep(top, 1).fork(0, workload("spike", 30)).fork(1, workload("hold", 50)).start(daemon)
    step.reap(0)
    pids = [("pid", step.tasks[1]["pid"]), ("pid", 1), ("pid", step.tasks[0]["pid"])]
    wait_until(lambda: int(sections(ask(daemon, "read", step))[0]["memory.current_bytes"]) >= 49 * MIB)
    whole, holder, stranger, spiker = sections(reply := ask(daemon, "read", step, *pids))
    assert (whole["status"], whole["cgroup_id"], whole["complete"]) == ("ok", str(step.id), "1")
    assert (near(int(holder["memory.peak_bytes"]), 50 * MIB, 0.03), holder["processes.running"]) == (True, "1")
    assert (near(int(spiker["memory.peak_bytes"]), 30 * MIB, 0.03), spiker["processes.running"]) == (True, "0")
    assert stranger == {"task": "1", "complete": "0"}
    documented = re.findall(r"`([\w.]+)[`=]", (Path(__file__).parents[2] / "docs/protocol.md").read_text())
    assert {key for key, _ in reply} <= set(documented)
    alone, again = sections(ask(daemon, "read", step, ("only_tasks", 1), pids[2]))
    levels = [int(reading.pop("memory.current_bytes")) for reading in (spiker, again)]
    assert ("complete" in alone, again) == (False, spiker)
    assert max(levels) < MIB  # not equal: a CPU passes on its last few freed pages only at its next change
    step.end(daemon)


def test_an_old_reading_serves_only_who_allows_it(top, daemon):
    daemon.start("--freq=600")
    step = MockStep(top, 1).fork(0, workload("spike", 30))
    assert step.tell(daemon, "start")
    assert int(sections(ask(daemon, "read", step, ("max_age_ms", 600_000)))[0]["memory.peak_bytes"]) < 5 * MIB
    step.release().reap()
    assert near(int(sections(ask(daemon, "read", step))[0]["memory.peak_bytes"]), 30 * MIB, 0.03)
    step.end(daemon)


def test_refusals_name_their_cause(top, daemon):
    daemon.start("--energy=none")
    step = MockStep(top, 1)
    assert dict(fields_of(send(daemon, b"version=2\0event=node\0")))["error"] == "version"
    for event, more, error in [
        ("dance", [], "malformed"),
        ("read", [("pid", "-1")], "malformed"),
        ("read", [("pid", 1)] * 129, "malformed"),
        ("read", [], "unknown-step"),
    ]:
        reply = dict(ask(daemon, event, step, *more))
        assert (reply["status"], reply["error"], bool(reply["message"])) == ("error", error, True)
    assert ask(daemon, "node") == [("version", "1"), ("status", "ok"), ("end", "")]
    step.remove()


def test_the_node_s_energy_counts_from_each_start_of_the_service(daemon, tmp_path, monkeypatch):
    monkeypatch.setenv("JOBACCT_SYSFS", str(tmp_path))
    sensor = Powercap(tmp_path)
    for joules in 500, 30:
        daemon.start("--freq=600")
        sensor.use(joules)
        reply = dict(ask(daemon, "node"))
        assert near(int(reply["energy.node_mj"]), joules * 1000, 0.001)
        assert (int(reply["energy.node_watts"]) > 0, int(reply["energy.metered_ms"]) > 0) == (True, True)
        daemon.stop(signal.SIGKILL)


def test_a_job_s_energy_keeps_the_steps_that_ended_before_a_restart(top, daemon, tmp_path, monkeypatch):
    monkeypatch.setenv("JOBACCT_SYSFS", str(tmp_path))
    sensor = Powercap(tmp_path)
    daemon.start("--freq=600")
    extern = MockStep(top, 1, "extern").start(daemon)
    step = MockStep(top, 1).fork(0, workload("hold", 30)).start(daemon)
    sensor.use(500)
    step.end(daemon)
    later = MockStep(top, 1, "1").fork(0, workload("hold")).start(daemon)
    share_mj = 1000 * ended_job(daemon.state_dir, 1).steps["0"].record.energy.joules
    daemon.stop()
    daemon.start("--freq=600")
    job_mj = wait_until(lambda: dict(ask(daemon, "read", extern)).get("energy.job_mj"))
    assert int(job_mj) >= round(share_mj) > 0
    later.end(daemon)
    extern.end(daemon)


@pytest.mark.parametrize("restarted", [False, True])
def test_the_record_has_what_the_launcher_said_of_the_job(top, daemon, restarted):
    daemon.start()
    step = MockStep(top, 7, "0+1").fork(0, workload("hold"))
    said = {"name": "a b\x1b|c", "cluster": "x", "attempt": 2, "account": "physics", "array_job": "6", "array_task": 0}
    assert send(daemon, step.message("start") + packet_of([*said.items(), ("nodes", 3), ("unheard-of", 1)]))
    step.release()
    if restarted:
        daemon.stop()
        daemon.start()
    step.end(daemon)
    record = ended_job(daemon.state_dir, 7).steps["0+1"].parts[0].record
    assert {key: getattr(record, key) for key in said} == said
    assert (record.request, record.qos) == (Request(2, 500 * MIB, nodes=3), None)


def test_a_step_that_was_reached_late_has_no_zero_for_what_was_not_seen(top, daemon):
    daemon.start()
    step = MockStep(top, 1).fork(0, workload("hold"))
    with daemon.stopped():
        step.tell(daemon, "start", wait=False)
        step.release()
    wait_until(lambda: dict(ask(daemon, "read", step))["status"] == "ok")
    assert dict(ask(daemon, "read", step))["complete"] == "0"
    step.end(daemon)
    record = ended_job(daemon.state_dir, 1).total
    assert not record.quality.complete
    assert 0 not in (record.memory.peak_bytes, record.processes.count, record.processes.peak, record.io.read_bytes)


def test_none_of_an_array_s_tasks_that_came_and_went_unseen_reads_zero(top, daemon):
    daemon.start()
    steps = [MockStep(top, job).fork(0, workload("spike", 10)) for job in range(1, 21)]
    with daemon.stopped():
        for step in steps:
            step.tell(daemon, "start", wait=False)
            step.release().reap()
    for step in steps:
        step.remove() if step.tell(daemon, "end") else leave(step, daemon)
        record = ended_job(daemon.state_dir, step.job).total
        assert (record.state, record.quality.complete, record.cpu.total_s > 0) == ("COMPLETED", False, True)
        assert 0 not in (record.memory.peak_bytes, record.processes.count, record.processes.peak, record.io.read_bytes)


def test_an_idle_service_keeps_the_hooks_loaded(top, daemon):
    def of_each_descriptor(folder, read):
        for path in Path(f"/proc/{daemon.process.pid}/{folder}").iterdir():
            with contextlib.suppress(FileNotFoundError):
                yield read(path)

    def loaded():
        registries = [path for path in of_each_descriptor("fd", Path.readlink) if path.parent == Path(FOLDER)]
        entries = (entry for path in registries for entry in path.read_text().partition("\n")[0].split())
        return {entry for entry in entries if not entry.startswith("link:changes.")}

    daemon.start()
    assert "link_type" in "".join(of_each_descriptor("fdinfo", Path.read_text))
    assert (before := loaded())
    for job in 1, 2:
        MockStep(top, job).fork(0, ["/bin/true"]).start(daemon).end(daemon)
        assert ended_job(daemon.state_dir, job).total.quality.tracker == "bpf"
    assert loaded() == before
    links = {name: number for name, number in published().items() if name.startswith("link:changes.")}
    held = {f"link_id:\t{number}\n" for number in links.values()}
    wait_until(lambda: not any(one in info for info in of_each_descriptor("fdinfo", Path.read_text) for one in held))
