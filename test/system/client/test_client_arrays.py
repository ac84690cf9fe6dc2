"""Copies between local arrays and tensors on a device."""

import sys

import ml_dtypes
import numpy as np
import pytest
import rpcstack
import tvm
from harness import TVM_LIBRARIES
from mock_cuda import build_mock_driver

DTYPES = [np.dtype(code) for code in "?bBhHiIqQefdFD"]
DTYPES += [np.dtype(ml_dtypes.bfloat16), np.dtype(ml_dtypes.float8_e4m3fn)]


class DLPackArray:
    """Has only DLPack, as an array of another library would."""

    def __init__(self, array):
        self.__dlpack__ = array.__dlpack__


class UnversionedArray:
    def __init__(self, array):
        self.__dlpack__ = lambda stream=None: array.__dlpack__()


def create_random_array(rng, shape, dtype):
    dtype = np.dtype(dtype)
    data = rng.integers(
        2 if dtype.kind == "b" else 256, size=(*shape, dtype.itemsize), dtype="uint8"
    )
    return data.view(dtype).reshape(shape)


def assert_identical(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert actual.tobytes() == expected.tobytes()


@pytest.mark.parametrize("runtime", ["builtin", "upstream"])
def test_every_dtype_and_shape_survives_round_trip(open_session, runtime):
    session, rng = open_session(runtime), np.random.default_rng(0)
    for dtype in DTYPES:
        for shape in [(), (0,), (3, 0, 2), (1,), (5, 7), (1,) * 31 + (2,)]:
            tensor = session.create_tensor(array := create_random_array(rng, shape, dtype))
            assert (tensor.shape, tensor.dtype, tensor.device) == (shape, dtype.name, (1, 0))
            assert_identical(tensor.numpy(), array)


def test_dtypes_are_those_that_tvm_uses(session):
    for dtype in [bool, np.uint16, np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e5m2]:
        array = create_random_array(np.random.default_rng(0), (2, 3), dtype)
        tensor = session.create_tensor(tvm.runtime.tensor(array))
        assert_identical(tensor.numpy(), array)


@pytest.mark.parametrize("wrap", [np.asarray, DLPackArray, UnversionedArray])
def test_random_strided_views_match_numpy(session, wrap):
    rng = np.random.default_rng(0)
    for _ in range(150):
        shape = tuple(rng.integers(1, 6, rng.integers(1, 5)))
        source = create_random_array(rng, shape, rng.choice(["u1", "i2", "f4", "c16"]))
        slices = tuple(slice(rng.integers(2), None, rng.choice([1, 1, 2, -1])) for _ in shape)
        axes = rng.permutation(len(shape)) if rng.random() < 0.5 else range(len(shape))
        view = source[slices].transpose(axes)
        tensor = session.create_tensor(wrap(view))
        assert_identical(tensor.numpy(), view)

        actual, expected = np.zeros_like(source), np.zeros_like(source)
        tensor.copy_to(wrap(actual[slices].transpose(axes)))
        expected[slices] = source[slices]
        assert_identical(actual, expected)


def test_unusual_numpy_arrays_keep_their_values(session):
    records = np.array([(1, 2.5), (3, 4.5)], [("a", "u1"), ("b", "f4")])
    broadcast = np.broadcast_to(np.arange(3), (2, 3))
    for array in [records["b"], np.arange(3, dtype=">i4"), broadcast, [[1, 2]], np.float32(2)]:
        assert session.create_tensor(array).numpy().tolist() == np.asarray(array).tolist()
    assert np.array_equal(session.create_tensor(DLPackArray(broadcast)).numpy(), broadcast)


def test_copy_to_unusual_numpy_array_sets_its_values(session):
    records = np.zeros(2, [("a", "u1"), ("b", "f4")])
    for array in [records["b"], np.zeros(2, ">f4"), np.zeros(4, ml_dtypes.bfloat16)[::2]]:
        session.create_tensor(np.array([1, 2], array.dtype)).copy_to(array)
        assert array.tolist() == [1, 2]


def test_large_tensor_survives_round_trip_through_board(start, connect, via):
    session = connect(start("up", *via))
    first, second = create_random_array(np.random.default_rng(0), (2, 5_000_001), "u1")
    tensor = session.create_tensor(first)
    assert_identical(tensor.numpy(), first)
    tensor.copy_from(session.create_tensor(second))
    assert_identical(tensor.numpy(), second)


def test_gpu_tensor_survives_round_trip(start, connect, built):
    driver = f"LD_LIBRARY_PATH={build_mock_driver(built)}"
    session = connect(start("up", "--runtime", TVM_LIBRARIES, "--env", driver))
    tensor = session.create_tensor(array := np.arange(500_000.0), "cuda:0")
    assert tensor.device == rpcstack.Device(2, 0)
    assert_identical(tensor.numpy(), array)


def test_invalid_array_is_refused_and_tensor_is_unchanged(session):
    tensor = session.create_tensor(array := np.arange(4, dtype="float32"))
    read_only = np.broadcast_to(np.zeros_like(array), 4)
    for operation, expected in [
        (lambda: tensor.copy_from(np.zeros(3, "float32")), "size 3 in the array, but 4"),
        (lambda: tensor.copy_from(np.zeros((2, 2), "float32")), "2 dimensions, but the tensor"),
        (lambda: tensor.copy_from(np.zeros(4, "int32")), "dtype differs"),
        (lambda: tensor.copy_to(np.zeros(3, "float32")), "size 3 in the array, but 4"),
        (lambda: tensor.copy_to(read_only), "read-only"),
        (lambda: tensor.copy_to(DLPackArray(read_only)), "read-only"),
        (lambda: session.create_tensor(np.array(["a"])), "str32 has no equivalent"),
        (lambda: session.create_tensor(array, "gpu"), "'gpu' is not TYPE"),
        (lambda: session.create_tensor(array, "cuda"), "has only the CPU"),
        (lambda: session.allocate_tensor([-1], "int8"), "negative or too large"),
        (lambda: session.allocate_tensor([2**40, 2**40], "int8"), "impossibly large"),
        (lambda: session.allocate_tensor(2**50, "int8"), "cannot allocate"),
    ]:
        with pytest.raises(rpcstack.Error, match=expected):
            operation()
    assert_identical(tensor.numpy(), array)


def test_bfloat16_without_ml_dtypes_names_remedy(session, monkeypatch):
    tensor = session.allocate_tensor(2, "bfloat16")
    monkeypatch.delitem(np.sctypeDict, "bfloat16")
    monkeypatch.setitem(sys.modules, "ml_dtypes", None)
    with pytest.raises(rpcstack.Error, match="install ml_dtypes"):
        tensor.numpy()
