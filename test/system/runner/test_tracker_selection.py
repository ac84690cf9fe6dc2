"""Runner uses the device that the user named, or raises an error."""

import contextlib
import re

import pytest
import rpcstack
from rpcstack.tuning import Runner
from tvm.s_tir.meta_schedule.runner import RPCConfig

ENVIRONMENT = {"TVM_TRACKER_HOST": "127.0.0.1", "TVM_TRACKER_PORT": "1", "TVM_TRACKER_KEY": "pi"}


@pytest.fixture
def mode():
    return []


@pytest.mark.parametrize(
    ("variables", "config", "flags", "expected"),
    [
        ({}, RPCConfig(tracker_key="pi"), {}, "tracker_key=pi: also set tracker_host"),
        ({}, RPCConfig(tracker_key="pi"), {"slots": 2}, "tracker_key=pi: also set tracker_host"),
        ({}, RPCConfig(tracker_port=1), {}, "tracker_port=1: also set tracker_host"),
        ({}, None, {"key": "pi"}, "tracker_key=pi: also set tracker_host"),
        ({"TVM_TRACKER_KEY": "pi"}, None, {}, "TVM_TRACKER_KEY=pi: also set tracker_host"),
        ({"TVM_TRACKER_PORT": "1"}, None, {"cpus": 0}, "TVM_TRACKER_PORT=1: also set"),
        (ENVIRONMENT, None, {"cpus": 0}, "cpus: a tracker is given (TVM_TRACKER_HOST=127.0.0.1"),
        ({}, RPCConfig("127.0.0.1", 1, "pi"), {"via": "sh"}, "via: a tracker is given"),
        (ENVIRONMENT, RPCConfig(tracker_key="a"), {"key": "b"}, "conflicts with tracker_key='a'"),
        (ENVIRONMENT | {"TVM_TRACKER_PORT": "x"}, None, {}, "TVM_TRACKER_PORT=x is not a port"),
    ],
)
def test_runner_with_unusable_device_name_raises(monkeypatch, variables, config, flags, expected):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(rpcstack.Error, match=re.escape(expected)):
        Runner(config, **flags)


def test_runner_arguments_override_environment(monkeypatch, via):
    for name, value in ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    with contextlib.closing(Runner(key="other")) as runner:
        assert runner.rpc_config[:3] == ("127.0.0.1", 1, "other")
    with contextlib.closing(Runner(via=via[1])) as runner:
        assert runner.rpc_config.tracker_port != 1
