import pytest

from jobacct.bpf import registry


@pytest.fixture
def private(tmp_path, monkeypatch):
    """A registry of the test's own, so that it shares its hooks with no other step."""
    monkeypatch.setattr(registry, "FOLDER", str(tmp_path / "registry/v1"))
    return tmp_path / "registry/v1"
