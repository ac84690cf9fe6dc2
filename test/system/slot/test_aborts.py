"""However and whenever a session ends, its client gets an exception or a close."""

import os
import random
import threading
import time

import pytest
import wire
from harness import wait_until
from wire import RemoteError, Session

ABORT_COUNT = int(os.environ.get("ABORT_COUNT", 1000))
SESSION_END_ERRORS = (RemoteError, EOFError, ConnectionError)


def send_requests_until_aborted(session, rng, constructor):
    """Times the first requests to coincide with the abort. A hang raises TimeoutError."""
    data = bytes(rng.choice([1, 70_000]))
    steps = [lambda: session.initialise(*constructor)]
    steps += [lambda: session.request(wire.SET_DEVICE, wire.CPU)] * rng.choice([0, 0, 1, 20])
    delayed_index = rng.randrange(len(steps) + 1)
    with pytest.raises(SESSION_END_ERRORS):
        for index, step in enumerate([*steps, lambda: session.request(9, "testing.echo")]):
            if index == delayed_index:
                time.sleep(rng.uniform(0, 0.002))
            step()
        while True:
            assert session.call("testing.echo", data) == data
    session.close()


@pytest.mark.parametrize("route", ["direct", "board", "first-of-two", "last-of-two"])
def test_timeout_at_random_moment_never_hangs_client(start, via, route):
    first = start("server", "--silent", *(via if route == "board" else []))
    last = start("server", "--silent")
    rng = random.Random(route)
    for _ in range(ABORT_COUNT if route == "direct" else ABORT_COUNT // 4):
        timeout_option = f" -timeout={rng.uniform(0.001, 0.003)}"
        first_options, last_options = (
            ("", timeout_option) if route == "last-of-two" else (timeout_option, "")
        )
        constructor = (
            []
            if route in ("direct", "board")
            else ["rpc.Connect", last.host, last.port, last_options, False]
        )
        legacy = rng.random() < 0.5
        session = Session(first.host, first.port, first_options, legacy, initialise=False)
        send_requests_until_aborted(session, rng, constructor)


@pytest.mark.parametrize("route", ["direct", "board"])
def test_kick_at_random_moment_never_hangs_client(start, via, route):
    server = start("server", "--silent", *(via if route == "board" else []))
    rng, done = random.Random(0), threading.Event()

    def kick_repeatedly():
        while not done.is_set():
            server.run_control("kick", "server.0")

    kicker = threading.Thread(target=kick_repeatedly)
    kicker.start()
    try:
        for _ in range(ABORT_COUNT // 5):
            send_requests_until_aborted(
                Session(server.host, server.port, "", initialise=False), rng, []
            )
    finally:
        done.set()
        kicker.join()


def open_hop_session(first, last, key="", last_key=""):
    session = Session(first.host, first.port, key, initialise=False)
    session.initialise("rpc.Connect", last.host, last.port, last_key, False)
    return session


def test_idle_timeout_ends_hop_but_not_during_long_call(start, faults):
    first = start("server", "--idle-timeout", 1)
    session = open_hop_session(first, start("server"))
    session.call(session.function(session.load(faults), "sleep_ms"), 2500)
    with pytest.raises(RemoteError, match="idle-timeout"):
        session.read_reply()
    wait_until(lambda: first.get_status()["devices"][0]["state"] == "free")


@pytest.mark.parametrize("keys", [(" -timeout=0.5", ""), ("", " -timeout=0.5")])
def test_hop_timeout_sends_exception(start, faults, keys):
    session = open_hop_session(start("server"), start("server"), *keys)
    with pytest.raises(RemoteError, match="^RPCSessionTimeoutError"):
        session.call(session.function(session.load(faults), "sleep_ms"), 60000)


def test_hop_to_killed_server_sends_exception(start):
    last = start("server")
    session = open_hop_session(start("server"), last)
    last.get_worker().parent().kill()
    with pytest.raises(RemoteError, match="the next server ended the session"):
        session.read_reply()
