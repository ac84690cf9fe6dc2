"""Servers whose sessions run on a board, through a login command."""

import math
import os
import pty
import random
import re
import select
import signal
import socket
import subprocess
import sys

import numpy as np
import pytest
import tvm
import wire
import workloads
from harness import (
    PROGRAM,
    ROOT,
    TVM_LIBRARIES,
    is_alive,
    make_tmpfs_prefix,
    read_pid,
    run_rpcstack,
    suspend_process,
    wait_until,
)
from simulated_boards import (
    PASSWORD,
    TOOLS,
    boot_ssh_board,
    create_busybox_root,
    find_agent_process,
    get_chroot_command,
    get_start_error,
    list_agent_processes,
    write_script,
)
from tvm.error import RPCError
from workloads import check_add, check_model, export, load


@pytest.fixture
def board(start, via):
    return start("up", *via)


@pytest.fixture(scope="module")
def add_archive(built):
    return export(workloads.create_add(), built / "add.tar")


def get_store_path(tmp_path):
    return tmp_path / f"home/.cache/rpcstack-{os.getuid()}"


@pytest.mark.both_fork_modes
def test_board_runs_kernels_and_leaves_no_process(start, via, tmp_path, add_archive, add_library):
    stack = start("up", *via)
    for module in [add_archive, add_library]:
        check_add(stack.open_session(), module)
    stack.wait_free()
    assert stack.get_status()["sessions"] == {"completed": 2}
    assert not any(process.net_connections() for process in list_agent_processes(tmp_path))
    assert stack.stop() == 0
    wait_until(lambda: not list_agent_processes(tmp_path))


@pytest.mark.static_agent
def test_agents_are_small_and_portable():
    agents = sorted(ROOT.glob("build/cross/agent-*"))
    assert len(agents) == 6
    for agent in agents:
        headers = subprocess.check_output(["readelf", "-lV", agent], text=True)
        assert agent.stat().st_size < 2e6
        assert ("INTERP" in headers) == agent.name.endswith("-gnu")
        assert all(int(minor) <= 28 for minor in re.findall(r"GLIBC_2\.(\d+)", headers))


@pytest.mark.static_agent
@pytest.mark.parametrize("machine", ["x86_64", "aarch64"])
def test_glibc_agent_does_not_override_system_libm_or_memcpy(machine):
    agent = ROOT / f"build/cross/agent-{machine}-gnu"
    defined = subprocess.check_output(["nm", "-j", "--defined-only", agent], text=True).split()
    assert not {"memcpy", "memset", "expf"} & set(defined)


def test_kernel_on_glibc_board_uses_system_libm(board, tmp_path):
    function = workloads.create_elementwise(
        "f", "float32", lambda a, b: tvm.te.erf(a) + tvm.te.atan(b)
    )
    remote = board.open_session()
    module = load(remote, export(function, tmp_path / "libm.tar"))
    workloads.check_binary(
        remote, module["f"], lambda a, b: np.vectorize(math.erf)(a) + np.arctan(b)
    )
    assert not remote.get_function("tvm.rpc.server.listdir")("").count(".so")


@pytest.mark.parametrize("seed", range(2))
def test_link_with_fragmented_frames_transfers_intact(start, tmp_path, seed):
    rng = random.Random(seed)
    fragmenter = f"dd bs={rng.randrange(3000, 5000)} status=none"
    link = write_script(
        tmp_path / "link", f'{fragmenter} | HOME={tmp_path} sh -c "$1" | {fragmenter}'
    )
    session = wire.Session.lease(start("up", "--via", link))
    for size in [
        0,
        1,
        *(rng.randrange(1, 2 ** rng.randrange(1, 22)) for _ in range(20)),
        11_000_003,
    ]:
        data = rng.randbytes(size)
        tensor = wire.Tensor(session.allocate([size]), [size])
        session.write(tensor, data)
        assert session.read(tensor, size) == data


def test_agent_is_copied_only_when_outdated_or_corrupt(start, via, tmp_path):
    start("up", *via).stop()
    (agent,) = get_store_path(tmp_path).iterdir()
    assert get_store_path(tmp_path).stat().st_mode & 0o777 == 0o700
    first = agent.stat()
    older = agent.with_name(agent.name[:-32] + "0" * 32)
    other_processor = agent.with_name("agent-riscv64-static-" + "0" * 32)
    for path in [older, other_processor]:
        path.touch()
    start("up", *via).stop()
    assert agent.stat().st_mtime_ns == first.st_mtime_ns
    assert set(get_store_path(tmp_path).iterdir()) == {agent, other_processor}

    wait_until(lambda: not list_agent_processes(tmp_path))
    contents = agent.read_bytes()
    for corrupted in [contents[:5000], contents[:-1] + b"x"]:
        agent.unlink()
        agent.write_bytes(corrupted)
        agent.chmod(0o700)
        start("up", *via).stop()
        assert agent.read_bytes() == contents


def test_slots_on_board_get_own_cpus_and_environment(start, via, tmp_path):
    cpus = sorted(os.sched_getaffinity(0))[:2]
    stack = start(
        "up",
        *via,
        "--slots",
        len(cpus),
        "--cpus",
        ",".join(map(str, cpus)),
        "--env",
        "DEVICE=gpu{slot} TEXT='a $b; `c`' PATH=/absent",
    )
    sessions = [stack.open_session() for _ in cpus]
    found = set()
    for remote in sessions:
        variables = bytes(remote.download("/proc/self/environ")).decode().split("\0")
        assert "TEXT=a $b; `c`" in variables
        allowed = re.search(rb"Cpus_allowed_list:\s*(\S+)", remote.download("/proc/self/status"))
        found.add((int(allowed[1]), *(entry for entry in variables if entry.startswith("DEVICE="))))
    assert found == {(cpu, f"DEVICE=gpu{slot}") for slot, cpu in enumerate(cpus)}
    assert len(list(get_store_path(tmp_path).iterdir())) == 1


def test_board_supports_drain_kick_timeout_and_crash_report(board, faults):
    remote = board.open_session()
    (device,) = board.get_status()["devices"]
    assert (device["state"], device["runtime"]) == ("busy", "builtin") and device["holder"]
    assert (
        board.run_control("drain").returncode
        == board.run_control("kick", "server.0").returncode
        == 0
    )
    board.wait_for_log("kicked after")
    with pytest.raises(RPCError, match="rpcstack kick"):
        remote.get_function("rpc.test.addone")
    assert board.get_queue()["free"] == 0
    board.run_control("resume")
    with pytest.raises(tvm.error.RPCSessionTimeoutError):
        load(board.open_session(session_timeout=1), faults)["sleep_ms"](60000)
    with pytest.raises(RPCError, match=r"(?s)SIGABRT.*abort of faults.so"):
        load(board.open_session(), faults)["abort"]()
    idle_session = wire.Session.lease(board, " -timeout=0.2", legacy=True)
    wait_until(lambda: board.log.count("timeout after") == 2)
    with pytest.raises(wire.RemoteError, match="^RPCSessionTimeoutError"):
        idle_session.request(wire.GET_GLOBAL, "testing.echo")


def test_kick_with_non_reading_client_frees_board(board):
    session = wire.Session.lease(board)
    tensor = wire.Tensor(session.allocate([2**26]), [2**26])
    session.send(wire.encode_packet(wire.COPY_FROM, tensor.bytes + wire.payload(2**26)))
    session.socket.recv(1, socket.MSG_PEEK)
    board.run_control("kick", "server.0")
    board.wait_free()
    with pytest.raises((EOFError, ConnectionError)):
        session.read_reply()
    assert wire.Session.lease(board).call("rpc.test.addone", 1) == 2


def test_client_close_during_call_frees_board(board, faults):
    session = wire.Session.lease(board)
    session.begin(session.function(session.load(faults), "sleep_ms"), 600000)
    session.send(wire.encode_packet(wire.CALL, bytes(20_000_000)))
    session.close()
    board.wait_free()


@pytest.mark.parametrize("target", ["keeper", "agent", "server", "supervisor"])
def test_killed_process_ends_session_and_leaves_nothing(board, tmp_path, work, faults, target):
    session = wire.Session.lease(board)
    module = session.load(faults)
    session.call(session.function(module, "shell"), f"setsid sleep 600 & echo $! >{tmp_path}/pid")
    session.begin(session.function(module, "sleep_ms"), 600000)
    session_processes = [*list_agent_processes(tmp_path), read_pid(tmp_path / "pid")]
    (directory,) = work.glob("rpcstack-session-*")
    pids = {"server": board.get_child("server.0")["pid"], "supervisor": board.process.pid}
    os.kill(pids.get(target) or find_agent_process(tmp_path, target).pid, signal.SIGKILL)
    with pytest.raises((EOFError, ConnectionError) if target == "server" else wire.RemoteError):
        session.read_reply()
    wait_until(lambda: not any(map(is_alive, session_processes)) and not directory.exists(), 10)
    if target != "supervisor":
        assert wire.Session.lease(board).call("rpc.test.addone", 1) == 2


def test_login_with_banner_and_toybox_tools_succeeds(start, tmp_path, add_archive, monkeypatch):
    # dd copies one byte per call, and a sanitized agent is ten times the size of a released one.
    monkeypatch.setenv("RPCSTACK_BOARDS", str(ROOT / "build/boards"))
    (tmp_path / "bin").mkdir()
    for name in ["uname", "id", "chmod", "mkdir", "cat", "wc", "rm", "mv"]:
        (tmp_path / "bin" / name).symlink_to(next(TOOLS.rglob("bin/toybox")))
    for name in ["sh", "dd"]:  # and there is no head
        (tmp_path / "bin" / name).symlink_to(f"/bin/{name}")
    banner = r"printf 'Welcome\0\377\n%2000s$ '; echo motd >&2"
    link = write_script(
        tmp_path / "link", f'{banner}; HOME={tmp_path} PATH={tmp_path}/bin sh -c "$1"'
    )
    check_add(start("up", "--via", link).open_session(), add_archive)


@pytest.mark.static_agent
def test_static_agent_in_busybox_root_runs_kernels(
    start, tmp_path, add_archive, add_library, handwritten
):
    root = create_busybox_root(tmp_path / "root")
    (root / "driver.so").write_bytes(handwritten("symbol_provider").read_bytes())
    stack = start(
        "up", "--via", get_chroot_command(root), "--no-fork", "--load-library", "/driver.so"
    )
    remote = stack.open_session()
    for module in [add_archive, add_library]:
        check_add(remote, module)
    assert load(remote, handwritten("needs_driver"))["use_driver"]() == 1
    del remote
    stack.wait_free()
    assert [path.name[:19] for path in root.glob("root/.cache/*/*")] == ["agent-x86_64-static"]
    assert "no glibc 2.28" in get_start_error(
        "--via", get_chroot_command(root), "--runtime", TVM_LIBRARIES
    )


def test_runtime_is_copied_once(start, via, tmp_path, model):
    stale = get_store_path(tmp_path) / "runtime-0"
    stale.mkdir(parents=True)
    first = start("up", *via, "--slots=2", "--runtime", TVM_LIBRARIES)
    check_model(first.open_session(), model)
    (copy,) = get_store_path(tmp_path).glob("runtime-*")
    names = {path.name: path.stat().st_ino for path in copy.iterdir()}
    assert {
        "libtvm_ffi.so",
        "libtvm_runtime.so",
    } <= names.keys() and "libtvm_compiler.so" not in names
    for runtime in [TVM_LIBRARIES, f"board:{copy}"]:
        stack = start("up", *via, "--runtime", runtime)
        check_model(stack.open_session(), model)
        assert stack.get_child("server.0")["runtime"] == str(copy)
    assert names == {path.name: path.stat().st_ino for path in copy.iterdir()}


def test_start_error_names_cause(tmp_path, via, monkeypatch):
    assert "access denied" in get_start_error("--via", "echo access denied >&2; false")
    assert "holds no libtvm_runtime.so" in get_start_error(*via, "--runtime", "board:/absent")
    assert "not all of 1000 are available" in get_start_error(*via, "--cpus", "1000")
    assert "no agent for the board's architecture, 'mips'" in get_start_error(
        "--via", get_chroot_command(create_busybox_root(tmp_path / "root", "mips"))
    )
    terminal = write_script(tmp_path / "terminal", 'sh -c "$1" | sed -u "s/$/\r/"')
    assert "remove its -t" in get_start_error("--via", terminal)
    restricted = tmp_path / "restricted"
    restricted.mkdir()
    via_flags = "--via", f"env HOME={restricted} TMPDIR={restricted} sh -c"
    for options, pattern in [
        ("size=64k", "disk is full.*No space left"),
        ("noexec", "noexec.*Permission denied"),
    ]:
        command = [*make_tmpfs_prefix(restricted, options), PROGRAM, "run", "--port=0", *via_flags]
        result = subprocess.run([*command, "--", "true"], capture_output=True, text=True)
        assert result.returncode and re.search(pattern, result.stderr), result.stderr
        assert subprocess.call([*command, "--work-dir", tmp_path / "writable", "--", "true"]) == 0
    monkeypatch.setenv("RPCSTACK_BOARDS", str(restricted))
    assert "is missing from" in get_start_error(*via)


@pytest.mark.parametrize("flag", ["--ssh", "--adb"])
@pytest.mark.parametrize("text", ["-oProxyCommand=x", "a;b", "$(x)", "a b", "u@-x", "a\nb"])
def test_destination_with_option_or_shell_syntax_is_refused(flag, text):
    result = run_rpcstack("up", "--port=0", f"{flag}={text}")
    assert result.returncode != 0 and "as an option or as shell" in result.stderr


def test_board_is_configurable_by_ini_section_and_python(
    start, config, tmp_path, monkeypatch, add_archive, via
):
    adb = write_script(
        tmp_path / "bin/adb",
        f'[ "$1 $2 $3 $4" = "-s R58M:1 shell -T" ] && HOME={tmp_path} sh -c "$5"',
    )
    monkeypatch.setenv("PATH", f"{adb.parent}:{os.environ['PATH']}")
    stack = start("up", *config("[stack]\nvia = false\n[server phone]\nadb = R58M:1\n"))
    check_add(stack.open_session(), add_archive)
    code = f"""
import rpcstack
from tvm import rpc
with rpcstack.LocalRPC(port=0, via={via[1]!r}) as stack:
    remote = rpc.connect_tracker(stack.tracker_host, stack.tracker_port).request("key")
    print(bytes(remote.download("/proc/self/cmdline")).decode())
    del remote
"""
    assert "/agent-" in subprocess.check_output([sys.executable, "-c", code], text=True)


@pytest.fixture
def ssh_board(tmp_path, monkeypatch):
    with boot_ssh_board(tmp_path, monkeypatch) as board:
        yield board


def test_exec_under_run_with_ssh_copies_files_and_streams(ssh_board, tmp_path):
    script = write_script(tmp_path / "tests/run", "id -un >log; tr a-z A-Z; exit 3")
    job = PROGRAM, "exec", "--send", script.parent, "--fetch=log", "--", "./tests/run"
    flags = "--port=0", "--ssh=pi@board"
    result = run_rpcstack("run", *flags, "--", *job, input="text", cwd=tmp_path)
    assert (result.returncode, result.stdout) == (3, "TEXT"), result.stderr
    assert (tmp_path / "log").read_text() == "pi\n" and not ssh_board.list_session_directories()


def test_ssh_logs_in_once_and_again_after_reboot(ssh_board, start, add_archive):
    stack = start("up", "--ssh", "pi@board")
    for _ in range(3):
        check_add(stack.open_session(), add_archive)
    assert ssh_board.log.count("Accepted publickey") == 1
    listening = subprocess.check_output([*ssh_board.host.prefix, "ss", "-Hltun"], text=True)
    assert len(listening.splitlines()) == 1 and ":22 " in listening

    addone = stack.open_session().get_function("rpc.test.addone")
    ssh_board.power_off()
    with pytest.raises(RPCError, match="the board was lost"):
        addone(1)
    stack.wait_for_log("Connection refused")
    (device,) = stack.get_status()["devices"]
    assert (device["name"], device["state"]) == ("server.0@board", "lost") and stack.get_queue()[
        "free"
    ] == 0
    ssh_board.boot()
    check_add(stack.open_session(), add_archive)
    stack.wait_free()
    assert not ssh_board.list_session_directories()


@pytest.mark.parametrize(
    ("flags", "persist"),
    [(["--ssh", "board"], "no"), (["--ssh", "board"], "60"), (["--via", "ssh -T board"], "60")],
)
def test_stop_with_ssh_multiplexing_keeps_other_logins(ssh_board, start, tmp_path, flags, persist):
    with (tmp_path / "config").open("a") as config:
        config.write(f"ControlMaster auto\nControlPersist {persist}\nControlPath {tmp_path}/m\n")
    stack = start("up", *flags)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(["ssh", "-q", "board", "echo connected; cat"], **pipes) as user_ssh:
        assert user_ssh.stdout.readline() == "connected\n"
        assert stack.stop() == 0
        assert user_ssh.communicate("alive")[0] == "alive"


def test_silent_link_ends_session_on_host_and_board(ssh_board, start, faults):
    stack = start("up", "--ssh", "board")
    sleep = load(stack.open_session(), faults)["sleep_ms"]
    board_processes = [
        process for process in ssh_board.list_processes() if "rpcstack" in process.name()
    ]
    assert len(board_processes) == 3 and ssh_board.list_session_directories()
    ssh_board.host.unplug()
    with pytest.raises(RPCError, match="the board was lost: the link has been silent"):
        sleep(600000)
    wait_until(
        lambda: (
            not any(map(is_alive, board_processes)) and not ssh_board.list_session_directories()
        ),
        10,
    )
    ssh_board.host.plug_in()
    assert stack.open_session().get_function("rpc.test.addone")(1) == 2


def test_ssh_login_failure_names_cause(ssh_board, tmp_path, monkeypatch):
    detached = {"start_new_session": True}
    assert re.search(
        "host key is unknown.*Host key verification failed",
        get_start_error("--ssh", "unknown", **detached),
    )
    assert re.search(
        "password is wrong.*Permission denied", get_start_error("--ssh", "unauthorized", **detached)
    )
    monkeypatch.setenv("SSH_ASKPASS", str(write_script(tmp_path / "ask", "echo wrong")))
    monkeypatch.setenv("SSH_ASKPASS_REQUIRE", "force")
    assert re.search(
        "password is wrong.*please try again", get_start_error("--ssh", "unauthorized", **detached)
    )


@pytest.mark.parametrize(
    ("board", "prompt", "answer"),
    [("unauthorized", "password:", PASSWORD), ("unknown", "(yes/no", "yes")],
)
def test_ssh_at_terminal_may_prompt(ssh_board, board, prompt, answer):
    master, slave = pty.openpty()
    command = [
        "setsid",
        "-wc",
        PROGRAM,
        "run",
        "--port=0",
        "--slots=2",
        "--ssh",
        board,
        "--",
        "true",
    ]
    with subprocess.Popen(command, stdin=slave, stdout=slave, stderr=slave) as process:
        screen, answer_count = "", 0
        while process.poll() is None:
            if select.select([master], [], [], 0.05)[0]:
                screen += os.read(master, 4096).decode()
            if screen.count(prompt) > answer_count:
                os.write(master, f"{answer}\n".encode())
                answer_count += 1
    os.close(master)
    os.close(slave)
    assert process.returncode == 0 and answer_count, screen


def test_lost_board_rejects_clients_and_is_recovered(start, tmp_path):
    link = write_script(tmp_path / "link", f'[ ! -e {tmp_path}/off ] && HOME={tmp_path} sh -c "$1"')
    direct = start("server", "--via", link)
    stack = start(
        "up", "--via", link, "--recover-after=0.5", "--recover-command", f"rm {tmp_path}/off"
    )
    holder = wire.Session(direct.host, direct.port, "")
    waiting = wire.HandshakeClient(direct.port, "client:")
    (tmp_path / "off").touch()
    for process in [p for p in list_agent_processes(tmp_path) if p.name() == "rpcstack-agent"]:
        process.kill()
    assert waiting.read_handshake_reply() == wire.MISMATCH
    with pytest.raises(wire.RemoteError, match="the board was lost"):
        holder.call("rpc.test.addone", 1)
    stack.wait_for_log("the board is back")
    assert wire.Session.lease(stack).call("rpc.test.addone", 1) == 2


@pytest.mark.parametrize("legacy", [False, True], ids=["ffi", "legacy"])
def test_host_replies_without_board_round_trip(board, tmp_path, work, legacy):
    session = wire.Session.lease(board, legacy=legacy)
    session.call("tvm.rpc.server.upload", "file", b"x")
    function = session.call("rpc.test.add_to_lhs", 1)
    memory = session.allocate([16])
    kind = [10] if legacy else []
    with suspend_process(find_agent_process(tmp_path, "agent").pid):
        addone = session.request(wire.GET_GLOBAL, "rpc.test.addone")
        assert session.call("tvm.rpc.server.remove", "file") is None
        assert session.request(wire.SYNC, wire.CPU, wire.Pointer()) is None
        assert session.request(wire.FREE_HANDLE, function, *kind) is None
        assert session.request(wire.FREE_DATA, wire.CPU, memory) is None
    assert session.call(addone, 1) == 2 and not list(work.glob("*/file"))
    for request in [
        (wire.FREE_HANDLE, function, *kind),
        (wire.FREE_DATA, wire.CPU, memory),
        (wire.FREE_HANDLE, wire.Pointer(7), *kind),
    ]:
        with pytest.raises(wire.RemoteError, match="not the handle of a live"):
            session.request(*request)


@pytest.mark.parametrize("seed", range(4))
def test_pipelined_requests_get_same_replies_as_local_server(stack, board, seed):
    def collect_replies(server):
        rng, session = random.Random(seed), wire.Session.lease(server, legacy=seed % 2)
        session.call("rpc.test.addone", 0)
        handles, replies = [wire.Pointer(0), wire.Pointer(512 << 20)], []
        for _ in range(300):
            requests = rng.choices(
                [
                    (wire.ALLOC_SCOPED, wire.Tensor(0, [8]), None),
                    (wire.GET_GLOBAL, "absent"),
                    (wire.SYNC, wire.CPU, wire.Pointer(rng.choice([0, 8]))),
                    (wire.FREE_HANDLE, rng.choice(handles[-4:])),
                    (wire.FREE_DATA, wire.CPU, rng.choice(handles[-4:])),
                ],
                k=rng.choice([1, 1, 1, 3]),
            )
            session.send(
                b"".join(
                    wire.encode_packet(code, session.sequence(*rest)) for code, *rest in requests
                )
            )
            for _ in requests:
                try:
                    (value,) = session.read_reply()
                    handles += [value] if value else []
                    replies.append(value)
                except wire.RemoteError as error:
                    replies.append(str(error).split("\n")[0])
        return replies

    assert collect_replies(board) == collect_replies(stack)
