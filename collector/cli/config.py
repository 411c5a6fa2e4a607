"""`jobacct config`: the settings in force, and where each came from."""

import argparse
import json

from jobacct.collector.cli.table import print_lines
from jobacct.collector.config import add_options, load_settings
from jobacct.collector.config.settings import OPTIONS, SECRETS, Settings
from jobacct.collector.core.text import printable

EXAMPLE = """
jobacct config
jobacct config --slurm-conf /etc/slurm --mem 4G
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print values in bytes and seconds, as JSON")
    add_options(parser, *(key for key in OPTIONS if key not in (*SECRETS, "slurm_conf")))


def main(args: argparse.Namespace) -> int:
    settings = load_settings(vars(args))
    if args.json:
        print(json.dumps({key: _as_json(settings, key) for key in OPTIONS}, indent=2))
        return 0
    print_lines(printable(f"{_as_toml(settings, key):39} # {_origin(settings, key)}") for key in OPTIONS)
    return 0


def _origin(settings: Settings, key: str) -> str:
    return settings.origins.get(key, "default").removesuffix(f": {key}")


def _as_json(settings: Settings, key: str) -> dict[str, object]:
    value = getattr(settings, key)
    if key in SECRETS and value:
        value = "(hidden)"
    return {"value": value._asdict() if key == "freq" else value, "origin": _origin(settings, key)}


def _as_toml(settings: Settings, key: str) -> str:
    """A line that, in a file, sets the same value."""
    value, kind = getattr(settings, key), OPTIONS[key].metavar
    if value is None or key in SECRETS:
        return f"# {key} is {'not set' if value is None else 'hidden'}"
    if kind in ("SIZE", "BYTES"):
        power = max(power for power in range(5) if value % 1024**power == 0) if value else 0
        value = f"{value // 1024**power}{'BKMGT'[power]}"
    elif kind == "DURATION":
        value = f"{value:.15g}s"
    elif kind == "HOST:PORT":
        value = ("[{}]:{}" if ":" in value[0] else "{}:{}").format(*value)
    elif key == "freq":
        value = ",".join(f"{name}={period:g}" for name, period in value._asdict().items() if period is not None)
    elif isinstance(value, float) and value.is_integer():
        value = int(value)
    return f"{key} = {json.dumps(value, ensure_ascii=False)}"
