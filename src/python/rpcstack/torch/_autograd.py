"""Connects a table to autograd: its parameter, its lookups and its gradient."""

import atexit
from typing import Any

import torch

from .._program import Error
from ._table import Table


def _add_gradients(total: Any, addend: Any) -> Any:
    return addend if total is None else total + addend


def _find_changed_rows(values: Any, original: Any) -> Any:
    is_same = torch.isclose(values.to(original), original, rtol=0, atol=0, equal_nan=True)
    return (~is_same).any(1).nonzero().flatten()


def _has_other_aliases(tensor: Any) -> bool:
    storage = tensor.untyped_storage()
    return bool(torch._C._storage_Use_Count(storage._cdata) > 2)  # `tensor` and `storage`


class Handle(torch.nn.Parameter):
    """An empty parameter that represents a table, and has its module's dtype and device.

    Its Python attribute `grad` is the table's sparse gradient, so zero_grad() and GradScaler work.
    DistributedDataParallel reads the C++ gradient, which is empty, so it transfers nothing.
    """

    table: Table
    grad: Any = None
    sent_gradient: Any = None  # `grad`, while it is hidden from an optimizer's step
    _partial_gradient: Any = None  # of the backward pass that is running
    _pass_gradient: Any = None  # of the last pass; torch.autograd.grad() does not accumulate it
    _weight: Any = None  # the copy of the table that get_weight() has returned
    _original_weight: Any = None  # its values and its requires_grad, to detect changes
    _has_been_used = _stores_at_exit = False

    def attach_table(self, table: Table) -> None:
        self.table = table
        self._stale_copies: list[tuple[Any, Any]] = []  # earlier copies in use, with their values
        self.register_hook(self._end_pass)
        self.register_post_accumulate_grad_hook(Handle._accumulate_pass)

    def add_gradient(self, ids: Any, rows: Any) -> None:
        gradient = torch.sparse_coo_tensor(
            ids[None], rows.to("cpu", self.table.dtype), self.table.shape, check_invariants=False
        )
        self._partial_gradient = _add_gradients(self._partial_gradient, gradient)

    def _end_pass(self, _: Any) -> None:
        self._pass_gradient, self._partial_gradient = self._partial_gradient, None

    def _accumulate_pass(self) -> None:
        if self._pass_gradient is not None:
            self.grad, self._pass_gradient = _add_gradients(self.grad, self._pass_gradient), None

    def look_up(self, ids: Any) -> Any:
        self.synchronize()
        self._has_been_used = True
        if torch._C._current_graph_task_id() < 0:  # not a checkpoint's recomputation
            self._partial_gradient = None  # left by a backward pass that raised
        return _Lookup.apply(self, ids, self.table.padding_index)

    def get_weight(self) -> Any:
        """Returns a differentiable copy of the table. synchronize() stores changes to it."""
        if self._weight is None:
            self.table.declare(self.dtype)
            if not self._stores_at_exit:  # it runs before the service's earlier handler
                atexit.register(self._store_weight_changes)
                self._stores_at_exit = True
            with torch.inference_mode(False), torch.enable_grad():
                weight = _Lookup.apply(self, torch.arange(self.table.shape[0], device="cpu"), None)
                if weight.requires_grad:
                    update_count = self.table.update_count
                    weight.register_hook(lambda _: self._check_update_count(update_count))
                self._weight = weight
                self._original_weight = weight.detach().clone().requires_grad_(weight.requires_grad)
        return self._weight

    def _check_update_count(self, expected_count: int) -> None:
        if self.table.update_count != expected_count:
            raise Error(
                f"this `weight` is a copy of table {self.table.name!r} from before an optimizer "
                "step; read the attribute again in each forward pass"
            )

    def synchronize(self) -> None:
        self.table.declare(self.dtype)
        self._store_weight_changes()

    def _check_stale_copies(self) -> None:
        """A change to an earlier copy was computed from rows that may have been updated since."""
        copies, self._stale_copies = self._stale_copies, []
        if any(len(_find_changed_rows(*each)) for each in copies):
            raise Error(
                f"an earlier copy of table {self.table.name!r} was changed, and the change cannot "
                "be stored; read the attribute `weight` again after each forward pass or step"
            )
        self._stale_copies = [each for each in copies if _has_other_aliases(each[0])]

    def _store_weight_changes(self) -> None:
        self._check_stale_copies()
        weight, original, self._weight = self._weight, self._original_weight, None
        self._original_weight = None
        if weight is None:
            return
        if weight.requires_grad != original.requires_grad:
            raise Error("`weight` is a copy of the table; call requires_grad_() on the Embedding")
        if weight.shape != original.shape:
            raise Error(f"`weight` must keep the shape {self.table.shape}, not {weight.shape}")
        ids = _find_changed_rows(weight, original)
        if len(ids):
            self._check_race_free()
            self.table.write_rows(ids, weight.detach()[ids])
        self._stale_copies.append((weight.detach(), weight.detach().clone()))

    def _check_race_free(self) -> None:
        """A rank that reads another's change would apply its own a second time."""
        is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        if self.table.service.ranks > 1 and (self._has_been_used or not is_distributed):
            raise Error(
                f"several ranks share table {self.table.name!r}, so `weight` can be changed only "
                "before DistributedDataParallel wraps the model; use load_state_dict()"
            )


class _Lookup(torch.autograd.Function):
    """Reads the rows of `ids`. The row `padding_index` gets no gradient."""

    @staticmethod
    def forward(context: Any, handle: Handle, ids: Any, padding_index: int | None) -> Any:
        context.handle, context.padding_index = handle, padding_index
        context.ids = ids.flatten().to(torch.int64, copy=True)
        return handle.table.read_rows(ids).to(handle.device, handle.dtype)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, gradient: Any) -> tuple[Any, None, None]:
        ids = context.ids
        is_trained = ids != (-1 if context.padding_index is None else context.padding_index)
        # Masking copies the rows, which autograd may share with other gradients.
        rows = gradient.reshape(len(ids), gradient.shape[-1])[is_trained]
        context.handle.add_gradient(ids[is_trained], rows)
        return gradient.new_empty(0), None, None
