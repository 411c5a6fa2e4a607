"""Man pages, made from the commands' own parsers."""

import argparse
import importlib
import time

from argparse_manpage.manpage import Manpage

from jobacct.collector.cli.main import COMMANDS, command_parser
from packager.version import Build

_MANUAL = "The manual is in /usr/share/doc/jobacct/docs, and begins with README.md."


def _roff(text: str) -> str:
    return "\n".join(rf"\&{line}" for line in text.replace("\\", r"\e").replace("-", r"\-").splitlines())


def _page(name: str, parser: argparse.ArgumentParser, summary: str, sections: dict[str, str], build: Build) -> str:
    parser.epilog = None
    page = Manpage(parser)
    page.prog, page.description, page.source, page.manual = name, summary, "jobacct", "jobacct manual"
    page.date = time.strftime("%Y-%m-%d", time.gmtime(build.time_s))
    for heading, text in sections.items():
        page.add_section(heading, ">", text)
    return str(page)


def man_pages(build: Build) -> dict[str, str]:
    pages = {}
    for command, (module, summary) in COMMANDS.items():
        example = importlib.import_module(f"jobacct.collector.cli.{module}").EXAMPLE.strip()
        sections = {"examples": f".nf\n{_roff(example)}\n.fi", "see also": f".BR jobacct (1)\n.PP\n{_MANUAL}"}
        pages[f"jobacct-{command}"] = _page(f"jobacct-{command}", command_parser(command), summary, sections, build)

    summary = "tell what a job really used, and hold it to its limits"
    parser = argparse.ArgumentParser(
        "jobacct", usage="jobacct COMMAND [options]", description=f"{summary.capitalize()}."
    )
    parser.add_argument("-V", "--version", action="store_true", help="print the version")
    rows = "".join(f".TP\n.BR jobacct\\-{name} (1)\n{_roff(text)}\n" for name, (_, text) in COMMANDS.items())
    pages["jobacct"] = _page("jobacct", parser, summary, {"commands": rows, "see also": _MANUAL}, build)

    summary = "run a Python program that imports jobacct"
    usage = "jobacct-python [SCRIPT | -m MODULE | -c CODE] [ARGUMENT...]"
    about = "This is the host's Python with jobacct's own libraries. It ignores all others, and PYTHON variables."
    parser = argparse.ArgumentParser("jobacct-python", usage=usage, description=about)
    return pages | {"jobacct-python": _page("jobacct-python", parser, summary, {"see also": _MANUAL}, build)}
