import argparse
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from jobacct.collector.cli.main import main
from jobacct.collector.config import add_options, load_settings
from jobacct.collector.config.settings import OPTIONS
from jobacct.collector.core.errors import InputError
from jobacct.collector.core.units import Frequency
from tests.support.unprivileged import python_as_nobody, state_of_nobody

GIB = 2**30


@pytest.fixture
def file(tmp_path, monkeypatch):
    path = tmp_path / "jobacct.toml"
    monkeypatch.setenv("JOBACCT_CONFIG", str(path))
    return path


def test_flags_win_over_the_file_and_the_file_over_defaults(file):
    file.write_text('mem = "4G"\ncpu-time = 2\nquiet = true\nfreq = "task=5,energy=3"\ntime = 01:30:00\nspool = "out"')
    parser = argparse.ArgumentParser()
    add_options(parser, "mem", "cpu_time", "quiet", "freq", "history")
    settings = load_settings(vars(parser.parse_args(["--mem", "1.5GiB", "--no-quiet", "--freq", "energy=1"])))
    assert (settings.mem, settings.cpu_time, settings.time, settings.quiet) == (1.5 * GIB, 120, 5400, False)
    assert (settings.freq, settings.grace, settings.history) == (Frequency(5, 1), 10, True)
    assert settings.spool == str(file.parent / "out")
    assert (settings.origins["mem"], settings.origins["time"]) == ("--mem", f"{file}: time")


def test_python_callers_may_give_numbers_and_zero_is_no_limit():
    settings = load_settings({"mem": 512, "time": 0.5, "cpus": 2, "freq": 0.1, "swap": 0, "cpu_time": 0, "other": 1})
    assert (settings.mem, settings.time, settings.cpus, settings.freq.task) == (GIB / 2, 30, 2, 0.1)
    assert (settings.swap, settings.cpu_time, load_settings({"mem": "0"}).mem) == (0, None, None)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *[("cpus", value) for value in ("0", "-1", "nan", "inf", "many", True)],
        *[("pids", value) for value in ("0", "1.5", 10**30)],
        *[("mem", value) for value in ("-1", "4X", "", [1], False)],
        ("grace", "-1"),
        ("tracker", "ebpf"),
        ("freq", "task=5,junk"),
        ("metrics", "9306"),
        ("slurm_protocol", "99.99"),
        ("energy", "../x"),
        ("history", "maybe"),
    ],
)
def test_a_bad_flag_is_named(key, value):
    with pytest.raises(InputError, match=f"^--{key.replace('_', '-')}: "):
        load_settings({key: value})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"traker = 'bpf'", "unknown key 'traker'; did you mean 'tracker'?"),
        (b"[ipmi]\nhost = 'x'", "did you mean 'ipmi_host'?"),
        (b"[limits]\nmem = 5", "did you mean 'mem'?"),
        (b"pids = 0", "pids: 0 is not a number from 1 to 4194304"),
        (b"\nmem = 4G", "at line 2"),
        (b"cpu_time = 1\ncpu-time = 2", "cpu_time is set twice"),
        (b"ipmi_password = 31337", "ipmi_password: it must be text"),
        (b"a = " + b"[" * 5000, "not valid TOML"),
        (b"#" * (2**20 + 1), "larger than 1 MiB"),
        (b"\x7fELF\0\0", "is not text"),
    ],
    ids=range(10),
)
def test_a_bad_file_gets_one_line(file, capfd, content, message):
    file.write_bytes(content)
    assert main(["config"]) == 125
    [line] = capfd.readouterr().err.splitlines()
    assert message in line
    assert str(file) in line
    assert "31337" not in line.replace(str(file), "")


def test_a_named_file_must_exist(file):
    with pytest.raises(InputError, match=r"cannot read .*No such file"):
        load_settings({})
    assert load_settings({"config": "/dev/null"}).origins == {}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_files_from_windows(file, encoding):
    file.write_bytes('ipmi_user = "rené"\r\nmem = "4G"\r\n'.encode(encoding))
    assert (load_settings({}).ipmi_user, load_settings({}).mem) == ("rené", 4 * GIB)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
@pytest.mark.parametrize("key", ["config", "slurm_conf"])
def test_other_encodings_are_refused(tmp_path, key, encoding):
    (tmp_path / "file").write_bytes("# réglages\r\n".encode(encoding))
    with pytest.raises(InputError, match=r"file.*; save it as UTF-8$"):
        load_settings({key: tmp_path / "file"})


def test_config_prints_a_file_that_sets_the_same_values(file, capfd):
    def shown(*flags):
        assert main(["config", *flags]) == 0
        return capfd.readouterr().out

    file.write_text('ipmi_sensors = ["PS 1", 7]\nmetrics = "[::1]:9306"\nslurm_protocol = 24.11\nswap = 0')
    flags = (
        "--mem",
        "1025K",
        "--time",
        "1-2",
        "--grace",
        "2m",
        "--freq",
        "energy=0.5",
        "--history-max-bytes",
        "2000000",
    )
    before, text = json.loads(shown("--json", *flags)), shown(*flags)
    assert re.search(r'^mem = "1025K" +# --mem$', text, re.MULTILINE)
    assert before["swap"] == {"value": 0, "origin": str(file)}
    file.write_text(text)
    after = json.loads(shown("--json"))
    assert [item["value"] for item in after.values()] == [item["value"] for item in before.values()]


def test_the_password_is_never_shown_and_never_a_flag(file, capfd):
    file.write_text('ipmi_password = "hunter2"')
    assert (main(["config"]), main(["config", "--json"])) == (0, 0)
    assert "hunter2" not in capfd.readouterr().out + repr(load_settings({}))
    with pytest.raises(ValueError, match="cannot be a flag"):
        add_options(argparse.ArgumentParser(), "ipmi_password")


def test_every_setting_is_documented():
    page = (Path(__file__).parents[2] / "docs/configuration.md").read_text()
    assert [key for key in OPTIONS if f"`{key}`" not in page] == []


@pytest.mark.kernel
@pytest.mark.host
def test_a_sites_file_that_only_root_reads_does_not_stop_a_user(monkeypatch):
    monkeypatch.delenv("JOBACCT_CONFIG")
    path = state_of_nobody() / "site.toml"
    path.write_text("grace = 3")
    code = f"""from jobacct.collector.config import load
load.SYSTEM_FILE = {str(path)!r}
print(load.load_settings({{}}).grace)"""
    for mode, grace in ((0o644, 3), (0o600, 10)):
        path.chmod(mode)
        assert float(subprocess.check_output([*python_as_nobody(), "-c", code])) == grace


@pytest.mark.parametrize("size", [500, "1.5"])
def test_a_history_size_that_was_meant_as_mib_is_refused(size):
    with pytest.raises(InputError, match="a bare number is bytes here"):
        load_settings({"history_max_bytes": size})


def test_config_prints_what_the_locale_cannot_show(file, monkeypatch):
    file.write_bytes('ipmi_user = "Jos\u00e9"'.encode())
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    assert rb'"Jos\xe9"' in subprocess.check_output([sys.executable, "-m", "jobacct.collector", "config"])
