"""The page as a browser sees it."""

import json
import os
import re
import shutil
import subprocess
import sys
from html import unescape

import pytest

from jobacct.collector.core.record import (
    Cpu,
    Energy,
    Filesystem,
    Io,
    Limits,
    Memory,
    Oom,
    OomProcess,
    PeakProcess,
    Quality,
)
from jobacct.collector.core.text import printable
from tests.support.devices import GIB, gpu, training
from tests.support.history import HOSTILE, MIB, jobacct, process, running, step, store

MARKUP = ["</b><script>", "</style><img>", '" onload="x', "{{ 7*7 }}&lt;", HOSTILE]

# The page allows no script, so it is inspected from a frame around it.
PROBE = """<!DOCTYPE html><iframe src="page.html" width="WIDTH" height="2000"></iframe><pre id="answer"></pre><script>
onload = () => {
  const page = frames[0].document, all = selector => [...page.querySelectorAll(selector)];
  const across = (part, whole) => {
    const [a, b] = [part.getBoundingClientRect(), whole.getBoundingClientRect()];
    return [(a.left - b.left) / b.width, (a.right - b.left) / b.width];
  };
  answer.textContent = JSON.stringify({
    tags: [...new Set(all("*").map(e => e.localName))],
    attributes: [...new Set(all("*").flatMap(e => e.getAttributeNames()))],
    text: page.body.innerText,
    commands: all("#commands td code").map(e => e.textContent),
    bars: all(".lane b").map(e => ({tip: e.title, across: across(e, e.parentNode)})),
    dots: all(".dot").map(e => ({text: e.textContent, across: across(e, e.parentNode), bottom: e.style.bottom})),
    charts: Object.fromEntries(all(".chart").map(e => [e.querySelector("h2").textContent, {
      text: e.innerText,
      heights: [...e.querySelectorAll(".area")].map(path => path.getBBox().height),
      top: [...e.querySelectorAll(".y")].at(-1).textContent,
    }])),
    tables: Object.fromEntries(["gpus", "filesystems"].map(id => [id, all(`#${id} tr`).map(
      row => [...row.cells].map(cell => cell.textContent.trim()))])),
    squares: all(".squares i").map(e => [e.title, e.className]),
    gpus_height: page.querySelector("#gpus")?.offsetHeight,
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
  });
};
</script>"""


@pytest.fixture
def browse(tmp_path):
    def browse(job="1", width=1200):
        assert jobacct("report", job, "--html", tmp_path / "page.html") == (0, "", "")
        (tmp_path / "probe.html").write_text(PROBE.replace("WIDTH", str(width)))
        chromium = shutil.which("chromium") or shutil.which("chromium-browser") or pytest.fail("install chromium")
        flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
        flags += " --disable-component-update --disable-sync --allow-file-access-from-files --dump-dom"
        flags += " --no-sandbox" * (os.geteuid() == 0)
        command = [chromium, *flags.split(), f"--user-data-dir={tmp_path}/profile", f"file://{tmp_path}/probe.html"]
        dom = subprocess.run(command, capture_output=True, text=True, check=True, timeout=200).stdout
        return json.loads(unescape(re.search(r'<pre id="answer">(.*?)</pre>', dom, re.S)[1]))

    return browse


def assert_inert(page):
    assert not {"script", "img", "a", "link", "iframe"} & set(page["tags"])
    assert not [name for name in page["attributes"] if name.startswith("on") or name in ("src", "href")]
    assert all(line.replace("\t", "").isprintable() for line in page["text"].split("\n"))


def test_curves_and_bars_are_drawn_to_scale_and_names_stay_text(browse):
    def used(t):
        return {
            "cpu": Cpu(total_s=1.5 * t),
            "memory": Memory(peak_bytes=100 * MIB, current_bytes=10 * t * MIB, cache_bytes=50 * MIB),
            "io": Io(t * 3 * MIB, 0),
            "energy": Energy(node_joules=90 * t, joules=45 * t, source=HOSTILE),
        }

    record = step(command=MARKUP, node=HOSTILE, user=HOSTILE, limits=Limits(mem_bytes=180 * MIB), **used(10))
    record.state, record.oom = "OUT_OF_MEMORY", Oom(HOSTILE, 1, HOSTILE, [OomProcess(1, HOSTILE, ancestors=MARKUP)])
    record.quality = Quality(tracker=HOSTILE, notes=MARKUP)
    processes = [process(n, None, name, 5 - n, 2 * n, 2 * n + 1.5, argv=MARKUP) for n, name in enumerate(MARKUP)]
    store(record, processes, [running(record, t, **used(t)) for t in range(1, 10)])
    page = browse()
    assert_inert(page)
    assert page["commands"] == [printable(name) for name in MARKUP]
    for n, bar in enumerate(page["bars"]):
        assert bar["tip"].startswith(f"{printable(MARKUP[n])} (pid {100 + n})\n")
        assert bar["across"] == pytest.approx([n / 5, n / 5 + 0.15], abs=0.002)
    assert len(page["bars"]) == 5
    assert {title: (chart["top"].strip(), chart["heights"]) for title, chart in page["charts"].items()} == {
        "Memory": ("200 MiB", [25, 50]),
        "CPU": ("2", [75]),
        "I/O": ("4 MiB/s", [75, 0]),
        "Power": ("100 W", [90, 45]),
    }
    assert "limit of 180.0 MiB" in page["charts"]["Memory"]["text"]
    assert page["overflow"] == 0


def test_without_samples_curves_are_estimated_and_say_so_even_on_a_phone(browse):
    processes = [process(n, None, "cc1", 0.001, n / 300, (n + 1) / 300, peak_rss_bytes=MIB) for n in range(3000)]
    store(step(cpu_s=3, command=["x" * 500]), processes)
    page = browse(width=400)
    assert (page["charts"]["CPU"]["top"].strip(), page["charts"]["CPU"]["heights"]) == ("0.4", [75])
    assert "estimated" in page["charts"]["CPU"]["text"]
    assert "2,000 of 3,000" in page["text"]
    assert page["overflow"] == 0


def test_the_peak_is_marked_on_an_uneven_series_and_scripts_stay_text(browse):
    holders = [PeakProcess(comm="sh", script=name, rss_bytes=MIB) for name in MARKUP[2:]]
    record = step(memory=Memory(90 * MIB, peak_at_s=7.5, peak_processes=holders, mapped_peak_bytes=300 * MIB))
    samples = [running(record, t, memory=Memory(current_bytes=MIB)) for t in (0.1, 0.2, 0.3, 1, 3, 7, 8)]
    store(record, [process(n, None, "sh", 5 - n, argv=["sh", name]) for n, name in enumerate(MARKUP[2:])], samples)
    page = browse(width=400)
    assert_inert(page)
    [dot], names = page["dots"], [f"sh {printable(name)}" for name in MARKUP[2:]]
    assert (dot["text"], dot["bottom"], page["charts"]["Memory"]["top"].strip()) == (
        "90.0 MiB at 7.50 s",
        "90%",
        "100 MiB",
    )
    assert sum(dot["across"]) / 2 == pytest.approx(0.75, abs=0.005)
    assert page["commands"] == names
    assert all(name in page["charts"]["Memory"]["text"] for name in names)
    assert all(text in page["text"] for text in ("8 points, 100 ms to 4.00 s apart", "Mapped files", "came at 7.50 s"))
    assert page["overflow"] == 0


def test_gpus_file_systems_and_the_network_are_drawn_and_their_names_stay_text(browse):
    record, samples = training(gpus=[gpu(0, 90, 30, name=MARKUP[0]), gpu(1, 60, 30, name=HOSTILE), gpu(2)])
    record.io.filesystems = [Filesystem(name, name, GIB, 0) for name in MARKUP]
    record.energy.scope = "cpu+dram+gpu"
    store(record, samples=samples)
    page = browse(width=400)
    assert_inert(page)
    assert page["tables"]["gpus"][1:] == [
        ["0", MARKUP[0], "1m 30s", "30.0 GiB", "80.0 GiB", "27.0 kJ", "90%"],
        ["1", printable(HOSTILE), "1m 00s", "30.0 GiB", "80.0 GiB", "18.0 kJ", "60%"],
        ["2", "NVIDIA H100", "never used", "0 B", "80.0 GiB", "0.0 J", "0%"],
    ]
    assert [row[:3] for row in page["tables"]["filesystems"][1:]] == [[printable(n)] * 2 + ["1.0 GiB"] for n in MARKUP]
    drawn = {title: (chart["top"].strip(), chart["heights"]) for title, chart in page["charts"].items()}
    assert (drawn["GPU"], drawn["GPU memory"]) == (("4", [37.5]), ("300 GiB", [20]))
    assert drawn["Network"] == ("5 MiB/s", [80, 20])
    assert "CPUs, memory and GPUs" in page["charts"]["Power"]["text"]
    assert "node" not in page["charts"]["Power"]["text"]
    assert page["overflow"] == 0


@pytest.mark.full
def test_a_thousand_gpus_fit_on_one_screen(browse):
    for node in range(125):
        gpus = [gpu(index, *(() if (node, index) == (77, 5) else (50 + index, 30))) for index in range(8)]
        store(training(node_id=node, gpus=gpus)[0])
    page = browse()
    assert len(page["squares"]) == 1000
    assert [tip for tip, style in page["squares"] if style == "unused"] == ["GPU 5 on n78: never used"]
    assert (len(page["tables"]["gpus"]), page["tables"]["gpus"][-1][:2]) == (17, ["n78", "5"])
    assert (page["gpus_height"] < 900, page["overflow"]) == (True, 0)


@pytest.mark.kernel
@pytest.mark.host
def test_a_real_parallel_build(browse, tmp_path):
    name = "<b>\x1b[1m&\n<i>"
    for n in range(8):
        (tmp_path / f"f{n}.c").write_text(f"#include <stdio.h>\nint f{n}(void) {{ return puts(__func__); }}\n")
    (tmp_path / "Makefile").write_text(f"all: {' '.join(f'f{n}.o' for n in range(8))}\n")
    shutil.copy("/bin/true", tmp_path / name)
    command = [sys.executable, "-m", "jobacct.collector", "run", "--job", "7", "--tracker", "bpf", "--"]
    subprocess.run([*command, "sh", "-c", 'make -sj2 CC=gcc && "./$0"; true', name], cwd=tmp_path, check=True)
    page = browse("7")
    assert_inert(page)
    assert {"cc1", "as", "make", printable(name)} <= set(page["commands"])
    assert sum(bar["tip"].startswith("cc1 (") for bar in page["bars"]) == 8
    assert {"Memory", "CPU", "I/O"} <= set(page["charts"])
