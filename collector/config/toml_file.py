"""jobacct's own file."""

import os
import tomllib

from jobacct.collector.config import values
from jobacct.collector.config.settings import OPTIONS, Assignment
from jobacct.collector.config.text_file import read_text
from jobacct.collector.core.errors import InputError


def read_toml(path: str) -> list[Assignment]:
    text = read_text(path, 1)
    try:
        table = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f'{path} is not valid TOML: {error}; give each key once, as in mem = "4G"') from None
    entries: dict[str, Assignment] = {}
    for spelling, value in table.items():
        key = spelling.replace("-", "_")
        if key not in OPTIONS or (isinstance(value, dict) and key != "freq"):
            raise InputError(f"{path}: {_unknown(spelling, value)}")
        if key in entries:
            raise InputError(f"{path}: {key} is set twice; remove one")
        if OPTIONS[key].parse is values.path and isinstance(value, str) and value:
            value = os.path.join(os.path.dirname(path), os.path.expanduser(value))  # not from the job's folder
        entries[key] = Assignment(key, value, f"{path}: {key}")
    return list(entries.values())


def _unknown(spelling: str, value: object) -> str:
    from difflib import get_close_matches

    guesses = [spelling]
    problem = f"unknown key {spelling!r}"
    if isinstance(value, dict):
        problem = f"[{spelling}] is a section, and the file has none"
        guesses = [guess for inner in value for guess in (f"{spelling}_{inner}", inner)][:2]
    guesses = [guess.lower()[:100] for guess in guesses]
    matches = [guess for guess in guesses if guess in OPTIONS]
    matches += [match for guess in guesses for match in get_close_matches(guess, OPTIONS, 1)]
    hint = f"did you mean {matches[0]!r}? " if matches else ""
    return f"{problem}; {hint}'jobacct config --config /dev/null' lists the keys"
