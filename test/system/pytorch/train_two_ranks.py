"""One rank of a torchrun job: trains with local and with remote tables, and compares them."""

import contextlib

import pytest
import rpcstack.torch
import torch
from torch import distributed, nn, optim
from torch.nn.parallel import DistributedDataParallel


class Model(nn.Module):
    def __init__(self, embedding_class):
        super().__init__()
        self.users = embedding_class(50, 4, sparse=True, dtype=torch.float64)
        self.items = embedding_class(20, 4, padding_idx=0, sparse=True).double()
        torch.manual_seed(0)
        for table in [self.users, self.items]:
            nn.init.normal_(table.weight, std=0.5)
        self.head = nn.Linear(4, 1).double()

    def forward(self, users, items):
        return self.head(self.users(users) * self.items(items).sum(1) + self.items(items[:, 0]))


def train_model(embedding_class, table_optimizer_class, **options):
    model = DistributedDataParallel(Model(embedding_class), **options)
    optimizers = [
        table_optimizer_class(model.module.users.parameters()),
        optim.SGD([*model.module.items.parameters(), *model.module.head.parameters()], lr=0.1),
    ]
    schedulers = [optim.lr_scheduler.StepLR(each, 3, 0.5) for each in optimizers]
    torch.manual_seed(1 + distributed.get_rank())
    losses = []
    for step in range(10):
        model.zero_grad(set_to_none=step % 2 == 0)
        for context in [model.no_sync, contextlib.nullcontext]:
            with context():
                output = model(torch.randint(50, [16]), torch.randint(20, [16, 3]))
                losses.append((output - 1).square().mean())
                losses[-1].backward()
        for each in [*optimizers, *schedulers]:
            each.step()
    return model, (losses, model.state_dict())


def main():
    distributed.init_process_group("gloo")
    torch.sparse.check_sparse_tensor_invariants.enable()
    for create_optimizer, options in [
        (lambda parameters: optim.SGD(parameters, lr=0.1), {}),
        (lambda parameters: optim.Adagrad(parameters, lr=0.1), {"gradient_as_bucket_view": True}),
        (lambda parameters: optim.SparseAdam(parameters, lr=0.1, eps=1e-30), {}),
    ]:
        _, expected = train_model(nn.Embedding, create_optimizer, **options)
        model, actual = train_model(rpcstack.torch.Embedding, create_optimizer, **options)
        torch.testing.assert_close(actual, expected, rtol=1e-10, atol=1e-10)

    model.module.users.weight.data.mul_(2)
    with pytest.raises(rpcstack.Error, match="several ranks share"):
        model.state_dict()

    # A model that has only a table, in which each rank trains another row.
    table = rpcstack.torch.Embedding.from_pretrained(torch.zeros(2, 1), freeze=False)
    model = DistributedDataParallel(table, find_unused_parameters=True)
    model(torch.tensor(distributed.get_rank())).sum().backward()
    (optimizer := optim.SGD(model.parameters(), lr=1)).step()
    assert table.weight.tolist() == [[-0.5], [-0.5]]
    nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    with pytest.raises(rpcstack.Error, match="clipped or scaled"):
        optimizer.step()
    optimizer.zero_grad(set_to_none=False)
    optimizer.step()
    distributed.destroy_process_group()
    print("matched")


if __name__ == "__main__":
    main()
