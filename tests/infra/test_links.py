"""Every relative link of the manual leads to a file, and every anchor to a heading."""

import re
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parents[2]


def prose(page):
    return re.sub(r"(?ms)^ *```.*?^ *```", "", page.read_text())


def anchors(page):
    """As GitHub makes them: a repeated heading gets a number."""
    titles = (re.sub(r"\[(.*?)\]\(.*?\)", r"\1", title) for title in re.findall(r"(?m)^#+ +(.+)", prose(page)))
    counts = Counter(re.sub(r"[^\w -]", "", title.strip().lower()).replace(" ", "-") for title in titles)
    return {f"{name}-{number}" if number else name for name, count in counts.items() for number in range(count)}


def broken_links(page):
    for link in re.findall(r"\]\(([^):\s]+)\)", prose(page)):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            yield f"{page.name}: {link}"


def test_a_missing_file_or_heading_is_found(tmp_path):
    (page := tmp_path / "a.md").write_text(
        "# `acct`, again\n## `acct`, again\n```\n# code\n```\n"
        "[1](#acct-again) [2](a.md#acct-again-1) [3](https://example.org/b.md) [4](b.md) [5](a.md#code)\n"
    )
    assert list(broken_links(page)) == ["a.md: b.md", "a.md: a.md#code"]


def test_every_link_leads_somewhere():
    assert [link for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")) for link in broken_links(page)] == []


def test_the_index_lists_every_page():
    listed = set(re.findall(r"\]\(([\w-]+\.md)", (ROOT / "docs/README.md").read_text()))
    assert {page.name for page in ROOT.glob("docs/*.md")} - listed == {"README.md"}
