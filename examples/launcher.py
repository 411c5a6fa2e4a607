#!/usr/bin/env python3
"""A launcher daemon that can be killed and restarted at any moment, and keeps one record for each step.

It runs each file NAME.json in a folder as step NAME of one job, and puts the record in NAME.record. A file holds the
command, and may hold a number of tasks and settings:

    echo '{"command": ["sleep", "5"], "ntasks": 2, "mem": "100M", "time": "1m"}' > queue/first.json
    sudo python examples/launcher.py queue --job 42 [--until-empty]

Write a file under another name and then rename it. The history tells which steps have run, so use each name once in a
job. SIGTERM leaves the steps running, for the next daemon to take up.
Under systemd, give its unit Delegate=yes and KillMode=process.
"""

import argparse
import asyncio
import fcntl
import json
import os
import signal
from pathlib import Path

from jobacct.collector import Gather, InputError, JobacctError, StepRecord

OPEN: set[Gather] = set()


def leave() -> None:
    for gather in OPEN:
        gather.detach()
    os._exit(0)  # asyncio would kill the tasks as it shuts down


def keep(path: Path, text: str) -> None:
    (draft := path.with_suffix(".draft")).write_text(text)
    draft.rename(path)


def show(record: StepRecord) -> None:
    used = f"{record.cpu.total_s} s of CPU, {record.memory.peak_bytes} bytes"
    print(f"{record.job}.{record.step} {record.state}: {used}", flush=True)


async def run_task(gather: Gather, command: list[str], rank: int) -> None:
    environment = os.environ | {"RANK": str(rank)}
    process = await gather.create_subprocess_exec(*command, task_id=rank, env=environment, start_new_session=True)
    gather.remove_task(process.pid, returncode=await process.wait())


async def run_step(job: str, path: Path) -> StepRecord | None:
    settings = json.loads(path.read_text())
    command, count = settings.pop("command"), settings.pop("ntasks", 1)
    try:
        gather = Gather.reattach(job, path.stem, on_sample=show, on_end=show)
    except InputError:  # no earlier daemon began it
        gather = Gather(job, path.stem, command=command, on_sample=show, on_end=show, **settings)
    OPEN.add(gather)
    try:
        record = gather.record()
        if not record or record.state in ("RUNNING", "SUSPENDED"):
            begun = {task.task_id for task in record.tasks} if record else set()
            await asyncio.gather(*(run_task(gather, command, rank) for rank in range(count) if rank not in begun))
        while not gather.wait(0):  # for tasks that an earlier daemon started, which are not our children
            await asyncio.sleep(0.05)
    finally:
        OPEN.discard(gather)
        record = await asyncio.to_thread(gather.close)
    return record


async def see_through(job: str, path: Path) -> None:
    try:
        record = await run_step(job, path)
        keep(path.with_suffix(".record"), json.dumps(record and record.to_dict()))
    except (JobacctError, OSError, ValueError, KeyError, TypeError) as error:
        keep(path.with_suffix(".record"), json.dumps({"error": str(error)}))


async def serve(folder: Path, job: str, until_empty: bool) -> None:
    running: dict[Path, asyncio.Task[None]] = {}
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, leave)
    while True:
        waiting = [path for path in sorted(folder.glob("*.json")) if not path.with_suffix(".record").exists()]
        if until_empty and not waiting:
            return
        running = {path: running.get(path) or asyncio.create_task(see_through(job, path)) for path in waiting}
        await asyncio.sleep(0.1)


def main() -> None:
    parser = argparse.ArgumentParser(description="Run the steps in a folder.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--job", required=True)
    parser.add_argument("--until-empty", action="store_true", help="exit when every step has its record")
    args = parser.parse_args()
    fcntl.flock(os.open(args.folder, os.O_RDONLY), fcntl.LOCK_EX)  # wait for the previous daemon to leave
    asyncio.run(serve(args.folder, args.job, args.until_empty))


if __name__ == "__main__":
    main()
