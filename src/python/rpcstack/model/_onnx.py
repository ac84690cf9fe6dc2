"""Reads and validates an ONNX file, and runs it in ONNX Runtime. TVM is not imported here."""

import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx.version_converter
import onnxruntime
from google.protobuf.message import DecodeError

from .._program import Error
from ._inputs import Array, InputType, create_inputs, match_arrays

_MAX_MODEL_BYTES = 2**31 - 1  # of a protocol buffer, and of a shared library's data
_MIN_OPSET = 11
_FATAL_SEVERITY = 4
# This would put reshapes around a product, which fuse worse.
_DISABLED_OPTIMIZERS = ["MatMulAddFusion"]
_INDEX_PRESERVING_OPERATORS = {"Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"}


def _check_external_data(model: Any, path: Path) -> None:
    size = path.stat().st_size
    for tensor in filter(onnx.external_data_helper.uses_external_data, model.graph.initializer):
        information = onnx.external_data_helper.ExternalDataInfo(tensor)
        data_path = path.parent / information.location
        if not data_path.is_file():
            raise Error(f"{path}: the external weights {str(data_path)!r} are missing")
        size += information.length or 0
    if size > _MAX_MODEL_BYTES:
        raise Error(f"{path} has {size} bytes with its weights, and the limit is 2 GiB")


def _load_model(path: Path) -> Any:
    try:
        if path.stat().st_size > _MAX_MODEL_BYTES:
            raise Error(f"{path} is larger than the limit of 2 GiB")
        model = onnx.load_model(path, "protobuf", load_external_data=False)
        if not model.graph.output or not model.opset_import:
            raise DecodeError("it has no graph")
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from error
    except DecodeError as error:
        raise Error(f"{path} is not an ONNX model: {error}") from error
    _check_external_data(model, path)
    try:
        onnx.load_external_data_for_model(model, str(path.parent))
    except (OSError, ValueError, onnx.checker.ValidationError) as error:
        raise Error(f"{path}: cannot read the external weights: {error}") from error
    # An initializer that is also an input is a default value, which would prevent its folding.
    constants = {each.name for each in model.graph.initializer}
    inputs = [each for each in model.graph.input if each.name not in constants]
    del model.graph.input[:]
    model.graph.input.extend(inputs)
    model.ir_version = max(model.ir_version, 4)
    return model


def _format_shape(dimensions: Any) -> str:
    return "x".join(str(max(each.dim_value, 0) or each.dim_param or "?") for each in dimensions)


def _fix_input_shapes(model: Any, shapes: Mapping[str, Sequence[int]]) -> None:
    """Sets every dynamic dimension. Dimensions that have the same name get the same extent."""
    inputs = {each.name: each.type.tensor_type for each in model.graph.input}
    for each in [*model.graph.input, *model.graph.output]:
        if each.type.tensor_type.elem_type in (onnx.TensorProto.UNDEFINED, onnx.TensorProto.STRING):
            raise Error(f"the input or output {each.name!r} is not a tensor of numbers")
    extents: dict[str, int] = {}
    for name, shape in shapes.items():
        if name not in inputs:
            raise Error(f"the model has no input {name!r}; its inputs are {list(inputs)}")
        dimensions = inputs[name].shape.dim
        if not inputs[name].HasField("shape"):
            inputs[name].shape.SetInParent()
            dimensions.extend(onnx.TensorShapeProto.Dimension() for _ in shape)
        pairs = list(zip(dimensions, shape, strict=False))
        if len(shape) != len(dimensions) or any(0 < a.dim_value != b or b < 1 for a, b in pairs):
            raise Error(
                f"input {name!r} has the shape {_format_shape(dimensions)}, "
                f"which does not match {'x'.join(map(str, shape))}"
            )
        for dimension, extent in pairs:
            extents.setdefault(dimension.dim_param, extent)
            dimension.dim_value = extent
    extents.pop("", None)
    for name, tensor_type in inputs.items():
        dynamic = [each for each in tensor_type.shape.dim if each.dim_value <= 0]
        if not tensor_type.HasField("shape") or any(x.dim_param not in extents for x in dynamic):
            shape_text = _format_shape(tensor_type.shape.dim) or "?"
            raise Error(
                f"input {name!r} has the dynamic shape {shape_text}; "
                f"fix it with --shape {name}={shape_text}, with a number for each dimension"
            )
        for dimension in dynamic:
            dimension.dim_value = extents[dimension.dim_param]
    # An exporter's annotations may hold the extents of its example input.
    del model.graph.value_info[:]
    for output in model.graph.output:
        output.type.tensor_type.ClearField("shape")


def _create_session(model: Any, options: Any) -> Any:
    options.log_severity_level = _FATAL_SEVERITY
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    options.add_session_config_entry("session.disable_prepacking", "1")
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    try:
        return onnxruntime.InferenceSession(
            model.SerializeToString(),
            options,
            ["CPUExecutionProvider"],
            disabled_optimizers=_DISABLED_OPTIMIZERS,
        )
    except Exception as error:  # its error classes have no other base
        raise Error(f"ONNX Runtime cannot load the model: {error}") from error


def get_opset(model: Any) -> int:
    versions = (each.version for each in model.opset_import if each.domain in ("", "ai.onnx"))
    return int(next(versions, _MIN_OPSET))


def _upgrade_model(model: Any) -> Any:
    """TVM's importer reads some operators of an older opset as if they were the newest."""
    if get_opset(model) >= _MIN_OPSET:
        return model
    try:
        return onnx.version_converter.convert_version(model, _MIN_OPSET)
    except (RuntimeError, onnx.version_converter.ConvertError) as error:
        raise Error(f"cannot convert the model from opset {get_opset(model)}: {error}") from error


def _simplify_model(model: Any) -> Any:
    """Folds constants, shape computations and batch normalizations."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    with tempfile.TemporaryFile() as file:
        options.optimized_model_filepath = f"/proc/{os.getpid()}/fd/{file.fileno()}"
        options.add_session_config_entry("session.save_model_format", "ONNX")
        _create_session(model, options)
        return onnx.load_model_from_string(file.read())


def run_model(
    model: Any, inputs: Mapping[str, Array], tensor_names: Sequence[str] = ()
) -> list[Array]:
    """Returns the tensors with `tensor_names`, or else the outputs. No operator is fused."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    output_count = len(model.graph.output)
    new_names = set(tensor_names) - {each.name for each in model.graph.output}
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in sorted(new_names))
    try:
        session = _create_session(model, options)
    finally:
        del model.graph.output[output_count:]
    try:
        return list(map(np.asarray, session.run(list(tensor_names) or None, dict(inputs))))
    except Exception as error:
        raise Error(f"ONNX Runtime cannot run the model on its inputs: {error}") from error


def _list_input_types(graph: Any) -> dict[str, InputType]:
    shapes = {each.name: each.dims for each in graph.initializer}
    limits: dict[str, int] = {}
    for node in reversed(graph.node):
        if node.op_type == "Gather" and node.input[0] in shapes:
            axis = next((each.i for each in node.attribute if each.name == "axis"), 0)
            name, limit = node.input[1], shapes[node.input[0]][axis]
        elif node.op_type in _INDEX_PRESERVING_OPERATORS and node.output[0] in limits:
            name, limit = node.input[0], limits[node.output[0]]
        else:
            continue
        limits[name] = min(limit, limits.get(name, limit))
    return {
        each.name: InputType(
            tuple(dimension.dim_value for dimension in each.type.tensor_type.shape.dim),
            onnx.helper.tensor_dtype_to_np_dtype(each.type.tensor_type.elem_type),
            limits.get(each.name),
        )
        for each in graph.input
    }


class OnnxModel(NamedTuple):
    simplified: Any
    inputs: dict[str, Array]
    expected_outputs: dict[str, Array]  # of the model as it is in the file


def read_model(
    path: Path, shapes: Mapping[str, Sequence[int]], arrays: Mapping[str, Array] | None
) -> OnnxModel:
    model = _load_model(path)
    if arrays is not None:
        arrays = match_arrays([each.name for each in model.graph.input], arrays)
        shapes = {name: array.shape for name, array in arrays.items()} | dict(shapes)
    _fix_input_shapes(model, shapes)
    simplified = _simplify_model(_upgrade_model(model))
    inputs = create_inputs(_list_input_types(simplified.graph), arrays)
    names = [each.name for each in model.graph.output]
    return OnnxModel(simplified, inputs, dict(zip(names, run_model(model, inputs), strict=True)))
