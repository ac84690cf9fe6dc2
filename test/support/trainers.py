"""Trainers, fault injection and reference optimizers for the variable service's tests."""

import contextlib
import os
import signal
import socket
import threading

import numpy as np
from harness import wait_until
from rpcstack.vars import Vars
from wire import TIMEOUT_SECONDS


def get_endpoints(service):
    return service.variables["RPCSTACK_VARS"]


def open_trainers(service, ranks=1, **options):
    return [Vars(get_endpoints(service), rank, ranks, **options) for rank in range(ranks)]


def fetch(trainer, name, ids=None, **options):
    value = trainer.get(name, **options) if ids is None else trainer.prefetch(name, ids, **options)
    trainer.wait()
    return value


def finish_step(*trainers):
    for trainer in trainers:
        trainer.batch_barrier()
    for trainer in trainers:
        trainer.fetch_barrier()
        trainer.wait()


def train_to_step(trainer, last_step):
    trainer.declare_table("t", 1, "sgd", 1)
    while trainer.step < last_step:
        trainer.send("t", np.full((2, 1), -1, np.float32), [0, 1])
        finish_step(trainer)
    return fetch(trainer, "t", [0, 1]).ravel().tolist()


def kill_shard(service, name, signal_number=signal.SIGKILL):
    before = service.get_child(name)
    os.kill(before["pid"], signal_number)
    wait_until(
        lambda: (
            (c := service.get_child(name))["restarts"] > before["restarts"]
            and c["state"] == "ready"
        )
    )


class ReferenceOptimizer:
    """The textbook rules, in double precision. Rows that get no gradient stay as they are."""

    def __init__(self, rule, value, rate=0.1):
        self.rule, self.value, self.rate, self.updates = rule, value.astype("float64"), rate, 0
        self.first, self.second = np.zeros_like(self.value), np.zeros_like(self.value)

    def update(self, gradient, rows):
        self.updates += 1
        g = gradient[rows]
        if self.rule == "adagrad":
            self.second[rows] += g * g
            g = g / (np.sqrt(self.second[rows]) + 1e-8)
        if self.rule == "adam":
            self.first[rows] = 0.9 * self.first[rows] + 0.1 * g
            self.second[rows] = 0.999 * self.second[rows] + 0.001 * g * g
            deviation = np.sqrt(self.second[rows] / (1 - 0.999**self.updates))
            g = self.first[rows] / (1 - 0.9**self.updates) / (deviation + 1e-8)
        self.value[rows] -= self.rate * g


class InterceptingProxy:
    """Forwards one connection to a shard, and can drop everything from a chosen request on."""

    def __init__(self, endpoint):
        host, port = endpoint.rsplit(":", 1)
        self._shard_address = host, int(port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.endpoint = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self._pattern, self._drops, self._has_matched = None, False, threading.Event()
        self.thread = threading.Thread(target=self._serve, daemon=True)
        self.thread.start()

    def intercept(self, operation, drops):
        self._drops = drops
        self._pattern = b"\xa2op" + bytes([0xA0 + len(operation)]) + operation.encode()

    def wait(self):
        """Waits until the intercepted request has been forwarded or dropped."""
        assert self._has_matched.wait(TIMEOUT_SECONDS)

    def _serve(self):
        with (
            contextlib.suppress(OSError),
            self._listener,
            self._listener.accept()[0] as trainer,
            socket.create_connection(self._shard_address) as shard,
        ):
            for end in trainer, shard:
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            replies = threading.Thread(
                target=self._forward_replies, args=(shard, trainer), daemon=True
            )
            replies.start()
            with contextlib.suppress(OSError):
                self._forward_requests(trainer, shard)
            shard.shutdown(socket.SHUT_WR)
            replies.join()

    def _forward_requests(self, trainer, shard):
        while data := trainer.recv(1 << 20):
            has_match = self._pattern is not None and self._pattern in data
            if not (self._drops and (has_match or self._has_matched.is_set())):
                shard.sendall(data)
            if has_match:
                self._has_matched.set()

    @staticmethod
    def _forward_replies(shard, trainer):
        with contextlib.suppress(OSError):
            while data := shard.recv(1 << 20):
                with contextlib.suppress(OSError):
                    trainer.sendall(data)
        with contextlib.suppress(OSError):
            trainer.shutdown(socket.SHUT_RDWR)


class InterceptedTrainer(Vars):
    """A trainer that can die with a request delivered to some shards and not to others."""

    def __init__(self, service, rank=0, ranks=1, dropped=None, **options):
        self.proxies = [
            InterceptingProxy(endpoint) for endpoint in get_endpoints(service).split(",")
        ]
        if dropped:
            self._drop_request(*dropped)
        super().__init__([proxy.endpoint for proxy in self.proxies], rank, ranks, **options)

    def close(self):
        """Returns after the disconnect has reached the shards through the proxies."""
        super().close()
        for proxy in self.proxies:
            proxy.thread.join()

    def _drop_request(self, operation, missed_shards):
        for shard, proxy in enumerate(self.proxies):
            proxy.intercept(operation, shard in missed_shards)

    @contextlib.contextmanager
    def die_during(self, operation, missed_shards):
        self._drop_request(operation, missed_shards)
        yield
        for proxy in self.proxies:
            proxy.wait()
        self.close()
