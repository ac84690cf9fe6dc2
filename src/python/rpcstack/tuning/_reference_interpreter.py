"""Evaluates an unscheduled TIR function with NumPy.

Independent loop iterations are evaluated together, with one array axis for each level of nesting.
Nothing is compiled, so the result does not share a miscompilation with the candidates.
"""

import contextlib
import dataclasses
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ._reference_arithmetic import (
    Arithmetic,
    Array,
    UnsupportedModuleError,
    Value,
    get_float_format,
    get_intrinsic_name,
    get_numpy_dtype,
    get_quantum,
    get_wide_dtype,
    is_float,
    select_values,
)
from ._reference_reduction import reduce_extremum, sum_products, sum_terms

_CHUNK_ELEMENTS = 1 << 19  # malloc() reuses arrays of this size, without page faults
_FACTOR_SIZE_RATIO = 4  # a matrix product reads each factor again for every chunk of the other
_DATA_DEPENDENT_ITERATIONS_MAX = 1 << 25
_SERIAL_ITERATIONS_MAX = 20_000  # each takes about 0.1 ms
_SPATIAL, _REDUCTION = 0, 2  # IterVar.iter_type
_INDEPENDENT_LOOP_KINDS = (1, 2, 4)  # parallel, vectorized, bound to a thread


# TVM 0.27 renamed several members of the IR. These functions accept 0.25 and 0.26 too.


def get_dtype(node: Any) -> str:
    return str(node.ty.dtype if hasattr(getattr(node, "ty", None), "dtype") else node.dtype)


def _get_kind(node: Any) -> str:
    return type(node).__name__.replace("BufferLoad", "TensorLoad").replace("SizeVar", "Var")


def _get_key(node: Any) -> int:
    """Returns the identity of a variable or a buffer."""
    return int(node.__chandle__())


def _get_buffer_key(access: Any) -> int:
    return _get_key(access.buffer if hasattr(access, "buffer") else access.source)


def get_parameter_buffers(function: Any) -> list[Any]:
    buffer_map = getattr(function, "buffer_map", {})
    buffers = [buffer_map.get(parameter, parameter) for parameter in function.params]
    if not all(hasattr(buffer, "shape") for buffer in buffers):
        raise UnsupportedModuleError("a parameter is not a tensor")
    return buffers


def get_shape(buffer: Any) -> tuple[int, ...]:
    if any(_get_kind(extent) != "IntImm" for extent in buffer.shape):
        raise UnsupportedModuleError(f"buffer {buffer.name} has a symbolic shape")
    return tuple(int(extent) for extent in buffer.shape)


def _get_operands(node: Any) -> list[Any]:
    kind = _get_kind(node)
    if kind in ("TensorLoad", "Call"):
        return list(node.args if kind == "Call" else node.indices)
    if kind in ("Select", "Cast", "Let"):
        names = ["condition", "true_value", "false_value", "value", "body"]
    else:
        names = ["a", "b"]
    return [getattr(node, name) for name in names if hasattr(node, name)]


def _find_dependencies(node: Any) -> set[int]:
    """Returns the keys of the variables and buffers in an expression."""
    kind = _get_kind(node)
    if kind == "Var":
        return {_get_key(node)}
    own = {_get_buffer_key(node)} if kind == "TensorLoad" else set()
    return own.union(*map(_find_dependencies, _get_operands(node)))


def _get_loop_depth(statement: Any) -> int:
    names = ["block", "body", "init", "then_case", "else_case"]
    children = [*getattr(statement, "seq", []), *(getattr(statement, n, None) for n in names)]
    depths = [_get_loop_depth(child) for child in children if child is not None]
    return max(depths, default=0) + (_get_kind(statement) == "For")


class _Update(NamedTuple):
    """`accumulator = operator(accumulator, term)`"""

    store: Any
    accumulator: Any
    operator: str
    term: Any
    product: Any  # see _match_product()


def _match_reduction(block: Any) -> list[_Update] | None:
    """Returns the updates of a block that consists of sums, minima and maxima."""
    bindings, stores = {}, []
    for statement in getattr(block.body, "seq", [block.body]):
        if _get_kind(statement) == "Bind":
            bindings[_get_key(statement.var)] = statement.value
        elif _get_kind(statement) == "BufferStore":
            stores.append(statement)
        else:
            return None
    written, updates = {*map(_get_buffer_key, stores), *bindings}, []
    for store in stores:
        value = bindings.get(_get_key(store.value), store.value)
        if _get_kind(value) not in ("Add", "Min", "Max"):
            return None
        for own, term in (value.a, value.b), (value.b, value.a):
            if (
                _get_kind(own) == "TensorLoad"
                and _get_buffer_key(own) == _get_buffer_key(store)
                and list(map(str, own.indices)) == list(map(str, store.indices))
                and written.isdisjoint(_find_dependencies(term))
            ):
                product = _match_product(term) if _get_kind(value) == "Add" else None
                updates.append(_Update(store, own, _get_kind(value), term, product))
    return updates if len(updates) == len(stores) and not block.alloc_buffers else None


def _match_product(term: Any) -> Any:
    """Returns the multiplication that `term` is, perhaps under a floating-point cast."""
    if _get_kind(term) == "Cast" and is_float(get_dtype(term)) and is_float(get_dtype(term.value)):
        term = term.value
    is_product = _get_kind(term) == "Mul" and str(term.a) != str(term.b)
    return term if is_product else None


@dataclasses.dataclass
class Buffer:
    contents: Value
    private_indices: tuple[Array, ...] = ()  # select each iteration's own copy
    written: Array = None  # marks an argument's elements
    is_read: bool = False  # before any element was written
    is_written: bool = False


@dataclasses.dataclass
class _Nest:
    """Perfectly nested loops whose iterations are evaluated together."""

    loops: list[Any]
    body: Any
    reduction_keys: set[int] = dataclasses.field(default_factory=set)
    updates: list[_Update] = dataclasses.field(default_factory=list)


def _find_nest(loop: Any) -> _Nest:
    """Returns the longest nest that starts at `loop`, which is empty for a serial loop."""
    loops = [loop]
    while _get_kind(loops[-1].body) == "For":
        loops.append(loops[-1].body)
    body = loops[-1].body
    uses: dict[int, set[int]] = {_get_key(each.loop_var): set() for each in loops}
    if _get_kind(body) == "SBlockRealize":
        for iterator, value in zip(body.block.iter_vars, body.iter_values, strict=True):
            for key in _find_dependencies(value) & uses.keys():
                uses[key].add(int(iterator.iter_type))
        reduction_keys = {key for key in uses if uses[key] == {_REDUCTION}}
        is_regular = all(types in ({_SPATIAL}, {_REDUCTION}) for types in uses.values())
        if reduction_keys and is_regular and (updates := _match_reduction(body.block)):
            return _Nest(loops, body, reduction_keys, updates)
    independent = []
    for each in loops:
        is_spatial = uses[_get_key(each.loop_var)] == {_SPATIAL}
        if not is_spatial and int(each.kind) not in _INDEPENDENT_LOOP_KINDS:
            break
        independent.append(each)
    return _Nest(independent, independent[-1].body if independent else loop)


def _list_factor_loops(nest: _Nest) -> list[set[int]]:
    """Returns the loops that each factor spans, if the nest consists of matrix products."""
    if not nest.updates or any(update.product is None for update in nest.updates):
        return []
    pairs = zip(nest.body.block.iter_vars, nest.body.iter_values, strict=True)
    loops_of = {_get_key(iterator.var): _find_dependencies(value) for iterator, value in pairs}
    return [
        set().union(*(loops_of.get(key, ()) for key in _find_dependencies(factor)))
        for update in nest.updates
        for factor in (update.product.a, update.product.b)
    ]


def _divide_nest(nest: _Nest) -> Iterator[dict[int, range]]:
    """Yields ranges of the loops, whose spatial ones are halved until all arrays are small."""
    whole = {
        _get_key(loop.loop_var): range(int(loop.extent))
        for loop in nest.loops
        if _get_kind(loop.extent) == "IntImm"
    }
    factor_loops = _list_factor_loops(nest)
    limits = [(keys, _CHUNK_ELEMENTS * _FACTOR_SIZE_RATIO) for keys in factor_loops]
    limits.append((whole.keys() - (nest.reduction_keys if factor_loops else ()), _CHUNK_ELEMENTS))
    pending = [whole]
    while pending:
        ranges = pending.pop()
        divisible = [
            key
            for keys, limit in limits
            if math.prod(len(ranges[key]) for key in keys & ranges.keys()) > limit
            for key in ranges
            if key in keys - nest.reduction_keys and len(ranges[key]) > 1
        ]
        if not divisible:
            yield ranges
            continue
        # A square chunk reuses factors best, and whole rows suit any other operation.
        key = max(divisible, key=lambda each: len(ranges[each])) if factor_loops else divisible[0]
        middle = len(ranges[key]) // 2
        pending += [ranges | {key: ranges[key][middle:]}, ranges | {key: ranges[key][:middle]}]


class _AffineAccess(NamedTuple):
    """Indices that are linear in the loop variables, so that they select a strided view."""

    starts: list[int]
    steps: list[list[int]]  # of each index, for each loop
    shape: tuple[int, ...]

    def get_view(self, array: Array) -> Array:
        strides = [
            sum(
                stride * steps[axis]
                for stride, steps in zip(array.strides, self.steps, strict=True)
            )
            for axis in range(len(self.shape))
        ]
        origin = array[(*(slice(start, None) for start in self.starts), ...)]
        return np.lib.stride_tricks.as_strided(origin, self.shape, strides)


def _match_affine_access(indices: list[Array], rank: int) -> _AffineAccess | None:
    starts, all_steps = [], []
    for index in map(np.asarray, indices):
        start, steps = int(index.flat[0]), [0] * rank
        expected: Array = start
        for axis, extent in enumerate(index.shape):
            if extent > 1:
                steps[axis] = int(index.flat[math.prod(index.shape[axis + 1 :])]) - start
                offsets = np.arange(extent) * steps[axis]
                expected = expected + offsets.reshape(-1, *[1] * (rank - axis - 1))
        if index.size > 1 and not (index == expected).all():
            return None
        starts.append(start)
        all_steps.append(steps)
    shape = np.broadcast_shapes((1,) * rank, *map(np.shape, indices))
    return _AffineAccess(starts, all_steps, shape)


def _flatten_indices(indices: list[Array], shape: tuple[int, ...]) -> Array:
    """Unlike np.ravel_multi_index(), it broadcasts only as far as each addition needs."""
    terms = [
        np.asarray(index, np.int64) * math.prod(shape[axis + 1 :])
        for axis, index in enumerate(indices)
    ]
    return sum(terms)


class Interpreter(Arithmetic):
    def __init__(self, is_dense: bool = True, has_random_signs: bool = True) -> None:
        super().__init__(is_dense)
        self._has_random_signs = has_random_signs
        self._variables: dict[int, Value] = {}
        self._buffers: dict[int, Buffer] = {}
        self._nests: dict[int, _Nest] = {}
        self._extents: list[int] = []  # of the enclosing loops that are evaluated together
        self._rank = self._serial_iteration_count = 0

    def run_function(self, function: Any, arguments: list[Value]) -> list[Buffer]:
        """Returns the final contents of `arguments`, which it modifies."""
        buffers = [Buffer(each, written=np.zeros(each.array.shape, bool)) for each in arguments]
        self._buffers = dict(
            zip(map(_get_key, get_parameter_buffers(function)), buffers, strict=True)
        )
        self._rank = _get_loop_depth(function.body)
        try:
            with np.errstate(all="ignore"):
                self._execute(function.body)
        except (AttributeError, TypeError, ValueError, MemoryError) as error:
            # TIR has many more forms than operators generate, and none of them should end a run.
            raise UnsupportedModuleError(f"NumPy cannot evaluate it: {error!r}") from error
        return buffers

    def evaluate_at(
        self, expressions: list[Any], variables: list[Any], points: list[Array]
    ) -> list[Array]:
        self._variables = dict(zip(map(_get_key, variables), map(Value, points), strict=True))
        return [self._evaluate(expression).array for expression in expressions]

    def _get_grid_shape(self) -> tuple[int, ...]:
        return (*self._extents, *[1] * (self._rank - len(self._extents)))

    @contextlib.contextmanager
    def _restrict(self, condition: Array) -> Iterator[None]:
        outer = self.mask
        if not np.all(condition):
            self.mask = condition if outer is None else outer & condition
        yield
        self.mask = outer

    # Expressions

    def _evaluate(self, node: Any) -> Value:
        kind = _get_kind(node)
        if kind == "Var":
            if _get_key(node) not in self._variables:
                raise UnsupportedModuleError(f"variable {node.name} has no value")
            return self._variables[_get_key(node)]
        if kind == "TensorLoad":
            return self._load(node)
        if kind == "Call":
            kind = str(getattr(node.op, "name", "call")).rpartition(".")[2]
        if kind == "call_pure_extern":
            name, *arguments = node.args
            operands = [*map(self._evaluate, arguments)]
            return self.apply_operator(get_intrinsic_name(name.value), get_dtype(node), *operands)
        if kind.startswith(("call", "tvm_", "String")):
            raise UnsupportedModuleError(f"operator {kind} is not supported")
        dtype, operands = get_dtype(node), _get_operands(node)
        if kind == "IntImm":
            return Value(np.array(node.value).astype(get_numpy_dtype(dtype)))
        if kind == "FloatImm":
            constant = np.array(node.value).astype(get_numpy_dtype(dtype))
            constant = constant.astype(get_wide_dtype(dtype))
            # A back end that computes in a wider type may also keep the constant unrounded.
            error = (
                abs(constant - node.value)
                if 1e-6 * abs(constant) < abs(constant - node.value) < np.inf
                else None
            )
            return Value(constant, error, get_quantum(constant))
        if kind == "Cast":
            return self.cast_value(self._evaluate(node.value), get_dtype(node.value), dtype)
        if kind == "Let":
            self._variables[_get_key(node.var)] = self._evaluate(node.value)
            return self._evaluate(node.body)
        if kind == "likely":
            return self._evaluate(operands[0])
        if kind in ("Select", "if_then_else"):
            condition = self._evaluate(operands[0])
            with self._restrict(condition.array):
                if_true = self._evaluate(operands[1])
            with self._restrict(~condition.array):
                return select_values(condition, if_true, self._evaluate(operands[2]))
        return self.apply_operator(kind, dtype, *map(self._evaluate, operands))

    def _evaluate_control(self, node: Any) -> Value:
        value = self._evaluate(node)
        if value.error is not None and self.is_true_anywhere(value.error != 0):
            raise UnsupportedModuleError("control flow depends on a rounded value")
        return value

    def _resolve_access(self, access: Any, indices: list[Value]) -> tuple[Buffer, list[Array]]:
        buffer = self._buffers.get(_get_buffer_key(access))
        if buffer is None:
            raise UnsupportedModuleError("a buffer is an alias of another")
        shape = buffer.contents.array.shape[len(buffer.private_indices) :]
        return buffer, [*buffer.private_indices, *map(self.limit_index, indices, shape)]

    def _load(self, node: Any) -> Value:
        index_values = [self._evaluate(index) for index in node.indices]
        buffer, indices = self._resolve_access(node, index_values)
        access, contents = _match_affine_access(indices, self._rank), buffer.contents
        positions: Array = None if access else _flatten_indices(indices, contents.array.shape)
        buffer.is_read |= not buffer.is_written

        def gather(array: Array) -> Array:
            if access is None:
                return np.take(array, positions)
            view = access.get_view(array)
            return view.copy() if self._serial_iteration_count else view

        error = None if contents.error is None else gather(contents.error)
        # An index does not affect the magnitude of the result, so it is not among the sources.
        result = Value(gather(contents.array), error, contents.quantum, contents.sources)
        for index in index_values:
            if index.error is not None:
                result.error = np.where(index.error == 0, result.get_error(), np.inf)
        return result

    # Statements

    def _store(self, node: Any, value: Value) -> None:
        buffer, indices = self._resolve_access(
            node, [self._evaluate_control(i) for i in node.indices]
        )
        contents, buffer.is_written = buffer.contents, True
        contents.quantum = min(contents.quantum, value.quantum)
        contents.sources |= value.sources
        if value.error is not None and contents.error is None:
            contents.error = np.zeros(contents.array.shape)
        access = _match_affine_access(indices, self._rank) if self.mask is None else None
        targets = contents.array, contents.error, buffer.written
        for target, source in zip(targets, (value.array, value.get_error(), True), strict=True):
            if target is None:
                continue
            if access and np.broadcast_shapes(np.shape(source), access.shape) == access.shape:
                access.get_view(target)[...] = source
                continue
            mask = np.True_ if self.mask is None else self.mask
            mask, source, *arrays = np.broadcast_arrays(mask, source, *indices)
            if self.mask is not None:
                source, arrays = source[mask], [array[mask] for array in arrays]
            if source.size:
                target[tuple(arrays)] = source if arrays else source.flat[-1]

    def _allocate(self, buffer: Any) -> None:
        dtype, grid = str(buffer.dtype), self._get_grid_shape()
        shape = (*self._extents, *get_shape(buffer))
        array = np.zeros(shape, get_wide_dtype(dtype))
        indices = np.indices(grid, sparse=True)[: len(self._extents)]
        self._buffers[_get_key(buffer)] = Buffer(Value(array, None, math.inf), tuple(indices))

    def _execute_if(self, condition: Array, statement: Any) -> None:
        if statement is not None and self.is_true_anywhere(condition):
            with self._restrict(condition):
                self._execute(statement)

    def _execute(self, node: Any) -> None:
        kind = _get_kind(node)
        if kind == "SeqStmt":
            for statement in node.seq:
                self._execute(statement)
        elif kind == "BufferStore":
            self._store(node, self._evaluate(node.value))
        elif kind == "Bind":
            value = self._evaluate(node.value)
            self._variables[_get_key(node.var)] = dataclasses.replace(
                value, array=np.array(value.array)
            )
        elif kind == "For":
            self._execute_loop(node)
        elif kind == "While":
            while self.is_true_anywhere(condition := self._evaluate_control(node.condition).array):
                self._count_serial_iterations(1)
                self._execute_if(condition, node.body)
        elif kind == "SBlockRealize":
            self._execute_block(node)
        elif kind == "IfThenElse":
            condition = self._evaluate_control(node.condition).array
            self._execute_if(condition, node.then_case)
            self._execute_if(~condition, node.else_case)
        elif kind == "AllocBuffer":
            self._allocate(node.buffer)
        elif kind == "AttrStmt" and str(node.attr_key) != "thread_extent":
            self._execute(node.body)
        elif kind != "Evaluate" or _get_kind(node.value) != "IntImm":
            raise UnsupportedModuleError(f"statement {kind} is not supported")

    def _bind_block(self, realize: Any) -> Array:
        """Binds a block's iterators, and returns where its reduction starts."""
        is_first = np.True_
        for iterator, node in zip(realize.block.iter_vars, realize.iter_values, strict=True):
            value = self._variables[_get_key(iterator.var)] = self._evaluate(node)
            if int(iterator.iter_type) == _REDUCTION and realize.block.init is not None:
                is_first = is_first & (value.array == self._evaluate(iterator.dom.min).array)
        return is_first

    def _execute_block(self, realize: Any) -> None:
        with self._restrict(self._evaluate_control(realize.predicate).array):
            is_first = self._bind_block(realize)
            for buffer in realize.block.alloc_buffers:
                self._allocate(buffer)
            self._execute_if(is_first, realize.block.init)
            self._execute(realize.block.body)

    @contextlib.contextmanager
    def _enter_loop(self, loop: Any, offsets: Array) -> Iterator[None]:
        if getattr(loop, "step", None) is not None:
            raise UnsupportedModuleError("a loop has a step")
        start, extent = self._evaluate_control(loop.min), self._evaluate_control(loop.extent)
        array = start.array + offsets.astype(start.array.dtype)
        self._variables[_get_key(loop.loop_var)] = Value(
            array, None, 0, start.sources | extent.sources
        )
        with self._restrict(offsets < extent.array):
            yield

    def _count_iterations(self, loop: Any) -> int:
        extent = self._evaluate_control(loop.extent)
        count = int(np.max(extent.array if self.mask is None else extent.array * self.mask))
        if extent.sources and count * math.prod(self._extents) > _DATA_DEPENDENT_ITERATIONS_MAX:
            self.observations.out_of_range |= extent.sources
            return 1
        return count

    def _count_serial_iterations(self, count: int) -> None:
        self._serial_iteration_count += count
        if self._serial_iteration_count > _SERIAL_ITERATIONS_MAX:
            raise UnsupportedModuleError(
                f"over {_SERIAL_ITERATIONS_MAX} loop iterations are serial"
            )

    def _execute_loop(self, loop: Any) -> None:
        if _get_key(loop) not in self._nests:
            self._nests[_get_key(loop)] = _find_nest(loop)
        if (nest := self._nests[_get_key(loop)]).loops:
            for ranges in _divide_nest(nest):
                self._execute_nest(nest, ranges)
            return
        count = self._count_iterations(loop)
        self._count_serial_iterations(max(count, 0))
        for offset in range(count):
            with self._enter_loop(loop, np.array(offset)):
                self._execute(loop.body)

    def _execute_nest(self, nest: _Nest, ranges: dict[int, range]) -> None:
        outer_mask, axes = self.mask, []
        with contextlib.ExitStack() as stack:
            for loop in nest.loops:
                key, axis = _get_key(loop.loop_var), len(self._extents)
                span = ranges[key] if key in ranges else range(max(self._count_iterations(loop), 1))
                if not span:
                    return
                axes += [axis] if key in nest.reduction_keys else []
                shape = [-1 if each == axis else 1 for each in range(self._rank)]
                stack.enter_context(
                    self._enter_loop(loop, np.arange(span.start, span.stop).reshape(shape))
                )
                self._extents.append(len(span))
                stack.callback(self._extents.pop)
            if not nest.updates:
                self._execute(nest.body)
                return
            with self._restrict(self._evaluate_control(nest.body.predicate).array):
                self._execute_reduction(nest, tuple(axes), is_masked=self.mask is not outer_mask)

    def _execute_reduction(self, nest: _Nest, axes: tuple[int, ...], is_masked: bool) -> None:
        shape, is_first = self._get_grid_shape(), self._bind_block(nest.body)
        totals = [self._reduce(update, shape, axes, is_masked) for update in nest.updates]

        def collapse(condition: Array) -> Array:
            return np.any(condition & np.ones([1] * self._rank, bool), axes, keepdims=True)

        if self.mask is not None:
            is_first, self.mask = is_first & self.mask, collapse(self.mask)
        self._execute_if(collapse(is_first), nest.body.block.init)
        for update, total in zip(nest.updates, totals, strict=True):
            initial, dtype = self._evaluate(update.accumulator), get_dtype(update.term)
            if update.operator != "Add":  # a reduction's identity is no saturation bound
                initial = dataclasses.replace(initial, sources=total.sources)
            elif initial.error is None and not np.any(initial.array):
                self._store(update.store, total)
                continue
            elif is_float(dtype):  # every addition rounds at the initial value's magnitude too
                count = math.prod(shape[axis] for axis in axes)
                unit = 3 * math.sqrt(count) * get_float_format(dtype).unit
                initial = dataclasses.replace(
                    initial, error=initial.get_error() + abs(initial.array) * unit
                )
            self._store(update.store, self.apply_operator(update.operator, dtype, initial, total))

    def _reduce(
        self, update: _Update, shape: tuple[int, ...], axes: tuple[int, ...], is_masked: bool
    ) -> Value:
        dtype, product = get_dtype(update.term), update.product
        if product is not None and not is_masked:
            factors = self._evaluate(product.a), self._evaluate(product.b)
            dtypes = get_dtype(product), dtype
            return sum_products(self, factors, shape, axes, dtypes, self._has_random_signs)
        term = self._evaluate(update.term)
        if is_masked:
            identities: dict[str, Any] = {"Add": np.zeros_like, "Min": np.max, "Max": np.min}
            identity = Value(identities[update.operator](term.array), None, math.inf)
            term = select_values(Value(self.mask), term, identity)
        if update.operator == "Add":
            return sum_terms(self, term, shape, axes, dtype)
        self.observations.has_branches |= bool(term.sources)
        return reduce_extremum(update.operator, term, shape, axes)
