"""Everything that depends on the Python internals of a TVM release."""

import collections
import contextlib
import functools
import importlib
import importlib.util
import itertools
import json
import logging
import operator
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple, TypeVar

import tvm

# Checked first, because other releases lack the modules below.
if ".".join(tvm.__version__.split(".")[:2]) not in ("0.25", "0.26", "0.27"):
    raise ImportError(
        f"rpcstack.tuning supports TVM 0.25 to 0.27, but {tvm.__path__[0]} is {tvm.__version__}; "
        "pip install 'rpcstack[tuning]' installs a supported release"
    )

import tvm.relax
import tvm_ffi
from tvm.s_tir import meta_schedule as ms

__all__ = ["TVM_LOGGER", "derived_object", "ms", "tvm"]

_Class = TypeVar("_Class")

# Turns a Python class into one that TVM's C++ can call. Its home module differs between releases.
derived_object: Callable[[_Class], _Class] = ms.builder.local_builder.derived_object

TVM_LOGGER = logging.getLogger(ms.__name__)
OPAQUE_PATTERN = 8
_INTRINSICS_PACKAGE = "tvm.s_tir.tensor_intrin"
_LOG_FORMATTER = logging.Formatter("%(asctime)s [%(levelname)s] %(message)s", "%Y-%m-%d %H:%M:%S")


def check_model_support() -> None:
    if not tvm.__version__.startswith("0.27."):
        raise ImportError(f"tuning a whole model needs TVM 0.27, not {tvm.__version__}")


def wrap_function(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Makes `owner.name(...)` call `wrapper(original, ...)`."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def call_wrapper(*arguments: Any, **keywords: Any) -> Any:
        return wrapper(original, *arguments, **keywords)

    is_static = isinstance(vars(owner)[name], staticmethod)
    setattr(owner, name, staticmethod(call_wrapper) if is_static else call_wrapper)


# Targets and tensor intrinsics


def has_target_feature(target: Any, *features: str) -> bool:
    """Returns whether the LLVM `target` has any of `features`."""
    return any(tvm.target.codegen.target_has_features(feature, target) for feature in features)


def get_target_triple(target: Any) -> str:
    return str(target.attrs.get("mtriple") or tvm.target.codegen.llvm_get_system_triple())


def get_target_key(target: Any) -> str:
    """Returns text that is equal for equal targets. str() has its members in any order."""
    return json.dumps(json.loads(str(target)), sort_keys=True)


def _list_intrinsic_modules(target: Any) -> list[str] | None:
    """Returns the modules whose intrinsics `target` can execute, or None for all modules."""
    if target is None or target.kind.name not in ("llvm", "c"):
        return None
    if target.kind.name == "c":
        return []
    triple = get_target_triple(target)
    if triple.startswith(("aarch64", "arm", "thumb")):
        return ["arm_cpu"]
    if triple.startswith("riscv"):
        return ["riscv_cpu"]
    return ["x86"] if has_target_feature(target, "avx512bw", "avx512vnni", "avxvnni") else []


_intrinsics_lock = threading.RLock()


def _initialize_context(original: Any, *arguments: Any, **keywords: Any) -> None:
    """Wraps TuneContext.__init__, whose import of every tensor intrinsic takes 10 to 30 s.

    An empty package satisfies that import. It leaves sys.modules afterwards, so a script's own
    import still registers all intrinsics.
    """
    target = keywords.get("target")
    if target is not None and not isinstance(target, tvm.target.Target):
        target = tvm.target.Target(target)
    with _intrinsics_lock, contextlib.ExitStack() as cleanup:
        names = None if _INTRINSICS_PACKAGE in sys.modules else _list_intrinsic_modules(target)
        if names is not None:
            package: Any = importlib.util.module_from_spec(
                importlib.util.find_spec(_INTRINSICS_PACKAGE)  # type: ignore[arg-type]
            )
            sys.modules[_INTRINSICS_PACKAGE] = package
            cleanup.callback(sys.modules.pop, _INTRINSICS_PACKAGE)
            for name in names:
                importlib.import_module(f"{_INTRINSICS_PACKAGE}.{name}")
                # `import tvm.s_tir.tensor_intrin.x86` will now bypass the package's own import.
                cleanup.callback(setattr, tvm.s_tir, "tensor_intrin", _IntrinsicsProxy())
        original(*arguments, **keywords)


class _IntrinsicsProxy:
    """Imports the package of intrinsics on the first access to one of its attributes."""

    def __getattr__(self, name: str) -> Any:
        return getattr(importlib.import_module(_INTRINSICS_PACKAGE), name)


def import_intrinsics() -> None:
    """Registers all intrinsics, and the index maps that GPU builds look up by name."""
    importlib.import_module(_INTRINSICS_PACKAGE)


# Logging


def _replace_handler(logger: logging.Logger, suffix: str, handler: logging.Handler) -> None:
    name = f"{logger.name}.{suffix}"
    for previous in [each for each in logger.handlers if each.name == name]:
        logger.removeHandler(previous)
        previous.close()
    handler.name = name
    handler.setFormatter(_LOG_FORMATTER)
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)
    logger.propagate = False


def _create_loggers(
    original: Any, log_dir: str, params: list[dict[str, str]], *arguments: Any, **keywords: Any
) -> None:
    """Creates TVM's usual handlers without dictConfig().

    dictConfig() closes every handler of the process, and fails if TVM_LOGGER has one of the user's.
    """
    if arguments or keywords:
        original(log_dir, params, *arguments, **keywords)
        return
    console = logging.StreamHandler(sys.stdout)
    console.setLevel(TVM_LOGGER.level or logging.DEBUG)
    _replace_handler(TVM_LOGGER, "console", console)
    scheduler_path = f"{log_dir}/{ms.logging.__name__}.task_scheduler.log"
    _replace_handler(TVM_LOGGER, "file", logging.FileHandler(scheduler_path))
    for name in (each["logger_name"] for each in params):
        handler = logging.FileHandler(f"{log_dir}/{name}.log")
        _replace_handler(logging.getLogger(name), "file", handler)
    TVM_LOGGER.info("Logging directory: %s", log_dir)


# KeyboardInterrupt


class _InterruptState(threading.local):
    is_logging = False
    was_interrupted = False


_interrupt_state = _InterruptState()


def _call_logger(function: Callable[..., None], *arguments: Any) -> None:
    _interrupt_state.is_logging = True
    try:
        function(*arguments)
    finally:
        _interrupt_state.is_logging = False


def _get_logging_function(original: Any, logger: Any) -> Any:
    function = original(logger)
    return function and functools.partial(_call_logger, function)


def _is_logging(frame: FrameType | None) -> bool:
    return _interrupt_state.is_logging or (
        frame is not None and frame.f_code is _call_logger.__code__
    )


def _interrupt_next_call(frame: FrameType, event: str, _: object) -> None:
    if event == "call" and not _is_logging(frame):
        sys.setprofile(None)
        raise KeyboardInterrupt


def raise_lost_interrupt() -> None:
    """Python discards a KeyboardInterrupt that is raised inside a finalizer."""
    if _interrupt_state.was_interrupted:
        raise KeyboardInterrupt


def _handle_sigint(_: int, frame: FrameType | None) -> None:
    _interrupt_state.was_interrupted = True
    if not _is_logging(frame):
        raise KeyboardInterrupt
    sys.setprofile(_interrupt_next_call)


@contextlib.contextmanager
def defer_interrupts_while_logging() -> Iterator[None]:
    """TVM's C++ logs from a destructor, where a KeyboardInterrupt would abort the process."""
    is_default = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if not is_default or threading.current_thread() is not threading.main_thread():
        yield
        return
    signal.signal(signal.SIGINT, _handle_sigint)
    try:
        yield
        raise_lost_interrupt()
    finally:
        _interrupt_state.was_interrupted = False
        if signal.getsignal(signal.SIGINT) is _handle_sigint:
            signal.signal(signal.SIGINT, signal.default_int_handler)


def _compile_relax(
    original: Any, database: Any, mod: Any, target: Any, *arguments: Any, **keywords: Any
) -> Any:
    """Applies the database first: compile_relax() changes kernels before it looks them up."""
    if not isinstance(target, tvm.target.Target):
        target = tvm.target.Target(target)
    with target, database:
        mod = tvm.relax.transform.MetaScheduleApplyDatabase()(mod).clone()
    for name, function in mod.functions_items():
        if function.attrs and function.attrs.get("tirx.is_scheduled"):
            mod[name] = function.with_attr("op_pattern", OPAQUE_PATTERN)  # never fused again
    return original(database, mod, target, *arguments, **keywords)


def install_workarounds() -> None:
    # Otherwise it leaves TVM's C++ as an empty RuntimeError, which scripts catch and ignore.
    tvm_ffi.register_error("KeyboardInterrupt", KeyboardInterrupt)
    wrap_function(ms.TuneContext, "__init__", _initialize_context)
    wrap_function(ms.relax_integration, "compile_relax", _compile_relax)
    wrap_function(ms.logging, "create_loggers", _create_loggers)
    schedulers = ms.task_scheduler
    modules = [schedulers.task_scheduler, schedulers.gradient_based, schedulers.round_robin]
    for module in [ms.tune_context, *modules]:
        wrap_function(module, "get_logging_func", _get_logging_function)


# TVM's builder and runners

_RUNNER_SETTINGS = [
    *["rpc_config", "timeout_sec", "evaluator_config", "cooldown_sec", "alloc_repeat"],
    *["f_create_session", "f_upload_module", "f_alloc_argument", "f_run_evaluator", "f_cleanup"],
]


def get_runner_settings(runner: Any) -> dict[str, Any] | None:
    """Returns the keywords of a plain LocalRunner or RPCRunner, or None for any other runner."""
    if type(runner) not in (ms.runner.LocalRunner, ms.runner.RPCRunner):
        return None
    settings = {name: vars(runner._inst).get(name) for name in _RUNNER_SETTINGS}
    settings["initializer"] = runner.pool._initializer
    if settings["evaluator_config"] == ms.runner.EvaluatorConfig():  # not the script's choice
        del settings["evaluator_config"]
    return {name: value for name, value in settings.items() if value is not None}


def get_builder_settings(builder: Any) -> dict[str, Any] | None:
    """Returns the keywords of a plain LocalBuilder, or None for any other builder."""
    if type(builder) is not ms.builder.LocalBuilder:
        return None
    names = ["max_workers", "timeout_sec", "f_build", "f_export", "initializer"]
    return {name: vars(builder._inst)[name] for name in names}


def get_python_class(derived_class: Any) -> Any:
    """Returns the class that `derived_object` was applied to."""
    return derived_class._cls


def get_python_instance(derived: Any) -> Any:
    return derived._inst


def build_module(module: Any, target: Any, _params: object) -> Any:
    """TVM's default_build(), without its import of all tensor intrinsics."""
    module = tvm.s_tir.transform.RemoveWeightLayoutRewriteBlock(skip_tensor_rewrite=True)(module)
    return tvm.tirx.build(module, target=target)


# Cost models


def is_untrained_model(model: Any) -> bool:
    return model is None or (isinstance(model, ms.cost_model.XGBModel) and model.booster is None)


def train_on_one_thread(model: Any) -> None:
    """With a few hundred samples, XGBoost's threads cost more than they save."""
    model.config = model.config._replace(nthread=1)


def predict_without_warmup(model: Any, context: Any, candidates: list[Any]) -> Any:
    """XGBModel predicts at random until it has 100 samples, although it trains from the first."""
    with contextlib.ExitStack() as cleanup:
        if isinstance(model, ms.cost_model.XGBModel):
            cleanup.callback(setattr, model, "num_warmup_samples", model.num_warmup_samples)
            model.num_warmup_samples = 0
        return model.predict(context, candidates)


# Traces


def _list_instructions(trace: Any) -> list[Any]:
    """Returns the instructions before postprocessing."""
    return list(itertools.takewhile(lambda each: each.kind.name != "EnterPostproc", trace.insts))


def list_sampling_instructions(trace: Any) -> list[Any]:
    return [each for each in _list_instructions(trace) if each.kind.name.startswith("Sample")]


def get_trace_structure(trace: Any) -> str:
    """Returns text that is equal for the traces of one design space, whatever their decisions."""
    instructions, _ = trace.as_json(remove_postproc=True)
    names = [
        (kind, [each for each in inputs if isinstance(each, str)], outputs)
        for kind, inputs, _, outputs in instructions
    ]
    return repr(names)


def limit_vector_lanes(instructions: list[Any], lane_count: int) -> list[Any]:
    """Returns `instructions` with `lane_count` as the longest loop that TVM vectorizes."""
    return [
        tvm.s_tir.schedule.Instruction(
            each.kind, [each.inputs[0], tvm.tirx.IntImm("int32", lane_count)], each.attrs, []
        )
        if each.kind.name == "Annotate" and each.attrs[0] == "meta_schedule.vectorize"
        else each
        for each in instructions
    ]


def replay_trace(module: Any, trace: Any, postprocs: list[Any], seed: int) -> Any:
    """Returns the postprocessed schedule, or None if a primitive or a postprocessor rejects it."""
    schedule = tvm.s_tir.Schedule(module, seed=seed, error_render_level="none")
    try:
        trace.apply_to_schedule(schedule, remove_postproc=True)
        schedule.enter_postproc()
        return schedule if all(postproc.apply(schedule) for postproc in postprocs) else None
    except (RuntimeError, ValueError):  # ScheduleError and InternalError are RuntimeErrors
        return None


def _is_tiling_mark(instruction: Any) -> bool:
    is_annotation = instruction.kind.name == "Annotate"
    return bool(is_annotation and instruction.attrs[0] == "meta_schedule.tiling_structure")


class TiledBlock(NamedTuple):
    function: Any
    block: Any  # as it is just before tiling, with its producers inlined
    tile_instructions: list[Any]  # a SamplePerfectTile for each axis
    max_inner_factor: int
    epilogue_level: int | None  # the spatial level at which a consumer is computed


def find_tiled_block(module: Any, trace: Any) -> TiledBlock | None:
    """Returns None unless the trace's only tiles are those of one SSRSRS multi-level tiling."""
    instructions = _list_instructions(trace)
    by_kind = collections.defaultdict(list)
    for instruction in instructions:
        by_kind[instruction.kind.name].append(instruction)
    marks = list(filter(_is_tiling_mark, instructions))
    known_kinds = {"SamplePerfectTile", "SampleCategorical", "SampleComputeLocation"}
    if (
        len(marks) != 1
        or marks[0].inputs[1] != "SSRSRS"
        or any(each.kind.name not in known_kinds for each in list_sampling_instructions(trace))
    ):
        return None
    tiles = by_kind["SamplePerfectTile"]
    position = instructions.index(marks[0])
    if [each.inputs[0] for each in tiles] != list(instructions[position + 1].outputs):
        return None
    schedule = tvm.s_tir.Schedule(module)
    prefix = instructions[: position + 1]
    tvm.s_tir.Trace(prefix, {}).apply_to_schedule(schedule, remove_postproc=True)
    block = schedule.get(schedule.trace.insts[-1].inputs[0])
    epilogue_loops = [each.inputs[1] for each in by_kind["ReverseComputeAt"]]
    levels = [
        level
        for split in by_kind["Split"]
        for level, loop in enumerate(split.outputs)
        if loop in epilogue_loops
    ]
    limit = int(tiles[0].attrs[1])
    function = next(iter(schedule.mod.functions.values()))
    return TiledBlock(
        function, block, tiles, limit if limit > 0 else 2**30, next(iter(levels), None)
    )


def reorder_tiled_axes(trace: Any, axis_order: tuple[int, ...]) -> Any:
    """Returns a trace that puts the tiled block's loops in `axis_order` before it tiles them."""
    primitives, instructions = tvm.s_tir.schedule, list(trace.insts)
    position = next(i for i, each in enumerate(instructions) if _is_tiling_mark(each))
    loops = [primitives.LoopRV() for _ in axis_order]
    get_kind = primitives.InstructionKind.get
    instructions[position:position] = [
        primitives.Instruction(get_kind("GetLoops"), [instructions[position].inputs[0]], [], loops),
        primitives.Instruction(get_kind("Reorder"), [loops[each] for each in axis_order], [], []),
    ]
    return tvm.s_tir.Trace(instructions, {})


def _move_dimension_last(schedule: Any, block: Any, dimension: int) -> None:
    """Transposes the buffer that `block` writes."""
    rank = len(schedule.get(block).writes[0].region)
    order = sorted(range(rank), key=lambda each: each == dimension)
    if dimension != rank - 1:
        schedule.transform_layout(block, ("write", 0), lambda *i: [i[each] for each in order])


def append_layout_changes(
    module: Any, trace: Any, output_dimension: int | None, copied_read: tuple[int, int] | None
) -> Any:
    """Returns a tiled trace whose vectorized dimensions are last in memory, or None.

    `output_dimension` is that of the local output buffer. `copied_read` is the index and the
    dimension of a read that each outermost tile first copies.
    """
    schedule = tvm.s_tir.Schedule(module, seed=1, error_render_level="none")
    try:
        trace.apply_to_schedule(schedule, remove_postproc=True)
        instructions = list(schedule.trace.insts)
        block = next(each for each in instructions if _is_tiling_mark(each)).inputs[0]
        if output_dimension is not None:
            _move_dimension_last(schedule, block, output_dimension)
        if copied_read:
            copy = schedule.cache_read(block, copied_read[0], "global")
            _move_dimension_last(schedule, copy, copied_read[1])
            splits = [each.outputs for each in instructions if each.kind.name == "Split"]
            loop = [outputs[0] for outputs in splits if len(outputs) == 4][-1]
            schedule.compute_at(copy, loop, preserve_unit_loops=True)
    except (RuntimeError, ValueError):
        return None
    return schedule.trace


# TIR

_INDEX_OPERATORS: dict[str, Callable[[int, int], int]] = {
    **{"Add": operator.add, "Sub": operator.sub, "Mul": operator.mul, "Min": min, "Max": max},
    **{"FloorDiv": operator.floordiv, "FloorMod": operator.mod},
    **{"Div": operator.floordiv, "Mod": operator.mod},
}


def get_constant(expression: Any) -> int:
    if type(expression).__name__ not in ("IntImm", "int"):
        raise ValueError(f"{expression} is not a constant")
    return int(expression)


def evaluate_index(expression: Any, variable: Any, value: int) -> int:
    """Evaluates `expression` with `value` for `variable`, and 0 for any other variable."""
    kind = type(expression).__name__
    if kind == "Var":
        return value if variable is not None and expression.same_as(variable) else 0
    if kind == "Cast":
        return evaluate_index(expression.value, variable, value)
    if kind not in _INDEX_OPERATORS:
        return get_constant(expression)
    left, right = (evaluate_index(each, variable, value) for each in (expression.a, expression.b))
    if right == 0 and kind.endswith(("Div", "Mod")):
        raise ValueError(f"{expression} divides by a variable")
    return _INDEX_OPERATORS[kind](left, right)


def iterate_statements(statement: Any) -> Iterator[Any]:
    """Yields `statement`, and the loops, blocks and stores nested in it, in pre-order."""
    yield statement
    for child in getattr(statement, "seq", None) or (
        getattr(statement, name, None) for name in ("block", "body")
    ):
        if child is not None:
            yield from iterate_statements(child)


def get_buffer(access: Any) -> Any:
    """Returns the buffer of a load, a store or a region. TVM 0.27 renamed the member."""
    return access.source if hasattr(access, "source") else access.buffer


def get_argument_index(function: Any, buffer: Any) -> int | None:
    """Returns the index of the parameter of `function` that is `buffer`, if there is one."""
    buffer_map = getattr(function, "buffer_map", {})  # since TVM 0.27, parameters are buffers
    buffers = [buffer_map.get(parameter, parameter) for parameter in function.params]
    return next((index for index, each in enumerate(buffers) if each.same_as(buffer)), None)


def get_layout_index_maps(module: Any) -> dict[int, Any]:
    """Returns an IndexMap from logical to stored indices for each argument that was rewritten."""
    index_maps = {}
    for function in module.functions.values():
        for statement in iterate_statements(function.body):
            if "meta_schedule.layout_rewrite_preproc" in getattr(statement, "annotations", ()):
                store = statement.body
                index = get_argument_index(function, get_buffer(store.value))
                if index is not None:
                    index_maps[index] = tvm.tirx.IndexMap(store.value.indices, store.indices, None)
    return index_maps


def replace_attributes(attributes: Any, **changes: Any) -> Any:
    """Returns a copy of a Relax operator's attributes."""
    type_info = type(attributes).__tvm_ffi_type_info__
    values = {field.name: getattr(attributes, field.name) for field in type_info.fields}
    return tvm.ir.make_node(type_info.type_key, **values | changes)


def write_module_objects(module: Any, target: Any, directory: Path) -> list[Path]:
    """Writes what export_library() would link, without its C source for an empty module."""
    parts = [each for each in module._collect_dso_modules() if each.kind == "llvm"]
    parts.append(tvm.runtime._ffi_api.ModulePackImportsToLLVM(module, False, str(target), ""))
    paths = [directory / f"module{index}.o" for index in range(len(parts))]
    for part, path in zip(parts, paths, strict=True):
        part.write_to_file(str(path))
    return paths
