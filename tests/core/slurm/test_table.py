import argparse

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from jobacct.collector.cli.table import add_table_arguments, print_table
from jobacct.collector.core.errors import InputError
from jobacct.collector.core.record import Cpu, Energy, Io, Limits, Memory, Request, StepRecord, Usage
from jobacct.collector.core.slurm import formats
from jobacct.collector.core.slurm.fields import JOB_ID, SSTAT_FIELDS, USAGE_FIELDS
from jobacct.collector.core.slurm.formats import FormatOptions
from jobacct.collector.core.slurm.table import Field, Layout, render

MIB = 2**20


def step(state="COMPLETED"):
    costs = [("a", 20, 2, 61.9), ("a", 40, 4, 1.5), ("b", 10, 6, 3600), ("b", 40, 8, 90)]
    tasks = [
        Usage(rank, node=node, cpu=Cpu(total_s=cpu_s), memory=Memory(peak * MIB, now * MIB), io=Io(MIB // 4, 0))
        for rank, (node, peak, now, cpu_s) in enumerate(costs)
    ]
    return StepRecord(job="12", step="0", state=state, tasks=tasks, energy=Energy(node_joules=12345.2))


@pytest.fixture
def table(capsys):
    def table(words, records=None, fields=(JOB_ID, *USAGE_FIELDS)):
        parser = argparse.ArgumentParser()
        add_table_arguments(parser)
        print_table(parser.parse_args(words.split()), records or [step()], fields, "JobID,MaxRSS")
        return capsys.readouterr().out

    return table


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("", "JobID            MaxRSS \n------------ ---------- \n12.0                40M \n"),
        ("-o jobid%3,MAXRSS%-5 -o ntasks%0", "Job MaxRS   NTasks \n--- ----- -------- \n12+ 40M          4 \n"),
        ("-p", "JobID|MaxRSS|\n12.0|40M|\n"),
        ("-Pn --delimiter ; -o JobID%2,MaxRSS", "12.0;40M\n"),
        ("-Pn --noconvert -o MaxRSS,ConsumedEnergy", "41943040|12345\n"),
        ("-Pn --noconvert --units g -o MaxRSS", "0.04G\n"),
        ("-Pn -o MaxRSSNode,MaxRSSTask,AveRSS", "a|1|27.50M\n"),
        ("-Pn -o MinCPU,MinCPUTask,AveCPU", "00:00:01|1|00:15:38\n"),
        ("-Pn -o MaxDiskRead,MaxDiskWrite,ConsumedEnergy,ConsumedEnergyRaw", "0.25M|0|12.35K|12345\n"),
        ("-Pn -o TRESUsageInMinNode,TRESUsageInMinTask", "cpu=a,fs/disk=a,mem=b|cpu=1,fs/disk=0,mem=2\n"),
    ],
)
def test_tables(table, words, expected):
    assert table(words) == expected


def test_live_averages_are_of_current_values(table):
    words = "-Pn -o MaxRSS,AveRSS,MaxDiskRead,TRESUsageInTot"
    expected = "40M|5M|256K|cpu=01:02:33,energy=12345,fs/disk=1M,mem=20M\n"
    assert table(words, [step("RUNNING")], SSTAT_FIELDS) == expected


def test_the_allocation_is_the_request_or_else_the_limits(table):
    limits = Limits(cpus=3.5, mem_bytes=6144 * MIB)
    asked = StepRecord(limits=limits, request=Request(cpus=2, mem_bytes=4096 * MIB, gpus=1))
    lines = table("-Pn -o alloc", [asked, StepRecord(limits=limits), step()], SSTAT_FIELDS).split()
    assert lines == ["cpu=2,gres/gpu=1,mem=4G,node=1", "cpu=4,mem=6G,node=1", "cpu=4,node=1"]


def test_unknown_is_blank_and_is_left_out_of_averages(table):
    assert set(table("-Pn -o all", [StepRecord(tasks=[Usage()])]).strip().split("|")) == {"", "1", "RUNNING"}
    record = step()
    record.tasks[0].memory.peak_bytes = None
    assert table("-Pn -o AveRSS", [record]) == "30M\n"


def test_helpformat_reads_no_records(table):
    unreadable = (1 / 0 for _ in "x")
    assert {"JobID", "MaxRSS", "PeakMem"} <= set(table("-e", unreadable).split())


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("-o Ma", "did you mean 'MaxVMSize'"),
        ("-o PeakM", "did you mean 'PeakMem'"),
        ("-o AvgRSS", "did you mean 'AveRSS'"),
        ("-o %5", "is not a field"),
        ("-o ,", "names no field"),
        ("-o MaxRSS%", "bad width"),
        ("-o MaxRSS%99999999", "bad width"),
        ("-o " + "all," * 99, "too many"),
        ("-P --delimiter x", "cannot be a delimiter"),
    ],
    ids=lambda text: text[:20],
)
def test_bad_options(table, words, message):
    with pytest.raises(InputError, match=message):
        table(words)


NAME = Field("Name", 8, lambda record, _: record.job)


@given(
    st.text(st.sampled_from('|,; \t\n\r\x1b"=\\│\u202e\udcffa'), max_size=6),
    st.sampled_from(["|", ",", "\t", "||", " | ", "│"]),
)
@example(' "', "|")
def test_a_name_cannot_forge_a_cell_or_a_row(name, delimiter):
    (line,) = render([StepRecord(job=name)], [NAME] * 3, FormatOptions(), Layout(False, delimiter))
    cells = line.split(delimiter)
    assert cells == [cells[0]] * 3
    assert cells[0].isprintable()
    assert not cells[0].lstrip().startswith(("=", '"'))
    (line,) = render([StepRecord(job=name)], [NAME], FormatOptions(), Layout(False))
    assert line.isprintable()
    assert len(line) == 9


@pytest.mark.parametrize(
    ("seconds", "text"),
    [(0, "00:00:00"), (0.0009, "00:00:00"), (1.001, "00:01.001"), (3599.9999, "59:59.999"), (90061.5, "1-01:01:01")],
)
def test_cpu_time(seconds, text):
    assert formats.format_cpu_time(seconds) == text


def test_there_is_no_unit_above_peta():
    assert formats.format_size(2**60) == "1024P"


def test_mean_watts_leave_out_the_meters_gaps(table):
    record = step()
    record.elapsed_s, record.energy = 100.0, Energy(node_joules=15000.0, coverage=0.5)
    assert "energy=300," in table("-nP -o TRESUsageOutTot", [record])
    record.energy.scope = "cpu+gpu"  # the CPUs were read while the GPUs were not
    assert "energy=150," in table("-nP -o TRESUsageOutTot", [record])
