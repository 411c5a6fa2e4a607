from pathlib import Path

import pytest

from jobacct.collector.config import load_settings
from jobacct.collector.core.errors import InputError
from jobacct.collector.core.units import Frequency

SAMPLES = Path(__file__).with_name("slurm")
MIB = 2**20


def read(folder, text, **flags):
    (folder / "slurm.conf").write_text(text)
    return load_settings({"slurm_conf": folder / "slurm.conf", **flags})


def test_the_three_files():
    settings = load_settings({"slurm_conf": SAMPLES, "mem": "1000M"})
    assert (settings.freq, settings.proc_memory, settings.energy) == (Frequency(15, 5), "pss", "ipmi")
    assert (settings.vsize_factor, settings.grace, settings.oom_kill_step) == (110, 45, True)
    assert (settings.mem, settings.swap) == (1015 * MIB, 100 * MIB)
    assert (settings.ipmi_user, settings.ipmi_password, settings.ipmi_sensors) == ("meter", "pa#ss", ("16", "19"))
    assert (settings.energy_start_timeout, settings.energy_timeout, settings.ipmi_host) == (7, 10, None)
    assert settings.origins["grace"] == f"{SAMPLES}/slurm.conf:11: KillWait"
    assert load_settings({"slurm_conf": SAMPLES, "mem": 1}).mem == 64 * MIB


def test_our_file_and_flags_win(tmp_path):
    (tmp_path / "our.toml").write_text(f'slurm_conf = "{SAMPLES}"\ngrace = 3')
    settings = load_settings({"config": tmp_path / "our.toml", "freq": 1})
    assert (settings.grace, settings.freq, settings.vsize_factor) == (3, Frequency(1, 5), 110)


def test_slurms_syntax(tmp_path):
    (tmp_path / "alpha.conf").write_text("KillWait=2\nkillwait = 3 # the last wins")
    text = 'ClusterName=Alpha VSIZEFACTOR="120"\nInclude %c.conf\nJobAcctGatherFrequency=7,\\\ntask=9\nMailProg=\n'
    settings = read(tmp_path, text + "JobAcctGatherParams=noshared\nAcctGatherEnergyType=acct_gather_energy/gpu")
    assert (settings.vsize_factor, settings.grace, settings.freq) == (120, 3, Frequency(7))
    assert (settings.proc_memory, settings.energy) == ("noshared", "auto")


def test_kill_wait_is_slurms_default_unless_somebody_sets_it(tmp_path):
    assert (read(tmp_path, "").grace, read(tmp_path, "KillWait=0").grace, read(tmp_path, "", grace=4).grace) == (
        30,
        0,
        4,
    )
    assert load_settings({}).grace == 10


@pytest.mark.parametrize(
    ("top_file", "key", "setting"), [("slurm", "KillWait", "grace"), ("cgroup", "CgroupSlice", "slice")]
)
def test_where_a_nested_include_starts(tmp_path, top_file, key, setting):
    def found(**flags):
        return int(getattr(load_settings({"slurm_conf": tmp_path, **flags}), setting))

    (tmp_path / "conf.d").mkdir()
    (tmp_path / "slurm.conf").touch()
    (tmp_path / f"{top_file}.conf").write_text("Include conf.d/site.conf")
    (tmp_path / "conf.d/site.conf").write_text("Include inner.conf")
    (tmp_path / "conf.d/inner.conf").write_text(f"{key}=22")
    assert found() == 22
    (tmp_path / "inner.conf").write_text(f"{key}=23")
    assert (found(), found(slurm_protocol="23.02"), found(slurm_protocol="22.05")) == (23, 23, 22)
    (tmp_path / "conf.d/site.conf").write_text("Include conf.d/inner.conf")
    assert found() == 22
    (tmp_path / "conf.d/inner.conf").unlink()
    with pytest.raises(InputError, match=f"cannot read {tmp_path}/conf.d/inner.conf"):
        found()


def test_the_slice_is_slurms_unless_we_are_given_one(tmp_path):
    assert read(tmp_path, "").slice == "system.slice"
    (tmp_path / "cgroup.conf").write_text("CgroupSlice=Slurm.slice")
    assert (read(tmp_path, "").slice, read(tmp_path, "", slice="ours.slice").slice) == ("Slurm.slice", "ours.slice")


def test_our_own_plugins_may_be_named(tmp_path):
    text = "JobAcctGatherType=jobacct_gather/jobacct\nAcctGatherEnergyType=acct_gather_energy/jobacct"
    assert read(tmp_path, text).energy == "auto"


def test_percentages_count_only_where_slurm_constrains(tmp_path):
    (tmp_path / "cgroup.conf").write_text("AllowedRAMSpace=50\nAllowedSwapSpace=50")
    settings = read(tmp_path, "", mem=10)
    assert (settings.mem, settings.swap) == (10 * MIB, None)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\nKillWait=soon", r"slurm.conf:2: KillWait: 'soon' is not a number"),
        ("JobAcctGatherFrequency=30x", "is not a sampling period"),
        ("JobAcctGatherParams=UsePss,NoShared", "exclude each other"),
        ("AcctGatherEnergyType=acct_gather_energy/rpal", "'rpal' is not one of"),
        ("Include slurm.conf", "does a file include itself"),
        ("Include missing.conf", "cannot read .*missing.conf"),
        ("Password=two words", r"slurm.conf:1: expected Key=Value; put a value with spaces in double quotes$"),
    ],
)
def test_faults_are_named(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, text)
