import shlex

import pytest

from jobacct.collector.core.commands import script_of
from jobacct.collector.core.record import Process


def script(line, **more):
    argv = shlex.split(line)
    return script_of(Process(comm=argv[0], argv=argv, **more))


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("python3.11 -u /opt/train.py --epochs 3", "train.py"),
        ("python3.13t -W ignore -Xdev -X importtime a.py", "a.py"),
        ("python -um http.server 80", "http.server"),
        ("python -mpytest", "pytest"),
        ("python3 -- -odd.py", "-odd.py"),
        ("python3 app/", "app"),
        ("bash -euo pipefail +O extglob --norc ./run.sh -c x", "run.sh"),
        ("bash --rcfile rc job", "job"),
        ("zsh -oerrexit job arg", "job"),
        ("perl -w -I lib -Mfeature=say -i.bak fix.pl", "fix.pl"),
        ("ruby -r json -Ilib --yjit app.rb", "app.rb"),
        ("node --require ./hook.js --max-old-space-size=99 --no-warnings /usr/bin/npm ci", "npm"),
        ("node --inspect server.js", "server.js"),
        ("Rscript --vanilla fit.R", "fit.R"),
        ("R --no-echo --file=fit.R --args x", "fit.R"),
        ("julia -t 4 --project -L setup.jl -O3 sim.jl", "sim.jl"),
        ("java -Xmx4g -Dkey=value -jar /opt/picard.jar Sort", "picard.jar"),
        ("java -ea -cp a.jar:b.jar --add-opens x/y=z org.example.Main in", "org.example.Main"),
        ("java -p mods -m app/org.example.Main", "org.example.Main"),
        ("python3 " + "x" * 500, "x" * 45 + "..."),
    ],
)
def test_an_interpreter_s_script(line, expected):
    assert script(line) == expected


@pytest.mark.parametrize(
    "line",
    [
        *("python3", "python3 -Ic secret", "python3 -csecret a", "python3 - secret", "python3 -W secret", "python3 -m"),
        *("sh -ec secret name", "bash -o pipefail -c secret", "bash -s secret", "bash /dev/fd/63 secret", "sh ''"),
        *("perl -lane secret file", "perl -0777 -E secret", "ruby -ne secret", "Rscript -e secret", "julia -E secret"),
        *("node -p secret", "node --eval=1 secret", "node --title secret app.js", "julia --threads 4", "julia -O 3"),
        *("R --args --file=secret", "R CMD secret", "java @options secret", "java -cp secret", "cat a.py", "sha1 a"),
    ],
)
def test_code_values_and_other_programs_arguments_are_never_taken(line):
    assert script(line) is None


def test_arguments_that_were_not_kept_or_were_cut():
    assert script_of(Process(comm="python3")) is None
    assert script("python3 /long/pa", argv_truncated=True) is None
    assert script("python3 a.py /long/pa", argv_truncated=True) == "a.py"
