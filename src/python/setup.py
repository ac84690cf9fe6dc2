"""Builds the program with the repository's Makefile, and puts it into the wheel.

`make wheel` sets RPCSTACK_PORTABLE, and gets a wheel for any Linux with glibc 2.28, which has all
agents. Otherwise the wheel is for this machine, whose compiler and libraries build it. Compiling
six agents takes minutes, so that wheel has their sources, and compiles each on first use.
"""

import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from setuptools import Distribution, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_py import build_py

ROOT = Path(__file__).resolve().parents[2]
MAKE = ["make", "-s", "--no-print-directory", "-C", str(ROOT), f"PYTHON={sys.executable}"]
IS_PORTABLE = "RPCSTACK_PORTABLE" in os.environ
# The agents are built from Debian's sources of the libraries.
HAS_AGENT_SOURCES = not IS_PORTABLE and shutil.which("apt-get") is not None
# Bundled, so that the program still runs if they are removed from the system.
BUNDLED_LIBRARIES = r"(lib(?:deflate|ev|inih|jansson|msgpack-?c)\.so\S*) => (\S+)"


def read_make_output(target: str) -> str:
    return subprocess.check_output([*MAKE, target], text=True).strip()


def build_for_this_machine(build: Path) -> None:
    # One job more than CPUs, since the first only downloads.
    flags = [f"-j{len(os.sched_getaffinity(0)) + 1}", f"BUILD={build}", "CFLAGS=-O2"]
    flags += [r"LDFLAGS=-s -Wl,-rpath,\$$ORIGIN"]
    targets = ["agent-sources"] if HAS_AGENT_SOURCES else []
    targets += [f"{build}/rpcstack", f"{build}/librpcstack.so"]
    subprocess.run([*MAKE, *flags, *targets], check=True)
    needed = subprocess.check_output(["ldd", build / "rpcstack"], text=True)
    for name, path in re.findall(BUNDLED_LIBRARIES, needed):
        shutil.copy(path, build / name)


class BuildWithProgram(build_py):
    def run(self) -> None:
        super().run()
        native = Path(self.build_lib, "rpcstack", "native")
        shutil.rmtree(native, ignore_errors=True)
        native.mkdir(parents=True)
        with tempfile.TemporaryDirectory() as directory:
            build = Path(directory)
            if IS_PORTABLE:
                subprocess.run([*MAKE, f"BUILD={build}", "portable"], check=True)
            else:
                build_for_this_machine(build)
            for path in [build / "rpcstack", *build.glob("lib*.so*")]:
                if path.name != "librpcstack.so.0":
                    shutil.copy(path, native)
            if (build / "boards").exists():
                shutil.copytree(build / "boards", native / "boards")
                shutil.move(native / "boards/licences", native)
        shutil.copy(ROOT / "LICENSE", native.parent)


class NativeDistribution(Distribution):
    def has_ext_modules(self) -> bool:
        return True


class WheelForAnyPython(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        portable = f"manylinux_2_28_{platform.machine()}"
        return "py3", "none", portable if IS_PORTABLE else super().get_tag()[2]


setup(
    version=read_make_output("version"),
    install_requires=[
        "numpy",
        *([read_make_output("zig-requirement")] if HAS_AGENT_SOURCES else []),
    ],
    long_description=(ROOT / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    distclass=NativeDistribution,
    cmdclass={"build_py": BuildWithProgram, "bdist_wheel": WheelForAnyPython},
)
