"""What bin/jobacct-python has the host's Python run, under -I and -S: `jobacct ARGUMENTS` or `python ARGUMENTS`."""

import sys


def run_as_python() -> None:
    import os
    import runpy
    import site

    site.setquit()
    options = sys.orig_argv[3 : sys.orig_argv.index(__file__)]  # the caller's own
    first = sys.argv[0] if sys.argv else "-"
    if first in ("-c", "-m") and len(sys.argv) < 2:
        sys.exit(f"jobacct-python: {first} needs an argument")
    if first == "-m":
        del sys.argv[0]
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    elif first == "-" and sys.stdin.isatty():
        import code

        code.interact()
    elif first in ("-c", "-"):
        source = sys.argv.pop(1) if first == "-c" else sys.stdin.read()
        sys.modules["__main__"] = main = type(sys)("__main__")
        exec(source, vars(main))
    elif not os.path.exists(first):
        sys.exit(f"jobacct-python: there is no file {first!r}; give a script, -m MODULE or -c CODE")
    else:
        if not {"-P", "-I"} & set(options):
            sys.path.insert(0, os.path.dirname(os.path.realpath(first)))
        runpy.run_path(first, run_name="__main__")


home = __file__.rpartition("/")[0]
sys.executable = f"{home}/bin/jobacct-python"  # so that children find jobacct too
sys.path += [f"{home}/site", f"/usr/local/lib/jobacct-extras/python3.{sys.version_info.minor}"]
del sys.argv[0]
if sys.argv[0] == "jobacct":
    from jobacct.collector.cli.program import main

    main()
else:
    del sys.argv[0]
    run_as_python()
