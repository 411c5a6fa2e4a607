"""Programs that tests fetch once, into the cache that the guest's kernels are in."""

import importlib
from pathlib import Path

import pytest


def downloaded(name, fill):
    """`fill(folder)` is called the first time. The folder is renamed after that, so nothing in it may need its path."""
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).parents[2] / "scripts")
        return importlib.import_module("guest.tools").cached(name, fill)
