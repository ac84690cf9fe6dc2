"""The summary and the plot of a finished run."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from . import escape_text

_LISTED_KERNEL_COUNT = 5
_MAX_NODE_TEXT_LENGTH = 56


def _format_milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.4g} ms"


def _format_kernel(kernel: dict[str, Any]) -> str:
    first_name, *other_names = kernel["nodes"] or [""]
    nodes = escape_text(first_name)[-_MAX_NODE_TEXT_LENGTH:]
    nodes += f" and {len(other_names)} more" if other_names else ""
    return f"  {kernel['share']:4.0%}  {kernel['name']}, {kernel['call_count']}x: {nodes}"


def format_summary(report: dict[str, Any], directory: Path) -> str:
    latency, thread_count = report["latency_seconds"], report["thread_count"]
    if latency is None:
        latency_text = (
            f"about {_format_milliseconds(report['kernel_seconds'])}, summed over kernels"
        )
    else:
        latency_text = _format_milliseconds(latency)
    slowest = [each for each in report["kernels"][:_LISTED_KERNEL_COUNT] if each["share"]]
    lines = [
        f"wrote    {escape_text(str(directory / report['artifact']))}",
        f"latency  {latency_text}, with {thread_count} thread{'s' * (thread_count > 1)}",
        f"error    {report['max_relative_error']:.2g}, relative to {report['reference']}",
        f"tuned    {report['tuned_kernel_count']} of {report['kernel_count']} kernels, "
        f"{report['trial_count']} trials, {report['elapsed_seconds']:.0f} s "
        f"({report['stop_reason']})",
        *(f"not done {escape_text(each)}" for each in report["skipped_steps"]),
        *["slowest kernels"] * bool(slowest),
        *map(_format_kernel, slowest),
    ]
    return "\n".join(lines)


def draw_plot(report: dict[str, Any], path: Path) -> None:
    figure = Figure(figsize=(7, 3.5), layout="constrained")
    axes = figure.add_subplot(xlabel="time since the start (s)", ylabel="latency (ms)")
    for key, label, style in [
        ("kernel_seconds", "sum of the kernels' times", "-"),
        ("latency_seconds", "whole model", "o"),
    ]:
        points = [each for each in report["history"] if each.get(key) is not None]
        times = [each["elapsed_seconds"] for each in points]
        axes.step(times, [each[key] * 1e3 for each in points], style, where="post", label=label)
    axes.set(xlim=(0, None), ylim=(0, axes.get_ylim()[1] * 1.1))
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path)
