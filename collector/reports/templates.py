"""Jinja, set up so that whatever a page prints stays text."""

import jinja2
from markupsafe import Markup

from jobacct.collector.core.text import printable


def templates_of(*packages: str) -> jinja2.Environment:
    return jinja2.Environment(
        loader=jinja2.ChoiceLoader([jinja2.PackageLoader(f"jobacct.collector.{name}", ".") for name in packages]),
        autoescape=True,
        finalize=_as_text,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )


def _as_text(value: object) -> object:
    """Every value that a template prints comes through here, and is then escaped as HTML."""
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value
