"""The module that replaces torch.nn.Embedding."""

import itertools
from typing import Any, NoReturn

import torch

from .._program import Error
from ..vars import Vars
from ._autograd import Handle
from ._table import Table

_default_names = (f"embedding{index}" for index in itertools.count())


class Embedding(torch.nn.Embedding):
    """A torch.nn.Embedding whose rows are a table of the variable service.

    The optimizer that holds parameters() decides how the service updates the table. `name` is the
    table's, by default embedding0, embedding1 and so on. Initial values are uniform, have the
    standard deviation `std`, and depend only on `name` and `seed`.
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        _weight: Any = None,
        _freeze: bool = False,
        device: Any = None,
        dtype: Any = None,
        *,
        name: str | None = None,
        std: float = 1.0,
        seed: int = 0,
        service: Vars | None = None,
    ) -> None:
        torch.nn.Module.__init__(self)  # the base class would allocate every row
        if max_norm is not None or scale_grad_by_freq:
            option = "scale_grad_by_freq" if scale_grad_by_freq else "max_norm"
            raise Error(f"rpcstack.torch.Embedding does not support {option}")
        shape = int(num_embeddings), int(embedding_dim)
        if shape[0] < 0 or shape[1] < 1 or shape[0] * shape[1] >= 2**63:
            raise ValueError(f"num_embeddings and embedding_dim are out of range: {shape}")
        if padding_idx is not None:
            if not -shape[0] <= padding_idx < shape[0]:
                raise ValueError(f"padding_idx {padding_idx} is outside {shape[0]} embeddings")
            padding_idx %= shape[0]
        if _weight is not None:
            device, dtype = _weight.device, _weight.dtype
        self.num_embeddings, self.embedding_dim = shape
        self.padding_idx, self.max_norm, self.norm_type = padding_idx, None, norm_type
        # If `sparse` were true, DistributedDataParallel would expect a sparse C++ gradient.
        self.scale_grad_by_freq = self.sparse = False
        self.name = next(_default_names) if name is None else name
        self.handle = Handle(torch.empty(0, device=device, dtype=dtype))
        self.handle.attach_table(Table(self.name, shape, padding_idx, std, seed, service))
        self.handle.requires_grad_(not _freeze)
        if _weight is not None:
            self._load_weight(_weight)

    @classmethod
    def from_pretrained(
        cls, embeddings: Any, freeze: bool = True, *arguments: Any, **keywords: Any
    ) -> "Embedding":
        """Replaces the table's rows. The other arguments are the constructor's."""
        if embeddings.ndim != 2:
            raise ValueError(f"embeddings must be a matrix, not {tuple(embeddings.shape)}")
        keywords |= {"_weight": embeddings, "_freeze": freeze}
        return cls(*embeddings.shape, *arguments, **keywords)

    @torch.compiler.disable
    def forward(self, input: Any) -> Any:
        if input.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"indices must be torch.int32 or torch.int64, not {input.dtype}")
        ids = input.cpu()
        for index in map(int, ids.aminmax() if ids.numel() else ()):
            if not 0 <= index < self.num_embeddings:
                raise IndexError(f"index {index} is outside {self.num_embeddings} embeddings")
        return self.handle.look_up(ids)

    @property
    @torch.compiler.disable
    def weight(self) -> Any:
        """A copy of every row. Changes to it are stored at the module's next use."""
        return self.handle.get_weight()

    def _load_weight(self, weight: Any) -> None:
        if weight.shape != self.handle.table.shape:
            raise ValueError(
                f"weight has the shape {tuple(weight.shape)}, not {self.handle.table.shape}"
            )
        self.handle.synchronize()
        self.handle.table.write_rows(torch.arange(self.num_embeddings), weight)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, *_: object) -> None:
        """A 16-bit module saves its float32 rows, so that resuming loses no precision."""
        self.handle.synchronize()
        rows = self.handle.table.read_rows(torch.arange(self.num_embeddings, device="cpu"))
        destination[prefix + "weight"] = rows

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        _metadata: object,
        _strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_messages: list[str],
    ) -> None:
        key = prefix + "weight"
        unexpected_keys += [each for each in state_dict if each.startswith(prefix) and each != key]
        if key not in state_dict:
            missing_keys.append(key)
            return
        try:
            self._load_weight(state_dict[key])
        except ValueError as error:
            error_messages.append(f"size mismatch for {key}: {error}")

    def __setattr__(self, name: str, value: object) -> None:
        if name == "weight":
            raise Error("`weight` cannot be replaced or tied; use load_state_dict() to set it")
        super().__setattr__(name, value)

    def __getstate__(self) -> NoReturn:
        raise Error(
            f"an Embedding cannot be copied or pickled, since table {self.name!r} would be shared; "
            "use state_dict()"
        )

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, name={self.name!r}"
