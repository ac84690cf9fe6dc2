"""A fast, supervised RPC tracker and servers for Apache TVM. See rpcstack-python(7)."""

import importlib
from typing import TYPE_CHECKING, Any

from ._program import Error
from ._stack import LocalRPC, Server, Tracker

if TYPE_CHECKING:
    from ._dlpack import Device as Device
    from ._remote_objects import Function as Function
    from ._remote_objects import Module as Module
    from ._remote_objects import Object as Object
    from ._remote_objects import Tensor as Tensor
    from ._remote_objects import Timing as Timing
    from ._session import Session as Session
    from ._session import connect as connect

__all__ = ["Error", "LocalRPC", "Server", "Tracker"]

# The client needs NumPy and librpcstack, so it is imported on first use.
_CLIENT_MODULES = {
    "._dlpack": ["Device"],
    "._remote_objects": ["Function", "Module", "Object", "Tensor", "Timing"],
    "._session": ["Session", "connect"],
}


def __getattr__(name: str) -> Any:
    for module, names in _CLIENT_MODULES.items():
        if name in names:
            return getattr(importlib.import_module(module, __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*globals(), *(name for names in _CLIENT_MODULES.values() for name in names)]
