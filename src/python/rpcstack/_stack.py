"""Replacements for TVM's classes. Other keyword arguments become flags: slots=4 is --slots=4."""

import warnings

from ._program import Error, Process


def _warn_if_socket_options_set(reuse_addr: bool, timeout: float | None) -> None:
    if not reuse_addr or timeout is not None:
        warnings.warn("reuse_addr and timeout have no effect in rpcstack", stacklevel=3)


class LocalRPC(Process):
    """A tracker and a server, as tvm.s_tir.meta_schedule.testing.local_rpc has them."""

    def __init__(
        self,
        tracker_key: str | None = None,
        silent: bool = False,
        no_fork: bool = False,
        **flags: object,
    ) -> None:
        # Defaults are not passed, since flags would override every section of a `config` file.
        key = "key" if tracker_key is None and "config" not in flags else tracker_key
        super().__init__("up", key=key, silent=silent or None, no_fork=no_fork or None, **flags)
        self.tracker_host: str = self._variables["TVM_TRACKER_HOST"]
        self.tracker_port: int = int(self._variables["TVM_TRACKER_PORT"])
        self.tracker_key: str = self._variables["TVM_TRACKER_KEY"]


class Tracker(Process):
    """As tvm.rpc.tracker.Tracker, but on loopback by default."""

    def __init__(
        self,
        host: str | None = None,
        port: int = 9190,
        port_end: int | None = None,
        silent: bool = False,
        reuse_addr: bool = True,
        timeout: float | None = None,
        **flags: object,
    ) -> None:
        _warn_if_socket_options_set(reuse_addr, timeout)
        super().__init__("tracker", host=host, port=port, port_end=port_end, silent=silent, **flags)
        self.host: str = self._variables["TVM_TRACKER_HOST"]
        self.port: int = int(self._variables["TVM_TRACKER_PORT"])


class Server(Process):
    """As tvm.rpc.Server, but on loopback, or where it reaches its tracker, by default.

    It returns once it has registered.
    """

    def __init__(
        self,
        host: str | None = None,
        port: int = 9091,
        port_end: int | None = None,
        is_proxy: bool = False,
        tracker_addr: tuple[str, int] | None = None,
        key: str = "",
        load_library: object = None,
        custom_addr: str | None = None,
        silent: bool = False,
        no_fork: bool = False,
        server_init_callback: object = None,
        reuse_addr: bool = True,
        timeout: float | None = None,
        **flags: object,
    ) -> None:
        if server_init_callback is not None:
            raise Error("the server runs no Python, so use load_library for server_init_callback")
        _warn_if_socket_options_set(reuse_addr, timeout)
        super().__init__(
            "server",
            host=host,
            port=port,
            port_end=port_end,
            through_proxy=is_proxy,
            tracker=tracker_addr,
            key=key,
            load_library=load_library,
            custom_addr=custom_addr,
            silent=silent,
            no_fork=no_fork,
            **flags,
        )
        self.host: str = self._variables["RPCSTACK_SERVER_HOST"]
        self.port: int = int(self._variables["RPCSTACK_SERVER_PORT"])
        self.key: str = key
