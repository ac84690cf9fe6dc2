"""The files that `rpcstack exec` sends and fetches."""

import os
import pathlib
import random
import re
import stat
import subprocess

import pytest
from exec_jobs import get_exec_command, in_shell, run_exec
from harness import ROOT, make_tmpfs_prefix, run_rpcstack
from simulated_boards import write_script

ODD_NAMES = ["a b", "-rf", "*", "$(x)", "line\nbreak", "a,b:c=d", "\\", "..."]
ODD_NAMES += ["é", "\udcff\udcfe", "n" * 255]


def create_random_tree(root, rng, depth=2):
    root.mkdir()
    for name in rng.sample(ODD_NAMES, 8):
        kind = rng.choice(["file", "file", "link", "directory"])
        if kind == "link":
            (root / name).symlink_to(rng.choice(ODD_NAMES))
        elif kind == "directory" and depth > 0:
            create_random_tree(root / name, rng, depth - 1)
        elif kind == "directory":
            (root / name).mkdir()
        else:
            size = rng.choice([0, 1, 4096, 2**18 - rng.randrange(9000), rng.randrange(10**6)])
            (root / name).write_bytes(rng.randbytes(size))
            (root / name).chmod(rng.choice([0o400, 0o600, 0o644, 0o755]))


def describe_tree(path):
    if path.is_symlink():
        return os.readlink(path)
    if path.is_dir():
        return {child.name: describe_tree(child) for child in path.iterdir()}
    return stat.S_IMODE(path.stat().st_mode), path.read_bytes()


@pytest.mark.parametrize("seed", range(2))
def test_random_tree_survives_round_trip(device, job_directory, seed):
    create_random_tree(job_directory / "tree", random.Random(seed))
    flags = "--send=tree", "--fetch=tree", "--output=new/out"
    for _ in range(2):  # the second run replaces every entry
        result = run_exec(device, *flags, "--", "true", umask=0o022)
        assert (result.returncode, result.stderr) == (0, b"")
        assert describe_tree(job_directory / "new/out") == {
            "tree": describe_tree(job_directory / "tree")
        }


def test_odd_names_are_literal_in_flags(stack, job_directory):
    for name in ODD_NAMES:
        pathlib.Path(name).write_bytes(os.fsencode(name))
    expected = describe_tree(job_directory)
    flags = [f"--{flag}={name}" for name in ODD_NAMES for flag in ["send", "fetch"]]
    assert run_exec(stack, *flags, "--output=out", "--", "true").returncode == 0
    assert describe_tree(job_directory / "out") == expected


def test_large_file_and_many_files_survive_round_trip(device, job_directory):
    tree = job_directory / "tree"
    tree.mkdir()
    (tree / "large").write_bytes(random.Random(0).randbytes(2**25 + 1))
    for index in range(1500):
        (tree / str(index)).write_text(str(index))
    result = run_exec(device, "--send=tree", "--fetch=tree", "--output=out", "--", "true")
    assert result.returncode == 0 and describe_tree(job_directory / "out/tree") == describe_tree(
        tree
    )


@pytest.mark.parametrize("example", ["github-actions.yml", "gitlab-ci.yml"])
def test_ci_example_fetches_results_of_failed_program(start, slot_flags, job_directory, example):
    environment = os.environ | start("up", "--key=pi4", *slot_flags).variables
    (line,) = re.findall(r"(?m)^[^#]*? rpcstack (exec .*)", (ROOT / "etc/ci" / example).read_text())
    (job_directory / "build").mkdir()
    write_script(job_directory / "build/tests/run", "echo '<failure/>' >results.xml; exit 1")
    result = run_rpcstack(*line.split(), env=environment, input="")
    assert (result.returncode, result.stderr) == (1, "")
    assert (job_directory / "results.xml").read_text() == "<failure/>\n"


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("a/b/", "b b/file"),
        ("a/b/file", "file"),
        ("a/.", "b b/file"),
        ("a/b/..", "b b/file"),
        ("link", "link link/file"),
    ],
)
def test_input_lands_under_last_component(stack, job_directory, path, expected):
    (job_directory / "a/b").mkdir(parents=True)
    (job_directory / "a/b/file").touch()
    (job_directory / "link").symlink_to("a/b")
    os.mkfifo("a/b/fifo")
    result = run_exec(stack, "--send", path, *in_shell("stat -c %a .; find *"), text=True)
    assert result.stdout.split() == ["700", *expected.split()]


def test_inputs_keep_modes_times_and_links(device, job_directory):
    script = write_script(job_directory / "tree/script", ":")
    (job_directory / "tree/link").symlink_to("../../absent")
    for path, mode in [(script, 0o4777), (script.parent, 0o555)]:
        os.utime(path, ns=(0, 1_234_567_890_123_456_789))
        path.chmod(mode)
    listing = "stat -c '%a %.9Y' tree tree/script; readlink tree/link"
    result = run_exec(device, "--send=tree", *in_shell(listing), text=True)
    assert result.stdout == "555 1234567890.123456789\n777 1234567890.123456789\n../../absent\n"


def test_conflicting_inputs_are_named_and_program_does_not_run(device, job_directory):
    for directory in ["a", "b"]:
        write_script(job_directory / directory / "tool", ":")
    result = run_exec(device, "--send=a/tool", "--send=b/tool", "--", "echo", text=True)
    assert (result.returncode, result.stdout) == (125, "") and "/tool: File exists" in result.stderr


@pytest.mark.parametrize(
    ("flags", "status", "cause"),
    [
        ("--send=absent", 125, "cannot read absent: No such file"),
        ("--fetch=x --output=/dev/null", 125, "cannot write to /dev/null: Not a directory"),
        ("--fetch=a/../../x", 2, "'a/../../x' is empty or has the component '..'"),
        ("--fetch=", 2, "'' is empty"),
    ],
)
def test_invalid_path_is_named_before_tracker_is_contacted(flags, status, cause):
    result = run_rpcstack("exec", "--name=absent", *flags.split(), "--", "true")
    assert result.returncode == status and cause in result.stderr


def test_special_input_is_named(stack):
    os.mkfifo("fifo")
    result = run_exec(stack, "--send=fifo", "--", "echo", text=True)
    assert (result.returncode, result.stdout) == (125, "")
    assert "cannot read fifo: not a regular file" in result.stderr


@pytest.mark.parametrize(("depth", "status"), [(200, 0), (201, 125)])
def test_nesting_is_limited_to_200_levels(stack, depth, status):
    os.makedirs("d/" * depth)
    pathlib.Path("d/" * depth, "file").touch()
    result = run_exec(stack, "--send=d", "--fetch=d", "--output=out", "--", "true", text=True)
    assert (result.returncode, "over 200 levels" in result.stderr) == (status, status != 0)
    assert os.path.exists("out/" + "d/" * depth + "file") == (status == 0)


def test_results_keep_their_directories(stack, job_directory):
    script = "mkdir a b; echo 1 >a/log; echo 2 >b/log; ln -s b/log last; chmod 6777 a/log"
    flags = [f"--fetch={path}" for path in ["a/log", "./b//", "last", "/proc/version"]]
    assert run_exec(stack, *flags, *in_shell(script), umask=0o077).returncode == 0
    assert describe_tree(job_directory) == {
        "a": {"log": (0o700, b"1\n")},
        "b": {"log": (0o600, b"2\n")},
        "last": (0o600, b"2\n"),
        "proc": {"version": (0o400, pathlib.Path("/proc/version").read_bytes())},
    }


def test_fetching_dot_copies_whole_session_directory(stack):
    assert run_exec(stack, "--fetch=.", "--output=out", "--", "touch", "a", ".b").returncode == 0
    assert sorted(os.listdir("out")) == [".b", "a"]


@pytest.mark.parametrize(("program_status", "status"), [(0, 125), (3, 3)])
def test_missing_result_is_named_and_loses_nothing(device, program_status, status):
    pathlib.Path("missing").write_text("earlier")
    script = f"echo new >present; exit {program_status}"
    result = run_exec(device, "--fetch=missing", "--fetch=present", *in_shell(script), text=True)
    assert result.returncode == status
    assert "cannot read missing on the device: No such file" in result.stderr
    assert {path.name: path.read_text() for path in pathlib.Path().iterdir()} == {
        "missing": "earlier",
        "present": "new\n",
    }


def test_result_link_that_may_leave_output_is_refused(stack, job_directory):
    contained = {"up": "..", "sibling": "./../other"}
    escaping = {"absolute": "/", "outside": "../..", "indirect": "up/.."}
    links = "".join(f"ln -s {to} d/{name}; " for name, to in (contained | escaping).items())
    result = run_exec(stack, "--fetch=d", "--output=out", *in_shell(f"mkdir d; {links}"), text=True)
    assert result.returncode == 125 and describe_tree(job_directory / "out/d") == contained
    for name, target in escaping.items():
        assert f"out/d/{name}: it is a symbolic link to {target}," in result.stderr


def test_existing_links_in_output_are_not_followed(stack, job_directory):
    outside = write_script(job_directory / "outside/file", ":").parent
    expected = describe_tree(outside)
    os.mkdir("out")
    for name, target in [("a", outside), ("b", outside), ("file", outside / "file")]:
        os.symlink(target, f"out/{name}")
    os.link(outside / "file", "out/hard")
    flags = [f"--fetch={path}" for path in ["a", "b/file", "file", "hard"]]
    script = "mkdir a b; echo new | tee a/file b/file file hard"
    result = run_exec(stack, *flags, "--output=out", *in_shell(script), text=True)
    assert result.returncode == 125 and result.stderr.count("link, which is not followed") == 2
    assert describe_tree(outside) == expected
    assert describe_tree(job_directory / "out/file")[1] == b"new\n"


def test_result_of_other_type_keeps_earlier_entry(stack, job_directory):
    write_script(job_directory / "a/file", ":")
    pathlib.Path("b").write_text("earlier")
    expected = describe_tree(job_directory)
    result = run_exec(stack, "--fetch=a", "--fetch=b", *in_shell("mkdir b; touch a b/x"), text=True)
    assert result.returncode == 125 and describe_tree(job_directory) == expected
    assert "./a: Is a directory" in result.stderr and "./b: Not a directory" in result.stderr


def test_full_device_disk_is_named_and_device_stays_usable(start, slot_flags, work):
    stack = start("up", *slot_flags, prefix=make_tmpfs_prefix(work, "size=1m"))
    pathlib.Path("weights").write_bytes(bytes(2**24))
    result = run_exec(stack, "--send=weights", "--", "echo", text=True)
    assert (result.returncode, result.stdout) == (125, "")
    assert "/weights: No space left on device" in result.stderr
    os.truncate("weights", 2**19)
    assert run_exec(stack, "--send=weights", "--", "true").returncode == 0


def test_full_output_disk_is_named_and_keeps_earlier_file(stack, job_directory):
    flags = "--fetch=large", "--fetch=small", "--output", job_directory
    command = get_exec_command(stack, *flags, *in_shell("truncate -s9M large; echo new >small"))
    script = 'cd "$0"; echo earlier >large; "$@"; echo $?; ls -A; cat large small'
    prefix = make_tmpfs_prefix(job_directory, "size=1m")
    result = subprocess.run(
        [*prefix, "sh", "-c", script, job_directory, *command],
        capture_output=True,
        text=True,
        check=True,
    )
    assert result.stdout.split() == ["125", "large", "small", "earlier", "new"]
    assert f"cannot write {job_directory}/large: No space left on device" in result.stderr
