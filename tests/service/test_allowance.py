"""Whose share of the service a uid uses."""

import pwd

import pytest

from jobacct.collector.service import allowance
from jobacct.collector.service.allowance import Allowance, OverLimitError

NOBODY, DAEMON = pwd.getpwnam("nobody").pw_uid, pwd.getpwnam("daemon").pw_uid
FIRST = 3_000_000


@pytest.fixture
def ranges(tmp_path, monkeypatch):
    monkeypatch.setattr(allowance, "SUBORDINATE_UIDS", str(path := tmp_path / "subuid"))
    return path


@pytest.mark.parametrize("owner", ["nobody", NOBODY])
def test_subordinate_uids_use_their_owners_share(ranges, owner):
    ranges.write_text(f"# note\n\nbad:x:y\nlong-gone:{FIRST}:10\n{owner}:{FIRST}:1000\n")
    shares = Allowance()
    shares.take(NOBODY, "steps", 254)
    shares.take(FIRST, "steps")
    shares.take(FIRST + 999, "steps")
    for uid in NOBODY, FIRST + 1:
        with pytest.raises(OverLimitError, match="a user may have 256 steps"):
            shares.take(uid, "steps")
    shares.take(FIRST + 1000, "steps", 256)
    ranges.unlink()
    shares.give_back(FIRST, "steps")
    shares.take(NOBODY, "steps")


def test_subordinate_uids_share_one_rate_of_requests(ranges, monkeypatch):
    ranges.write_text(f"nobody:{FIRST}:1000\n")
    monkeypatch.setattr(allowance, "REQUESTS_A_SECOND", 0.001)
    monkeypatch.setattr(allowance, "REQUESTS_AT_ONCE", 2.5)
    shares = Allowance()
    shares.admit(FIRST, may_refuse=True)
    shares.admit(FIRST + 1, may_refuse=True)
    with pytest.raises(OverLimitError, match="slow down"):
        shares.admit(FIRST + 2, may_refuse=True)


def test_a_real_user_in_somebodys_range_keeps_their_own_share(ranges):
    ranges.write_text(f"nobody:{DAEMON}:1\n")
    shares = Allowance()
    shares.take(NOBODY, "steps", 256)
    shares.take(DAEMON, "steps", 256)
    with pytest.raises(OverLimitError):
        shares.take(DAEMON, "steps")


def test_roots_subordinate_uids_are_limited_though_root_is_not(ranges):
    ranges.write_text(f"root:{FIRST}:1000\n")
    shares = Allowance()
    shares.take(0, "steps", 2000)
    shares.take(FIRST, "steps", 256)
    shares.give_back(0, "steps", 2000)
    with pytest.raises(OverLimitError):
        shares.take(FIRST + 1, "steps")
