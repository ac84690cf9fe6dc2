"""One table of the variable service, as PyTorch tensors."""

import dataclasses
import math
from typing import Any

import numpy as np
import torch

from .._program import Error
from ..vars import Vars
from ._service import get_service

# Every rank must declare the same rate, whatever its optimizer's. set_rate() then replaces it.
_DECLARED_RATE = 1.0


@dataclasses.dataclass
class Table:
    """It is declared on first use, and gets its rule at the first optimizer step."""

    name: str
    shape: tuple[int, int]
    padding_index: int | None
    standard_deviation: float
    seed: int
    explicit_service: Vars | None
    dtype: Any = None  # of the rows in the service; None until the table is declared
    update_count: int = 0
    _rule: dict[str, Any] | None = None
    _rate: float | None = None

    @property
    def service(self) -> Vars:
        return self.explicit_service or get_service()

    def _declare_rule(self, dtype: Any, **rule: Any) -> None:
        self.service.declare_table(
            self.name,
            self.shape[1],
            scale=self.standard_deviation * math.sqrt(3),  # of a uniform distribution
            seed=self.seed,
            dtype=np.float64 if dtype == torch.float64 else np.float32,
            **rule,
        )
        self.service.wait()

    def _count_stored_rows(self) -> int:
        variable = self.service.variables().get(self.name)
        if variable and not (variable.is_table and variable.shape == self.shape[1:]):
            raise Error(
                f"variable {self.name!r} exists, and is not a table of width {self.shape[1]}; "
                "give the Embedding another name"
            )
        return variable.rows if variable else 0

    def declare(self, module_dtype: Any) -> None:
        """16-bit modules get float32 rows, so that small updates are not rounded away."""
        dtype = torch.promote_types(module_dtype, torch.float32)
        if self.dtype is not None:
            if dtype.itemsize > self.dtype.itemsize:
                raise Error(f"table {self.name!r} is already {self.dtype}; pass dtype={dtype}")
            return
        is_empty = self._count_stored_rows() == 0
        try:
            if is_empty:
                self._declare_rule(dtype, rule="sgd", rate=0)
        except Error:
            if self.name not in self.service.variables():
                raise
            is_empty = self._count_stored_rows() == 0  # another rank has already set the rule
        self.dtype = dtype
        if is_empty and self.padding_index is not None:
            self.write_rows(torch.tensor([self.padding_index]), torch.zeros(1, self.shape[1]))

    def read_rows(self, ids: Any) -> Any:
        rows = torch.empty((*ids.shape, self.shape[1]), dtype=self.dtype, device="cpu")
        if ids.numel():
            self.service.prefetch(self.name, ids, rows.numpy())
            self.service.wait()
        return rows

    def write_rows(self, ids: Any, rows: Any) -> None:
        self.service.load(self.name, rows.to(self.dtype), ids)
        self.service.wait()

    def set_optimizer(self, rule: dict[str, Any], rate: float) -> None:
        if rule != self._rule:
            self._declare_rule(self.dtype, rate=_DECLARED_RATE, **rule)
            self._rule = rule
        if rate != self._rate:
            self.service.set_rate(self.name, rate)
            self._rate = rate
