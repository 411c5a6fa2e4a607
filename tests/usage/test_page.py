"""The usage page as a browser sees it."""

import json
import os
import re
import shutil
import subprocess
from datetime import date, timedelta
from html import unescape

import pytest

from jobacct.collector.core.record import Limits
from jobacct.collector.core.text import printable
from jobacct.collector.usage.page import render_usage
from jobacct.collector.usage.rows import stored_text
from jobacct.collector.usage.sqlite_engine import sqlite_engine
from tests.support.history import HOSTILE, MIB, jobacct, step, store
from tests.usage.flat import ALL_PARTS, asked, at, drawn_rows, job

MARKUP = ["</span><script>", "</style><img>", '" onload="x', "{{ 7*7 }}&lt;", HOSTILE]

# The page allows no script, so it is inspected from frames around it.
PROBE = """<!DOCTYPE html><iframe src="page.html" width="1200"></iframe><iframe src="page.html" width="360"></iframe>
<pre id="answer"></pre><script>
onload = () => {
  const all = selector => [...frames[0].document.querySelectorAll(selector)];
  const lengths = (selector, side) => all(selector).map(bar => [...bar.children].map(
    piece => piece.getBoundingClientRect()[side] / bar.getBoundingClientRect()[side]));
  answer.textContent = JSON.stringify({
    tags: all("*").map(e => e.localName),
    attributes: all("*").flatMap(e => e.getAttributeNames()),
    text: Object.fromEntries(all("header, [id]").map(e => [e.id, e.textContent])),
    bars: lengths("#groups td.bar div", "width"),
    days: lengths("#timeline .columns > div", "height"),
    peaks: all("#peaks .columns > div").map(e => e.title),
    overflow: [0, 1].map(n => frames[n].document.documentElement).map(e => e.scrollWidth - e.clientWidth),
  });
};
</script>"""


def browse(folder):
    (folder / "probe.html").write_text(PROBE)
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or pytest.fail("install chromium")
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --allow-file-access-from-files --dump-dom"
    flags += " --no-sandbox" * (os.geteuid() == 0)
    command = [chromium, *flags.split(), f"--user-data-dir={folder}/profile", f"file://{folder}/probe.html"]
    dom = subprocess.run(command, capture_output=True, text=True, check=True, timeout=200).stdout
    return json.loads(unescape(re.search(r'<pre id="answer">(.*?)</pre>', dom, re.S)[1]))


def test_bars_are_to_scale_and_names_stay_text(tmp_path):
    first, last = (date.today() - timedelta(days) for days in (5, 2))
    noon = at(f"{first}T12:00")
    for number, text in enumerate(MARKUP):
        labels = {"name": text, "tags": {"k": text}, "account": text, "limits": Limits(cpus=4, mem_bytes=400 * MIB)}
        store(step(str(number), start=noon + 86400 * (number > 3), cpu_s=5.0 * (number + 1), **labels))
    flags = ["-S", first, "-E", last, "--by", "name,tag,account"]
    assert jobacct("usage", *flags, "--html", tmp_path / "page.html") == (0, "", "")
    page = browse(tmp_path)
    assert not {"script", "img", "a", "link", "iframe"} & set(page["tags"])
    assert not [name for name in page["attributes"] if name.startswith("on") or name in ("src", "href")]
    for text in (printable(stored_text(text)) for text in MARKUP):
        assert page["text"]["groups"].count(text) == 6
        assert text in page["text"]["wasteful"] and text in page["text"]["suggestions"]
    assert page["bars"][:2] == [pytest.approx([1 / 8, 7 / 8], abs=0.02), pytest.approx([1 / 4, 3 / 4], abs=0.02)]
    assert page["days"] == [pytest.approx(day, abs=0.01) for day in ([50 / 200, 110 / 200], [25 / 200, 15 / 200], [])]
    assert page["peaks"] == ["64 MiB to 128 MiB: 5 jobs"]
    assert "125 s" in page["text"]["figures"] and f"{first} to {last}" in page["text"][""]
    assert page["overflow"] == [0, 0]
    assert jobacct("usage", *flags, "--name", ",".join(MARKUP), "--html", tmp_path / "page.html").status == 0
    assert not re.search("<script|<img", (tmp_path / "page.html").read_text())


@pytest.mark.parametrize(
    ("rows", "said"),
    [
        ([], "No such job ran"),
        ([job(1, complete=False)], "Incomplete: 1 job"),
        ([job(1, elapsed_s=0, cpu_s=0, allocated_cpu_s=0, wasted_cpu_s=0, peak_bytes=0)], "0 B to 16 MiB: 1 job"),
        ([job(1, cpu_s=1e-6, peak_bytes=1 << 50), job(2, 1.1e9, cpu_s=-1, wasted_cpu_s=-5)], "8 TiB or more: 1 job"),
        (drawn_rows(4), "Jobs that wasted the most GPU time"),
    ],
    ids=["none", "unknown", "zero", "extreme", "drawn"],
)
def test_any_jobs_make_a_page(rows, said):
    with sqlite_engine(rows) as engine:
        page = render_usage(asked(engine, by=["job"], parts=ALL_PARTS))
    assert said in page
    assert not re.search(r"\b(None|nan|inf)\b", page)
