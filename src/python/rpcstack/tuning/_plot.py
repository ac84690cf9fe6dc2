"""Draws tuning runs from the logs that MetaSchedule writes, with any builder and runner."""

import datetime
import itertools
import math
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .._program import Error

_TIMESTAMP = r"^(\d{4}-\d\d-\d\d \d\d:\d\d:\d\d) "
_START = re.compile(_TIMESTAMP + r".*Initializing Task #0:", re.MULTILINE)
_TRIAL = re.compile(
    _TIMESTAMP + r".*\[Task #\d+: (.*)\] Trial #\d+: .* Time: ([\d.]+) us", re.MULTILINE
)

Curve = list[tuple[float, float]]


def read_curves(work_dir: str | os.PathLike[str]) -> dict[str, Curve]:
    """Returns (seconds since the start, best milliseconds) for each task of the latest run."""
    logs = Path(work_dir, "logs").glob("*.task_[0-9]*.log")
    text = "\n".join(log.read_text(errors="replace") for log in sorted(logs))
    start = max(map(datetime.datetime.fromisoformat, _START.findall(text)), default=None)
    curves: dict[str, Curve] = {}
    for timestamp, task, microseconds in _TRIAL.findall(text):
        if (
            start
            and (seconds := (datetime.datetime.fromisoformat(timestamp) - start).total_seconds())
            >= 0
        ):
            curves.setdefault(task, []).append((seconds, float(microseconds) / 1e3))
    if not curves:
        raise Error(f"{work_dir} has no logs of a MetaSchedule run with a successful trial")
    return {task: _accumulate_best(trials) for task, trials in curves.items()}


def _accumulate_best(trials: Curve) -> Curve:
    bests = itertools.accumulate((milliseconds for _, milliseconds in trials), min)
    return list(dict(zip((seconds for seconds, _ in trials), bests, strict=True)).items())


def plot(
    *work_dirs: str | os.PathLike[str],
    labels: Sequence[str] | None = None,
    path: str | os.PathLike[str] | None = None,
) -> Any:
    """Returns a matplotlib figure with a panel for each task and a line for each run."""
    try:
        from matplotlib.figure import Figure
    except ModuleNotFoundError as error:
        raise Error("plot needs matplotlib: pip install 'rpcstack[plot]'") from error
    labels = labels or [Path(work_dir).name for work_dir in work_dirs]
    if not work_dirs or len(labels) != len(work_dirs):
        raise ValueError("plot takes one or more work directories, and a label for each or none")
    runs = [read_curves(work_dir) for work_dir in work_dirs]
    tasks = list(dict.fromkeys(itertools.chain(*runs)))
    column_count = min(len(tasks), 3)
    row_count = math.ceil(len(tasks) / column_count)
    figure = Figure(figsize=(max(4 * column_count, 7), 3.2 * row_count), layout="constrained")
    for index, task in enumerate(tasks):
        axes = figure.add_subplot(row_count, column_count, index + 1)
        for color_index, (label, run) in enumerate(zip(labels, runs, strict=True)):
            if task in run:
                points = zip(*run[task], strict=True)
                axes.step(
                    *points, "o-", where="post", color=f"C{color_index}", label=label, markersize=4
                )
        axes.set_title(task, parse_math=False)
        axes.set(xlabel="wall time (s)", ylabel="best kernel (ms)")
        axes.set_xlim(left=0)
        axes.set_ylim(0, axes.get_ylim()[1] * 1.1)
        axes.grid(alpha=0.3)
        for text in axes.legend(
            axes.lines, [str(line.get_label()) for line in axes.lines]
        ).get_texts():
            text.set_parse_math(False)
    if path:
        figure.savefig(path)
    return figure
