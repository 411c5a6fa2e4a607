"""The program of memory_workload.c, whose `main` lists the modes."""

from pathlib import Path

from tests.support.workloads import built

MEMORY_WORKLOAD = built(Path(__file__).with_name("memory_workload.c"))


def memory_workload(*words):
    return [MEMORY_WORKLOAD, *map(str, words)]
