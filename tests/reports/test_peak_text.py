"""When the peak was, who held it and what was beside it, in the summary and the text report."""

from jobacct.collector.core.record import CommandTotal, Memory, PeakProcess
from jobacct.collector.reports.summary import summary
from tests.support.history import HOSTILE, MIB, jobacct, step, store

HOLDERS = [PeakProcess(n, n, "python3", "worker.py", 0, (147 + n) * MIB) for n in range(4)] + [PeakProcess(comm="sh")]
BESIDE = {"mapped_peak_bytes": 300 * MIB, "hugetlb_peak_bytes": 200 * MIB, "swap_peak_bytes": 50 * MIB}
MEMORY = Memory(600 * MIB, peak_at_s=4.5, peak_processes=HOLDERS, peak_shared_bytes=100 * MIB, **BESIDE)
WHO = "4 x python3 worker.py (up to 150.0 MiB each), sh"


def test_the_summary():
    lines = summary(step(memory=MEMORY, commands=[CommandTotal("python3", 4, 8.0, script="worker.py")])).splitlines()
    assert f"  peak       at 4.50 s, 100.0 MiB in tmpfs files or shared memory; largest: {WHO}" in lines
    assert "  besides    mapped files 300.0 MiB, huge pages 200.0 MiB, swap 50.0 MiB" in lines
    assert any(line.startswith("  costliest  python3 worker.py  4x") for line in lines)


def test_the_report():
    store(step(memory=MEMORY))
    text = " ".join(jobacct("report", "1").out.split())
    assert f"at 4.50 s, with 100.0 MiB in tmpfs files or shared memory. The largest then, by RSS: {WHO}." in text
    assert "Mapped files 300.0 MiB not in the peak Huge pages 200.0 MiB not in the peak Swap 50.0 MiB" in text


def test_what_is_tiny_or_unknown_is_left_out():
    record = store(
        step(memory=Memory(600 * MIB, mapped_peak_bytes=15 * MIB, swap_peak_bytes=4096, peak_shared_bytes=MIB))
    )
    assert not {"peak", "besides"} & {line.split()[0] for line in summary(record).splitlines()}
    assert not any(word in jobacct("report", "1").out for word in ("Mapped", "Swap", "The peak"))


def test_a_holder_s_name_cannot_drive_the_terminal():
    record = store(step(memory=Memory(MIB, peak_processes=[PeakProcess(comm=HOSTILE, script=HOSTILE)])))
    for text in (summary(record), jobacct("report", "1").out):
        assert all(line.isprintable() for line in text.split("\n"))
        assert text.count("\\x1b[2J") == 2


def test_a_sampled_peak_is_a_lower_bound_only_if_a_reading_saw_it():
    for at_s, word in ((4.5, "at least"), (None, "about")):
        record = step(memory=Memory(300 * MIB, peak_at_s=at_s, peak_processes=HOLDERS[:1]))
        record.quality.sources["memory.peak_bytes"] = "sampled"
        assert f"  memory     peak {word} 300.0 MiB" in summary(record).splitlines()
