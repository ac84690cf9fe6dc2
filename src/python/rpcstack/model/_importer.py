"""Imports an ONNX model with TVM's importer, and records the node that each variable is from."""

import contextlib
import io
import math
import warnings
from collections.abc import Sequence
from typing import Any

from tvm.relax.frontend.onnx import onnx_frontend

from .._program import Error
from ..tuning._tvm import tvm
from ._inputs import Array
from ._kernels import list_bindings
from ._onnx import OnnxModel, get_opset, run_model
from ._source import Source

relax = tvm.relax
# TVM implements these in Python, which a shipped model does not have.
_PYTHON_OPERATORS = {"Compress", "NonZero", "Unique"}


def _get_node_name(node: Any) -> str:
    return str(node.name or node.output[0])


def _check_operators(graph: Any) -> None:
    supported = {"If", *onnx_frontend._get_convert_map()} - _PYTHON_OPERATORS
    nodes = {node.op_type: node for node in reversed(graph.node) if node.op_type not in supported}
    if nodes:
        listed = [f"{name!r} (node {_get_node_name(node)!r})" for name, node in nodes.items()]
        raise Error(f"TVM cannot import the operator {', '.join(listed[::-1])}")


def _convert_clip(inputs: list[Any], attributes: dict[str, Any]) -> Any:
    """TVM's converter emits TIR, whose layout cannot change. Returns None for variable bounds."""
    bounds = [attributes.get("min", -math.inf), attributes.get("max", math.inf)]
    for index, bound in enumerate(list(inputs)[1:]):
        if isinstance(bound, tvm.ir.GenericConst):
            bounds[index] = bound.value.numpy().item()
        elif bound is not None:
            return None
    if not all(isinstance(each, float) and not math.isnan(each) for each in bounds):
        return None
    return relax.op.clip(inputs[0], *bounds) if "float" in str(inputs[0].ty.dtype) else None


def _gather_or_nan(data: Any, indices: Any, axis: int) -> Any:
    """A kernel cannot raise ONNX Runtime's error, but must not return another row's values."""
    rows, extent = tvm.topi.take(data, indices, axis, mode="wrap"), data.shape[axis]

    def select(*position: Any) -> Any:
        index = indices(*position[axis : axis + len(indices.shape)])
        is_valid = tvm.tirx.all(index >= -extent, index < extent)
        return tvm.tirx.Select(is_valid, rows(*position), tvm.tirx.const(math.nan, str(data.dtype)))

    return tvm.te.compute(rows.shape, select, "checked_take")


def _convert_gather(inputs: list[Any], attributes: dict[str, Any]) -> Any:
    """With TVM's converter, an index that is out of range reads outside the tensor."""
    data, indices = inputs
    if isinstance(data, tvm.ir.GenericConst) and isinstance(indices, tvm.ir.GenericConst):
        return None
    if not all(isinstance(each.ty, relax.TensorType) for each in inputs):
        return None
    axis = attributes.get("axis", 0) % data.ty.ndim
    if isinstance(indices, tvm.ir.GenericConst) or "float" not in str(data.ty.dtype):
        return relax.op.take(data, indices, axis, mode="wrap")
    return relax.BlockBuilder.current().call_te(
        _gather_or_nan, data, indices, axis, primfunc_name_hint="take"
    )


def _convert_integer_matmul(inputs: list[Any], _attributes: dict[str, Any]) -> Any:
    """Multiplies in float32, which is faster than int32, if no sum can be rounded."""
    left, right, left_zero, right_zero = (inputs[index] for index in range(4))
    constants = [each for each in (right, right_zero) if each is not None]
    if not all(isinstance(each, tvm.ir.GenericConst) for each in constants):
        return None
    weights, *zeros = (each.value.numpy().astype("float32") for each in constants)
    weights -= sum(zeros)
    is_exact = weights.ndim == 2 and abs(weights).sum(axis=0).max() * 255 < 2**24
    if not is_exact or (left_zero is not None and left_zero.ty.ndim > 0):
        return None
    left = relax.op.astype(left, "float32")
    if left_zero is not None:
        left = relax.op.subtract(left, relax.op.astype(left_zero, "float32"))
    return relax.op.astype(relax.op.matmul(left, relax.const(weights)), "int32")


_CONVERTERS = {
    "Clip": _convert_clip,
    "Gather": _convert_gather,
    "MatMulInteger": _convert_integer_matmul,
}


class _Importer(onnx_frontend.ONNXGraphImporter):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__({}, "float32")
        self.node_names: dict[str, str] = {}  # by the name of a variable
        self.tensor_names: dict[str, str] = {}
        self.node: Any = None  # the one being converted

    def _name_outputs(self) -> None:
        """Binds each output of the last node to a variable whose name later passes keep."""
        for tensor_name in self.node.output if self.node else []:
            value = self._nodes.get(tensor_name)
            if isinstance(value, relax.Call | relax.Var | relax.TupleGetItem) and isinstance(
                self.bb.normalize(value).ty, relax.TensorType
            ):
                name = f"node_output{len(self.node_names)}"
                self.node_names[name], self.tensor_names[name] = (
                    _get_node_name(self.node),
                    tensor_name,
                )
                self._nodes[tensor_name] = self.bb.emit(value, name)

    def _construct_nodes(self, graph: Any) -> None:
        for self.node in graph.node:
            super()._construct_nodes(type(graph)(node=[self.node]))
            self._name_outputs()
        self.node = None

    def _convert_operator(self, name: str, inputs: Any, attributes: Any, opset: int) -> Any:
        call = _CONVERTERS[name](inputs, attributes) if name in _CONVERTERS else None
        if call is not None:
            return self.bb.normalize(call)
        return super()._convert_operator(name, inputs, attributes, opset)


def import_model(model: OnnxModel) -> Source:
    graph, importer = model.simplified.graph, _Importer()
    _check_operators(graph)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
            warnings.simplefilter("ignore")
            module = importer.from_onnx(graph, get_opset(model.simplified))
    except Exception as error:  # its converters raise many types
        node = importer.node
        subject = f"node {_get_node_name(node)!r} ({node.op_type!r})" if node else "the model"
        raise Error(f"TVM cannot import {subject}: {error}") from error
    bindings, tensor_names = list_bindings(module["main"]), importer.tensor_names
    for binding in bindings:  # later passes keep either name of an alias
        if isinstance(binding.value, relax.Var):
            for names in importer.node_names, tensor_names:
                if name := names.get(binding.value.name) or names.get(binding.var.name):
                    names.setdefault(binding.var.name, name)
                    names.setdefault(binding.value.name, name)
    node_names, node_name = {}, ""
    for binding in reversed(bindings):  # a node's outputs are bound last
        node_name = importer.node_names.get(binding.var.name, node_name)
        node_names[binding.var.name] = node_name

    def compute_variables(names: Sequence[str]) -> dict[str, Array]:
        known = [each for each in names if each in tensor_names]
        values = run_model(model.simplified, model.inputs, [tensor_names[each] for each in known])
        return dict(zip(known, values, strict=False))

    return Source(
        module, model.inputs, model.expected_outputs, "ONNX Runtime", node_names, compute_variables
    )
