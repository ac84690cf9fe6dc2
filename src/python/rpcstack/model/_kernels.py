"""Fuses a Relax module into kernels, and records which variables each call computes."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import tvm_ffi

from ..tuning._target import Processor
from ..tuning._tvm import OPAQUE_PATTERN, tvm
from ._layout import View, get_static_shape
from ._lowering import (
    BROADCAST_PATTERN,
    ELEMENTWISE_PATTERN,
    INJECTIVE_PATTERN,
    PRODUCT_PATTERN,
    Lowering,
)

relax = tvm.relax
_MAX_NAME_LENGTH = 48
_CALLEE_KEY = "rpcstack.callee"  # keeps BlockBuilder from merging equal functions


class Call(NamedTuple):
    source_names: list[str]  # of the variables of the original main that it computes
    results: list[tuple[str, View]]  # those that its output holds, each with its layout


@dataclasses.dataclass(eq=False)
class Kernel:
    name: str
    module: Any  # with the unscheduled function as its main
    output_count: int = 1  # its last parameters
    global_variables: list[Any] = dataclasses.field(default_factory=list)
    calls: list[Call] = dataclasses.field(default_factory=list)

    def list_output_indices(self) -> range:
        parameter_count = len(self.module["main"].params)
        return range(parameter_count - self.output_count, parameter_count)

    def is_static(self) -> bool:
        """Returns whether all parameters are tensors with constant shapes."""
        shapes = [getattr(each.ty, "shape", [None]) for each in self.module["main"].params]
        return all(isinstance(extent, tvm.tirx.IntImm) for shape in shapes for extent in shape)


class FusedModel(NamedTuple):
    module: Any
    kernels: list[Kernel]  # distinct ones


def list_bindings(function: Any) -> list[Any]:
    return [binding for block in function.body.blocks for binding in block.bindings]


def _get_callee(binding: Any) -> Any:
    """Returns the GlobalVar of a call of a Relax or a TIR function, or None."""
    if not isinstance(binding.value, relax.Call):
        return None
    candidates = binding.value.op, *list(binding.value.args)[:1]
    return next((each for each in candidates if isinstance(each, relax.GlobalVar)), None)


def _choose_pattern(binding: Any, name: str, function: Any, product_results: set[Any]) -> int:
    """A product's epilogue may transpose its result, but not broadcast it to a larger tensor.

    `product_results` collects the variables that a product or its epilogue computes.
    """
    pattern = int(function.attrs.get("op_pattern", OPAQUE_PATTERN))
    sources = [each for each in binding.value.args[1].fields if each in product_results]
    if name.startswith("transpose") and sources:
        pattern = ELEMENTWISE_PATTERN
    elif pattern <= BROADCAST_PATTERN:
        sizes = {math.prod(get_static_shape(each) or ()) for each in [*sources, binding.var]}
        pattern = pattern if len(sizes) == 1 else INJECTIVE_PATTERN
    if pattern == PRODUCT_PATTERN or (sources and pattern <= BROADCAST_PATTERN):
        product_results.add(binding.var)
    return pattern


def _separate_callees(module: Any) -> tuple[Any, dict[str, str]]:
    """Gives each call in main a callee of its own, since fusion keeps no name but the callee's.

    Also returns the name of the variable that each callee's result was bound to.
    """
    main, blocks = module["main"], []
    variable_names: dict[str, str] = {}
    builder = relax.BlockBuilder(module)
    product_results: set[Any] = set()
    for block in main.body.blocks:
        bindings = []
        for binding in block.bindings:
            callee, call = _get_callee(binding), binding.value
            if callee is not None and isinstance(module[callee], tvm.tirx.PrimFunc):
                name, function = f"{callee.name_hint}__{len(variable_names)}", module[callee]
                pattern = _choose_pattern(binding, name, function, product_results)
                function = function.with_attr("op_pattern", pattern)
                callee = builder.add_func(function.with_attr(_CALLEE_KEY, name), name)
                variable_names[callee.name_hint] = binding.var.name
                arguments = [callee, *list(call.args)[1:]]
                call = relax.Call(call.op, arguments, call.attrs, call.ty_args)
                binding = relax.VarBinding(binding.var, call)
            bindings.append(binding)
        blocks.append(type(block)(bindings))
    body = relax.SeqExpr(blocks, main.body.body)
    module = builder.get()
    module["main"] = relax.Function(main.params, body, main.ret_ty, main.is_pure, main.attrs)
    return module, variable_names


def _list_members(module: Any, callee: Any) -> list[str]:
    """Returns the names of the TIR functions that were fused into `callee`."""
    function = module[callee.name_hint]
    if isinstance(function, tvm.tirx.PrimFunc):
        return [callee.name_hint]
    return [
        each.name_hint for each in map(_get_callee, list_bindings(function)) if each is not None
    ]


def _create_name(members: list[str]) -> str:
    operators = (each.split("__")[0].removeprefix("tir_").rstrip("0123456789") for each in members)
    return "_".join(dict.fromkeys(operators))[:_MAX_NAME_LENGTH]


def _apply_passes(module: Any, *passes: Any) -> Any:
    return tvm.transform.Sequential(list(passes))(module)


def _iterate_functions(module: Any) -> Iterator[tuple[Any, Any]]:
    """Yields the TIR functions in the order of their first calls in main, and then the others."""
    callees = [each for each in map(_get_callee, list_bindings(module["main"])) if each is not None]
    for variable in dict.fromkeys([*callees, *module.get_global_vars()]):
        if isinstance(module[variable], tvm.tirx.PrimFunc):
            yield variable, module[variable]


def fuse_model(module: Any, target: Any, processor: Processor) -> FusedModel:
    transform = relax.transform
    module = _apply_passes(
        module,
        transform.InlinePrivateFunctions(),
        transform.DecomposeOpsForInference(),
        transform.ConvertToDataflow(1),
    )
    lowering, blocks = Lowering(module, processor), module["main"].body.blocks
    if len(blocks) == 1 and isinstance(blocks[0], relax.DataflowBlock):
        module = lowering.lower_function(module["main"])
    with target:
        module = _apply_passes(
            module,
            transform.DeadCodeElimination(),
            relax.backend.DispatchSampling(),
            relax.backend.DispatchSortScan(),
            transform.LegalizeOps(skip_ops=["relax.reshape"]),  # the VM reshapes without a copy
            transform.AnnotateTIROpPattern(),
        )
    module = transform.FoldConstant()(module)
    module, variable_names = _separate_callees(module)
    grouped = _apply_passes(module, transform.Normalize(), transform.FuseOps())
    module = _apply_passes(grouped, transform.FuseTIR(), transform.DeadCodeElimination())

    results: dict[str, list[tuple[str, View]]] = {}
    for name, view in lowering.views.items():
        results.setdefault(view.variable.name, []).append((name, view))
    bindings = {_get_callee(each): each for each in list_bindings(module["main"])}
    kernels: dict[int, Kernel] = {}
    for variable, function in _iterate_functions(module):
        members = _list_members(grouped, variable)
        function = function.without_attr("op_pattern").without_attr(_CALLEE_KEY)
        function = function.with_attr("global_symbol", "main")
        kernel = kernels.setdefault(
            tvm_ffi.structural_hash(function),
            Kernel(f"{_create_name(members)}_{len(kernels)}", tvm.IRModule({"main": function})),
        )
        kernel.global_variables.append(variable)
        if variable in bindings:
            kernel.output_count = len(getattr(bindings[variable].var.ty, "fields", [None]))
            names = [variable_names[each] for each in members]
            source_names = [lowering.source_names.get(each, each) for each in names]
            kernel.calls.append(Call(source_names, results.get(names[-1], [])))
    return FusedModel(module, list(kernels.values()))
