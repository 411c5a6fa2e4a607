from unittest import mock

from jobacct.bpf.libbpf import BpfError
from jobacct.cgroup.group import CgroupError
from jobacct.collector.config import load_settings
from jobacct.collector.launch import doctor
from jobacct.collector.trackers import bpf


def test_a_semicolon_in_a_cause_does_not_move_the_fix(state_dir):
    def open_named(name, setup):
        with bpf._translated():
            raise BpfError("expected ';' after x; in a header", "install other headers")

    refusal = CgroupError("cannot make a cgroup in /a; b", "run as root")
    with (
        mock.patch("jobacct.cgroup.placement.make_step", side_effect=refusal),
        mock.patch.object(doctor, "open_named", open_named),
        mock.patch.object(doctor, "check_sources", return_value=[]),
    ):
        checks = {check.topic: check[2:] for check in doctor.check_host(load_settings({}))}
    assert checks["cgroup"] == ("cannot make a cgroup in /a; b", "run as root")
    assert checks["tracker bcc"] == ("expected ';' after x; in a header", "install other headers")
