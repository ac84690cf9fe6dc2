"""The steps from an imported model to a checked artifact, within a time limit."""

import contextlib
import hashlib
import json
import math
import signal
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from .._program import Error
from .._tracker_selection import TrackerSelection
from ..tuning import Builder, Runner
from ..tuning._target import describe_processor
from ..tuning._tvm import check_model_support, get_target_key, get_target_triple
from ._check import Checker, ExampleStartError, Outcome, list_node_names
from ._codegen import build_kernel
from ._device import choose_target, get_rpc_config, open_tracker, parse_target
from ._importer import import_model
from ._kernels import fuse_model
from ._linker import Linker, compile_bytecode
from ._onnx import OnnxModel
from ._options import Options
from ._output import create_staging_directory, publish_files
from ._report import draw_plot
from ._runtime import GLIBC_MINOR_VERSION, copy_runtime, has_runtime
from ._source import Source, create_relax_source
from ._tuner import Tuner

# The time kept for the end is a multiple of the first link and run, plus the last batch and plot.
_FINAL_CHECK_FACTOR, _FINAL_SECONDS = 1.5, 5
_BAR_FORMAT = "{desc:10} {bar:30} {n:.0f}/{total:.0f} s{postfix}"


class _Pipeline:
    def __init__(
        self,
        source: Source,
        options: Options,
        tracker: TrackerSelection,
        target: Any,
        staging_directory: Path,
        progress_bar: Any,
    ) -> None:
        self._source, self._options, self._tracker, self._target = source, options, tracker, target
        self._staging_directory, self._progress_bar = staging_directory, progress_bar
        self._linker = Linker(target, staging_directory, staging_directory.parent)
        self._checker = Checker(source, tracker, staging_directory.parent)
        self._tolerance = source.choose_tolerance()
        self._can_link = self._can_run_example = has_runtime(get_target_triple(target))
        self._skipped_steps: list[str] = []
        self._history: list[dict[str, Any]] = []
        self._stop_event = threading.Event()
        self._stop_reason = "converged"

    def _get_elapsed_seconds(self) -> float:
        return time.monotonic() - self._options.start_time

    def _show_progress(self, step: str) -> None:
        self._progress_bar.n = min(self._get_elapsed_seconds(), self._progress_bar.total)
        self._progress_bar.set_description_str(step)

    def _add_history(self, **values: Any) -> None:
        self._history.append({"elapsed_seconds": self._get_elapsed_seconds(), **values})

    def _stop_tuning(self, reason: str) -> None:
        if not self._stop_event.is_set():
            self._stop_reason = reason
            self._stop_event.set()

    @contextlib.contextmanager
    def _stop_on_interrupt(self) -> Iterator[None]:
        """The first Ctrl-C ends the tuning, and the second the run."""

        def handle_interrupt(*_: object) -> None:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            self._stop_tuning("interrupted")

        with contextlib.ExitStack() as cleanup:
            is_default = signal.getsignal(signal.SIGINT) is signal.default_int_handler
            if is_default and threading.current_thread() is threading.main_thread():
                cleanup.callback(signal.signal, signal.SIGINT, signal.default_int_handler)
                signal.signal(signal.SIGINT, handle_interrupt)
            yield

    def _prepare_files(self) -> None:
        """Writes everything that does not depend on the schedules."""
        self._linker.add_executable(self._executable)
        triple = get_target_triple(self._target)
        if self._can_link:
            copy_runtime(triple.split("-")[0], self._staging_directory)
            self._linker.write_example(self._source)
        else:
            self._skipped_steps.append(
                f"linking, the runtime, the C example and timing the whole model, since TVM has "
                f"no runtime for {triple}; the check ran each kernel on the device"
            )

    def _get_archives(self) -> dict[Any, bytes]:
        return {state.kernel: state.archive for state in self._tuner.states}

    def _link_and_run(self) -> Outcome:
        self._show_progress("checking")
        archives = self._get_archives()
        write = self._linker.write_library if self._can_link else self._linker.write_archive
        write({kernel.name: archive for kernel, archive in archives.items()})
        if self._can_run_example:
            try:
                outcome = self._checker.run_example(self._staging_directory)
                self._add_history(latency_seconds=outcome.latency_seconds)
                return outcome
            except ExampleStartError as error:
                self._can_run_example = False
                self._skipped_steps.append(
                    f"running the C example and timing the whole model, which need glibc "
                    f"2.{GLIBC_MINOR_VERSION} and libstdc++ ({error}); the check ran each kernel "
                    "on the device"
                )
        return self._checker.run_kernels(self._executable, archives)

    def _check_outcome(self, outcome: Outcome) -> None:
        for name, error in outcome.relative_errors.items():
            if error > self._tolerance:
                cause = self._checker.describe_first_difference(
                    self._executable, self._get_archives(), self._tolerance
                )
                raise Error(
                    f"output {name!r} differs from that of {self._source.reference_name}: relative "
                    f"error {error:.2g} > tolerance {self._tolerance:g}; {cause}"
                )

    def _record_batch(self) -> None:
        seconds = self._tuner.get_total_seconds()
        self._add_history(kernel_seconds=seconds, trial_count=self._tuner.trial_count)
        self._progress_bar.set_postfix_str(f"kernels {seconds * 1e3:.4g} ms", refresh=False)
        self._show_progress("tuning")

    def _tune_kernels(self, outcome: Outcome, remaining_seconds: float) -> None:
        runner = Runner(get_rpc_config(self._tracker))

        def close_runner_on_stop() -> None:
            if not self._stop_event.wait(min(remaining_seconds, threading.TIMEOUT_MAX)):
                self._stop_tuning("time limit")
            runner.close()  # which ends any wait for a device with an Error

        watchdog = threading.Thread(target=close_runner_on_stop)
        watchdog.start()
        try:
            self._tuner.measure_initial_kernels(runner, lambda: self._show_progress("measuring"))
            self._record_batch()
            # With every kernel correct by itself, no other schedule would repair the model.
            if all(state.is_measured() for state in self._tuner.states):
                self._check_outcome(outcome)
            self._tuner.tune_until_converged(runner, self._record_batch)
        except Error:
            if not self._stop_event.is_set():
                raise
        finally:
            self._stop_event.set()
            watchdog.join()

    def run(self, builder: Any) -> dict[str, Any]:
        self._show_progress("compiling")
        processor = describe_processor(self._target)
        assert processor
        try:
            model = fuse_model(self._source.module, self._target, processor)
            self._executable = compile_bytecode(model, self._target)
        except (RuntimeError, ValueError, TypeError) as error:
            raise Error(f"TVM cannot compile the model: {error}") from error
        self._prepare_files()
        digest = hashlib.sha256(get_target_key(self._target).encode()).hexdigest()[:12]
        database_directory = self._options.output_directory / "tuning" / digest
        self._tuner = Tuner(model.kernels, self._target, processor, builder, database_directory)
        with self._stop_on_interrupt():
            self._tuner.build_initial_kernels()
            start_time = time.monotonic()
            outcome = self._link_and_run()
            final_seconds = (time.monotonic() - start_time) * _FINAL_CHECK_FACTOR + _FINAL_SECONDS
            end_seconds = self._options.time_seconds - final_seconds
            self._tune_kernels(outcome, end_seconds - self._get_elapsed_seconds())
            if self._tuner.replacement_count:
                outcome = self._link_and_run()
            self._check_outcome(outcome)
            report = self._create_report(outcome)
            draw_plot(report, self._staging_directory / "latency.png")
            (self._staging_directory / "report.json").write_text(
                json.dumps(report, indent=1) + "\n"
            )
            publish_files(self._staging_directory, self._options.output_directory)
        return report

    def _create_report(self, outcome: Outcome) -> dict[str, Any]:
        source, total_seconds = self._source, self._tuner.get_total_seconds()
        states = sorted(self._tuner.states, key=lambda each: -each.get_total_seconds())
        failures = [
            f"measuring kernel {each.kernel.name} by itself: {str(each.error).splitlines()[0]}"
            for each in states
            if each.error and not each.is_measured()
        ]
        return {
            "artifact": "model.so" if self._can_link else "model.tar",
            "target": json.loads(str(self._target)),
            "thread_count": int(self._target.attrs["num-cores"]),
            "latency_seconds": outcome.latency_seconds,
            "kernel_seconds": total_seconds,
            "max_relative_error": max(outcome.relative_errors.values()),
            "tolerance": self._tolerance,
            "reference": source.reference_name,
            "kernel_count": len(states),
            "tuned_kernel_count": sum(each.is_measured() for each in states),
            "trial_count": self._tuner.trial_count,
            "elapsed_seconds": self._get_elapsed_seconds(),
            "stop_reason": self._stop_reason,
            "skipped_steps": self._skipped_steps + failures,
            **{
                key: [
                    {"name": k, "dtype": str(v.dtype), "shape": list(v.shape)} for k, v in x.items()
                ]
                for key, x in [("inputs", source.inputs), ("outputs", source.expected_outputs)]
            },
            "kernels": [
                {
                    "name": state.kernel.name,
                    "nodes": list_node_names(source, state.kernel.calls),
                    "call_count": len(state.kernel.calls),
                    "seconds": state.task.best_seconds if state.is_measured() else None,
                    "share": state.get_total_seconds() / (total_seconds or math.inf),
                    "trial_count": state.task.trial_count,
                    "last_error": state.error and str(state.error),
                }
                for state in states
            ],
            "history": self._history,
        }


def create_artifact(model: OnnxModel | tuple[Any, Any], options: Options) -> dict[str, Any]:
    """`model` is a result of load_model(). Returns the report."""
    check_model_support()
    requested_target = parse_target(options.target)
    with contextlib.ExitStack() as cleanup:
        source = (
            import_model(model) if isinstance(model, OnnxModel) else create_relax_source(*model)
        )
        directory = cleanup.enter_context(create_staging_directory(options.output_directory))
        tracker = cleanup.enter_context(open_tracker(options))
        target = choose_target(tracker, requested_target, options.thread_count)
        builder = Builder(f_build=build_kernel, executor=options.executor)
        cleanup.callback(builder.close)
        bar = tqdm(total=options.time_seconds, bar_format=_BAR_FORMAT, leave=False, disable=None)
        cleanup.enter_context(bar)
        return _Pipeline(source, options, tracker, target, directory, bar).run(builder)
