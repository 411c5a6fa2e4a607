"""Which script an interpreter's command line names. In doubt it names none, since other words may be secrets."""

from collections.abc import Iterator
from typing import NamedTuple


class Syntax(NamedTuple):
    """An interpreter's options. Short ones are letters, which may be run together; long ones are whole words."""

    inline: str = ""  # the program is an argument, or comes from standard input
    valued: str = ""  # the value is the rest of the word, or else the next word
    detached: str = ""  # the value is the next word, whatever follows in this one
    attached: str = ""  # the rest of the word is the value, if there is one
    naming: str = ""  # the value is the script
    long_inline: tuple[str, ...] = ()
    long_valued: tuple[str, ...] = ()
    long_naming: tuple[str, ...] = ()
    suffixes: tuple[str, ...] = ()  # if it has long options that we do not know, what tells a script from their value
    signs: str = "-"  # what an option starts with
    clusters: bool = True  # False: every option is a long one, even with one dash
    positional: bool = True  # False: only an option names a script


_SHELL = Syntax("cs", detached="oO", long_valued=("--rcfile", "--init-file"), signs="-+")
_PYTHON = Syntax("c", "WXQ", naming="m", long_valued=("--check-hash-based-pycs", "--jit"))
_NODE = Syntax(
    "ep",
    "rC",
    long_inline=("--eval", "--print", "--run"),
    long_valued=("--require", "--import", "--loader", "--experimental-loader", "--test-reporter", "--watch-path"),
    suffixes=(".js", ".mjs", ".cjs", ".ts"),
)
_JAVA = Syntax(
    long_valued=(
        *("-cp", "-classpath", "--class-path", "-p", "--module-path", "--upgrade-module-path", "--source"),
        *("--add-modules", "--limit-modules", "--add-opens", "--add-exports", "--add-reads", "--patch-module"),
        *("--enable-native-access", "-d", "--describe-module"),
    ),
    long_naming=("-jar", "-m", "--module"),
    clusters=False,
)
# By command name, without a version at its end.
INTERPRETERS = {
    **dict.fromkeys(("sh", "bash", "dash", "ash"), _SHELL),
    **dict.fromkeys(("zsh", "ksh"), Syntax("cs", "o", long_valued=("--emulate",), signs="-+")),
    **dict.fromkeys(("csh", "tcsh"), Syntax("cs")),
    **dict.fromkeys(("python", "pypy", "platform-python"), _PYTHON),
    **dict.fromkeys(("node", "nodejs", "node-MainThread"), _NODE),
    "perl": Syntax("eE", "I", attached="CDFMVimx:"),
    "ruby": Syntax("e", "CEIXr", attached="FKWix", suffixes=(".rb",)),
    "Rscript": Syntax("e", "g"),
    "R": Syntax("e", "dg", naming="f", long_inline=("--args",), long_naming=("--file",), positional=False),
    "julia": Syntax(
        "eE", "CHJLpt", "", "Og", "m", ("--eval", "--print"), ("--load", "--machine-file"), ("--module",), (".jl",)
    ),
    "java": _JAVA,
    "php": Syntax("rRBEaS", "cdtz", naming="fF", suffixes=(".php",)),
    "lua": Syntax("e", "l"),
}


def script_word(syntax: Syntax, words: Iterator[str]) -> str | None:
    """The script, module or class among an interpreter's arguments."""
    may_be_value = False
    for word in words:
        if word == "--":
            return next(words, None) if syntax.positional else None
        if len(word) < 2 or word[0] not in syntax.signs:
            if word.startswith("@") or (may_be_value and not word.endswith(syntax.suffixes)):
                return None  # java's @file may hold the main class
            return word if syntax.positional else None
        may_be_value = False
        if word.startswith("--") or not syntax.clusters:
            name, equals, value = word.partition("=")
            if name in syntax.long_inline:
                return None
            if name in syntax.long_naming:
                return value if equals else next(words, None)
            if not equals and name in syntax.long_valued:
                next(words, None)
            elif not equals and not name.startswith("--no-"):
                may_be_value = bool(syntax.suffixes)
            continue
        for after, letter in enumerate(word[1:], 2):
            if letter in syntax.inline:
                return None
            if letter in syntax.naming:
                return word[after:] or next(words, None)
            if letter in syntax.detached or (letter in syntax.valued and not word[after:]):
                next(words, None)
            if letter in syntax.valued or letter in syntax.attached:
                may_be_value = letter in syntax.attached and not word[after:] and bool(syntax.suffixes)
                break
    return None
