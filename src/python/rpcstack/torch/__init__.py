"""PyTorch modules whose parameters are in the variable service. See rpcstack-torch(7)."""

from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from ._embedding import Embedding
from ._optimizer import restore_gradients, send_gradients
from ._service import get_service

register_optimizer_step_pre_hook(send_gradients)
register_optimizer_step_post_hook(restore_gradients)

__all__ = ["Embedding", "get_service"]
