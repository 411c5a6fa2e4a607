"""`jobacct spank-plugin`: writes the plugin that tells the node service of each step."""

import argparse

from jobacct.collector.service.plugins.build import SPANK
from jobacct.collector.service.plugins.copies import obtain, put

EXAMPLE = """
jobacct spank-plugin --output /usr/local/lib/jobacct-spank.so
echo 'optional /usr/local/lib/jobacct-spank.so' >> /etc/slurm/plugstack.conf
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--output", required=True, metavar="FILE", help="the plugin; an old one is replaced without harm to its users")
    add_include_argument(parser)


def add_include_argument(parser: argparse.ArgumentParser) -> None:
    text = "compile with $CC and the folder that holds slurm/spank.h, and take no ready-made plugin"
    parser.add_argument("--include", metavar="FOLDER", help=text)


def main(args: argparse.Namespace) -> int:
    put({args.output: obtain(SPANK, args.include)})
    return 0
