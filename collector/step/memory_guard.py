"""Memory limits: the kernel's where there is a controller, ours where there is not, and the story of an OOM kill."""

import contextlib
import signal
from collections.abc import Iterator

from jobacct.cgroup import limits, readers
from jobacct.cgroup.group import Cgroup
from jobacct.collector.core.allocation import slurm_level
from jobacct.collector.core.record import Oom, OomProcess
from jobacct.collector.host import procfs
from jobacct.collector.host.shares import shares_of
from jobacct.collector.step.measurement import Measurement
from jobacct.collector.trackers.base import Living, has_memcg
from jobacct.collector.trackers.table import Node

_POLL_S = 1.0
_AFTER_ALARM_S = 0.02
_MOST_NAMED = 16
_LARGEST = 5


def _describe(node: Node, rss_bytes: int | None) -> OomProcess:
    process = node.process
    return OomProcess(process.pid, process.comm, process.task, rss_bytes, list(node.ancestors))


class MemoryGuard:
    def __init__(self, step: Measurement) -> None:
        self._step = step
        self._ours: int | None = None  # the limit, if the kernel does not enforce it
        self._woken = False  # by the tracker, so that there is no need to poll
        self._next_poll_s = 0.0
        self._rearm_s: float | None = None
        self._dying: tuple[int, int] | None = None  # our last victim's pid and start
        self._kernel_kills = 0
        self._unnamed = 0  # kills told from the cgroup's count, which rises before the victim has died
        self._killed_by_us: set[int] = set()
        self._ooms_before = {cgroup.path: ooms for cgroup, ooms in self._ooms_above()}
        cgroup = step.cgroups.cgroup
        self._kills_before = (cgroup and readers.read_memory_events(cgroup).oom_kill) or 0  # in a cgroup reached late
        self.news: list[Oom] = []  # for the launcher's callback

    def _ooms_above(self) -> Iterator[tuple[Cgroup, int]]:
        """Each enclosing cgroup, the step's first, with how often its limit was hit. It is open until the next."""
        cgroups = self._step.cgroups
        if cgroups.cgroup and cgroups.hierarchy:
            for path in (cgroups.cgroup.path, *cgroups.hierarchy.ancestors(cgroups.cgroup.path)):
                with contextlib.suppress(OSError), contextlib.closing(Cgroup(path)) as cgroup:
                    if (ooms := readers.read_memory_events(cgroup, local=True).oom) is not None:
                        yield cgroup, ooms

    def set_limits(self, mem: int | None, swap: int | None, vsize_factor: float | None) -> None:
        step, own = self._step, self._step.cgroups.own
        self._ours = None
        if own and has_memcg(own):
            if swap is None and mem and own.has("memory.swap.max"):
                swap = 0  # or the job would swap its way past the limit
            if own.has("memory.swap.max") or swap:
                limits.limit_swap(own, swap)
            limits.limit_memory(own, mem)
            if step.plan.settings.oom_kill_step:
                own.write("memory.oom.group", 1)
        else:
            self._ours = mem
            self._woken = step.tracker.set_memory_alarm(mem)
            if mem and step.cgroups.steerable:
                step.collector_kills = step.collector_kills or 0
        step.limits.mem_bytes, step.limits.swap_bytes = mem, swap
        step.limits.vsize_bytes = int(mem * vsize_factor / 100) if mem and vsize_factor else None

    def check(self, now: float) -> float | None:
        """Enforce, and return when to look again.

        Every reading also takes in the tracker's events, which then wake nobody. So they are looked at last.
        """
        step = self._step
        if self._dying and not procfs.is_running(*self._dying):
            self._dying = None
        unseen = step.account.adopted or step.account.figures.get("memory.peak_bytes", (0, ""))[1] == "sampled"
        unseen |= step.account.value("memory.peak_bound_bytes") > (self._ours or 0)  # as by reusing lazily freed pages
        polled = self._ours if unseen or not self._woken else None
        polling = polled or step.limits.vsize_bytes
        if polling and now >= self._next_poll_s:
            self._next_poll_s = now + min(step.plan.settings.freq.task or _POLL_S, _POLL_S)
            self._poll(polled, step.limits.vsize_bytes)
        self.notice_kernel_kills()
        if self._rearm_s is not None and now >= self._rearm_s:
            self._rearm_s = now + _AFTER_ALARM_S if self._dying else None
            if not self._dying:
                step.tracker.set_memory_alarm(self._ours)  # it may be over the limit still
        if (living := step.tracker.take_memory_alarm()) is not None:
            self._rearm_s = now + _AFTER_ALARM_S
            self._over_limit(living)
        looks = (now if step.table.oom_victims else None, self._next_poll_s if polling else None, self._rearm_s)
        return min((look for look in looks if look is not None), default=None)

    def _poll(self, mem: int | None, vsize: int | None) -> None:
        step = self._step
        step.read()
        if mem and not self._dying and step.account.value("memory.current_bytes") > mem:
            living = step.tracker.living()
            if self._borne_out(mem, living):
                self._over_limit(living)
                return
        if vsize and step.account.value("memory.virtual_bytes") > vsize:
            self._kill("vsize", vsize, step.tracker.living(), whole_step=True)

    def _borne_out(self, mem: int, living: list[Living]) -> bool:
        """A second look: a sum of shares is too high if sharers exit while it is taken."""
        step = self._step
        if has_memcg(step.cgroups.cgroup) or (step.tracker.name == "proc" and step.plan.settings.proc_memory != "pss"):
            return True
        shares = shares_of(node.process.pid or 0 for node, _ in living)
        return shares is None or shares.held > mem

    def _over_limit(self, living: list[Living]) -> None:
        """An alarm can come after its limit has been lifted, or after a poll has dealt with the breach."""
        if self._ours and not self._dying:
            self._kill("step", self._ours, living, whole_step=self._step.plan.settings.oom_kill_step)

    def _kill(self, limit: str, limit_bytes: int | None, living: list[Living], whole_step: bool) -> None:
        """Like the kernel, take the largest process. In a cgroup that is not ours, only tell the launcher, once."""
        step = self._step
        ranked = sorted(living, key=lambda one: -one.rss_bytes)
        if not ranked:
            return
        if not step.cgroups.steerable:
            self.news.append(Oom(limit, limit_bytes, None, [], [_describe(*one) for one in ranked[:_LARGEST]]))
            if limit == "vsize":
                step.limits.vsize_bytes = None
            else:
                self._ours = None
            return
        victims = ranked if whole_step else ranked[:1]
        pid = victims[0].node.process.pid or 0
        if found := procfs.status(pid):
            self._dying = pid, found.start_ticks
        step.cgroups.signal(signal.SIGKILL, None if whole_step else [pid])
        fresh = [one for one in victims if not one.node.process.oom_killed]
        for node, _ in fresh:
            node.process.oom_killed = True
            self._killed_by_us.add(node.process.id)
        if fresh:
            step.collector_kills = (step.collector_kills or 0) + len(fresh)
            self._tell(Oom(limit, limit_bytes, "collector"), [_describe(*one) for one in fresh], ranked)

    def notice_kernel_kills(self) -> None:
        step = self._step
        nodes = [node for node in step.table.oom_victims if node.process.id not in self._killed_by_us]
        step.table.oom_victims.clear()
        cgroup = step.cgroups.cgroup
        counted = int(step.account.value("memory.oom_kills"))
        if nodes and cgroup and (kills := readers.read_memory_events(cgroup).oom_kill) is not None:
            if not kills:  # the OOM killer also marks a process that is dying anyway
                for node in nodes:
                    node.process.oom_killed = False
                return
            counted = kills
        if not nodes and counted <= self._kernel_kills:
            return
        fresh = max(counted - self._kernel_kills, 0)
        told_already = not fresh and self._unnamed >= len(nodes)
        before_we_came = self._kernel_kills < self._kills_before
        self._kernel_kills += fresh
        self._unnamed = max(self._unnamed - len(nodes), 0) if nodes else self._unnamed + fresh
        oom = self._cause(before_we_came)
        dead = [Living(node, node.process.peak_rss_bytes or 0) for node in nodes]
        ranked = sorted(dead + step.tracker.living(), key=lambda one: -one.rss_bytes)
        self._tell(oom, [_describe(node, node.process.peak_rss_bytes) for node in nodes], ranked, told_already)

    def _cause(self, before_we_came: bool) -> Oom:
        """The nearest limit that has been hit. Earlier hits count only in cgroups that came with the job."""
        cgroup = self._step.cgroups.cgroup
        unread = set(self._ooms_before)
        for above, ooms in self._ooms_above():
            unread.discard(path := above.path)
            own = cgroup and path == cgroup.path
            if ooms > (0 if before_we_came and (own or slurm_level(path)) else self._ooms_before.get(path, 0)):
                return Oom("step" if own else path, readers.read_number(above, "memory.max"), "kernel")
        return Oom("node" if has_memcg(cgroup) and not before_we_came and not unread else None, None, "kernel")

    def _tell(self, oom: Oom, victims: list[OomProcess], ranked: list[Living], told_already: bool = False) -> None:
        """The record keeps the first kill's cause and scene, and the victims of all."""
        oom.victims, oom.largest = victims[:_MOST_NAMED], [_describe(*one) for one in ranked[:_LARGEST]]
        if not told_already:
            self.news.append(oom)
        first = self._step.oom or Oom(oom.limit, oom.limit_bytes, oom.enforced_by, [], oom.largest)
        victims = (first.victims + victims)[:_MOST_NAMED]
        self._step.oom = Oom(first.limit, first.limit_bytes, first.enforced_by, victims, first.largest)
