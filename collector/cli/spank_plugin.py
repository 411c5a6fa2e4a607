"""`jobacct spank-plugin`: builds the plugin that tells the node service of each step."""

import argparse
import os

from jobacct.collector.host.output import OutputFile
from jobacct.collector.service.plugins.build import SPANK, build

EXAMPLE = """
jobacct spank-plugin --output /usr/local/lib/jobacct-spank.so
echo 'optional /usr/local/lib/jobacct-spank.so' >> /etc/slurm/plugstack.conf
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--output", required=True, metavar="FILE", help="the plugin; an old one is replaced without harm to its users")
    add_include_argument(parser)


def add_include_argument(parser: argparse.ArgumentParser) -> None:
    text = "the folder that holds slurm/spank.h, if the compiler ($CC) needs telling"
    parser.add_argument("--include", metavar="FOLDER", help=text)


def open_plugin_file(path: str) -> OutputFile:
    output = OutputFile(path)
    if not output.in_place:  # whatever the umask: each user's srun loads it too, and complains if it cannot
        os.fchmod(output.stream.fileno(), 0o644)
    return output


def main(args: argparse.Namespace) -> int:
    with open_plugin_file(args.output) as output:
        output.commit(build(SPANK, args.include))
    return 0
