"""The arrays that get() and prefetch() return before their contents have arrived."""

import functools
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
_FIELD_NAME = "not filled until wait()"


@functools.cache
def _get_opaque_dtype(item_size: int) -> "np.dtype[Any]":
    return np.dtype([(_FIELD_NAME, f"V{item_size}")])


class PendingResult:
    """`array` has an opaque dtype until publish(), so that computing with it early raises.

    The library writes to `destination`, which is the same memory in the real dtype.
    """

    def __init__(self, shape: tuple[int, ...], dtype: "np.dtype[Any]") -> None:
        self._contents = bytes(math.prod(shape) * dtype.itemsize)
        self.destination: Array = np.ndarray(shape, dtype, self._contents)
        self.array: Array = np.ndarray(shape, _get_opaque_dtype(dtype.itemsize), self._contents)

    def publish(self) -> None:
        """Initializes `array` as unpickling does, which adopts the bytes without a copy."""
        state = (1, self.destination.shape, self.destination.dtype, False, self._contents)
        self.array.__setstate__(state)  # type: ignore[arg-type]
