"""Makes an optimizer's step update, in the service, the tables among its parameters."""

from typing import Any

import torch

from .._program import Error
from ._autograd import Handle

_UNSUPPORTED_OPTIONS = (
    "momentum",
    "weight_decay",
    "lr_decay",
    "initial_accumulator_value",
    "maximize",
    "differentiable",
)


def _convert_rule(optimizer: Any, group: dict[str, Any], table_name: str) -> dict[str, Any]:
    """The types are compared exactly, because a subclass may compute another update."""
    rule: dict[str, Any]
    if type(optimizer) is torch.optim.SGD:
        rule = {"rule": "sgd"}
    elif type(optimizer) is torch.optim.Adagrad:
        rule = {"rule": "adagrad", "epsilon": group["eps"]}
    elif type(optimizer) is torch.optim.SparseAdam:
        beta1, beta2 = map(float, group["betas"])
        rule = {"rule": "adam", "epsilon": group["eps"], "beta1": beta1, "beta2": beta2}
    else:
        raise Error(
            f"{type(optimizer).__name__} cannot update table {table_name!r}; give the Embedding's "
            "parameters() to a separate SGD, Adagrad or SparseAdam"
        )
    for option in _UNSUPPORTED_OPTIONS:
        if group.get(option):
            raise Error(
                f"{option}={group[option]} is not supported for table {table_name!r}; put the "
                "Embedding's parameters() in a parameter group without it"
            )
    return rule


def _check_gradient_unscaled(handle: Handle) -> None:
    """The ranks' gradients differ until the service sums them, and so would their norms."""
    gradient = handle.grad
    is_scaled = gradient is not None and gradient._version > 0 and gradient._values().numel() > 0
    if is_scaled and handle.table.service.ranks > 1:
        raise Error(
            f"the gradient of table {handle.table.name!r} was clipped or scaled in place, but each "
            "rank has only a part of it; clip only the other parameters, or scale the loss"
        )


def _find_handles(optimizer: Any) -> list[tuple[Handle, dict[str, Any]]]:
    return [
        (parameter, group)
        for group in optimizer.param_groups
        for parameter in group["params"]
        if isinstance(parameter, Handle) and (parameter.requires_grad or parameter.grad is not None)
    ]


def send_gradients(optimizer: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
    """The hook before a step. Returns the step's new arguments."""
    handles = _find_handles(optimizer)
    if not handles:
        return None
    rules = [_convert_rule(optimizer, group, handle.table.name) for handle, group in handles]
    loss = None
    if closure := keywords.get("closure", arguments[1] if len(arguments) > 1 else None):
        with torch.enable_grad():  # it computes the gradients, so it cannot wait for the step
            loss = closure()
    for (handle, group), rule in zip(handles, rules, strict=True):
        _check_gradient_unscaled(handle)
        handle.synchronize()
        handle.table.set_optimizer(rule, float(group["lr"]))
    for handle, _ in handles:
        if handle.grad is not None:
            handle.table.service.send(handle.table.name, handle.grad)
    for service in dict.fromkeys(handle.table.service for handle, _ in handles):
        service.wait()  # a step whose gradient was refused must not end
        service.batch_barrier()
        service.wait()
    for handle, _ in handles:
        handle.table.update_count += 1
        handle.sent_gradient, handle.grad = handle.grad, None
    return (optimizer,), {"closure": lambda: loss}


def restore_gradients(optimizer: Any, *_: object) -> None:
    """The hook after a step. Gradients outlive it, but the optimizer must not see the tables'."""
    for handle, _group in _find_handles(optimizer):
        handle.grad, handle.sent_gradient = handle.sent_gradient, None
