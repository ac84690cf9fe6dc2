"""Reaches the device, and chooses the target for it."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

from .._program import Error
from .._tracker_selection import TrackerSelection, select_tracker
from ..tuning import detect_target
from ..tuning._tvm import get_target_triple, ms, tvm
from ._options import Options


def get_rpc_config(tracker: TrackerSelection) -> Any:
    return ms.runner.RPCConfig(*tracker[:3])


@contextlib.contextmanager
def open_tracker(options: Options) -> Iterator[TrackerSelection]:
    flags = dict(options.flags)
    host, port, key = (flags.pop(f"tracker_{name}", None) for name in ("host", "port", "key"))
    tracker = select_tracker(host, port, key, flags, options.thread_count)
    with tracker.private_stack or contextlib.nullcontext():
        yield tracker


def parse_target(target: Any) -> dict[str, Any] | None:
    """Returns the attributes of a target that the user gave as text, a mapping or a Target."""
    if target is None:
        return None
    try:
        attributes: dict[str, Any] = json.loads(str(tvm.target.Target(target)))
    except (RuntimeError, ValueError, TypeError) as error:
        raise Error(f"the target {target} is invalid: {error}") from error
    if attributes["kind"] != "llvm":
        raise Error(f"the target's kind is {attributes['kind']!r}, but models run only on 'llvm'")
    return attributes


def choose_target(
    tracker: TrackerSelection, requested: dict[str, Any] | None, thread_count: int | None
) -> Any:
    detected = detect_target(get_rpc_config(tracker))
    attributes = json.loads(str(detected))
    if thread_count not in (None, attributes["num-cores"]):
        raise Error(
            f"{thread_count} threads were requested, but the servers of key {tracker.key!r} run "
            f"{attributes['num-cores']}; start them with --env TVM_NUM_THREADS={thread_count}"
        )
    if requested is None:
        return detected
    inherited = {name: attributes[name] for name in ("num-cores", "model") if name in attributes}
    target = tvm.target.Target(inherited | requested)
    triples = get_target_triple(target), get_target_triple(detected)
    if len({each.split("-")[0][:3] for each in triples}) > 1:
        raise Error(f"the target's mtriple is {triples[0]}, but the device is {triples[1]}")
    return target
