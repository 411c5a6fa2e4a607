"""`jobacct completion`: a script for the shell, which shtab makes from the commands' own parsers."""

import argparse
import shlex

import shtab

from jobacct.collector.cli.main import COMMANDS, command_parser

EXAMPLE = """
jobacct completion bash > /etc/bash_completion.d/jobacct
source <(jobacct completion zsh)
"""

# The job's own command line. In bash, "_files" in the function's name has shtab quote the matches as paths.
_JOB_COMMAND: shtab.CompleteType = {
    "bash": "_jobacct_command_or_files",
    "zsh": "_jobacct_command",
    "preamble": {
        "bash": """_jobacct_command_or_files() {
  [[ ${COMP_WORDS[COMP_CWORD-1]} == -- ]] && compgen -c -- "$1" || compgen -f -- "${COMP_WORDS[COMP_CWORD]}"
}""",
        "zsh": "_jobacct_command() { compset -N -- ; _normal }",
    },
}
_BY_METAVAR = {"FILE": shtab.FILE, "PATH": shtab.FILE, "FOLDER": shtab.DIRECTORY}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shell", choices=("bash", "zsh"))


def script_for(shell: str) -> str:
    """As a file in the shell's own folder of completions."""
    program = argparse.ArgumentParser(prog="jobacct")
    commands = program.add_subparsers()
    for name, (_, summary) in COMMANDS.items():
        for action in commands.add_parser(name, help=summary, parents=[command_parser(name)], add_help=False)._actions:
            if action.nargs == argparse.REMAINDER:
                vars(action).update(help="the command", complete=_JOB_COMMAND)
            elif action.metavar in _BY_METAVAR:
                vars(action).update(complete=_BY_METAVAR[str(action.metavar)])
            elif "|" in str(action.metavar):
                action.choices = str(action.metavar).split("|")
    script: str = shtab.complete(program, shell)
    return script.replace('"(*):', '"*:') if shell == "zsh" else script  # or only the first of FILE... is completed


def main(args: argparse.Namespace) -> int:
    script = script_for(args.shell)
    if args.shell == "zsh":
        # The script registers itself only under eval, and only once compinit has run.
        script = f"(( $+functions[compdef] )) || {{ autoload -Uz compinit && compinit }}\neval {shlex.quote(script)}"
    print(script)
    return 0
