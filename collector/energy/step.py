"""A step's view of the node's meter. All that a launch pays for on a host with no sensor is in this file."""

import time
from typing import TYPE_CHECKING

from jobacct.collector.config import Settings
from jobacct.collector.core.meter import Subject
from jobacct.collector.core.record import Energy, StepRecord
from jobacct.collector.gpu.detect import find_vendors
from jobacct.collector.host.folders import names_in, sysfs

if TYPE_CHECKING:
    from jobacct.collector.energy.attribution import Share
    from jobacct.collector.energy.catalog import Choice
    from jobacct.collector.energy.standby import Samplers

_SENSOR_FOLDERS = ("class/powercap", "class/hwmon", "class/ipmi", "cray/pm_counters")


def _may_have_sensor(settings: Settings) -> bool:
    if settings.energy != "auto" or settings.ipmi_host:
        return settings.energy != "none"
    return any(names_in(sysfs(folder)) for folder in _SENSOR_FOLDERS) or bool(find_vendors(settings))


class StepMeter:
    """The `Meter` of the node's energy while a step runs, and of the step's share."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._choices: list[Choice] = []
        self._sampler: Samplers | None = None
        self._energy = Energy()
        self._share: Share | None = None
        self._started_s = time.monotonic()
        # By source, at its last read: CPU seconds, pool_j, pool_cpu_s, joules billed
        self._pushed: dict[str, tuple[float, float, float, float]] = {}
        if _may_have_sensor(settings):
            from jobacct.collector.energy.catalog import choices

            self._choices = choices(settings)

    def start(self, subject: Subject) -> None:
        """Call just before the tasks run. With the folder of the step's v2 cgroup, every interval is billed apart."""
        if self._choices and not self._sampler:
            from jobacct.collector.energy.standby import Samplers

            self._sampler = Samplers(self._choices, self._settings, self._settings.freq.energy, subject)
            self._sampler.start()
            self._started_s = time.monotonic()

    def fill(self, record: StepRecord, earlier: StepRecord | None) -> None:
        record.energy = self.read(record.cpu.total_s)
        if earlier and earlier.energy.node_joules is not None:
            record.energy = _continued(earlier, record, time.monotonic() - self._started_s)
        if record.energy.node_joules is not None:
            record.quality.sources["energy.node_joules"] = "sampled"
        if record.energy.joules is not None:
            record.quality.sources["energy.joules"] = "attributed"
        record.quality.notes += self.notes

    def read(self, cpu_s: float | None = None) -> Energy:
        """Totals since `start`. `cpu_s`, the step's CPU time so far, is used where there is no cgroup to read."""
        if self._sampler and (view := self._sampler.view()):
            attribution, share = view
            self._share, before = share, self._energy if self._energy.source == attribution.source else Energy()
            self._energy = Energy(coverage=share.coverage(), source=attribution.source)
            if share.node_j > 0:  # a counter that stands still has measured nothing
                joules = share.joules if share.cgroup else self._share_by_push(attribution.source, share, cpu_s)
                # The stretch since the last sample is an estimate, which the next sample may lower. Totals never fall.
                node = self._energy.node_joules = max(round(share.node_j, 6), before.node_joules or 0)
                self._energy.node_watts, self._energy.scope = attribution.current_watts(), attribution.scope_of(share)
                # Nothing billed is unknown, and not 0, if the step's GPU may be one that went unread.
                if joules is not None and (joules or share.gpu_j or not share.gpus_unread_s()):
                    self._energy.joules = min(max(round(joules + share.gpu_j, 6), before.joules or 0), node)
                    self._energy.model = attribution.model
        return self._energy

    def _share_by_push(self, source: str, share: "Share", cpu_s: float | None) -> float | None:
        """Bill the CPU time since the last read at the mean price since then."""
        earlier_cpu_s, pool_j, pool_cpu_s, joules = self._pushed.get(source, (0.0, 0.0, 0.0, 0.0))
        if cpu_s is None:
            return joules or None
        if share.pool_j > pool_j and share.pool_cpu_s > pool_cpu_s:
            fraction = max(cpu_s - earlier_cpu_s, 0) / (share.pool_cpu_s - pool_cpu_s)
            joules += (share.pool_j - pool_j) * min(fraction, 1)
            self._pushed[source] = (cpu_s, share.pool_j, share.pool_cpu_s, joules)
        return joules

    def mark_end(self) -> None:
        """Call before another meter's last reading, which takes time that is not the step's."""
        if self._sampler:
            self._sampler.mark_end()

    def stop(self) -> None:
        """Leave the node's sampler. Later reads give the totals at this moment."""
        if self._sampler:
            self._sampler.stop()

    @property
    def notes(self) -> list[str]:
        """What the record should say about the last read."""
        passed_over = self._sampler and self._sampler.passed_over
        return [f"energy: {text}" for text in (passed_over, self._shortfall(), self._gpu_shortfall()) if text]

    def _shortfall(self) -> str | None:
        share = self._share
        if fault := self._sampler and self._sampler.fault:
            return fault
        if share and (coverage := share.sensor_coverage()) < 1:
            reason = share.problem or share.gpu_cause() or "the sensor did not answer in time"
            return f"the meter covered {coverage:.1%} of the step: {reason}"
        if share and not share.node_j:
            return "the counter did not advance during the step"
        return None

    def _gpu_shortfall(self) -> str | None:
        if not (share := self._share) or not share.node_j or not (seconds := share.gpus_unread_s()):
            return None
        from jobacct.collector.energy.scope import holds_gpus

        lack = f"lacks GPU energy for {seconds:.1f} s ({share.gpu_cause()})"
        if not any(map(holds_gpus, share.scopes)):
            return f"the meter {lack}"
        rest = "beyond their last known power, if there is one, their joules were shared by CPU time"
        return f"the step's share {lack}; {rest}"


def _continued(earlier: StepRecord, record: StepRecord, metered_s: float) -> Energy:
    """The energy that two collectors measured in turn. The time between them is not covered."""
    old, new = earlier.energy, record.energy
    covered_s = (old.coverage or 0) * (earlier.elapsed_s or 0) + (new.coverage or 0) * metered_s
    return Energy(
        node_joules=round((old.node_joules or 0) + (new.node_joules or 0), 6),
        joules=new.joules if old.joules is None else round(old.joules + (new.joules or 0), 6),
        node_watts=new.node_watts,
        coverage=round(min(covered_s / (record.elapsed_s or 1), 1), 6),
        source=new.source or old.source,
        model=new.model or old.model,
        scope=",".join(dict.fromkeys(filter(None, f"{old.scope or ''},{new.scope or ''}".split(",")))) or None,
    )
