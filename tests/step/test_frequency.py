"""The mean CPU frequency, over fake sysfs files."""

import pytest

from jobacct.collector.step.account import Account
from jobacct.collector.trackers.base import ScopeReading
from jobacct.collector.trackers.table import ProcessTable, Scope


@pytest.mark.parametrize(
    ("readings", "mean_khz"),
    [
        ([(3, (0,), 1000), (4, (0,), 3000)], 1500),
        ([(1, (), 1000), (3, (0,), 1000), (4, (0,), 3000)], 1500),
        ([(1, (0,), 1000), (3, (), 1000), (4, (), 3000)], 1500),
        ([(1, (), 1000)], None),
    ],
    ids=["always seen", "seen late", "seen only at first", "never seen"],
)
def test_time_counts_although_its_reading_names_no_cpu(tmp_path, monkeypatch, readings, mean_khz):
    monkeypatch.setenv("JOBACCT_SYSFS", str(tmp_path))
    (folder := tmp_path / "devices/system/cpu/cpu0/cpufreq").mkdir(parents=True)
    account = Account(Scope(None))
    for total_s, cpus, khz in readings:
        (folder / "scaling_cur_freq").write_text(f"{khz}\n")
        account.update(ScopeReading({"cpu.total_s": (total_s, "exact")}, cpus), ProcessTable(account.scope, print), {})
    assert account.figures.get("cpu.frequency_khz") == (mean_khz and (mean_khz, "sampled"))
