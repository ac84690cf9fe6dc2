"""Loads or generates the inputs on which a model is checked."""

import os
import zipfile
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._program import Error

Array = NDArray[Any]


class InputType(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    index_limit: int | None = None  # the extent of the table that it indexes


def load_arrays(inputs: str | os.PathLike[str] | Mapping[str, Any]) -> dict[str, Array]:
    if isinstance(inputs, Mapping):
        return {name: np.asarray(value) for name, value in inputs.items()}
    try:
        with open(inputs, "rb") as file, np.lib.npyio.NpzFile(file) as archive:
            return {name: np.asarray(archive[name]) for name in archive}
    except OSError as error:
        raise Error(f"cannot read {os.fspath(inputs)}: {error.strerror or error}") from error
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise Error(f"{os.fspath(inputs)} is not an .npz file of numbers: {error}") from error


def match_arrays(names: list[str], arrays: Mapping[str, Array]) -> dict[str, Array]:
    """Returns an array for each name, also from numpy.savez() without keywords."""
    positional_names = [f"arr_{index}" for index in range(len(names))]
    keys = positional_names if sorted(arrays) == sorted(positional_names) else names
    if missing := [each for each in keys if each not in arrays]:
        raise Error(f"the inputs have no array for {missing}; they have {list(arrays)}")
    return {name: arrays[key] for name, key in zip(names, keys, strict=True)}


def _generate_input(input_type: InputType, rng: np.random.Generator) -> Array:
    shape, dtype, index_limit = input_type
    if dtype.kind not in "iub":
        return np.asarray(rng.standard_normal(shape), dtype)
    if index_limit or (dtype.kind != "b" and dtype.itemsize == 1):
        return np.asarray(rng.integers(index_limit or np.iinfo(dtype).max + 1, size=shape), dtype)
    # Probably a mask or a count. The last quarter of each row is masked, as padding would be.
    length = shape[-1] if shape else 1
    row = np.arange(length) < length - length // 4
    return np.asarray(np.resize(row, shape), dtype)


def _convert_input(name: str, input_type: InputType, array: Array) -> Array:
    if array.shape != input_type.shape:
        raise Error(f"input {name!r} has the shape {array.shape}, expected {input_type.shape}")
    if array.dtype.kind in "iubf":
        with np.errstate(all="ignore"):
            converted = np.asarray(array, input_type.dtype, order="C")
        if input_type.dtype.kind not in "iub" or np.array_equal(converted, array):
            return converted
    raise Error(f"input {name!r} has {array.dtype} values that are not {input_type.dtype} values")


def create_inputs(
    types: Mapping[str, InputType], arrays: Mapping[str, Array] | None
) -> dict[str, Array]:
    if arrays is None:
        rng = np.random.default_rng(0)
        return {name: _generate_input(each, rng) for name, each in types.items()}
    matched = match_arrays(list(types), arrays)
    return {name: _convert_input(name, each, matched[name]) for name, each in types.items()}
