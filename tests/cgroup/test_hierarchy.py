import pytest

from jobacct.cgroup.group import CgroupError
from jobacct.cgroup.hierarchy import choose_hierarchy


def mount(point, kind="cgroup2", root="/"):
    return f"36 27 0:32 {root} {point} rw,relatime shared:9 - {kind} {kind} rw\n"


V1 = mount("/sys/fs/cgroup", "tmpfs") + mount("/sys/fs/cgroup/memory", "cgroup")


@pytest.mark.parametrize(
    ("mounts", "own", "folder", "hybrid"),
    [
        (mount("/sys/fs/cgroup"), "/user.slice/a.scope", "/sys/fs/cgroup/user.slice/a.scope", False),
        (V1 + mount("/sys/fs/cgroup/unified"), "/a", "/sys/fs/cgroup/unified/a", True),
        (mount("/sys/fs/cgroup", root="/docker/1"), "/docker/1/app", "/sys/fs/cgroup/app", False),
        (mount("/old", root="/../..") + mount("/sys/fs/cgroup"), "/", "/sys/fs/cgroup", False),
        (mount("/part", root="/a") + mount("/whole"), "/a/b", "/whole/a/b", False),
        (mount("/cg", root="/other") + mount("/cg", root="/mine"), "/mine", "/cg", False),
        (mount(r"/my\040cg"), "/a b (deleted)", "/my cg/a b", False),
    ],
    ids=["unified", "hybrid", "bind-mounted subtree", "namespace", "widest", "mounted over", "escapes"],
)
def test_finds_our_folder(mounts, own, folder, hybrid):
    hierarchy = choose_hierarchy(mounts, f"4:memory:/x\n0::{own}\n")
    assert (hierarchy.folder(own.removesuffix(" (deleted)")), hierarchy.hybrid) == (folder, hybrid)


@pytest.mark.parametrize(
    ("mounts", "own", "message"),
    [
        (V1, "/", "only cgroup v1"),
        ("", "/", "no cgroup2"),
        (mount("/cg", root="/docker/1"), "/docker/12", "does not reach"),
        (mount("/cg", root="/../.."), "/", "mount cgroup2 again"),
        (mount("/cg"), "/../sibling", "does not reach"),
    ],
)
def test_refusals_name_what_is_missing(mounts, own, message):
    with pytest.raises(CgroupError, match=message) as refusal:
        choose_hierarchy(mounts, f"0::{own}\n")
    assert refusal.value.fix.startswith("mount cgroup2")
    assert str(refusal.value) == f"{refusal.value.cause}; {refusal.value.fix}"
