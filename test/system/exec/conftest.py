"""The fixtures of the tests of `rpcstack exec`."""

import pytest
from harness import wait_until


@pytest.fixture(autouse=True)
def job_directory(tmp_path, monkeypatch):
    """The client's working directory."""
    (tmp_path / "job").mkdir()
    monkeypatch.chdir(tmp_path / "job")
    return tmp_path / "job"


@pytest.fixture(params=["local", "board"])
def slot_flags(request):
    return request.getfixturevalue("via") if request.param == "board" else ()


@pytest.fixture
def device(start, slot_flags, work):
    """A stack whose sessions run in a local worker, or behind an agent."""
    yield start("up", *slot_flags)
    wait_until(lambda: not list(work.iterdir()))  # the slot cleans up after exec has returned
