import os
import time

import pytest


@pytest.fixture
def berlin():
    """Its clocks go forward on 2026-03-29 and back on 2026-10-25."""
    before = os.environ.get("TZ")
    os.environ["TZ"] = "CET-1CEST,M3.5.0,M10.5.0/3"
    time.tzset()
    yield
    os.environ.pop("TZ") if before is None else os.environ.update(TZ=before)
    time.tzset()
