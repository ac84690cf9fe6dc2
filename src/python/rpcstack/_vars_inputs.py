"""Converts PyTorch tensors and 16-bit floats to the arrays that the variable service takes."""

import sys
from typing import Any

import numpy as np

from ._program import Error
from ._vars_results import Array


def _is_tensor(values: object) -> bool:
    """Does not import PyTorch: if nothing else has, `values` is not one of its tensors."""
    return isinstance(values, getattr(sys.modules.get("torch"), "Tensor", ()))


def _get_dtype_name(values: object) -> str:
    """Returns "" unless the type has 16 bits, since NumPy takes microseconds to format a name."""
    dtype: Any = getattr(values, "dtype", None)
    return str(dtype).removeprefix("torch.") if getattr(dtype, "itemsize", 2) == 2 else ""


def is_narrow_float(values: object) -> bool:
    return _get_dtype_name(values) in ("float16", "bfloat16")


def is_sparse_tensor(values: Any) -> bool:
    return _is_tensor(values) and str(values.layout).startswith("torch.sparse")


def convert_values(values: Any, dtype: "np.dtype[Any] | None" = None) -> Array:
    """Returns a contiguous array. bfloat16 becomes float32, unless `dtype` is a wider float."""
    is_bfloat16 = _get_dtype_name(values) == "bfloat16"
    if _is_tensor(values):
        values = (values.float() if is_bfloat16 else values).to_dense().numpy(force=True)
    if dtype not in (np.float32, np.float64):
        dtype = np.dtype(np.float32) if is_bfloat16 else None
    return np.asarray(values, dtype, order="C")


def split_sparse_tensor(matrix: Any, dtype: "np.dtype[Any]") -> tuple[Any, Any]:
    """Returns the rows that a sparse matrix specifies, and their indices."""
    if matrix.ndim != 2:
        raise Error(f"a sparse tensor for a table must be a matrix, not {tuple(matrix.shape)}")
    if is_narrow_float(matrix):  # repeated indices must not be summed in 16 bits
        matrix = matrix.double() if dtype == np.float64 else matrix.float()
    matrix = matrix.detach().to_sparse_coo().coalesce()
    if matrix.sparse_dim() == 1:
        return matrix.values(), matrix.indices()[0]
    row_indices, column_indices = matrix.indices()
    ids, positions = row_indices.unique(return_inverse=True)
    rows = matrix.values().new_zeros((len(ids), matrix.shape[1]))
    rows[positions, column_indices] = matrix.values()
    return rows, ids
