"""Times as sacct reads and prints them: known values, and Slurm's own library on many more."""

import json
import os
import random
import subprocess
import sys
import time
from datetime import datetime
from unittest import mock

import pytest

from jobacct.collector.core.errors import InputError
from jobacct.collector.reports.sacct_times import format_time, parse_time
from tests.support.slurm_oracle import installed

NOW = datetime(2026, 1, 10, 9)
ZONE = "CET-1CEST,M3.5.0,M10.5.0/3"

# Each answer comes with the clock's second, and is asked for again if that moved on meanwhile.
ASK_SLURM = """
import ctypes, json, os, sys
slurm, libc = ctypes.CDLL(sys.argv[1], os.RTLD_DEEPBIND | os.RTLD_LAZY), ctypes.CDLL(None)
slurm.parse_time.restype = libc.time.restype = ctypes.c_long
def answer(question):
    if isinstance(question, str):
        return slurm.parse_time(question.encode(), 1)
    slurm.slurm_make_time_str(ctypes.byref(ctypes.c_long(question)), text := ctypes.create_string_buffer(256), 256)
    return text.value.decode()
def steady(question):
    now, found = libc.time(None), answer(question)
    return (now, found) if libc.time(None) == now else steady(question)
json.dump([steady(question) for question in json.load(sys.stdin)], sys.stdout)
"""


def ask_slurm(questions):
    command = [sys.executable, "-I", "-c", ASK_SLURM, installed()[0]]
    done = subprocess.run(command, input=json.dumps(questions), capture_output=True, text=True, check=True)
    return [(question, *answer) for question, answer in zip(questions, json.loads(done.stdout), strict=True)]


@pytest.fixture(autouse=True)
def zone():
    with mock.patch.dict(os.environ, TZ=ZONE):
        time.tzset()
        yield
    time.tzset()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("now - 30 days", "2025-12-11 09:00"),
        ("NOW -1Week", "2026-01-03 09:00"),
        ("now-2h", "2026-01-10 07:00"),
        ("now-1day-08:15", "2026-01-09 08:15"),
        ("uts1700000000", "2023-11-14 23:13:20"),
        ("today-08:00", "2026-01-10 08:00"),
        ("noon tomorrow", "2026-01-11 12:00"),
        ("yesterday 8pm", "2026-01-09 20:00"),
        ("elevenses", "2026-01-10 11:00"),
        ("12:30am", "2026-01-10 00:30"),
        ("23:00", "2026-01-10 23:00"),
        ("12/01", "2025-12-01"),
        ("0201-teatime", "2025-02-01 16:00"),
        ("01/31", "2026-01-31"),
        ("12/01/26", "2026-12-01"),
        ("12/01/2024", "2024-12-01"),
        ("2026-02-31", "2026-03-03"),
        ("2026-1-2T3:04", "2026-01-02 03:04"),
    ],
)
def test_forms(text, expected):
    assert parse_time(text, NOW) == datetime.fromisoformat(expected).timestamp()


def test_now_is_exact_in_the_hour_that_autumn_repeats():
    second_time = datetime(2026, 10, 25, 2, 30, fold=1)
    assert parse_time("now-60", second_time) == second_time.timestamp() - 60


BAD = ["", "-", "uts5", "uts" + "9" * 30, "now-", "now-1month", "now-08:00", "now-" + "9" * 5000, "24:00", "13:00pm"]
BAD += ["8:", "13/01", "01/32", "2026", "20260102", "0000-01-01", "٠١/٠٢", "now+9999999999weeks noon"]


@pytest.mark.parametrize("text", BAD, ids=lambda text: text[:20])
def test_what_is_not_a_time(text):
    with pytest.raises(InputError, match="is not a time: write"):
        parse_time(text, NOW)


def test_slurm_reads_the_same():
    days = ["today", "2026-03-29", "2024-02-30", "2025-10-5", "3/1/25", "12.31.99", "070425", "1.2."]
    days += [f"{month:02}{mark}28" for month in range(1, 13) for mark in ("/", "")]
    clocks = ["midnight", "NOON", "fika", "teatime", "8:05", "23:59:59", "12:00 AM", "12:01pm", "0:30 pm", "01:02:03PM"]
    nows = [f"now{a}{sign}{b}17{b}" for sign in "+-" for a in ("", " ") for b in ("", " ")]
    nows = [now + unit for now in nows for unit in ("", "second", "seconds", "Minutes", "hour", "days", "weeks")]
    texts = [*days, *clocks, *nows, "now", "UTS1700000000", "uts 1000000", "now-3days-noon", "now-1week 08:00"]
    pairs = [pair for day in days for clock in clocks for pair in ((day, clock), (clock, day))]
    texts += [random.Random(index).choice(["-", "T", " ", " - "]).join(pair) for index, pair in enumerate(pairs)]
    for text, now, theirs in ask_slurm(texts):
        # Slurm goes through local time, which loses which of autumn's two hours was meant.
        ours = parse_time(text, datetime.fromtimestamp(now))
        assert (text, datetime.fromtimestamp(ours)) == (text, datetime.fromtimestamp(theirs))


@pytest.mark.parametrize(
    ("form", "unix_s", "expected"),
    [
        ("%FT%T%z", 1700000000.9, "2023-11-14T23:13:20+0100"),
        ("%T %Z", 1690000000, "06:26:40 CEST"),
        ("%s", 1698543000, "1698543000"),  # in the repeated hour
        ("standard", 1700000000, "2023-11-14T23:13:20"),
        ("relative", 1700000000, "23:13:20"),
        ("relative", 1699900000, "Ystday 19:26"),
        ("relative", 1699000000, "3 Nov 09:26"),
        ("relative", 1670000000, "2 Dec 2022"),
        ("relative", None, "Unknown"),
    ],
)
def test_formats(monkeypatch, form, unix_s, expected):
    monkeypatch.setenv("SLURM_TIME_FORMAT", form)
    with mock.patch.object(time, "time", return_value=1700000000):
        assert format_time(unix_s) == expected


@pytest.mark.parametrize("form", ["", "standard", "relative", "nonsense", "%FT%T%z", "%a %e %b %Z %s"])
def test_slurm_prints_the_same(monkeypatch, form):
    monkeypatch.setenv("SLURM_TIME_FORMAT", form)
    answers = ask_slurm([int(time.time()) + days * 86400 for days in range(-400, 400)])
    with mock.patch.object(time, "time", return_value=answers[0][1]):  # Slurm finds today's date only once
        assert [format_time(unix_s) for unix_s, _, _ in answers] == [text for _, _, text in answers]
