"""Selects the tracker and key to use, for Runner and connect()."""

import os
from typing import Any, NamedTuple

from ._program import Error
from ._stack import LocalRPC

# With one of these, the private stack serves a device that the caller has named explicitly.
_DEVICE_FLAGS = {"ssh", "adb", "via", "config"}
_VARIABLES = {
    name: f"TVM_{name.upper()}" for name in ["tracker_host", "tracker_port", "tracker_key"]
}


class TrackerSelection(NamedTuple):
    host: str
    port: int
    key: str
    private_stack: LocalRPC | None = None


def select_tracker(
    host: Any, port: Any, key: Any, stack_flags: dict[str, Any], thread_count: int | None = None
) -> TrackerSelection:
    """Arguments override the environment. Starts a private stack only if neither names a device.

    `thread_count` applies only to a private stack.
    """
    flags = {name: value for name, value in stack_flags.items() if value is not None}
    flag_key = flags.pop("key", None)
    if key and flag_key and key != flag_key:
        raise Error(f"key={flag_key!r} conflicts with tracker_key={key!r}")
    key = key or flag_key
    if not (host or port) and _DEVICE_FLAGS & flags.keys():
        return _start_private_stack(key or "key", flags, thread_count)

    values, sources = {}, {}
    for (name, variable), argument in zip(_VARIABLES.items(), [host, port, key], strict=True):
        if value := argument or os.environ.get(variable):
            values[name], sources[name] = value, f"{name if argument else variable}={value}"
    if not values:
        return _start_private_stack("key", flags, thread_count)
    named = ", ".join(sources.values())
    if missing := [f"{name} (or {_VARIABLES[name]})" for name in _VARIABLES if name not in values]:
        raise Error(
            f"the device is named incompletely by {named}: also set {' and '.join(missing)}, "
            "or set none of the three to use this machine"
        )
    if flags:
        raise Error(
            f"{', '.join(flags)}: a tracker is given ({named}), so no stack is started; "
            "pass these flags to the command that starts its servers"
        )
    port_text = str(values["tracker_port"])
    if not (port_text.isdecimal() and 0 < int(port_text) < 65536):
        raise Error(f"{sources['tracker_port']} is not a port number from 1 to 65535")
    return TrackerSelection(values["tracker_host"], int(port_text), values["tracker_key"])


def _start_private_stack(
    key: str, flags: dict[str, Any], thread_count: int | None
) -> TrackerSelection:
    if thread_count:
        flags = flags | {"env": [flags.get("env"), {"TVM_NUM_THREADS": thread_count}]}
    defaults: dict[str, Any] = {"tracker_key": key, "port": 0, "silent": True}
    stack = LocalRPC(**defaults | flags)
    return TrackerSelection(stack.tracker_host, stack.tracker_port, stack.tracker_key, stack)
