"""Compares rpcstack.torch.Embedding with torch.nn.Embedding. test_embedding.py runs this."""

import copy
import pickle
import subprocess
import sys

import pytest
import torch
from rpcstack import Error
from rpcstack._program import Process
from rpcstack.torch import Embedding, get_service
from rpcstack.vars import Vars
from torch import nn, optim
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

ROW_COUNT, WIDTH = 30, 5
OPTIMIZERS = {
    "sgd": lambda parameters: optim.SGD(parameters, lr=0.1),
    "adagrad": lambda parameters: optim.Adagrad(parameters, lr=0.1, eps=1e-3),
    "adam": lambda parameters: optim.SparseAdam(parameters, lr=0.1, betas=(0.8, 0.9), eps=1e-30),
}
IDS = torch.tensor([[1, 2, 2], [7, 1, 29]])
torch.sparse.check_sparse_tensor_invariants.enable()


@pytest.fixture(autouse=True)
def seed_generator():
    torch.manual_seed(0)


def compare_with_local(train, dtype=torch.float64, sparse=True, **options):
    """`train` must return the same, and leave the same rows, with either kind of module."""
    weight, results = torch.randn(ROW_COUNT, WIDTH, dtype=dtype), []
    for kind in [Embedding, nn.Embedding]:
        module = kind.from_pretrained(weight.clone(), freeze=False, sparse=sparse, **options)
        torch.manual_seed(1)
        results.append((train(module) or [], module.state_dict()))
    assert_close(*results)


def step_once(module, optimizer):
    optimizer.zero_grad()
    module(IDS).sin().sum().backward()
    optimizer.step()


@pytest.mark.parametrize("padding_index", [None, 0, -1])
@pytest.mark.parametrize("optimizer_name", OPTIMIZERS)
def test_random_training_matches_local(optimizer_name, padding_index):
    # The local module's sparse backward pass fails on a scalar index if it has a padding_idx.
    shapes = [() if padding_index is None else (1,), (0,), (40,), (2, 0), (3, 4), (2, 3, 4)]

    def train(module):
        optimizer = OPTIMIZERS[optimizer_name](module.parameters())
        scheduler, outputs = optim.lr_scheduler.ExponentialLR(optimizer, 0.9), []
        for step in range(20):
            if step % 5 != 4:  # otherwise the last step's gradient is applied again
                (optimizer, module)[step % 2].zero_grad(set_to_none=step % 3 > 0)
            for _ in range(1 + step % 3):
                ids = [torch.randint(ROW_COUNT, shapes[n]) for n in torch.randint(6, [2])]
                outputs += map(module, [ids[0], ids[1].int(), IDS.T])
                sum(output.sin().sum() for output in outputs[-3:]).backward()
            optimizer.step()
            scheduler.step()
        return outputs, module(IDS)

    compare_with_local(train, padding_idx=padding_index)


def test_discarded_gradients_are_not_applied():
    def train(module):
        optimizer = OPTIMIZERS["sgd"](module.parameters())
        module(IDS).sum().backward()
        optimizer.zero_grad()
        optimizer.step()
        failing_input = torch.ones(1, requires_grad=True) * 1
        failing_input.register_hook(lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            (module(IDS).sum() + failing_input * module(IDS).sum()).backward()
        optimizer.zero_grad()
        loss = module(IDS).sin().sum()
        torch.autograd.grad(loss, list(module.parameters()), retain_graph=True)
        loss.backward()
        optimizer.step()

    compare_with_local(train)


def test_closure_and_gradient_scaler_match_local():
    def train(module):
        optimizer, scaler = OPTIMIZERS["sgd"](module.parameters()), torch.amp.GradScaler("cpu")

        def compute_loss():
            optimizer.zero_grad()
            (loss := module(IDS).sin().sum()).backward()
            return loss

        losses = [optimizer.step(compute_loss), optimizer.step(closure=compute_loss)]
        for factor in [1, torch.inf, 2]:
            optimizer.zero_grad()
            scaler.scale(module(IDS).sin().sum() * factor).backward()
            scaler.step(optimizer)
            scaler.update()
        return losses

    compare_with_local(train, torch.float32)


def test_gradient_clipping_matches_local_dense_gradient():
    def train(module):
        module(IDS).sin().sum().backward()
        norm = nn.utils.clip_grad_norm_(module.parameters(), 0.5)
        OPTIMIZERS["sgd"](module.parameters()).step()
        return [norm]

    compare_with_local(train, sparse=False)


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # from the compiler
def test_checkpointed_and_compiled_models_match_local():
    def train(module):
        optimizer = OPTIMIZERS["sgd"](module.parameters())

        def compute_loss(ids):
            return (module(ids).sin() * module(ids + 0)).sum()

        checkpoint(compute_loss, IDS, use_reentrant=False).backward()
        torch.compile(compute_loss, backend="eager")(IDS).backward()
        optimizer.step()

    compare_with_local(train)


def test_inference_and_frozen_module_change_nothing():
    def train(module):
        with torch.inference_mode():
            outputs = [module(IDS).clone()]
        with torch.no_grad():
            outputs.append(module(IDS))
        optimizer = OPTIMIZERS["sgd"](module.parameters())
        step_once(module.eval(), optimizer)
        module.zero_grad()
        outputs.append(module.requires_grad_(False)(IDS))
        assert not any(output.requires_grad for output in outputs)
        optim.AdamW(module.parameters()).step()
        return outputs

    compare_with_local(train)
    assert not Embedding.from_pretrained(torch.ones(ROW_COUNT, 2))(IDS).requires_grad


def test_weight_is_readable_writable_and_differentiable():
    def train(module):
        optimizer = OPTIMIZERS["sgd"](module.parameters())
        nn.init.normal_(module.weight, std=0.5)
        for _ in range(3):
            module.weight.data[3].mul_(2)
            with torch.no_grad():
                module.weight[5] = module.weight[6]
            optimizer.zero_grad()
            nn.functional.linear(module(IDS), module.weight).sin().sum().backward()
            optimizer.step()
        module.weight.data = module.weight.data + 1
        return [module(IDS), module.weight.detach()]

    compare_with_local(train, sparse=False, padding_idx=2)


def test_state_dict_is_interchangeable_with_local():
    local, remote = (nn.Sequential(kind(ROW_COUNT, WIDTH)) for kind in [nn.Embedding, Embedding])
    local.load_state_dict(remote.state_dict())
    assert_close(remote(IDS), local(IDS))
    local[0].reset_parameters()
    remote.load_state_dict(local.state_dict())
    assert_close(remote(IDS), local(IDS))
    for state, expected in [
        ({}, 'Missing key.*"0.weight"'),
        (local.state_dict() | {"0.handle": torch.ones(0)}, 'Unexpected key.*"0.handle"'),
        ({"0.weight": torch.ones(3, WIDTH)}, "size mismatch for 0.weight"),
    ]:
        with pytest.raises(RuntimeError, match=expected):
            remote.load_state_dict(state)


def test_huge_table_stores_only_trained_rows():
    module = Embedding(2**50, 64, padding_idx=0, std=0.1, name="huge")
    ids = torch.arange(1000) * 2**40
    rows = module(ids)
    assert not rows[0].any() and rows[1:].std().item() == pytest.approx(0.1, rel=0.02)
    rows.sum().backward()
    optim.Adagrad(module.parameters(), lr=0.5).step()
    assert_close(module(ids)[1:], rows[1:] - 0.5)
    assert get_service().variables()["huge"].rows == 1000


def test_bfloat16_module_accumulates_small_updates():
    module = Embedding.from_pretrained(torch.ones(2, 2), freeze=False).to(torch.bfloat16)
    optimizer = optim.SGD(module.parameters(), lr=2**-12)
    for _ in range(64):
        optimizer.zero_grad()
        module(torch.tensor(0)).sum().backward()
        optimizer.step()
    assert_close(module(torch.tensor(0)), torch.full([2], 1 - 2**-6, dtype=torch.bfloat16))


def test_later_job_resumes_rows_and_optimizer_state(tmp_path):
    local = nn.Embedding(ROW_COUNT, WIDTH, padding_idx=1, sparse=True)
    local_optimizer = OPTIMIZERS["adam"](local.parameters())
    for shard_count in [2, 3]:
        with (
            Process("vars", port=0, shards=shard_count, checkpoint_dir=tmp_path) as stack,
            Vars(endpoints := stack._variables["RPCSTACK_VARS"]) as service,
            Vars(endpoints, observer=True) as observer,
        ):
            module = Embedding(ROW_COUNT, WIDTH, padding_idx=1, name="items", service=service)
            if service.step == 0:
                module.load_state_dict(local.state_dict())
            step_once(module, OPTIMIZERS["adam"](module.parameters()))
            step_once(local, local_optimizer)
            reader = Embedding(ROW_COUNT, WIDTH, name="items", service=observer)
            assert_close(reader.state_dict(), local.state_dict())


def test_weight_changed_before_exit_is_stored(monkeypatch):
    script = "import rpcstack.torch; rpcstack.torch.Embedding(2, 1).weight.data.fill_(7)"
    with Process("vars", port=0, checkpoint_dir="none") as stack:
        monkeypatch.setenv("RPCSTACK_VARS", stack._variables["RPCSTACK_VARS"])
        subprocess.run([sys.executable, "-c", script], check=True)
        with Vars(observer=True) as observer:
            assert observer.export("embedding0")[1].tolist() == [[7], [7]]


def use_stale_weight(module):
    weight = module.weight
    step_once(module, OPTIMIZERS["sgd"](module.parameters()))
    weight.sum().backward()


def change_stale_weight(module):
    rows = module.weight.data
    for _ in range(3):
        module(IDS)
    rows[0] += 1
    del rows
    module(IDS)


def test_unreferenced_weight_copies_are_released():
    module = Embedding(ROW_COUNT, WIDTH)
    for _ in range(5):
        assert module.weight.shape == (ROW_COUNT, WIDTH)
        module(IDS)
    module(IDS)
    assert module.handle._stale_copies == []


def change_optimizer(module):
    for name in ["sgd", "adagrad"]:
        step_once(module, OPTIMIZERS[name](module.parameters()))


def unfreeze_weight(module):
    module.requires_grad_(False).weight.requires_grad = True
    module(IDS)


@pytest.mark.parametrize(
    ("action", "expected"),
    [
        (lambda _: Embedding(3, 2, max_norm=1), "max_norm"),
        (lambda _: Embedding(3, 2, scale_grad_by_freq=True), "scale_grad_by_freq"),
        (lambda _: Embedding(3, 2, padding_idx=3), "padding_idx 3"),
        (lambda _: Embedding(2**62, 2), "out of range"),
        (lambda _: Embedding(30, 2, std=-1)(IDS), "must not be negative"),
        (lambda module: Embedding(30, 2, name=module.name)(IDS), "not a table of width 2"),
        (lambda module: module(torch.tensor([ROW_COUNT])), "index 30 is outside"),
        (lambda module: module(torch.tensor([-1])), "index -1 is outside"),
        (lambda module: module(torch.ones(1)), "not torch.float32"),
        (lambda module: module.double()(IDS), "pass dtype=torch.float64"),
        (lambda module: optim.Adam(module.parameters()).step(), "Adam cannot.*SparseAdam"),
        (lambda module: optim.SGD(module.parameters(), momentum=0.9).step(), "momentum=0.9"),
        (lambda module: optim.Adagrad(module.parameters(), weight_decay=1).step(), "weight_decay"),
        (lambda module: setattr(module, "weight", nn.Linear(2, 2).weight), "replaced or tied"),
        (lambda module: setattr(nn.Linear(2, 2), "weight", module.weight), "cannot assign"),
        (copy.deepcopy, "cannot be copied"),
        (pickle.dumps, "cannot be copied"),
        (use_stale_weight, "from before an optimizer step"),
        (change_stale_weight, "an earlier copy of table"),
        (change_optimizer, "already declared.*rule sgd"),
        (unfreeze_weight, "call requires_grad_"),
    ],
)
def test_unsupported_use_error_names_cause(action, expected):
    module = Embedding.from_pretrained(torch.ones(ROW_COUNT, WIDTH), freeze=False)
    with pytest.raises((Error, IndexError, TypeError, ValueError), match=expected):
        action(module)
