"""Boards to test on: create_emulated_board processors, bare roots, and a host with a real sshd."""

import contextlib
import os
import pathlib
import shlex
import shutil
import socket
import subprocess
import sys
import threading

import psutil
import pytest
import wire
from harness import PROGRAM, ROOT, is_alive, run_rpcstack, wait_until
from hosts import Network

TOOLS = ROOT / "build/tools"
ZIG = ROOT / "build/cross/zig"
PASSWORD = "raspberry"

# By the board's `uname -m`: the emulator, TVM's target, and Zig's.
PROCESSORS = {
    "x86_64": ("x86_64", {"mtriple": "x86_64-linux-gnu"}, "x86_64-linux-musl"),
    "aarch64": ("aarch64", {"mtriple": "aarch64-linux-gnu"}, "aarch64-linux-musl"),
    "armv7l": (
        "arm",
        {"mtriple": "armv7a-linux-gnueabihf", "mfloat-abi": "hard", "mattr": ["+neon"]},
        "arm-linux-musleabihf",
    ),
    "riscv64": (
        "riscv64",
        {"mtriple": "riscv64-linux-gnu", "mabi": "lp64d", "mattr": ["+m", "+a", "+f", "+d", "+c"]},
        "riscv64-linux-musl",
    ),
}


def write_script(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


def get_start_error(*flags, **options):
    result = run_rpcstack("run", "--port=0", *flags, "--", "true", **options)
    assert result.returncode != 0
    return result.stderr


def create_busybox_root(root, machine=None):
    """Only BusyBox: no C library, /proc, /dev or /tmp. `uname` prints `machine`, if given."""
    (root / "bin").mkdir(parents=True)
    shutil.copy(TOOLS / "bin/busybox", root / "bin")
    for name in subprocess.check_output([root / "bin/busybox", "--list"], text=True).split():
        if name != "busybox":
            (root / "bin" / name).symlink_to("busybox")
    if machine:  # BusyBox's shell prefers its own uname to any on PATH, but not to a function
        (root / "bin/sh").unlink()
        (root / "bin/sh").write_text(
            f'#!/bin/ash\nexec ash -c "uname() {{ echo {machine}; }}; $2" "$3"\n'
        )
        (root / "bin/sh").chmod(0o755)
    return root


def get_chroot_command(root, setup_command=":"):
    """Returns the value of --via that enters `root`, with no network."""
    shell = '/bin/busybox env PATH=/bin HOME=/root /bin/ash -c "$0"'
    enter = f"{setup_command} && exec chroot {root} {shell}"
    return f"env -u TMPDIR PATH=/usr/sbin:/usr/bin:/bin unshare -rmn sh -c {shlex.quote(enter)}"


def create_emulated_board(root, machine):
    """From Linux 6.7, the kernel can register an emulator for a single user namespace."""
    create_busybox_root(root, machine)
    if machine == "x86_64":
        return get_chroot_command(root)
    mount_point = "/proc/sys/fs/binfmt_misc"
    entry = f"/usr/lib/binfmt.d/qemu-{PROCESSORS[machine][0]}.conf"
    register = f"mount -t binfmt_misc none {mount_point} && cat {entry} >{mount_point}/register"
    if subprocess.call(["unshare", "-rm", "sh", "-c", register]) != 0:
        pytest.skip("this kernel has no binfmt_misc for a user namespace")
    return get_chroot_command(root, register)


def list_agent_processes(directory):
    """Returns the live processes whose agent executable is under `directory`."""

    def runs_agent(process):
        with contextlib.suppress(psutil.Error):
            return process.exe().startswith(str(directory)) and "/agent-" in process.exe()

    return [p for p in psutil.process_iter() if runs_agent(p) and is_alive(p)]


class SshBoard:
    """sshd on one host of a network, with a user of its own, and an `ssh` on the other."""

    def __init__(self, directory, local_host, host):
        self.directory, self.host, self.process = directory, host, None
        self.home = directory / "home"
        self.home.mkdir()
        shutil.chown(self.home, 4242, 4242)
        for name in ["host_key", "key", "unauthorized"]:
            subprocess.run(
                ["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", directory / name], check=True
            )
        password_hash = subprocess.check_output(
            ["perl", "-e", f"print crypt('{PASSWORD}', '$6$salt')"]
        )
        files = {
            "passwd": "root:x:0:0::/:/bin/sh\nsshd:x:99:99::/:/bin/false\n"
            "pi:x:4242:4242::/run/pi:/bin/sh\n",
            "shadow": f"pi:{password_hash.decode()}:19000::::::\n",
            "banner": "Authorised users only\n",
            "known_hosts": f"{host.address} {(directory / 'host_key.pub').read_text()}",
            "sshd_config": f"ListenAddress {host.address}\nHostKey {directory}/host_key\n"
            f"AuthorizedKeysFile /run/key.pub\nStrictModes no\nBanner {directory}/banner\n"
            "PidFile none\nSetEnv TMPDIR=/run/pi\nKexAlgorithms curve25519-sha256\n",
            "config": f"Host unauthorized\nIdentityFile {directory}/unauthorized\n"
            f"Host unknown\nUserKnownHostsFile {directory}/no_hosts\n"
            f"Host * !unauthorized\nIdentityFile {directory}/key\n"
            f"Host *\nHostName {host.address}\nUser pi\nIdentitiesOnly yes\nIdentityAgent none\n"
            f"UserKnownHostsFile {directory}/known_hosts\nGlobalKnownHostsFile /dev/null\n",
        }
        for name, text in files.items():
            (directory / name).write_text(text)
        self.ssh = [*local_host.prefix, "/usr/bin/ssh", "-F", str(directory / "config")]
        self.path = write_script(directory / "bin/ssh", f'exec {shlex.join(self.ssh)} "$@"').parent

    @property
    def log(self):
        return (self.directory / "sshd.log").read_text()

    def boot(self):
        boot_script = f"""cd {self.directory} && mount -t tmpfs none /run &&
            mkdir /run/sshd /run/pi &&
            mount --bind home /run/pi && cp key.pub /run && mount --bind passwd /etc/passwd &&
            mount --bind shadow /etc/shadow &&
            exec {TOOLS}/usr/sbin/sshd -De -f {self.directory}/sshd_config"""
        namespace_prefix = [
            "unshare",
            "--pid",
            "--kill-child",
            "--mount-proc",
            "sh",
            "-c",
            boot_script,
        ]
        with (self.directory / "sshd.log").open("w") as log:
            self.process = subprocess.Popen([*self.host.prefix, *namespace_prefix], stderr=log)
        wait_until(lambda: "Server listening" in self.log or self.process.poll())
        assert self.process.poll() is None, self.log

    def list_processes(self):
        return [p for p in psutil.Process(self.process.pid).children(True) if is_alive(p)]

    def list_session_directories(self):
        return list(pathlib.Path(self.home).glob("rpcstack-session-*"))

    def power_off(self):
        if self.process.poll() is not None:
            return
        self.list_processes()[0].kill()  # killing pid 1 ends its whole namespace
        self.process.wait()


@contextlib.contextmanager
def boot_ssh_board(directory, monkeypatch):
    """Makes `ssh pi@board` reach an SshBoard, in a private network."""
    if os.geteuid() != 0:
        pytest.skip("only root can make hosts")
    with Network(2) as network:
        board = SshBoard(directory, *network.hosts)
        monkeypatch.setenv("PATH", f"{board.path}:{os.environ['PATH']}")
        monkeypatch.delenv("SSH_ASKPASS", raising=False)
        board.boot()
        try:
            yield board
        finally:
            board.power_off()


THROTTLE_PROGRAM = """
import os, sys, time
with open(sys.argv[2], "ab", buffering=0) as capture:
    while data := os.read(0, 2048):
        time.sleep(len(data) / float(sys.argv[1]))
        capture.write(data)
        os.write(1, data)
"""


class ThrottledBoard:
    """This machine as a board, behind a link with the same rate limit in both directions."""

    def __init__(self, directory, bytes_per_second=100_000):
        self.capture_path = directory / "link.capture"
        (directory / "throttle.py").write_text(THROTTLE_PROGRAM)
        throttle = (
            f"{sys.executable} -S {directory}/throttle.py {bytes_per_second} {self.capture_path}"
        )
        login = f"env HOME={directory} sh -c"
        install_agent = [PROGRAM, "run", "--port=0", "--via", login, "--", "true"]
        subprocess.run(install_agent, check=True, capture_output=True)
        link = write_script(directory / "link", f'{throttle} | {login} "$1" | {throttle}')
        self.flags = "--via", link, "--runtime", "builtin"

    @property
    def transferred_size(self):
        return self.capture_path.stat().st_size

    def wait_for_transfer(self, size):
        expected_size = self.transferred_size + size
        wait_until(lambda: self.transferred_size >= expected_size)


def find_agent_process(directory, name):
    """`name` is keeper, agent or worker."""
    return wait_until(
        lambda: [p for p in list_agent_processes(directory) if p.name() == f"rpcstack-{name}"]
    )[0]


@contextlib.contextmanager
def run_in_background(session, function):
    """Yields a function that closes the client as a kill would: behind its unsent data."""

    def run_until_closed():
        with contextlib.suppress(OSError, EOFError, wire.RemoteError):
            function()

    def close_client():
        with contextlib.suppress(OSError):
            session.socket.shutdown(socket.SHUT_RDWR)
        thread.join()
        session.close()

    thread = threading.Thread(target=run_until_closed)
    thread.start()
    yield close_client
    close_client()


def start_upload(session, _):
    upload = session.request(wire.GET_GLOBAL, "tvm.rpc.server.upload")
    return run_in_background(session, lambda: session.begin(upload, "weights", bytes(2**24)))


def start_download(session, _):
    tensor = wire.Tensor(session.allocate([2**24]), [2**24])
    return run_in_background(session, lambda: session.read(tensor, 2**24))


def start_printing(session, faults_library):
    shell = session.function(session.load(faults_library), "shell")
    return run_in_background(session, lambda: session.call(shell, "yes"))


TRANSFERS = {"upload": start_upload, "download": start_download, "output": start_printing}
