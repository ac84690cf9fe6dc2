"""as_default(), and the wrappers of TVM's factories and of TaskScheduler.tune() that serve it."""

import contextlib
import contextvars
import inspect
import os
from collections.abc import Iterator
from typing import Any

from . import _tvm
from ._allocation import TaskAllocator
from ._builder import Builder
from ._cost_model import LazyCostModel
from ._run import LOGGER, Run, RunCallback, UnsupportedError
from ._runner import Runner
from ._search import Search, is_search_context
from ._target import create_target
from ._tvm import derived_object, ms


class _Scope:
    """The builder and runner of one as_default() block."""

    def __init__(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        self._pid = os.getpid()
        self.converted_runners: dict[Any, Any] = {}
        with contextlib.ExitStack() as cleanup:
            self.builder = cleanup.enter_context(contextlib.closing(Builder()))
            self._runner = cleanup.enter_context(contextlib.closing(Runner(*arguments, **keywords)))
            self.cleanup = cleanup.pop_all()
        # Runner's other keywords are flags of its private stack, which derived runners share.
        names = inspect.signature(_tvm.get_python_class(Runner).__init__).parameters
        self.runner_settings = {name: keywords[name] for name in keywords if name in names}
        self.runner_settings["rpc_config"] = self._runner.rpc_config

    def get_runner(self) -> Any:
        if self._pid != os.getpid():  # a fork has none of the runner's threads
            self._pid, self._runner = os.getpid(), Runner(**self.runner_settings)
        return self._runner


_current_scope: contextvars.ContextVar[_Scope | None] = contextvars.ContextVar(
    "scope", default=None
)
_open_scopes: list[_Scope] = []


def _get_scope() -> _Scope | None:
    """Returns the innermost block of this thread, or else the newest block of any thread."""
    scope = _current_scope.get()
    return scope if scope in _open_scopes else next(reversed(_open_scopes.copy()), None)


@contextlib.contextmanager
def as_default(*arguments: Any, **keywords: Any) -> Iterator[None]:
    """Makes MetaSchedule use Builder, Runner and Search. The arguments are those of Runner."""
    scope = _Scope(arguments, keywords)
    with scope.cleanup:
        _open_scopes.append(scope)
        scope.cleanup.callback(_open_scopes.remove, scope)
        # Not reset(): a fixture or a notebook may leave the block in another context.
        scope.cleanup.callback(_current_scope.set, _current_scope.get())
        _current_scope.set(scope)
        yield


def detect_target(*arguments: Any, **keywords: Any) -> Any:
    """Returns the target for the CPU of the device that Runner(...) would measure on.

    Inside as_default() and without arguments, that is the device of the block.
    """
    scope = None if arguments or keywords else _get_scope()
    with contextlib.ExitStack() as cleanup:
        if scope:
            runner = scope.get_runner()
        else:
            runner = cleanup.enter_context(contextlib.closing(Runner(*arguments, **keywords)))
        return create_target(runner.call_function("rpcstack.device_info"))


def _create_builder(original: Any, kind: str = "local", **keywords: Any) -> Any:
    scope = _get_scope()
    if scope is None or kind != "local":
        return original(kind, **keywords)
    if worker_count := keywords.get("max_workers"):  # TVM's default ignores the CPU affinity
        keywords["max_workers"] = min(worker_count, len(os.sched_getaffinity(0)))
    return scope.builder.copy(**keywords)


def _create_runner(original: Any, kind: str = "local", *arguments: Any, **keywords: Any) -> Any:
    scope = _get_scope()
    if scope and kind in ("local", "rpc") and not arguments and keywords.keys() <= {"max_workers"}:
        return scope.get_runner()
    return original(kind, *arguments, **keywords)  # _run_tuning() converts it


def _create_search(
    original: Any, kind: str = "evolutionary", *arguments: Any, **keywords: Any
) -> Any:
    if _get_scope() and kind == "evolutionary":
        return Search(*arguments, **keywords)
    return original(kind, *arguments, **keywords)


class _DefaultScheduler(ms.task_scheduler.GradientBased):  # type: ignore[misc]
    """The script holds no reference to this scheduler, so _run_tuning() may replace it."""


def _create_scheduler(
    original: Any, kind: str = "gradient", *arguments: Any, **keywords: Any
) -> Any:
    if kind == "gradient" and not arguments and not keywords:
        return _DefaultScheduler()
    return original(kind, *arguments, **keywords)


def _create_cost_model(original: Any, kind: str, *arguments: Any, **keywords: Any) -> Any:
    model = original(kind, *arguments, **keywords)
    if kind == "xgb" and keywords.keys() == {"num_tuning_cores", "tree_method"}:  # by tune_tasks()
        model.is_rpcstack_default = True
    return model


def _adapt_to_search(arguments: dict[str, Any]) -> None:
    tasks, model = arguments["tasks"], arguments["cost_model"]
    if isinstance(arguments["self"], _DefaultScheduler) and len(tasks) > 1:
        arguments["self"] = TaskAllocator()
    # A model of the script's own must see every result, since the script may save it.
    is_default = getattr(model, "is_rpcstack_default", False)
    is_cpu = all(task.target.kind.name == "llvm" for task in tasks)
    if is_default and is_cpu:
        _tvm.train_on_one_thread(model)
    arguments["cost_model"] = LazyCostModel(model, defers_training=is_default and is_cpu)


def _warn_runner_kept(runner: Any, error: Exception) -> None:
    LOGGER.warning("rpcstack: as_default() keeps TVM's %s: %s", type(runner).__name__, error)


@derived_object
class _FallbackRunner(ms.runner.PyRunner):  # type: ignore[misc]
    """Uses `fallback` once `runner` has found that the tracker's servers are TVM's own."""

    def __init__(self, runner: Any, fallback: Any) -> None:
        # Calling the Python instance keeps TVM's C++ from changing the type of an exception.
        self._run = _tvm.get_python_instance(runner).run
        self._fallback = fallback

    def run(self, runner_inputs: list[Any]) -> Any:
        try:
            return self._run(runner_inputs)
        except UnsupportedError as error:
            _warn_runner_kept(self._fallback, error)
            self._run = _tvm.get_python_instance(self._fallback).run
            return self._run(runner_inputs)


def _convert_runner(runner: Any, scope: _Scope, cleanup: contextlib.ExitStack) -> Any:
    """Returns a Runner with the settings of a plain LocalRunner or RPCRunner."""
    settings = _tvm.get_runner_settings(runner)
    if settings is None:
        return runner
    try:
        converted = Runner(**scope.runner_settings | settings)
    except UnsupportedError as error:
        _warn_runner_kept(runner, error)
        return runner
    cleanup.callback(converted.close)
    prefix = f"{type(runner).__name__}: An exception occurred\n"  # scripts match it
    _tvm.get_python_instance(converted).error_prefix = prefix
    return _FallbackRunner(converted, runner)


def _run_batch(original: Any, runner: Any, runner_inputs: list[Any]) -> Any:
    """Converts a runner that Python calls directly, as post_optimization=True does."""
    scope = _get_scope()
    if scope and _tvm.get_runner_settings(runner) is not None:
        if runner not in scope.converted_runners:
            scope.converted_runners[runner] = _convert_runner(runner, scope, scope.cleanup)
        runner = scope.converted_runners[runner]
    return original(runner, runner_inputs)


def _run_tuning(original: Any, *positional: Any, **keywords: Any) -> None:
    arguments = inspect.signature(original).bind(*positional, **keywords).arguments
    scope = _get_scope()
    with contextlib.ExitStack() as cleanup:
        if scope:
            arguments["runner"] = _convert_runner(arguments["runner"], scope, cleanup)
            if settings := _tvm.get_builder_settings(arguments["builder"]):
                arguments["builder"] = scope.builder.copy(**settings)
        uses_rpcstack = (
            isinstance(arguments["builder"], Builder)
            or isinstance(arguments["runner"], Runner | _FallbackRunner)
            or any(map(is_search_context, arguments["tasks"]))
        )
        if all(map(is_search_context, arguments["tasks"])):
            _adapt_to_search(arguments)
        run = Run(arguments)
        cleanup.enter_context(run.activate())
        if uses_rpcstack:
            run.report_other_targets()
            run.show_progress_bar()
            arguments["measure_callbacks"] = [RunCallback(), *arguments["measure_callbacks"]]
        original(**arguments)
    if uses_rpcstack:
        run.report_unscheduled_tasks()


def install_wrappers() -> None:
    _tvm.install_workarounds()
    _tvm.wrap_function(ms.Builder, "create", _create_builder)
    _tvm.wrap_function(ms.Runner, "create", _create_runner)
    _tvm.wrap_function(ms.Runner, "run", _run_batch)
    _tvm.wrap_function(ms.SearchStrategy, "create", _create_search)
    _tvm.wrap_function(ms.CostModel, "create", _create_cost_model)
    _tvm.wrap_function(ms.TaskScheduler, "create", _create_scheduler)
    _tvm.wrap_function(ms.TaskScheduler, "tune", _run_tuning)
