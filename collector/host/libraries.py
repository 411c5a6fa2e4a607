"""How to add an optional library, which depends on how jobacct was installed."""

import sys


def how_to_add(library: str) -> str:
    # The .deb and the .rpm see no folder of pip's but this one (scripts/packager/files/start.py).
    for folder in sys.path:
        if "/jobacct-extras/" in folder:
            return f"run '{sys.orig_argv[0]} -m pip install --target {folder} {library}' as root"
    return f"run 'pip install {library}'"
