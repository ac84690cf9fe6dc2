"""Fixtures for the tests of rpcstack.tuning.Runner."""

import contextlib

import pytest
from candidates import create_candidates
from rpcstack.tuning import Runner
from tvm.s_tir import meta_schedule as ms


@pytest.fixture
def create_inputs(handwritten, tmp_path):
    return lambda specs, **options: create_candidates(
        handwritten("candidate"), tmp_path, specs, **options
    )


@pytest.fixture
def create_runner():
    with contextlib.ExitStack() as runners:

        def create_runner(stack, key="key", timeout=10, **options):
            config = ms.runner.RPCConfig(stack.host, stack.port, key, session_timeout_sec=timeout)
            return runners.enter_context(contextlib.closing(Runner(config, **options)))

        yield create_runner


@pytest.fixture
def start_board(start):
    return lambda tracker, *flags, **options: start(
        "server", "--tracker", tracker.address, "--key=key", *flags, **options
    )


@pytest.fixture
def calls(tmp_path):
    """The file in which candidates log their calls, given `call_logging`."""
    return tmp_path / "calls"


@pytest.fixture
def call_logging(calls):
    return "--env", f"CALLS={calls} DEVICE={{slot}}"
