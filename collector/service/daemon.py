"""The service's loop. It only routes events: whatever can wait on a job, a disk or a network has another thread."""

import contextlib
import logging
import os
import resource
import selectors
import signal
import socket
import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from queue import SimpleQueue

from jobacct.cgroup.group import Cgroup
from jobacct.collector.config import Settings
from jobacct.collector.core.errors import InputError, JobacctError, UnavailableError, describe_fault
from jobacct.collector.core.record import StepRecord
from jobacct.collector.energy.catalog import choose
from jobacct.collector.energy.meter import EnergyMeter
from jobacct.collector.history.sender import Outbox, debt_of
from jobacct.collector.service import messages
from jobacct.collector.service import recovery as gaps
from jobacct.collector.service.chore import Chore
from jobacct.collector.service.comment import Commenter
from jobacct.collector.service.inotify import CHILDREN, Inotify
from jobacct.collector.service.slurm_cgroups import Site, SlurmCgroups
from jobacct.collector.service.slurm_step import Context, NodeJob, SlurmStep

_COUNTER_S = 30.0
_RESCAN_S = 1.0
_RESEND_S = 10.0
_LAST_SAMPLES_S = 20.0
_MOST_FAULTS_LOGGED = 20  # in a minute
_DESCRIPTORS_WANTED = 524288
_DESCRIPTORS_A_STEP = 24  # and one a task
_DESCRIPTORS_SPARE = 256  # for readings, the history, the plugin's calls and scrapes
_STOPS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)

log = logging.getLogger(__name__)


def _raise_descriptor_limit() -> None:
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    for limit in (hard, max(hard, _DESCRIPTORS_WANTED)):
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))


class Service:
    def __init__(self, settings: Settings, slice_folder: str, node: str | None) -> None:
        if settings.freq.energy is None and (source := choose(settings)) and source.quick:
            # A counter loses nothing between samples, and each sample reads every step's CPU time.
            settings.freq = settings.freq._replace(energy=max(settings.freq.task or _COUNTER_S, 1))
        self.settings = settings
        self.steps: dict[int, SlurmStep] = {}  # by cgroup id. Only the loop changes these two
        self.jobs: dict[str, NodeJob] = {}  # by folder
        self.ended: Counter[str] = Counter()  # by state
        self.counts: Counter[str] = Counter()
        self.meter = EnergyMeter(settings)
        self.outbox = Outbox(settings) if settings.spool else None
        self._mailbox = messages.Mailbox()
        self._inotify = Inotify()
        self.tree = SlurmCgroups(self._inotify, slice_folder, node, self._follow, self._changed, self._gone)
        self._context = Context(settings, self._mailbox, self._began, self._ended, self._fault)
        self._legacies = gaps.legacies()
        self._starting = True
        self._fault_times: deque[float] = deque(maxlen=_MOST_FAULTS_LOGGED)
        self._selector = selectors.DefaultSelector()
        self._posted: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._bell = os.eventfd(0, os.EFD_CLOEXEC)
        self._stopping = False
        self._spool_problem: str | None = None
        self._clerk = Chore("left", self._record_unattended)
        self._sender = Chore("spool", self._send)
        self._commenter = Commenter(settings) if settings.admin_comment else None

    def run(self, ready: Callable[[], None]) -> None:
        """Until a signal. Running steps are then left as a crash would leave them, for the next service to take up."""
        _raise_descriptor_limit()
        wakeups, writer = socket.socketpair()
        writer.setblocking(False)
        signal.set_wakeup_fd(writer.fileno())
        for number in _STOPS:
            signal.signal(number, lambda *_: setattr(self, "_stopping", True))
        self._listen(wakeups.fileno(), lambda: wakeups.recv(64))
        self._listen(self._mailbox.socket.fileno(), self._accept)
        self._listen(self._inotify.fd, self._inotify.dispatch)
        self._listen(self._bell, self._run_posted)
        self._inotify.watch(self._mailbox.left_folder, CHILDREN, self._clerk.wake)
        self.meter.start()
        self.tree.rescan()
        self._starting = False
        self._clerk.wake()
        self._sender.wake()
        if self.settings.freq.task:
            threading.Thread(target=self._tick, name="jobacct-tick", daemon=True).start()
        ready()
        rescan_at = 0.0
        while not self._stopping:
            calls = [key.data for key, _ in self._selector.select(_RESCAN_S if self.tree.blind else None)]
            if self.tree.blind and time.monotonic() >= rescan_at:
                rescan_at = time.monotonic() + _RESCAN_S
                calls.append(self.tree.rescan)
            for call in calls:
                try:
                    call()
                except Exception as error:
                    self._fault(error)
                    time.sleep(0.01)  # out of descriptors, the socket would be ready again at once
        self._leave()

    def _leave(self) -> None:
        self._mailbox.socket.close()
        deadline = time.monotonic() + _LAST_SAMPLES_S
        for followed in self.steps.values():
            followed.settle(deadline)
        self.meter.stop()
        log.info("stopped, leaving %d steps running", sum(not followed.final for followed in self.steps.values()))

    def _listen(self, fd: int, call: Callable[[], object]) -> None:
        self._selector.register(fd, selectors.EVENT_READ, call)

    def _post(self, call: Callable[[], None]) -> None:
        self._posted.put(call)
        os.eventfd_write(self._bell, 1)

    def _run_posted(self) -> None:
        """One at a time, so that a fault in one costs no other."""
        os.eventfd_read(self._bell)
        if not self._posted.empty():
            os.eventfd_write(self._bell, 1)
            self._posted.get()()

    def _fault(self, error: Exception, site: Site | None = None) -> None:
        self.counts["faults"] += 1
        times, now = self._fault_times, time.monotonic()
        if len(times) < _MOST_FAULTS_LOGGED or now > times[0] + 60:
            times.append(now)
            log.error("%s%s", f"step {site.job}.{site.step}: " if site else "", describe_fault(error))

    def _tick(self) -> None:
        interval_s, due = self.settings.freq.task, time.monotonic()
        while True:
            due = max(due + interval_s, time.monotonic())
            time.sleep(max(due - time.monotonic(), 0))
            try:
                for followed in list(self.steps.values()):
                    followed.readings.tick(due)
            except RuntimeError as error:  # no thread is to be had
                self._fault(error)

    # The plugin

    def _accept(self) -> None:
        while connection := self._mailbox.accept():
            self._listen(connection.fileno(), lambda c=connection: self._receive(c))  # type: ignore[misc]

    def _receive(self, connection: socket.socket) -> None:
        self._selector.unregister(connection.fileno())
        with contextlib.ExitStack() as undo:
            undo.enter_context(connection)
            if not (data := connection.recv(messages.LARGEST)):
                return
            message = messages.parse(data)
            if not (site := self.tree.site_of(message.cgroup)):
                raise InputError(f"the plugin names {message.cgroup}, which is not watched; see --slice and --node")
            self.counts["messages"] += 1
            if message.cgroup_id not in self.steps:
                self.tree.catch_up(site)
            if followed := self.steps.get(message.cgroup_id):
                followed.hear(messages.Call(message, connection))
                undo.pop_all()

    def _record_unattended(self) -> float | None:
        """The ends that no step's own thread saw."""
        unfollowed = [cgroup_id for cgroup_id in self._legacies if cgroup_id not in self.steps]
        pause_s = self._record_left()  # after the list, so that no step on it is given up before its copy is read
        for cgroup_id in unfollowed:
            gaps.close_legacy(self._legacies[cgroup_id])
            del self._legacies[cgroup_id]
            self._sender.wake()
        return pause_s

    def _record_left(self) -> float | None:
        pause_s = None
        for cgroup_id in self._mailbox.left_ids():
            if followed := self.steps.get(cgroup_id):  # its own thread reads it; Slurm may never remove the cgroup
                followed.end()
                continue
            try:
                left = self._mailbox.read_left(cgroup_id)
                site = left and self.tree.site_of(left[0].cgroup)
                if left and site and (record := gaps.record_left(*left, site, self.settings)):
                    self._recorded(record)
            except (OSError, UnavailableError) as error:  # it may pass, and this is the only trace of the step's end
                self._fault(error)
                pause_s = _RESEND_S
                continue
            except Exception as error:
                self._fault(error)
            self._mailbox.discard_left(cgroup_id)
        return pause_s

    # Steps

    def _follow(self, cgroup_id: int, site: Site) -> None:
        if not self._has_room():
            cause = f"it is not followed, since {len(self.steps)} steps hold the descriptors; raise LimitNOFILE"
            self._fault(UnavailableError(cause), site)
            return
        if not (cgroup := Cgroup.reopen(site.path, cgroup_id)):
            return
        job = self.jobs.get(site.job_folder) or NodeJob(site.job_folder, site.node)
        legacy = self._legacies.get(cgroup_id, gaps.PreviousRun()) if self._starting else None
        try:
            followed = SlurmStep(cgroup, site, job, self._context, legacy)
        except OSError as error:
            cgroup.close()
            if cgroup.exists():
                self._fault(error, site)
            return
        self.steps[cgroup_id], self.jobs[site.job_folder] = followed, job
        job.steps.add(cgroup_id)
        followed.look()

    def _has_room(self) -> bool:
        """Better one step with only the plugin's copy than every step failing to read or write."""
        tasks = sum(len(record.tasks) for followed in self.steps.values() if (record := followed.record))
        needed = (len(self.steps) + 1) * _DESCRIPTORS_A_STEP + tasks + _DESCRIPTORS_SPARE
        return needed <= resource.getrlimit(resource.RLIMIT_NOFILE)[0]

    def _changed(self, cgroup_id: int) -> None:
        if followed := self.steps.get(cgroup_id):
            followed.look()

    def _gone(self, cgroup_id: int) -> None:
        if followed := self.steps.get(cgroup_id):
            followed.end()

    def _began(self, followed: SlurmStep) -> None:
        """On the step's thread."""
        if self.outbox and followed.record:
            try:
                self.outbox.owe(followed.record)
            except (OSError, JobacctError) as error:
                self._fault(error)
        self._post(lambda: self._look_at_extern(followed.job))

    def _look_at_extern(self, job: NodeJob) -> None:
        """Its owner is known by now."""
        for cgroup_id in job.steps:
            if self.steps[cgroup_id].site.step == "extern" and not self.steps[cgroup_id].record:
                self.steps[cgroup_id].look()

    def _ended(self, followed: SlurmStep) -> None:
        """On the step's thread."""
        try:
            if followed.final:
                self._recorded(followed.final)
        finally:
            self._post(lambda: self._drop(followed))

    def _recorded(self, record: StepRecord) -> None:
        self._post(lambda: self._count(record))
        if self.outbox:
            self.outbox.owe(record)
            self._sender.wake()

    def _count(self, record: StepRecord) -> None:
        self.ended[record.state] += 1
        self.counts["incomplete"] += not record.quality.complete
        self.counts["lost_events"] += record.quality.lost_events or 0

    def _drop(self, followed: SlurmStep) -> None:
        job, site = followed.job, followed.site
        if (last := followed.final or followed.record) and last.energy.joules is not None:
            job.ended_joules[followed.id] = last.energy.joules
        del self.steps[followed.id]
        followed.close()
        if followed.missed:
            self.counts["missed"] += 1
            log.warning("step %s.%s ended before it could be followed; install the SPANK plugin", site.job, site.step)
        job.steps.remove(followed.id)
        if not job.steps:
            del self.jobs[job.folder]
            if self._commenter and job.leads and job.facts:
                self._commenter.add(job.facts.job, job.facts.uid)
        self._clerk.wake()
        self._sender.wake()

    def _send(self) -> float | None:
        if not self.outbox:
            return None
        problem = self.outbox.send(self._running_debts())
        if problem != self._spool_problem:
            log.warning("%s", f"{problem}; records are kept here meanwhile" if problem else "the spool folder is back")
        self._spool_problem = problem
        return _RESEND_S if problem else None

    def _running_debts(self) -> set[str]:
        return {debt_of(record) for followed in list(self.steps.values()) if (record := followed.record)}

    def unsent(self) -> int | None:
        return len(set(self.outbox.debts()) - self._running_debts()) if self.outbox else None
