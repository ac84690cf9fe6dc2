"""Builds a Relax function in which transposes and reshapes are deferred, so that most cancel."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..tuning._tvm import tvm
from ._inputs import Array

relax = tvm.relax
Shape = tuple[int, ...]


def get_static_shape(expression: Any) -> Shape | None:
    """Returns None for anything but a tensor whose extents are positive constants."""
    shape = expression.ty.shape if isinstance(expression.ty, relax.TensorType) else None
    if not isinstance(shape, relax.ShapeExpr):
        return None
    is_static = all(isinstance(each, tvm.tirx.IntImm) and each.value > 0 for each in shape.values)
    return tuple(map(int, shape.values)) if is_static else None


def permute(items: Sequence[int], axes: Sequence[int]) -> Shape:
    return tuple(items[axis] for axis in axes)


def invert_permutation(axes: Sequence[int]) -> Shape:
    return tuple(sorted(range(len(axes)), key=axes.__getitem__))


class View(NamedTuple):
    """The tensor permute_dims(reshape(variable, stored_shape), axes)."""

    variable: Any
    age: int  # the index of the variable's binding
    stored_shape: Shape
    axes: Shape

    @property
    def shape(self) -> Shape:
        return permute(self.stored_shape, self.axes)

    @property
    def size(self) -> int:
        return math.prod(self.stored_shape)

    def transpose(self, axes: Sequence[int]) -> "View":
        return self._replace(axes=permute(self.axes, axes))

    def list_runs(self) -> list[tuple[int, int]]:
        """Returns the stride and the size of each run of axes that is contiguous in memory."""
        runs: list[tuple[int, int]] = []
        for axis, extent in zip(self.axes, self.shape, strict=True):
            stride = math.prod(self.stored_shape[axis + 1 :])
            if extent > 1:
                is_continued = runs and runs[-1][0] == stride * extent
                runs.append((stride, extent * (runs.pop()[1] if is_continued else 1)))
        return runs

    def try_reshape(self, shape: Shape) -> "View | None":
        """Returns None if an axis of `shape` would span elements that are not evenly spaced."""
        runs = self.list_runs()
        stride, remainder = runs.pop(0) if runs else (1, 1)
        strides = []
        for extent in shape:
            if remainder == 1 and extent > 1:
                stride, remainder = runs.pop(0)
            if remainder % extent:
                return None
            remainder //= extent
            strides.append(stride)
        order = sorted(range(len(shape)), key=lambda axis: -strides[axis])
        return self._replace(stored_shape=permute(shape, order), axes=invert_permutation(order))


Operand = View | Array


class LayoutBuilder:
    """Emits into the current dataflow block of `block_builder`. Each variable gets a new name."""

    def __init__(self, block_builder: Any) -> None:
        self.block_builder = block_builder
        self.names: list[str] = []
        self._emitted: dict[tuple[object, ...], Any] = {}

    def emit(self, expression: Any) -> Any:
        self.names.append(f"value{len(self.names)}")
        return self.block_builder.emit(expression, self.names[-1])

    def create_view(self, variable: Any, axes: Shape | None = None) -> View:
        shape = get_static_shape(variable)
        assert shape is not None
        return View(variable, len(self.names), shape, axes or tuple(range(len(shape))))

    def emit_view(self, expression: Any, axes: Shape | None = None) -> View:
        return self.create_view(self.emit(expression), axes)

    def _emit_once(self, operator: Any, variable: Any, argument: Shape) -> Any:
        key = operator, variable, argument
        if key not in self._emitted:
            self._emitted[key] = self.emit(operator(variable, list(argument)))
        return self._emitted[key]

    def emit_reshape(self, variable: Any, shape: Shape) -> Any:
        if get_static_shape(variable) == shape:
            return variable
        return self._emit_once(relax.op.reshape, variable, shape)

    def emit_contiguous(self, operand: Operand) -> Any:
        """Returns an expression for `operand` in row-major order, copied only if necessary."""
        if not isinstance(operand, View):
            return relax.const(np.asarray(operand, order="C"), str(operand.dtype))
        if len(operand.list_runs()) <= 1:
            return self.emit_reshape(operand.variable, operand.shape)
        stored = self.emit_reshape(operand.variable, operand.stored_shape)
        return self._emit_once(relax.op.permute_dims, stored, operand.axes)

    def emit_strided(self, view: View) -> tuple[Any, Shape]:
        """Returns a variable and the axes that permute it to `view`, without any copy."""
        if len(view.list_runs()) <= 1:
            return self.emit_contiguous(view), tuple(range(len(view.axes)))
        return self.emit_reshape(view.variable, view.stored_shape), view.axes

    def reshape(self, operand: Operand, shape: Shape) -> Operand:
        if not isinstance(operand, View):
            return operand.reshape(shape)
        return operand.try_reshape(shape) or self.reshape(
            self.create_view(self.emit_contiguous(operand)), shape
        )

    def apply_elementwise(self, create_call: Any, operands: Sequence[Operand]) -> View:
        """Computes in the layout of the latest operand, so that it fuses with that producer."""
        shape = np.broadcast_shapes(*(each.shape for each in operands))
        views = [each for each in operands if isinstance(each, View) and each.shape == shape]
        latest = max(views, key=lambda each: each.age, default=None)
        axes = latest.axes if latest else tuple(range(len(shape)))
        order = invert_permutation(axes)
        stored = [
            self.reshape(each, (1,) * (len(shape) - len(each.shape)) + each.shape).transpose(order)
            for each in operands
        ]
        stored_shape = permute(shape, order)
        # A reshape between the producer and this operator would prevent their fusion.
        source_shape = (latest and get_static_shape(latest.variable)) or stored_shape
        new_shapes = {(1,) * len(shape): (), stored_shape: source_shape}
        if source_shape[-1:] == stored_shape[-1:]:
            new_shapes.setdefault((1,) * (len(shape) - 1) + source_shape[-1:], source_shape[-1:])
        if source_shape != stored_shape and all(each.shape in new_shapes for each in stored):
            stored = [self.reshape(each, new_shapes[each.shape]) for each in stored]
        # Legalization turns a constant without axes into an immediate.
        arguments = [
            self.emit_contiguous(
                each if isinstance(each, View) or each.size > 1 else each.reshape(())
            )
            for each in stored
        ]
        result = self.emit_view(create_call(*arguments))
        return result._replace(stored_shape=stored_shape, axes=axes)
