"""The docs and the folders say what the code does."""

import ast
import re
from dataclasses import fields, is_dataclass
from pathlib import Path

import jobacct.collector
from jobacct.collector.core import record

ROOT = Path(__file__).parents[2]
# A folder may import only those before it.
LAYERS = "cgroup bpf core host config trackers energy profiles history step launch reports compare service cli"


def test_imports_run_one_way():
    order = LAYERS.split()
    sources = [path for top in ("cgroup", "bpf", "collector") for path in (ROOT / top).rglob("*.py")]
    for path in sources:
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


def test_links_between_pages_lead_somewhere():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for target in re.findall(r"\]\(([^):#]+)[#)]", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
