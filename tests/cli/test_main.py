import pytest

from jobacct.collector.cli.main import COMMANDS, main


@pytest.mark.parametrize("name", COMMANDS)
def test_every_help_has_an_example(name, capfd):
    with pytest.raises(SystemExit):
        main([name, "--help"])
    assert f"jobacct {name}" in capfd.readouterr().out.partition("example:")[2]


def test_a_mistyped_command_gets_a_suggestion(capfd):
    assert main(["reprot"]) == 125
    assert capfd.readouterr().err == "jobacct: 'reprot' is not a command; did you mean 'report'? see 'jobacct --help'\n"
