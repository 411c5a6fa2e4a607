"""Maps the three source folders under `jobacct`, and compiles the native parts with the package."""

import runpy
from pathlib import Path

from setuptools import Command, Distribution, find_packages, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_py import build_py

FOLDERS = ("cgroup", "bpf", "collector")


class BuildWithNativeParts(build_py):
    def run(self) -> None:
        super().run()
        target = Path() if self.editable_mode else Path(self.build_lib, "jobacct")
        runpy.run_path("scripts/build_native.py")["build"](target)


class BuildFront(Command):
    """In place of build_scripts, which takes only text."""

    def initialize_options(self) -> None:
        self.build_dir = self.executable = self.force = None

    def finalize_options(self) -> None:
        self.set_undefined_options("build", ("build_scripts", "build_dir"))

    def get_source_files(self) -> list[str]:
        return self.distribution.scripts

    def run(self) -> None:
        self.mkpath(self.build_dir)
        runpy.run_path("scripts/build_native.py")["build_front"](Path(self.build_dir))


class PlatformDistribution(Distribution):
    def has_ext_modules(self) -> bool:
        return True


class AnyPythonWheel(bdist_wheel):
    """The programs are machine code, but nothing links against Python."""

    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    packages=[f"jobacct.{top}{sub}" for top in FOLDERS for sub in ["", *(f".{p}" for p in find_packages(top))]],
    package_dir={f"jobacct.{top}": top for top in FOLDERS},
    package_data={
        "": ["py.typed", "*.c", "*.h", "*.j2", "*.css", "*.js", "*.json", "*.service", "*.sql", "*.yml"],
        "jobacct.collector.service.plugins": ["prebuilt/*/*.so"],  # only where scripts/package has put them
    },
    scripts=["collector/cli/front.c"],
    cmdclass={"build_py": BuildWithNativeParts, "build_scripts": BuildFront, "bdist_wheel": AnyPythonWheel},
    distclass=PlatformDistribution,
)
