"""The examples of docs/launcher.md, run as the page gives them."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.steps import JOBACCT, PATIENCE_S
from tests.support.ways import way_named
from tests.support.workloads import MIB

pytestmark = [pytest.mark.kernel, pytest.mark.host]
ROOT = Path(__file__).parents[2]


def block(heading, language):
    section = (ROOT / "docs/launcher.md").read_text().partition(f"## {heading}\n")[2]
    return re.search(rf"(?s)```{language}\n(.*?)```", section)[1]


def follow(heading, folder):
    """What the commands under the heading print, and what the page says that they print."""
    lines = block(heading, "console").replace("/run/jobacct/", "run/").splitlines()
    script = "\n".join(line[2:] for line in lines if line.startswith("$ "))
    ours = {"jobacct": str(JOBACCT[0]), "jobacct-python": sys.executable, "python3": sys.executable}
    command = ["sh", "-ec", re.sub(r"\S+", lambda word: ours.get(word[0], word[0]), script)]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=PATIENCE_S)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines(), [line for line in lines if not line.startswith("$ ")]


def without_figures(lines):
    return [re.sub(r"\d[\d.]+|(?<=^job=).*", "N", line) for line in lines]


def test_prefixing_the_command(tmp_path):
    printed, shown = follow("Prefix the command", tmp_path)
    assert without_figures(printed) == without_figures(shown)
    assert 50 * MIB < int(printed[0].split()[1]) < 80 * MIB


def test_the_python_program(tmp_path):
    (tmp_path / "tasks.py").write_text(block("Use the Python API", "python"))
    printed, shown = follow("Use the Python API", tmp_path)
    assert without_figures(printed) == without_figures(shown)
    small, large = (int(line.split()[-2]) for line in printed[:2])
    assert 20 <= small < 50 <= large < 80


def test_the_c_program():
    with way_named("served") as way:
        (way.folder / "examples").mkdir()
        shutil.copy(ROOT / "examples/launcher.c", way.folder / "examples")
        printed, shown = follow("Talk to the node service", way.folder)
    assert set(without_figures(shown)) <= set(without_figures(printed))
    assert 50 * MIB < int(dict(line.split("=", 1) for line in printed)["memory.peak_bytes"]) < 160 * MIB
