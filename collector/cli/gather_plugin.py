"""`jobacct gather-plugin`: writes the plugins that put jobacct's figures in Slurm's own accounting."""

import argparse
import os

from jobacct.collector.cli.spank_plugin import add_include_argument
from jobacct.collector.core.errors import InputError
from jobacct.collector.service.plugins.build import ENERGY, GATHER
from jobacct.collector.service.plugins.copies import obtain, put

EXAMPLE = """
jobacct gather-plugin --output /usr/local/lib/jobacct
# In slurm.conf: PluginDir=SLURM'S_OWN_FOLDER:/usr/local/lib/jobacct
#                JobAcctGatherType=jobacct_gather/jobacct
#                AcctGatherEnergyType=acct_gather_energy/jobacct
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--output", required=True, metavar="FOLDER", help=f"where to put {GATHER} and {ENERGY}")
    add_include_argument(parser)


def main(args: argparse.Namespace) -> int:
    plugins = {os.path.join(args.output, name): obtain(name, args.include) for name in (GATHER, ENERGY)}
    umask = os.umask(0o022)  # each user's sstat loads them too
    try:
        os.makedirs(args.output, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot make the folder {args.output!r}: {error.strerror}", "choose another") from error
    finally:
        os.umask(umask)
    put(plugins)
    return 0
