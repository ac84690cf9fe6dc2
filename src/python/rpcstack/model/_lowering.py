"""Rewrites a Relax function for a CPU: channels last, packed weights, and fusable reductions."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ..tuning._target import Processor
from ..tuning._tvm import replace_attributes, tvm
from . import _operators, _winograd
from ._layout import LayoutBuilder, Operand, Shape, View, get_static_shape, invert_permutation

relax = tvm.relax

# TVM's OpPatternKind. A product takes elementwise operators as its epilogue, and no injective one.
ELEMENTWISE_PATTERN, BROADCAST_PATTERN, INJECTIVE_PATTERN, PRODUCT_PATTERN = 0, 1, 2, 4

_ELEMENTWISE_OPERATORS = """
    abs acos acosh add asin asinh astype atan atanh bitwise_and bitwise_not bitwise_or bitwise_xor
    ceil clip cos cosh divide equal erf exp floor floor_divide floor_mod greater greater_equal
    isfinite isinf isnan left_shift less less_equal log logical_and logical_not logical_or
    logical_xor maximum minimum mod multiply negative nn.gelu nn.leakyrelu nn.relu
    nn.selu nn.silu nn.softplus not_equal power right_shift round rsqrt sigmoid sign sin sinh sqrt
    square subtract tan tanh trunc where
"""
# FoldConstant would compile a kernel for each of these, which takes far longer.
_NUMPY_FUNCTIONS: dict[str, Callable[..., Any]] = {
    name: getattr(np, name) for name in ["add", "subtract", "multiply", "sqrt", "isnan", "where"]
}


def _get_channels_last(rank: int) -> Shape:
    return 0, *range(2, rank), 1


class Lowering:
    """A rule returns its result as an Operand, or None to keep the call and its usual layout."""

    def __init__(self, module: Any, processor: Processor) -> None:
        self._processor = processor
        self._builder = relax.BlockBuilder(module)
        self._layout = LayoutBuilder(self._builder)
        self._values: dict[Any, Any] = {}  # an Operand, a list for a tuple, or an expression
        self.source_names: dict[str, str] = {}  # the variable for which each new one was emitted
        self.views: dict[str, View] = {}  # by the name of the original variable
        rules: dict[str, Callable[..., Any]] = {
            _ELEMENTWISE_OPERATORS: self._lower_elementwise,
            "quantize dequantize": self._lower_quantization,
            "reshape expand_dims squeeze flatten nn.batch_flatten": self._lower_reshape,
            "permute_dims": self._lower_transpose,
            "matmul": self._lower_matmul,
            "nn.conv1d nn.conv2d nn.conv3d": self._lower_convolution,
            "nn.max_pool2d nn.avg_pool2d nn.adaptive_avg_pool2d image.resize2d": self._lower_image,
            "mean sum max min": self._lower_reduction,
            "nn.softmax": self._lower_softmax,
            "nn.layer_norm": self._lower_layer_norm,
            "nn.gelu_tanh": self._lower_gelu_tanh,
            "nn.prelu": self._lower_prelu,
            "nn.pad": self._lower_pad,
            "concat": self._lower_concat,
            "split": self._lower_split,
            "strided_slice": self._lower_slice,
            "take": self._lower_take,
            "shape_of shape_to_tensor": self._lower_shape,
        }
        self._rules = {name: rule for names, rule in rules.items() for name in names.split()}

    def lower_function(self, function: Any) -> Any:
        """Returns the module with a new main. `function` consists of one dataflow block."""
        builder, names = self._builder, self._layout.names
        builder.begin_scope(function.params)
        builder._begin_dataflow_block()
        for parameter in function.params:
            self._values[parameter] = self._wrap_variable(parameter)
        for binding in function.body.blocks[0].bindings:
            first_index = len(names)
            value = self._lower_expression(binding.value)
            if isinstance(binding, relax.MatchCast):
                value = builder.match_cast(self._convert_value(value), binding.ty)
            self._values[binding.var] = value
            self.source_names |= dict.fromkeys(names[first_index:], binding.var.name)
            if isinstance(value, View):
                self.views[binding.var.name] = value
        output = builder.emit_output(self._convert_value(self._get_value(function.body.body)))
        body = builder.normalize(relax.SeqExpr([builder._end_block()], output))
        builder.end_scope()
        module = builder.get()
        module["main"] = relax.Function(function.params, body, attrs=function.attrs)
        return module

    def _wrap_variable(self, variable: Any) -> Any:
        is_static = get_static_shape(variable) is not None
        return self._layout.create_view(variable) if is_static else variable

    def _get_value(self, expression: Any) -> Any:
        if isinstance(expression, relax.Tuple):
            return [self._get_value(each) for each in expression.fields]
        if isinstance(expression, tvm.ir.GenericConst) and get_static_shape(expression) is not None:
            return expression.value.numpy()
        return self._values.get(expression, expression)

    def _convert_value(self, value: Any) -> Any:
        if isinstance(value, list):
            return relax.Tuple([self._convert_value(each) for each in value])
        return self._layout.emit_contiguous(value) if _is_operand(value) else value

    def _lower_expression(self, expression: Any) -> Any:
        if isinstance(expression, relax.TupleGetItem):
            items = self._get_value(expression.tuple_value)
            if isinstance(items, list):
                return items[expression.index]
            return self._wrap_variable(self._layout.emit(items[expression.index]))
        if not isinstance(expression, relax.Call):
            return self._get_value(expression)
        values = [self._get_value(each) for each in expression.args]
        rule = self._rules.get(getattr(expression.op, "name", "").removeprefix("relax."))
        has_static_arguments = all(
            _is_operand(value) or not isinstance(argument.ty, relax.TensorType)
            for argument, value in zip(expression.args, values, strict=True)
        )
        has_static_result = get_static_shape(expression) is not None or not isinstance(
            expression.ty, relax.TensorType
        )
        if rule and has_static_arguments and has_static_result:
            result = rule(expression, *values)
            if result is not None:
                return result
        arguments = [self._convert_value(each) for each in values]
        return self._wrap_variable(self._layout.emit(_replace_call(expression, arguments)))

    # Operators that keep the layout of their operand

    def _apply(self, operator: Any, *operands: Operand) -> View:
        return self._layout.apply_elementwise(operator, operands)

    def _lower_elementwise(self, call: Any, *values: Any) -> Operand:
        operands, name = list(filter(_is_operand, values)), call.op.name.removeprefix("relax.")
        if not any(isinstance(each, View) for each in operands):
            if name in _NUMPY_FUNCTIONS:
                return np.asarray(_NUMPY_FUNCTIONS[name](*operands))
            if name == "astype":
                return np.asarray(operands[0].astype(str(call.ty.dtype)))
        if name == "divide" and str(call.ty.dtype) == "float32" and not isinstance(values[1], View):
            with np.errstate(all="ignore"):
                reciprocal = np.asarray(1 / values[1])
            if np.all(np.minimum(abs(reciprocal), abs(values[1])) > np.finfo("float32").tiny):
                return self._apply(relax.op.multiply, values[0], reciprocal)
        is_scalar_power = (
            name == "power" and isinstance(values[1], np.ndarray) and not values[1].ndim
        )
        if is_scalar_power and values[1] in (2, 3):  # LLVM would call powf() for each element
            square = self._apply(relax.op.multiply, values[0], values[0])
            return square if values[1] == 2 else self._apply(relax.op.multiply, square, values[0])
        rest = values[len(operands) :]
        return self._apply(lambda *each: _replace_call(call, [*each, *rest]), *operands)

    def _lower_quantization(self, call: Any, data: Operand, *parameters: Operand) -> Any:
        if any(each.shape for each in parameters):  # those are indexed by an axis
            return None
        scalars = [self._layout.emit_contiguous(each) for each in parameters]
        return self._apply(lambda each: _replace_call(call, [each, *scalars], axis=-1), data)

    def _lower_gelu_tanh(self, call: Any, x: Operand) -> View:
        """x (1 + tanh(u)) / 2 is x sigmoid(2 u), where u = sqrt(2 / pi) (x + 0.044715 x^3)."""
        multiply = functools.partial(self._apply, relax.op.multiply)
        linear, cubic = np.array([1, 0.044715]) * 2 * math.sqrt(2 / math.pi)
        square = multiply(multiply(x, x), np.array(cubic, str(call.ty.dtype)))
        factor = self._apply(relax.op.add, square, np.array(linear, str(call.ty.dtype)))
        return multiply(x, self._apply(relax.op.sigmoid, multiply(x, factor)))

    def _lower_prelu(self, call: Any, data: Operand, slopes: Operand) -> View:
        trailing = (1,) * (len(data.shape) - 1 - int(call.attrs.axis) % len(data.shape))
        scaled = self._apply(
            relax.op.multiply, data, self._layout.reshape(slopes, (slopes.size, *trailing))
        )
        is_positive = self._apply(relax.op.greater, data, np.zeros((), str(call.ty.dtype)))
        return self._apply(relax.op.where, is_positive, data, scaled)

    def _lower_reshape(self, call: Any, data: Operand, *_: Any) -> Operand:
        return self._layout.reshape(data, get_static_shape(call) or ())

    def _lower_transpose(self, call: Any, data: Operand) -> Operand:
        rank = len(data.shape)
        axes = reversed(range(rank)) if call.attrs.axes is None else call.attrs.axes
        return data.transpose([int(axis) % rank for axis in axes])

    def _lower_shape(self, call: Any, value: Any) -> Any:
        if _is_operand(value):
            return relax.ShapeExpr(value.shape)
        is_static = isinstance(value, relax.ShapeExpr) and all(
            isinstance(each, tvm.tirx.IntImm) for each in value.values
        )
        return np.array(list(map(int, value.values)), "int64") if is_static else None

    def _lower_take(self, call: Any, data: Operand, indices: Any) -> Any:
        if isinstance(data, np.ndarray) and isinstance(indices, np.ndarray):
            mode: Any = "clip" if call.attrs.mode == "clip" else "wrap"
            axis = call.attrs.axis
            return np.asarray(data.take(indices, axis and int(axis), mode=mode))
        return None

    def _emit_stored(self, data: Operand, axes: Shape) -> Any:
        return self._layout.emit_contiguous(data.transpose(invert_permutation(axes)))

    def _lower_concat(self, call: Any, items: Any) -> View | None:
        if not isinstance(items, list) or not all(map(_is_operand, items)):
            return None
        views = [each for each in items if isinstance(each, View)]
        if not views or call.attrs.axis is None:
            return None
        axes = max(views, key=lambda each: each.size).axes
        stored = [self._emit_stored(each, axes) for each in items]
        return self._layout.emit_view(relax.op.concat(stored, axes[int(call.attrs.axis)]), axes)

    def _lower_split(self, call: Any, data: Operand) -> list[View] | None:
        types = call.ty.fields if isinstance(call.ty, relax.TupleType) else []
        shapes = [get_static_shape(relax.Var("part", each)) for each in types]
        if not isinstance(data, View) or not shapes or None in shapes:
            return None
        axis, stored = int(call.attrs.axis), self._emit_stored(data, data.axes)
        bounds = np.cumsum([0, *(shape[axis] for shape in shapes if shape)]).tolist()
        slices = [
            relax.op.strided_slice(stored, [data.axes[axis]], [begin], [end])
            for begin, end in itertools.pairwise(bounds)
        ]
        return [self._layout.emit_view(each, data.axes) for each in slices]

    def _lower_slice(self, call: Any, data: Operand, axes: Any, *rest: Any) -> View | None:
        if not isinstance(data, View) or not isinstance(axes, list):
            return None
        stored_axes = relax.Tuple([relax.prim_value(data.axes[int(each)]) for each in axes])
        arguments = self._emit_stored(data, data.axes), stored_axes, *map(self._convert_value, rest)
        return self._layout.emit_view(_replace_call(call, arguments), data.axes)

    def _lower_pad(self, call: Any, data: Operand) -> View | None:
        if not isinstance(data, View):
            return None
        widths = np.reshape(list(map(int, call.attrs.pad_width)), (-1, 2))
        stored_widths = widths[list(invert_permutation(data.axes))].ravel().tolist()
        stored = self._emit_stored(data, data.axes)
        return self._layout.emit_view(
            _replace_call(call, [stored], pad_width=stored_widths), data.axes
        )

    def _lower_image(self, call: Any, data: Operand, *rest: Any) -> View | None:
        if call.attrs.layout != "NCHW" or getattr(call.attrs, "out_layout", "NCHW") != "NCHW":
            return None
        axes = invert_permutation(_get_channels_last(4))
        layouts = {name: "NHWC" for name in ["layout", "out_layout"] if hasattr(call.attrs, name)}
        arguments = self._emit_stored(data, axes), *rest
        return self._layout.emit_view(_replace_call(call, arguments, **layouts), axes)

    # Reductions

    def _emit_kernel(self, name: str, pattern: int, compute: Any, *arguments: Any) -> Any:
        attributes = {"op_pattern": pattern}
        call = self._builder.call_te(
            lambda *tensors: compute(*tensors),
            *arguments,
            primfunc_name_hint=name,
            primfunc_attrs=attributes,
        )
        return self._layout.emit(call)

    def _reduce(self, name: str, data: View, axes: list[int], dtype: str) -> View:
        """Keeps the reduced axes."""
        stored_axes = sorted(data.axes[axis] for axis in axes)
        rows = data.stored_shape[: -len(axes)]
        if stored_axes[0] != len(rows) or dtype not in ("float32", "float64"):
            stored = self._emit_stored(data, data.axes)
            return self._layout.emit_view(
                getattr(relax.op, name)(stored, stored_axes, keepdims=True), data.axes
            )
        length = data.size // math.prod(rows)
        stored = self._layout.emit_reshape(data.variable, (*rows, length))
        compute = functools.partial(
            _operators.reduce_rows,
            name=name,
            lane_count=_operators.count_lanes(dtype, self._processor),
        )
        # As an injective operator, it fuses with the whole normalization around it.
        variable = self._emit_kernel(name, INJECTIVE_PATTERN, compute, stored)
        result = self._layout.create_view(variable, data.axes)
        result = result._replace(stored_shape=rows + (1,) * len(axes))
        if name != "mean":
            return result
        return self._apply(relax.op.multiply, result, np.array(1 / length, dtype))

    def _convert_dtype(self, data: Operand, source: str, dtype: str) -> Any:
        if source == dtype:
            return data
        return self._apply(lambda each: relax.op.astype(each, dtype), data)

    def _compute_widened(self, call: Any, compute: Any, *operands: Operand) -> Any:
        """Calls compute(dtype, *operands), in float32 if the call's type is a narrower float."""
        dtype = str(call.ty.dtype)
        wide_dtype = _operators.get_sum_dtype(dtype)
        result = compute(wide_dtype, *(self._convert_dtype(x, dtype, wide_dtype) for x in operands))
        return self._convert_dtype(result, wide_dtype, dtype)

    def _lower_reduction(self, call: Any, data: Operand) -> Operand | None:
        axes = range(len(data.shape)) if call.attrs.axis is None else call.attrs.axis
        if not isinstance(data, View) or not len(axes):
            return None
        name = call.op.name.removeprefix("relax.")
        result = self._compute_widened(
            call, lambda dtype, x: self._reduce(name, x, list(map(int, axes)), dtype), data
        )
        return self._lower_reshape(call, result)

    def _lower_softmax(self, call: Any, data: Operand) -> Any:
        def compute(dtype: str, x: View) -> View:
            axes = [int(call.attrs.axis)]
            shifted = self._apply(relax.op.subtract, x, self._reduce("max", x, axes, dtype))
            exponentials = self._apply(relax.op.exp, shifted)
            total = self._reduce("sum", exponentials, axes, dtype)
            scale = self._apply(relax.op.divide, np.ones((), dtype), total)
            return self._apply(relax.op.multiply, exponentials, scale)

        return self._compute_widened(call, compute, data) if isinstance(data, View) else None

    def _lower_layer_norm(self, call: Any, data: Operand, *parameters: Operand) -> Any:
        def compute(dtype: str, x: View, gamma: Operand, beta: Operand) -> View:
            centered = self._apply(relax.op.subtract, x, self._reduce("mean", x, [-1], dtype))
            variance = self._reduce("mean", self._apply(relax.op.square, centered), [-1], dtype)
            variance = self._apply(relax.op.add, variance, np.array(call.attrs.epsilon, dtype))
            result = self._apply(relax.op.multiply, centered, self._apply(relax.op.rsqrt, variance))
            return self._apply(relax.op.add, self._apply(relax.op.multiply, result, gamma), beta)

        axes = [int(axis) % len(data.shape) for axis in call.attrs.axes]
        is_usual = axes == [len(data.shape) - 1] and call.attrs.center and call.attrs.scale
        if not is_usual or not isinstance(data, View):
            return None
        return self._compute_widened(call, compute, data, *parameters)

    # Products

    def _emit_operand(self, operand: Operand) -> tuple[Any, Shape]:
        if isinstance(operand, View):
            return self._layout.emit_strided(operand)
        return self._layout.emit_contiguous(operand), tuple(range(operand.ndim))

    def _lower_matmul(self, call: Any, left: Operand, right: Operand) -> View | None:
        if min(len(left.shape), len(right.shape)) < 2:
            return None
        *rows, column_count = get_static_shape(call) or ()
        dtype = str(call.ty.dtype)
        lane_count = _operators.count_lanes(dtype, self._processor)
        columns = _operators.divide_columns(column_count, lane_count)
        stored_left, left_axes = self._emit_operand(left)
        right_axes: Shape | None = None
        if isinstance(right, np.ndarray) and right.ndim == 2:
            stored_right = self._layout.emit_contiguous(_operators.pack_weights(right, columns))
        else:
            stored_right, right_axes = self._emit_operand(right)
        variable = self._emit_kernel(
            "matmul",
            PRODUCT_PATTERN,
            lambda a, b: _operators.multiply_matrices(
                a, b, left_axes, right_axes, tuple(rows), columns, dtype, self._processor
            ),
            stored_left,
            stored_right,
        )
        return self._layout.create_view(variable)

    def _lower_convolution(self, call: Any, data: Operand, weights: Operand) -> View | None:
        attributes, rank, dtype = call.attrs, len(data.shape), str(call.ty.dtype)
        spatial = "DHW"[5 - rank :]
        layouts = attributes.data_layout, attributes.out_layout, attributes.kernel_layout
        if isinstance(weights, View) or layouts != (f"NC{spatial}", f"NC{spatial}", f"OI{spatial}"):
            return None
        order, group_count = _get_channels_last(rank), int(attributes.groups)
        *row_list, column_count = (int(call.ty.shape.values[axis]) for axis in order)
        geometry = attributes.strides, attributes.dilation, list(attributes.padding)[: rank - 2]
        window = _operators.Window(weights.shape[2:], *(tuple(map(int, each)) for each in geometry))
        rows, lane_count = tuple(row_list), _operators.count_lanes(dtype, self._processor)
        columns = _operators.divide_columns(column_count, lane_count)
        if group_count > 1 and not group_count == column_count == data.shape[1]:
            lane_count = math.gcd(lane_count, column_count // group_count)  # one group in a vector
            columns = _operators.Columns(column_count, column_count // lane_count, lane_count)
        image, axes = self._emit_operand(data.transpose(order))
        weights, tile_size = weights.transpose(*range(2, rank), 1, 0), None
        if group_count == 1 and dtype == weights.dtype == "float32":
            tile_size = _winograd.choose_tile_size(rows, data.shape[1], columns, window)
        settings: tuple[Any, ...]
        if tile_size:
            name, convolve, settings = "winograd", _winograd.convolve, (tile_size,)
            packed = _winograd.transform_weights(weights, tile_size, columns)
        else:
            name, convolve = "convolution", _operators.convolve  # type: ignore[assignment]
            settings = group_count, dtype, self._processor
            packed = _operators.pack_weights(weights, columns)
        variable = self._emit_kernel(
            name,
            PRODUCT_PATTERN,
            lambda a, b: convolve(a, b, axes, window, rows, columns, *settings),
            image,
            self._layout.emit_contiguous(packed),
        )
        return self._layout.create_view(variable, invert_permutation(order))


def _is_operand(value: Any) -> bool:
    return isinstance(value, View | np.ndarray)


def _replace_call(call: Any, arguments: Any, **attributes: Any) -> Any:
    attrs = replace_attributes(call.attrs, **attributes) if attributes else call.attrs
    return relax.Call(call.op, list(arguments), attrs, call.ty_args)
