"""The alert rules, as promtool evaluates them."""

import json
import re
import subprocess

import pytest

from tests.support.history import jobacct
from tests.support.service import MockStep
from tests.support.steps import wait_until

# A sample a minute for 25 hours. For each rule: when to look, series that must fire it, and series that must not.
CLOCK = "0+60x1500"
CASES = {
    "Down": ("10m", {"up": "1 0x10"}, {"up": "1x6 0x3"}),
    "Restarting": ("10m", {"process_start_time_seconds": "0+1x10"}, {"process_start_time_seconds": "1x5 2x5"}),
    "HubStalled": ("30m", {"hub_unsent": "3x30"}, {"hub_unsent": "3x30", "hub_delivery_time_seconds": CLOCK}),
    "SpoolStalled": (
        "30m",
        {"spool_unsent": "3x30", "spool_delivery_time_seconds": "0x30"},
        {"spool_unsent": "0x30", "spool_delivery_time_seconds": "0x30"},
    ),
    "HubRefuses": ("10m", {"hub_refused_total": "0x5 1x5"}, {"hub_refused_total": "4x10"}),
    "MissesSteps": ("10m", {"steps_missed_total": "0x5 1x5"}, {"steps_missed_total": "4x5 0x5"}),
    "IncompleteRecords": (
        "3h",
        {"steps_incomplete_total": "0+1x180", 'steps_ended_total{state="FAILED"}': "0+2x180"},
        # One restart under a hundred running steps is no reason to alert.
        {"steps_incomplete_total": "0x130 100x50", 'steps_ended_total{state="FAILED"}': "0+2x180"},
    ),
    "Faults": ("10m", {"faults_total": "0x5 1x5"}, {"faults_total": "0x10"}),
    "NotWatching": ("40m", {"watching": "0x40"}, {"watching": "0x20 1x20"}),
    "ReloadRefused": ("10m", {"reload_ok": "1 0x10"}, {"reload_ok": "0x3 1x7"}),
    "MixedVersions": (
        "25h",
        {'info{version="1"}': "1x1500", 'info{version="2"}': "1x1500"},
        {'info{version="1"}': "1x600", 'info{version="2"}': "1x1500"},
    ),
}


@pytest.fixture
def rules():
    return jobacct("daemon", "--print=alerts").out


def case(alert, when, series, fires):
    def full(selector):
        name, _, labels = selector.rstrip("}").partition("{")
        name = name if name in ("up", "process_start_time_seconds") else f"jobacct_service_{name}"
        return f'{name}{{job="jobacct",instance="n1",{labels}}}'

    expected = [{"labels": f'{{alertname="Jobacct{alert}"}}', "value": 1}] * fires
    query = {"expr": 'count by (alertname) (ALERTS{alertstate="firing"})', "eval_time": when, "exp_samples": expected}
    inputs = [{"series": full(selector), "values": values} for selector, values in series.items()]
    return {"name": f"{alert} {fires}", "interval": "1m", "input_series": inputs, "promql_expr_test": [query]}


def test_each_rule_fires_alone_on_its_fault_and_not_on_a_near_miss(rules, tmp_path):
    assert re.findall(r"alert: Jobacct(\w+)", rules) == sorted(CASES, key=lambda name: rules.index(f"Jobacct{name}"))
    (tmp_path / "alerts.yml").write_text(rules)
    tests = [
        case(alert, when, series, series is bad) for alert, (when, bad, good) in CASES.items() for series in (bad, good)
    ]
    (tmp_path / "tests.yml").write_text(json.dumps({"rule_files": ["alerts.yml"], "tests": tests}))
    for words in ("check", "rules", "alerts.yml"), ("test", "rules", "tests.yml"):
        done = subprocess.run(["promtool", *words], cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.kernel
@pytest.mark.host
def test_the_rules_ask_only_for_what_a_scrape_without_a_token_gets(rules, top, daemon, hub, tmp_path):
    daemon.start("--no-metrics-open", "--spool", tmp_path)
    MockStep(top, 1).fork(0, ["/bin/true"]).start(daemon).end(daemon)
    names = set(re.findall(r"\b(?:jobacct|process)_\w+", rules))
    assert len(names) > 10
    wait_until(lambda: names <= set(re.findall(r"^\w+", daemon.page(), re.MULTILINE)), f"all of {names}")
