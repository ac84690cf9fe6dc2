"""rpcstack help, which shows the manual without man(1)."""

import os
import pty
import re
import subprocess

import pytest
from harness import PROGRAM, ROOT, run_rpcstack

PAGES = sorted((ROOT / "man").iterdir())


def run_help(*arguments):
    return run_rpcstack("help", *arguments, env=os.environ | {"PATH": "/absent"})


def list_topics(output):
    return re.findall(r"(?m)^  (\S+) ", output.split("rpcstack help TOPIC")[-1])


def test_help_with_each_listed_topic_prints_its_whole_page():
    topics = list_topics(run_help().stdout)
    for topic, page in zip(topics, PAGES, strict=True):
        formatted = subprocess.check_output(["mandoc", "-Tascii", page], text=True)
        expected = re.sub(".\b", "", formatted).splitlines()
        *lines, footer = run_help(topic).stdout.splitlines()
        assert lines == expected[:-1] and "rpcstack" in footer


@pytest.mark.parametrize(
    ("topics", "title"),
    [
        (
            "boards rpcstack-boards rpcstack-boards.7 rpcstack-boards(7) BOARDS",
            "RPCSTACK-BOARDS(7)",
        ),
        ("rpcstack rpcstack.1", "RPCSTACK(1)"),
        ("rpcstack.7 rpcstack(7)", "RPCSTACK(7)"),
        ("ini rpcstack.ini rpcstack.ini(5)", "RPCSTACK.INI(5)"),
        ("vars", "RPCSTACK-VARS(7)"),
        ("rpcstack_vars", "RPCSTACK_VARS(3)"),
    ],
)
def test_help_accepts_each_spelling_of_topic(topics, title):
    assert {run_help(topic).stdout.split()[0] for topic in topics.split()} == {title}


def test_help_with_command_that_has_no_page_lists_flags():
    assert run_help("up").stdout == run_rpcstack("up", "--help").stdout != ""


@pytest.mark.parametrize("topic", ["frob", "", "boards.1", "rpcstack-", "../README.md"])
def test_help_with_unknown_topic_fails_and_lists_topics(topic):
    result = run_help(topic)
    assert (result.returncode, result.stdout) == (2, "") and f"'{topic}'" in result.stderr
    assert len(list_topics(result.stderr)) == len(PAGES)


@pytest.mark.parametrize(("pager", "status"), [("head -n 1 >'first line'", 0), ("absent-pager", 1)])
def test_help_on_terminal_runs_pager(tmp_path, pager, status):
    controller, terminal = pty.openpty()
    with open(controller), open(terminal, "w") as output:
        environment = os.environ | {"PAGER": pager}
        command = [PROGRAM, "help", "rpcstack"]
        assert subprocess.call(command, stdout=output, cwd=tmp_path, env=environment) == status
    assert status or (tmp_path / "first line").read_text().startswith("RPCSTACK(1)")
