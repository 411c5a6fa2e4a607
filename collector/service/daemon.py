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
from importlib.metadata import version
from queue import SimpleQueue

from jobacct.cgroup.group import Cgroup
from jobacct.collector.config import Settings
from jobacct.collector.core.errors import InputError, UnavailableError, describe_fault
from jobacct.collector.core.packets import LARGEST
from jobacct.collector.core.record import StepRecord
from jobacct.collector.energy.catalog import choose
from jobacct.collector.energy.meter import EnergyMeter
from jobacct.collector.gpu.detect import find_vendors
from jobacct.collector.history.journal import policy_of
from jobacct.collector.history.sender import Sender
from jobacct.collector.history.writer import store_final
from jobacct.collector.host.worker import Worker
from jobacct.collector.service import messages, recovery, replies
from jobacct.collector.service.allowance import Allowance
from jobacct.collector.service.inotify import CHILDREN, Inotify
from jobacct.collector.service.join import Joiner
from jobacct.collector.service.mailbox import Mailbox
from jobacct.collector.service.session import Hosting
from jobacct.collector.service.sessions import Sessions
from jobacct.collector.service.slurm_cgroups import Site, SlurmCgroups
from jobacct.collector.service.slurm_step import Call, Context, NodeJob, SlurmStep
from jobacct.collector.trackers.choice import keep_ready

_COUNTER_S = 30.0
_RESCAN_S = 1.0
_RETRY_S = 10.0
_LAST_SAMPLES_S = 20.0
_MOST_FAULTS_LOGGED = 20  # in a minute
_DESCRIPTORS_WANTED = 524288
_DESCRIPTORS_A_STEP = 32  # and one a task
_DESCRIPTORS_SPARE = 256  # for readings, the history, the plugin's calls and scrapes
_STOPS = (signal.SIGTERM, signal.SIGINT)

log = logging.getLogger(__name__)


def _warn(text: str) -> None:
    log.warning("%s", text)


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
        find_vendors(settings)  # or, with one that is named and absent, we would fail at every step
        self.settings = settings
        self.steps: dict[int, SlurmStep] = {}  # by cgroup id. Only the loop changes these two
        self.jobs: dict[str, NodeJob] = {}  # by folder
        self.ended: Counter[str] = Counter()  # by state
        self.counts: Counter[str] = Counter()
        self.version, self.reload_refused = version("jobacct"), False  # an upgrade changes what is on the disk
        self.meter = EnergyMeter(settings)
        self.sender = Sender(policy_of(settings), _warn, lasting=True)
        self.latest: StepRecord | None = None  # the first checkpoint of the step that began last
        self._mailbox = Mailbox()
        self._inotify = Inotify()
        self.tree = SlurmCgroups(self._inotify, slice_folder, node, self._follow, self._changed, self._gone)
        self._context = Context(
            settings, self._mailbox, self.sender, self._began, self._ended, self._store, _warn, self._fault
        )
        hosting = Hosting(settings, Allowance(), self.sender, self._owner_of, _warn, self._fault, threading.Lock())
        self._sessions = Sessions(hosting)
        self._previous_runs = recovery.previous_runs()
        self._starting = True
        self._expect_plugin = False  # whether one announced the latest step
        self._fault_times: deque[float] = deque(maxlen=_MOST_FAULTS_LOGGED)
        self._selector = selectors.DefaultSelector()
        self._posted: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._bell = os.eventfd(0, os.EFD_CLOEXEC)
        self._stopping = False
        self._recoverer = Worker("recovery", self._fault)
        self._ticker, self._next_tick_s = Worker("tick", self._fault), time.monotonic()
        self._joiner = Joiner(settings, self.sender, _warn)
        self._metering, self._metered_since_s = Worker("meter", self._fault), time.monotonic()

    def run(
        self,
        ready: Callable[[], None],
        obey: Callable[[str, socket.socket | None], None],
        heartbeat: Callable[[], None],
        heartbeat_s: float | None,
    ) -> None:
        """Until a signal. Running steps are then left as a crash would leave them, for the next service to take up."""
        _raise_descriptor_limit()
        wakeups, writer = socket.socketpair()
        writer.setblocking(False)
        signal.set_wakeup_fd(writer.fileno())
        for number in _STOPS:
            signal.signal(number, lambda *_: setattr(self, "_stopping", True))
        signal.signal(signal.SIGHUP, lambda *_: self._post(lambda: obey("reload", None)))
        self._obey = obey
        self._listen(wakeups.fileno(), lambda: wakeups.recv(64))
        self._listen(self._mailbox.socket.fileno(), self._accept)
        self._listen(self._inotify.fd, self._inotify.dispatch)
        self._listen(self._bell, self._run_posted)
        self._inotify.watch(self._mailbox.left_folder, CHILDREN, self._recover_soon)
        release_tracker = keep_ready(self.settings)
        self.meter.start()
        self._metered_since_s = time.monotonic()
        self._joiner.start()
        self.tree.rescan()
        self._starting = False
        self._recover_soon()
        self.sender.send()
        if self.settings.freq.task:
            self._schedule_tick()
        self._sessions.start()
        ready()
        rescan_at = heartbeat_at = 0.0
        while not self._stopping:
            if heartbeat_s and time.monotonic() >= heartbeat_at:
                heartbeat_at = time.monotonic() + heartbeat_s
                heartbeat()
            pauses = (heartbeat_s, _RESCAN_S if self.tree.blind else None)
            calls = [key.data for key, _ in self._selector.select(min(filter(None, pauses), default=None))]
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
        release_tracker()

    def configure(self, settings: Settings) -> None:
        """From any thread. Running steps keep their settings, and go to the new destinations when they end."""
        self.settings, self._context = settings, self._context._replace(settings=settings)
        self._sessions.hosting = self._sessions.hosting._replace(settings=settings)
        self.sender.redirect(policy_of(settings))
        self._joiner.configure(settings)
        self._joiner.start()

    def _leave(self) -> None:
        self._mailbox.socket.close()
        deadline = time.monotonic() + _LAST_SAMPLES_S
        for step in self.steps.values():
            step.settle(deadline)
        self._sessions.leave(deadline)
        self.meter.stop()
        log.info("stopped, leaving %d steps running", sum(not step.final for step in self.steps.values()))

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
        self._post(lambda: self.counts.update(["faults"]))
        times, now = self._fault_times, time.monotonic()
        if len(times) < _MOST_FAULTS_LOGGED or now > times[0] + 60:
            times.append(now)
            log.error("%s%s", f"step {site.job}.{site.step}: " if site else "", describe_fault(error))

    def _schedule_tick(self) -> None:
        self._next_tick_s = max(self._next_tick_s + self.settings.freq.task, now := time.monotonic())
        self._ticker.submit(self._tick, self._next_tick_s - now)

    def _tick(self) -> None:
        now = time.monotonic()
        self._schedule_tick()
        for step in list(self.steps.values()):
            step.tick(now)

    # The plugins

    def _accept(self) -> None:
        while connection := self._mailbox.accept():
            self._listen(connection.fileno(), lambda c=connection: self._receive(c))  # type: ignore[misc]

    def _receive(self, connection: socket.socket) -> None:
        self._selector.unregister(connection.fileno())
        with contextlib.ExitStack() as undo:
            undo.enter_context(connection)
            if not (data := connection.recv(LARGEST)):
                return
            try:
                request = messages.parse(data)
            except InputError as error:
                is_version = isinstance(error, messages.VersionError)
                replies.refuse(connection, "version" if is_version else "malformed", str(error))
                raise
            if isinstance(request, messages.NodeQuery):
                self._metering.submit(lambda: self._answer_node(connection))
            elif isinstance(request, messages.ControlRequest):
                self._obey(request.event, connection)
            elif isinstance(request, messages.StepQuery):
                self._ask(request, connection)
            else:
                self._tell(Call(request, connection))
            undo.pop_all()

    def _ask(self, query: messages.StepQuery, connection: socket.socket) -> None:
        try:
            step = self._step_at(query.cgroup, query.cgroup_id)
        except InputError as error:
            replies.refuse(connection, "unknown-step", str(error))
            raise
        if step:
            step.ask(query, connection)
        else:
            replies.refuse(connection, "unknown-step", "the step is not followed")

    def _tell(self, call: Call) -> None:
        step = self._step_at(call.message.cgroup, call.message.cgroup_id)
        self.counts["messages"] += call.message.event != "prepare"
        if step:
            step.hear(call)
        else:
            call.connection.close()

    def _step_at(self, cgroup: str, cgroup_id: int) -> SlurmStep | None:
        if not (site := self.tree.site_of(cgroup)):
            raise InputError(f"a plugin names {cgroup[:500]}, which is not watched", "see --slice and --node")
        if cgroup_id not in self.steps:
            self.tree.catch_up(site)
        return self.steps.get(cgroup_id)

    def _answer_node(self, connection: socket.socket) -> None:
        with connection:
            reading = self.meter.update()
            replies.answer(connection, replies.node_fields(reading, time.monotonic() - self._metered_since_s))

    def _recover_soon(self) -> None:
        self._recoverer.submit(self._recover)

    def _recover(self) -> None:
        """The ends that no step's own worker saw. What fails may pass, and may be a step's only trace: so try again."""
        unfollowed = [cgroup_id for cgroup_id in self._previous_runs if cgroup_id not in self.steps]
        # After that list, so that no step on it is given up before its copy is read.
        failed = [cgroup_id for cgroup_id in self._mailbox.left_ids() if not self._record_left(cgroup_id)]
        if failed or unfollowed:
            self._recoverer.submit(self._recover, _RETRY_S)
        for cgroup_id in unfollowed:
            recovery.close_previous_run(self._previous_runs[cgroup_id])
            del self._previous_runs[cgroup_id]
            self.sender.send()

    def _record_left(self, cgroup_id: int) -> bool:
        if step := self.steps.get(cgroup_id):  # its own worker reads it; Slurm may never remove the cgroup
            step.end()
            return True
        try:
            left = self._mailbox.read_left(cgroup_id)
            site = left and self.tree.site_of(left[0].cgroup)
            if left and site and (record := recovery.conclude_left(*left, site)):
                self._store(record)
        except Exception as error:
            self._fault(error)
            if isinstance(error, OSError | UnavailableError):
                return False
        self._mailbox.discard_left(cgroup_id)
        return True

    def _store(self, record: StepRecord) -> None:
        """Of a step that had no `RunningStep` at its end."""
        for warning in store_final(record, policy_of(self.settings), self.sender) if self.settings.history else ():
            _warn(warning)
        self._post(lambda: self._count(record))

    # Steps

    def _owner_of(self, job_id: str) -> int | None:
        return next((job.facts.uid for job in list(self.jobs.values()) if job.facts and job.facts.job == job_id), None)

    def _follow(self, cgroup_id: int, site: Site) -> None:
        if not self._has_room():
            cause = f"it is not followed, since {len(self.steps)} steps hold the descriptors; raise LimitNOFILE"
            self._fault(UnavailableError(cause), site)
            return
        if not (cgroup := Cgroup.reopen(site.path, cgroup_id)):
            return
        job = self.jobs.get(site.job_folder) or NodeJob(site.job_folder, site.node)
        previous = self._previous_runs.get(cgroup_id, recovery.PreviousRun()) if self._starting else None
        step = SlurmStep(cgroup, site, job, self._context, previous)
        self.steps[cgroup_id], self.jobs[site.job_folder] = step, job
        job.steps[cgroup_id] = step
        step.look(self._expect_plugin)

    def _has_room(self) -> bool:
        """Better one step with only the plugin's copy than every step failing to read or write."""
        tasks = sum(len(record.tasks) for step in self.steps.values() if (record := step.record))
        needed = (len(self.steps) + 1) * _DESCRIPTORS_A_STEP + tasks + _DESCRIPTORS_SPARE
        return needed <= resource.getrlimit(resource.RLIMIT_NOFILE)[0]

    def _changed(self, cgroup_id: int) -> None:
        if step := self.steps.get(cgroup_id):
            step.look(self._expect_plugin)

    def _gone(self, cgroup_id: int) -> None:
        if step := self.steps.get(cgroup_id):
            step.end()

    def _began(self, step: SlurmStep) -> None:
        """On the step's thread."""
        self._expect_plugin = step.announced
        self._post(lambda: self._look_at_extern(step.job))
        if step.record:
            self.latest = step.record
            self._joiner.step_began(step.record)

    def _look_at_extern(self, job: NodeJob) -> None:
        """Its owner is known by now."""
        for step in job.steps.values():
            if step.site.step == "extern" and not step.record:
                step.look()

    def _ended(self, step: SlurmStep) -> None:
        """On the step's thread."""
        self._post(lambda: self._drop(step))

    def _count(self, record: StepRecord) -> None:
        self._joiner.step_ended(record)
        self.ended[record.state] += 1
        self.counts["incomplete"] += not record.quality.complete
        self.counts["lost_events"] += record.quality.lost_events or 0

    def _drop(self, step: SlurmStep) -> None:
        job, site = step.job, step.site
        if (last := step.final or step.record) and last.energy.joules is not None:
            job.ended_joules[step.id] = last.energy.joules
        if step.final:
            self._count(step.final)
        del self.steps[step.id]
        step.close()
        if step.missed:
            self.counts["missed"] += 1
            self._expect_plugin = bool(step.expected)
            why = ": its launcher sent no start" if step.expected else "; install the SPANK plugin"
            log.warning("step %s.%s ended before it could be followed%s", site.job, site.step, why)
        del job.steps[step.id]
        if not job.steps:
            del self.jobs[job.folder]
        self._recover_soon()
