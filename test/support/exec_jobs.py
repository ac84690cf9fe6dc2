"""Runs `rpcstack exec` against a stack."""

import contextlib
import os
import subprocess

from harness import PROGRAM
from wire import TIMEOUT_SECONDS


def get_exec_command(stack, *args):
    words = [os.fsdecode(arg) if isinstance(arg, bytes) else str(arg) for arg in args]
    return [PROGRAM, "exec", "--tracker", stack.address, *words]


def run_exec(stack, *args, **options):
    """Returns the completed process, whose streams are bytes."""
    defaults = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "timeout": TIMEOUT_SECONDS}
    if "input" not in options:
        defaults["stdin"] = subprocess.DEVNULL
    return subprocess.run(get_exec_command(stack, *args), check=False, **defaults | options)


@contextlib.contextmanager
def start_exec(stack, *args, **options):
    """Yields a running process with three unbuffered pipes."""
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(get_exec_command(stack, *args), bufsize=0, **streams | options) as job:
        try:
            yield job
        finally:
            job.kill()


def wait_for_exit(job):
    return job.wait(TIMEOUT_SECONDS)


def in_shell(script):
    return "--", "sh", "-c", script
