"""Plants faults in a function, by editing the syntax tree of its TVMScript."""

import ast
import copy
import random
import re

import numpy as np
import tvm
from operators import TARGET
from rpcstack.tuning._reference_arithmetic import get_float_format, get_numpy_dtype


def parse_expression(text):
    return ast.parse(text, mode="eval").body


def parse_module(source):
    source = source.replace("1.7976931348623157e+308", "3e38")  # TVM's parser rejects it
    parsed = tvm.script.from_source(source, s_tir=True)
    return parsed if isinstance(parsed, tvm.IRModule) else tvm.IRModule({"main": parsed})


def get_call_name(node):
    return (
        getattr(node.func, "attr", getattr(node.func, "id", ""))
        if isinstance(node, ast.Call)
        else ""
    )


class Mutator:
    """Each `plant_` method returns the source that replaces a node, if it applies."""

    def __init__(self, function):
        self.tree = ast.parse(function.script())
        self.buffers = {}  # shape and dtype, by name
        for node in ast.walk(self.tree):
            if isinstance(node, ast.arg):
                self.declare_buffer(node.arg, node.annotation)
            elif isinstance(node, ast.Assign) and "alloc_buffer" in get_call_name(node.value):
                self.declare_buffer(node.targets[0].id, node.value)

    def declare_buffer(self, name, call):
        shape = [int(text) for text in re.findall(r"\b\d+\b", ast.unparse(call.args[0]))]
        self.buffers[name] = shape, call.args[1].value if len(call.args) > 1 else "float32"

    def iterate_sites(self):
        """Yields (node, role), where the role says what part of a block the node is."""
        for node in ast.walk(self.tree):
            if isinstance(node, ast.With) and get_call_name(node.items[0].context_expr) == "init":
                yield node, "init"
            if isinstance(node, ast.For) and isinstance(block := node.body[0], ast.With):
                yield from self.iterate_block_sites(node, block)

    def iterate_block_sites(self, loop, block):
        binding = block.body[0].value
        kinds = binding.args[0].value if get_call_name(binding) == "remap" else "S"
        if len(kinds) == len(loop.iter.args):
            for kind, extent in zip(kinds, loop.iter.args, strict=True):
                yield extent, "reduction extent" if kind == "R" else "spatial extent"
        for statement in block.body:
            is_store = isinstance(statement, ast.Assign) and isinstance(
                statement.targets[0], ast.Subscript
            )
            if is_store:
                yield statement, "store"
            if is_store or isinstance(statement, ast.AnnAssign):
                own = ast.unparse(statement.targets[0]) if is_store else ""
                for node in ast.walk(statement.value):
                    if not isinstance(node, ast.Subscript):
                        yield node, "operation"
                    elif ast.unparse(node) != own:
                        yield node, "load"

    def plant_missing_term(self, node, role):
        return role == "reduction extent" and f"{ast.unparse(node)} - 1"

    def plant_half_reduction(self, node, role):
        return role == "reduction extent" and f"{ast.unparse(node)} // 2"

    def plant_unwritten_edge(self, node, role):
        return role == "spatial extent" and ast.unparse(node) != "1" and f"{ast.unparse(node)} - 1"

    def plant_missing_initialisation(self, _, role):
        return role == "init" and "pass"

    def plant_omitted_function(self, node, _):
        names = ["max", "min", "sigmoid", "erf", "tanh", "exp", "sqrt", "rsqrt", "log"]
        return get_call_name(node) in names and ast.unparse(node.args[0])

    def plant_wrong_operator(self, node, _):
        if get_call_name(node) in ("max", "min"):
            return ("T.min" if node.func.attr == "max" else "T.max") + ast.unparse(node)[5:]
        symbols = {ast.Add: "-", ast.Sub: "+", ast.Mult: "+", ast.Div: "*", ast.RShift: "<<"}
        if isinstance(node, ast.BinOp) and type(node.op) in symbols and self.has_load(node):
            return (
                f"({ast.unparse(node.left)}) {symbols[type(node.op)]} ({ast.unparse(node.right)})"
            )
        return None

    def plant_omitted_operand(self, node, _):
        return isinstance(node, ast.BinOp) and self.has_load(node.left) and ast.unparse(node.left)

    def plant_wrong_constant(self, node, _):
        if (
            "float" in get_call_name(node)
            and 1e-4 < abs(value := ast.literal_eval(node.args[0])) < 1e4
        ):
            return f"T.{node.func.attr}({value * 1.19})"
        return None

    def plant_wrong_boundary(self, node, _):
        if isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.LtE):
            return ast.unparse(node).replace("<=", "<", 1)
        return None

    def plant_scaled_result(self, node, role):
        if role != "store" or ast.unparse(node.targets[0]) in ast.unparse(node.value):
            return None
        dtype = self.get_buffer(target := node.targets[0])[1]
        value = f'T.Cast("float32", {ast.unparse(node.value)}) * T.float32(1.19)'
        return "float" in dtype and f'{ast.unparse(target)} = T.Cast("{dtype}", {value})'

    def plant_one_wrong_element(self, node, role):
        if role != "store" or ast.unparse(node.targets[0]) in ast.unparse(node.value):
            return None
        shape, dtype = self.get_buffer(target := node.targets[0])
        pairs = zip(self.get_indices(target), shape, strict=True)
        is_chosen = " and ".join(f"{index} == {extent // 2}" for index, extent in pairs)
        value = f'T.Select({is_chosen}, T.Cast("{dtype}", 1), {ast.unparse(node.value)})'
        return f"{ast.unparse(target)} = {value}"

    def plant_shifted_index(self, node, role):
        if role == "load" and (extent := self.get_buffer(node)[0][-1]) > 1:
            *outer, last = self.get_indices(node)
            return f"{node.value.id}[{', '.join([*outer, f'({last} + 1) % {extent}'])}]"
        return None

    def plant_swapped_indices(self, node, role):
        if role == "load" and len(shape := self.get_buffer(node)[0]) > 1:
            *outer, row, column = self.get_indices(node)
            swapped = [f"({column}) % {shape[-2]}", f"({row}) % {shape[-1]}"]
            return f"{node.value.id}[{', '.join(outer + swapped)}]"
        return None

    def plant_lost_sign(self, node, role):
        dtype = self.get_buffer(node)[1] if role == "load" else "bool"
        return (
            dtype.startswith(("int", "float", "bfloat"))
            and "float8" not in dtype
            and f"T.abs({ast.unparse(node)})"
        )

    def plant_wrong_extension(self, node, _):
        if get_call_name(node) == "Cast" and isinstance(node.args[1], ast.Subscript):
            dtype = self.get_buffer(node.args[1])[1]
            other = dtype.removeprefix("u") if dtype.startswith("u") else f"u{dtype}"
            value = f'T.Cast("{other}", {ast.unparse(node.args[1])})'
            return "int" in dtype and f'T.Cast("{node.args[0].value}", {value})'
        return None

    def plant_lost_precision(self, node, role):
        narrower = {"float64": "float32", "float32": "float16", "int64": "int16", "int32": "int8"}
        if role == "load" and (dtype := self.get_buffer(node)[1]) in narrower:
            return f'T.Cast("{dtype}", T.Cast("{narrower[dtype]}", {ast.unparse(node)}))'
        return None

    def get_buffer(self, access):
        return self.buffers[access.value.id]

    def get_indices(self, access):
        return [ast.unparse(index) for index in getattr(access.slice, "elts", [access.slice])]

    def has_load(self, node):
        return any(isinstance(each, ast.Subscript) for each in ast.walk(node))

    def plant_fault(self, kind, rng):
        """Returns a module with one fault of `kind` at a random site, or None if it has no site."""
        plant = getattr(self, f"plant_{kind}")
        sites = [(node, text) for node, role in self.iterate_sites() if (text := plant(node, role))]
        if not sites:
            return None
        node, text = rng.choice(sites)
        replacement = (
            ast.parse(text).body[0] if isinstance(node, ast.stmt) else parse_expression(text)
        )
        return parse_module(ast.unparse(copy.deepcopy(self.tree, {id(node): replacement})))


FAULT_KINDS = [
    name[6:] for name in vars(Mutator) if name.startswith("plant_") and name != "plant_fault"
]


def create_mutant(module, kind, seed):
    return Mutator(module["main"]).plant_fault(kind, random.Random(seed))


def run_on_normal_data(built, module, seed):
    """Returns the output for data that owes nothing to the checker's."""
    rng, tensors = np.random.default_rng(seed), []
    for buffer in module["main"].params:
        shape, dtype = [int(extent) for extent in buffer.shape], str(buffer.dtype)
        if "float" in dtype:
            values = rng.normal(0, [1, 0.25, 2][seed % 3], shape)
            values = abs(values) if seed >= 3 else values
        elif dtype == "int64" and len(shape) == 1 and len(module["main"].params[0].shape) == 2:
            values = rng.integers(
                0, int(module["main"].params[0].shape[0]), shape
            )  # may be indices
        else:
            values = rng.integers(1, 2 if dtype == "bool" else 300, shape) * rng.choice(
                [-1, 1], shape
            )
            values = values > 0 if dtype == "bool" else values
        tensors.append(tvm.runtime.tensor(values.astype(get_numpy_dtype(dtype))))
    built["main"](*tensors)
    return tensors[-1].numpy().astype(np.float64)


def changes_result(original, mutant, module, tolerance=None):
    """Whether the outputs differ by `tolerance`, or by a few roundings, of the largest one."""
    dtype = str(module["main"].params[-1].dtype)
    unit = get_float_format(dtype).unit if "float" in dtype else 0
    tolerance = tolerance or (2 if unit > 1e-6 else 32) * unit
    for seed in range(4):
        expected, actual = (run_on_normal_data(each, module, seed) for each in (original, mutant))
        is_finite = np.isfinite(expected)
        limit = tolerance * abs(expected[is_finite]).max(initial=0)
        if not np.all(abs(actual[is_finite] - expected[is_finite]) <= limit):
            return True
    return False


def widen_module(module):
    source = re.sub(r"alloc_buffer\((\([^)]*\))\)", r'alloc_buffer(\1, "float32")', module.script())
    return parse_module(re.sub(r"b?float(16|32)", "float64", source))


def is_algebraically_equal(module, mutant):
    """Whether only rounding tells them apart, as for a softmax that subtracts another offset."""
    widened = [widen_module(module), widen_module(mutant)]
    return not changes_result(*map(build_function, widened), widened[0], tolerance=1e-10)


def build_function(module):
    return tvm.tirx.build(module, TARGET)
