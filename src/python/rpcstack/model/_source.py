"""A model to tune, with the inputs and the reference outputs that its result is checked against."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tvm_ffi

from .._program import Error
from ..tuning._tvm import tvm
from ._inputs import Array, InputType, create_inputs
from ._kernels import list_bindings
from ._layout import get_static_shape

relax = tvm.relax
# Of the largest error, relative to the largest magnitude of an output. A quantized model magnifies
# any difference in rounding, since a value near a threshold moves by a whole step.
_TOLERANCE, _NARROW_FLOAT_TOLERANCE, _QUANTIZED_TOLERANCE = 1e-3, 3e-2, 1e-1


class Source(NamedTuple):
    module: Any
    inputs: dict[str, Array]
    expected_outputs: dict[str, Array]
    reference_name: str
    node_names: dict[str, str]  # by the name of a variable of main
    compute_variables: Callable[[Sequence[str]], dict[str, Array]]  # those that the reference has

    def choose_tolerance(self) -> float:
        values = [binding.value for binding in list_bindings(self.module["main"])]
        operators = {getattr(getattr(each, "op", None), "name", "") for each in values}
        dtypes = {str(each.ty.dtype) for each in values if isinstance(each.ty, relax.TensorType)}
        if "relax.quantize" in operators:
            return _QUANTIZED_TOLERANCE
        return _NARROW_FLOAT_TOLERANCE if dtypes & {"float16", "bfloat16"} else _TOLERANCE


def _run_on_host(module: Any, inputs: Mapping[str, Array]) -> list[Array]:
    module = relax.transform.DecomposeOpsForInference()(module)
    machine = relax.VirtualMachine(relax.build(module, "llvm"), tvm.cpu())
    result = machine["main"](*map(tvm.runtime.tensor, inputs.values()))
    return [each.numpy() for each in ([result] if hasattr(result, "numpy") else result)]


def _compute_variables(
    module: Any, inputs: Mapping[str, Array], names: Sequence[str]
) -> dict[str, Array]:
    main = relax.transform.ToNonDataflow()(module)["main"]
    variables = [each.var for each in list_bindings(main) if each.var.name in names]
    module = module.clone()
    body = relax.SeqExpr(main.body.blocks, relax.Tuple(variables))
    module["main"] = relax.Function(main.params, body, attrs=main.attrs)
    values = _run_on_host(relax.transform.Normalize()(module), inputs)
    return {variable.name: value for variable, value in zip(variables, values, strict=True)}


def create_relax_source(module: Any, arrays: Mapping[str, Array] | None) -> Source:
    """The reference is the module as TVM compiles it for the host, with no schedule or fusion."""
    if "main" not in (each.name_hint for each in module.get_global_vars()):
        raise Error("the Relax module has no function 'main'")
    main, types = module["main"], {}
    for parameter in main.params:
        if (shape := get_static_shape(parameter)) is None:
            raise Error(f"parameter {parameter.name!r} of main is not a tensor with a static shape")
        types[parameter.name] = InputType(shape, np.dtype(str(parameter.ty.dtype)))
    results = getattr(main.ret_ty, "fields", [main.ret_ty])
    if not all(isinstance(each, relax.TensorType) for each in results):
        raise Error(f"main returns {main.ret_ty}, expected a tensor or a tuple of tensors")
    variables = [binding.var for binding in list_bindings(main)]
    renamed = {each: type(each)(f"{each.name}_{i}", each.ty) for i, each in enumerate(variables)}
    module = module.clone()
    module["main"] = tvm_ffi.structural_map(main, (relax.Var, lambda x: renamed.get(x, x)))
    inputs = create_inputs(types, arrays)
    return Source(
        module,
        inputs,
        {f"output{index}": each for index, each in enumerate(_run_on_host(module, inputs))},
        "TVM's untuned build",
        {new.name: old.name for old, new in renamed.items()},
        functools.partial(_compute_variables, module, inputs),
    )
