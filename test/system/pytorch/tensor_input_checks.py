"""PyTorch tensors as the inputs of rpcstack.vars. test_embedding.py runs this."""

import itertools

import pytest
import torch
from rpcstack import Error
from rpcstack.vars import Vars
from torch.testing import assert_close

pytestmark = pytest.mark.filterwarnings("ignore:Sparse .* tensor support is in beta state")
torch.sparse.check_sparse_tensor_invariants.enable()
GRADIENT = torch.tensor([[0, 0, 0], [1, 0, 0.5], [0, 0, 0], [0, -3, 0]])
names = map(str, itertools.count())


@pytest.fixture(scope="module")
def service():
    with Vars() as service:
        yield service


def read_after_step(service, name, ids=None):
    service.batch_barrier()
    values = service.get(name) if ids is None else service.prefetch(name, ids)
    service.wait()
    return torch.tensor(values)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "convert",
    [
        lambda gradient: gradient.to_sparse(1),
        lambda gradient: gradient.to_sparse().requires_grad_(),
        lambda gradient: gradient.to_sparse_csr(),
    ],
    ids=["rows", "elements", "csr"],
)
def test_sparse_gradient_updates_table_and_dense_variable(service, convert, dtype):
    table, dense = next(names), next(names)
    service.declare_table(table, 3, "sgd", 1)
    service.declare(dense, torch.zeros(4, 3, requires_grad=True), "sgd", 1)
    for name in [table, dense]:
        service.send(name, convert(GRADIENT.to(dtype)))
    assert_close(read_after_step(service, table, torch.arange(4)), -GRADIENT)
    assert_close(read_after_step(service, dense), -GRADIENT)
    assert service.export(table)[0].tolist() == [1, 3]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_bfloat16_rows_are_summed_in_table_dtype(service, dtype):
    service.declare_table(name := next(names), 1, "sgd", 1, dtype=dtype)
    ids, rows = torch.zeros(1001, dtype=torch.int64), torch.ones(1001, 1, dtype=torch.bfloat16)
    service.send(name, rows, ids)
    service.send(name, torch.sparse_coo_tensor(ids[None], rows, (2**40, 1)))
    assert read_after_step(service, name, [0]).item() == -2002


def test_sparse_gradient_of_wrong_shape_is_rejected(service):
    service.declare_table(name := next(names), 2, "sgd", 1)
    with pytest.raises(Error, match=r"must be a matrix, not \(2, 2, 2\)"):
        service.send(name, torch.ones(2, 2, 2).to_sparse())
    service.send(name, GRADIENT.to_sparse())
    with pytest.raises(Error, match=r"variable is float32 \[rows, 2\]"):
        service.wait()
