"""The README's pip install from a new clone, with empty caches, and the first use of a board."""

import os
import pathlib
import subprocess
import sys
import tempfile

from timing import format_value, measure_once, print_row

ROOT = pathlib.Path(__file__).resolve().parents[2]
RUN_ON_BOARD = '.venv/bin/rpcstack run --port=0 --silent --via "env HOME=$PWD sh -c" -- true'
STEPS = {
    "create a virtual environment": '"$PYTHON" -m venv .venv',
    "pip install, with the tuning extra": '.venv/bin/pip install -q "./src/python[tuning]"',
    "first use of a board with glibc": RUN_ON_BOARD,
    "second use": RUN_ON_BOARD,
}


def main():
    with tempfile.TemporaryDirectory() as directory:
        subprocess.run(["git", "clone", "-q", ROOT, directory], check=True)
        inherited = ("PYTHONPATH", "MAKEFLAGS", "ZIG_GLOBAL_CACHE_DIR")
        environment = {name: value for name, value in os.environ.items() if name not in inherited}
        environment |= {"PYTHON": sys.executable, "XDG_CACHE_HOME": f"{directory}/.cache"}

        def run_shell(command):
            return subprocess.check_output(command, shell=True, cwd=directory, env=environment)

        for name, command in STEPS.items():
            print_row(name, format_value(measure_once(lambda command=command: run_shell(command))))
        size = int(run_shell("du -sb .venv").split()[0])
        print_row("size of the virtual environment", format_value(size, "B"))


if __name__ == "__main__":
    main()
