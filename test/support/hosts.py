"""Hosts made of network namespaces, joined by a bridge in one more, and to nothing else."""

import contextlib
import ctypes
import os
import subprocess

import pytest


def ip(namespace, command):
    subprocess.run(["ip", "-n", namespace, *command.split()], check=True)


class Namespace:
    def __init__(self, network, role):
        self.namespace = network.add_namespace(role)
        self.prefix = ["ip", "netns", "exec", self.namespace]
        ip(self.namespace, "link set lo up")

    @contextlib.contextmanager
    def inside(self):
        """Sockets that this thread creates within the context belong to this namespace."""
        libc = ctypes.CDLL(None)
        with (
            open("/proc/thread-self/ns/net") as original,
            open(f"/run/netns/{self.namespace}") as target,
        ):
            assert libc.setns(target.fileno(), 0) == 0
            try:
                yield
            finally:
                assert libc.setns(original.fileno(), 0) == 0


class Host(Namespace):
    def __init__(self, network, number):
        super().__init__(network, f"host{number}")
        self.switch = network.switch
        self.address, self.address6 = f"10.9.0.{number}", f"fd09::{number}"
        self.public = f"203.0.113.{number}"
        self.interface = f"veth{number}"
        ip(self.switch, f"link add {self.interface} type veth peer eth0 netns {self.namespace}")
        for address in [f"{self.address}/24", f"{self.public}/24", f"{self.address6}/64 nodad"]:
            ip(self.namespace, f"address add {address} dev eth0")
        ip(self.namespace, "link set eth0 up")
        self.plug_in()

    def plug_in(self):
        ip(self.switch, f"link set {self.interface} master bridge0 up")

    def unplug(self):
        """Drops its packets, without any notification."""
        ip(self.switch, f"link set {self.interface} nomaster")


class Network(contextlib.ExitStack):
    """Raises OSError or CalledProcessError if this user may not create namespaces."""

    def __init__(self, count):
        super().__init__()
        self.switch = self.add_namespace("switch")
        ip(self.switch, "link add bridge0 up type bridge")
        self.hosts = [Host(self, number + 1) for number in range(count)]

    def add_namespace(self, role):
        name = f"rpcstack-{os.getpid()}-{role}"
        subprocess.run(["ip", "netns", "add", name], check=True)
        self.callback(subprocess.call, ["ip", "netns", "delete", name])
        return name


def create_network_or_skip(host_count):
    try:
        return Network(host_count)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("this user may not create network namespaces")
