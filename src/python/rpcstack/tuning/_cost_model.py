"""Adapts a run's cost model to Search."""

import collections
from typing import Any

import numpy as np

from ._tvm import derived_object, is_untrained_model, ms, predict_without_warmup


@derived_object
class LazyCostModel(ms.cost_model.PyCostModel):  # type: ignore[misc]
    """Predicts with `model` from its first sample on, and at random until then.

    With `defers_training`, a task's results reach `model` only if that task asks for a prediction.
    Constructed candidates need none, and training takes longer than building them.
    """

    def __init__(self, model: Any, defers_training: bool) -> None:
        self._model, self._defers_training = model, defers_training
        self._pending: dict[Any, list[tuple[Any, Any]]] = collections.defaultdict(list)

    def is_useful(self) -> bool:
        """Returns whether it can rank the candidates of a task that has no results."""
        return not self._defers_training and not is_untrained_model(self._model)

    def _train(self, context: Any) -> None:
        if samples := self._pending.pop(context, None):
            self._model.update(context, *map(list, zip(*samples, strict=True)))

    def update(self, context: Any, candidates: list[Any], results: list[Any]) -> None:
        if self._model is not None:
            self._pending[context] += zip(candidates, results, strict=True)
            if not self._defers_training:
                self._train(context)

    def predict(self, context: Any, candidates: list[Any]) -> Any:
        self._train(context)
        if is_untrained_model(self._model):  # TVM would draw from NumPy's global generator
            return np.random.default_rng(context.rand_state).random(len(candidates))
        return predict_without_warmup(self._model, context, candidates)
