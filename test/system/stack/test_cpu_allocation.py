"""Slots get disjoint CPUs by default."""

import os
import re

import pytest
import wire
from harness import run_rpcstack, wait_until

CPUS = sorted(os.sched_getaffinity(0))[:2]
CPU_LIST = ",".join(map(str, CPUS))
TWO_CPUS = {"prefix": ["taskset", "-c", CPU_LIST]}
pytestmark = pytest.mark.skipif(len(CPUS) < 2, reason="this takes two CPUs")


@pytest.fixture
def read_cpus(faults, tmp_path):
    def read_cpus(session):
        command = f"taskset -cp $$ >{tmp_path}/cpus"
        assert session.call(session.function(session.load(faults), "shell"), command) == 0
        return [int(cpu) for cpu in re.findall(r"\d+", (tmp_path / "cpus").read_text())[1:]]

    return read_cpus


def lease(stack, key):
    return wire.Session(*wire.TrackerPeer(stack.port).request_grant(key))


@pytest.mark.parametrize("location", ["local", "board"])
@pytest.mark.parametrize(
    ("text", "is_divided"),
    [
        ("[server a]\nslots = 2", True),
        ("[server a]\n[server b]", True),
        (f"[server a]\ncpus = {CPUS[0]}\n[server b]", True),
        (f"cpus = {CPU_LIST}\n[server a]\n[server b]", True),
        ("[server a]\nslots = 3", False),
        ("cpus = shared\n[server a]\nslots = 2", False),
    ],
)
def test_slots_divide_cpus_if_enough(start, config, via, read_cpus, location, text, is_divided):
    flags = via if location == "board" else ()
    stack = start("up", "--key=key", *flags, *config(f"[stack]\n{text}"), **TWO_CPUS)
    sessions = [lease(stack, "key") for _ in range(2)]
    expected = [CPUS[:1], CPUS[1:]] if is_divided else [CPUS, CPUS]
    assert sorted(map(read_cpus, sessions)) == expected


def test_board_takes_no_share_of_local_cpus(start, config, via, read_cpus):
    stack = start("up", *config(f"[server a]\n[server b]\nvia = {via[1]}"), **TWO_CPUS)
    assert [read_cpus(lease(stack, key)) for key in "ab"] == [CPUS, CPUS]


def test_explicit_list_is_divided_equally(config):
    plan = run_rpcstack("check", *config("[server a]\nslots = 3\ncpus = 0-2, 8,10-12")).stdout
    assert re.findall(r"cpus = (.*)", plan) == ["0,1", "2,8", "10,11"]


def test_added_slot_waits_for_session_on_its_cpus(start, config, read_cpus):
    stack = start("up", *config("[server a]"), **TWO_CPUS)
    session = lease(stack, "a")
    config("[server a]\n[server b]")
    assert stack.run_control("reload").returncode == 0
    assert stack.get_child("b.0")["state"] == "waiting" and read_cpus(session) == CPUS
    session.close()
    assert sorted(read_cpus(lease(stack, key)) for key in "ab") == [CPUS[:1], CPUS[1:]]


def test_removing_section_leaves_other_servers_running(start, config):
    stack = start("up", *config("[server a]\n[server b]"), **TWO_CPUS)
    before = stack.get_child("a.0")["pid"]
    config("[server a]")
    assert stack.run_control("reload").returncode == 0
    wait_until(lambda: not stack.get_child("b.0"))
    assert stack.get_child("a.0")["pid"] == before
