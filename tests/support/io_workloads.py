"""The program of io_workload.c, whose `run_modes` lists the modes. The word "then" joins them."""

from pathlib import Path

from tests.support.workloads import built

IO_WORKLOAD = built(Path(__file__).with_name("io_workload.c"))


def io_workload(*words):
    return [IO_WORKLOAD, *map(str, words)]
