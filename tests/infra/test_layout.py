"""The docs and the folders say what the code does."""

import ast
import graphlib
import re
from collections import defaultdict
from dataclasses import fields, is_dataclass
from pathlib import Path

import pytest

import jobacct.collector
from jobacct.collector.core import record

ROOT = Path(__file__).parents[2]
# A folder may import only those before it.
LAYERS = "cgroup bpf core host config trackers gpu energy profiles history step launch reports usage compare"
LAYERS += " service hub cli"
SOURCES = [path for top in ("cgroup", "bpf", "collector") for path in (ROOT / top).rglob("*.py")]


def module_name(path):
    return ".".join(("jobacct", *path.relative_to(ROOT).with_suffix("").parts)).removesuffix(".__init__")


def imports_by_module():
    """Imports inside functions and those for the type checker count too."""
    graph = {module_name(path): set() for path in SOURCES}
    for path in SOURCES:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                graph[module_name(path)].update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{path} has a relative import"
                names = (f"{node.module}.{alias.name}" for alias in node.names)
                graph[module_name(path)].update(name if name in graph else node.module for name in names)
    return graph


def test_no_modules_import_one_another():
    try:
        graphlib.TopologicalSorter(imports_by_module()).prepare()
    except graphlib.CycleError as error:
        pytest.fail(" imports ".join(reversed(error.args[1])))


def test_reports_need_no_tracker():
    reports = {name: found for name, found in imports_by_module().items() if ".reports." in name}
    assert reports
    assert [name for name, found in reports.items() if any(".trackers" in one for one in found)] == []


def test_no_two_classes_share_a_name():
    homes = defaultdict(list)
    for path in SOURCES:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ClassDef):
                homes[node.name].append(module_name(path))
    assert {name: modules for name, modules in homes.items() if len(modules) > 1} == {}


def test_imports_run_one_way():
    order = LAYERS.split()
    for path in SOURCES:
        parts = [part for part in path.relative_to(ROOT).parts[:-1] if part != "collector"]
        modules = [node.module for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom)]
        for module in modules if parts else ():
            if match := re.match(r"jobacct\.(?:collector\.)?(\w+)", module or ""):
                allowed = {parts[0]} if parts[0] in ("cgroup", "bpf", "core") else order[: order.index(parts[0]) + 1]
                assert match[1] in allowed or module == "jobacct.collector", f"{path} imports {module}"


def test_every_key_of_the_record_is_documented():
    words = set(re.findall(r"\w+", (ROOT / "docs/record.md").read_text()))
    assert {
        field.name for kind in vars(record).values() if is_dataclass(kind) for field in fields(kind)
    } - words == set()


def test_every_public_name_is_documented():
    text = (ROOT / "docs/api.md").read_text()
    methods = [name for name in vars(jobacct.collector.Gather) if not name.startswith("_")]
    assert all(getattr(jobacct.collector, name) for name in jobacct.collector.__all__)
    assert [name for name in (*jobacct.collector.__all__, *methods) if f"`{name}" not in text] == []
