"""The reference accepts correct candidates and rejects wrong ones."""

import itertools
import random
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from measure_client import Device, Outcome, prepare_bare, prepare_modules
from mutants import FAULT_KINDS, build_function, changes_result, create_mutant
from operators import TASK_NAMES, build_module, create_module, sample_schedules, tvm
from rpcstack import Error
from rpcstack.tuning import _reference_interpreter as interpreter
from rpcstack.tuning._reference_arithmetic import Value, get_wide_dtype
from rpcstack.tuning._reference_format import DataSpec, TensorType, generate_array
from tvm import te, topi
from tvm.script import tirx as T


@pytest.fixture
def measure(stack, tmp_path):
    """Builds a module, and returns the reply for it."""
    device, numbers = Device(stack.open_session()), itertools.count()

    def build_and_measure(module, data, index=0, **options):
        build_module(module, path := tmp_path / f"{next(numbers)}.tar")
        return device.measure(path, data, index, **options)

    return build_and_measure


def wrap_tensors(*tensors):
    return tvm.IRModule({"main": te.create_prim_func(list(tensors))})


@pytest.mark.parametrize(
    "name",
    [
        "long_dense-bfloat16",
        "convolution_relu6-float16",
        "requantized_dense-int8",
        "long_softmax-float16",
        "layer_norm-float32",
        "gather-float32",
    ],
)
def test_real_candidates_pass_and_planted_faults_fail(measure, name):
    module = create_module(name)
    candidates = [module, *sample_schedules(module, 2, seed=7)]
    data, original = prepare_modules(module, candidates), build_function(module)
    for index, candidate in enumerate(candidates):
        assert measure(candidate, data, index).message == ""
    mutants = (
        create_mutant(module, kind, 7) for kind in random.Random(name).sample(FAULT_KINDS, 12)
    )
    faulty = (m for m in mutants if m and changes_result(original, build_function(m), module))
    outcomes = [measure(mutant, data).outcome for mutant in itertools.islice(faulty, 3)]
    assert outcomes == [Outcome.WRONG_RESULT] * 3


def test_every_benchmark_operator_has_deterministic_reference():
    for name in TASK_NAMES[::3]:
        first, second = (prepare_modules(create_module(name)) for _ in range(2))
        assert first.has_reference and first == second, name


def test_float16_softmax_accepts_serial_and_factored_sums_and_rejects_19_percent(measure):
    module = create_module("long_softmax-float16")
    schedule, data = tvm.s_tir.Schedule(module), prepare_modules(module)
    _, reduction = schedule.get_loops(schedule.get_sblock("T_softmax_expsum"))
    schedule.rfactor(schedule.split(reduction, [None, 64])[1], 1)
    assert measure(module, data).outcome == measure(schedule.mod, data).outcome == Outcome.OK
    assert measure(create_mutant(module, "scaled_result", 0), data).outcome == Outcome.WRONG_RESULT


def pack_weight(module, index_map):
    """Stores argument 1 in another order, as MetaSchedule's RewriteLayout does."""
    schedule = tvm.s_tir.Schedule(module)
    copy = schedule.cache_read(block := schedule.get_sblock("T_matmul_NT"), 1, "global")
    schedule.annotate(copy, "meta_schedule.layout_rewrite_preproc", True)
    schedule.transform_layout(block, ("read", 1), index_map, assume_injective_transform=True)
    return schedule.mod


def test_packed_weight_has_logical_values_and_wrong_index_fails(measure):
    module = create_module("dense-float32")
    index_maps = [
        lambda j, k: (j // 4, k, j % 4),
        lambda j, k: (k // 8, j // 5, k % 8, j % 5),
        lambda j, k: (j, (k + j) % 96),  # needs a table
    ]
    candidates = [pack_weight(module, index_map) for index_map in index_maps]
    data = prepare_modules(
        module, [*candidates, pack_weight(module, lambda j, k: (j % 5, k, j // 5))]
    )
    assert [measure(each, data, index).message for index, each in enumerate(candidates)] == [""] * 3
    assert measure(candidates[0], data, 3).outcome == Outcome.WRONG_RESULT


@pytest.mark.parametrize("row_count", [1, 2])
def test_generated_indices_are_within_their_axis(measure, row_count):
    table, indices = te.placeholder((row_count, 4096), "float32"), te.placeholder((64,), "int32")
    module = wrap_tensors(table, indices, te.compute((64, 4096), lambda i, j: table[indices[i], j]))
    for data in (
        prepare_modules(module),
        prepare_bare(("float32", [row_count, 4096]), ("int32", [64]), ("float32", [64, 4096])),
    ):
        assert measure(module, data).message == ""


@T.prim_func(s_tir=True)
def sum_rows(
    offsets: T.Buffer((9,), "int32"),
    values: T.Buffer((100,), "float32"),
    sums: T.Buffer((8,), "float32"),
):
    for row in range(8):
        with T.sblock("row"):
            i = T.axis.spatial(8, row)
            sums[i] = T.float32(0)
            for j in range(offsets[i + 1] - offsets[i]):
                sums[i] = sums[i] + values[offsets[i] + j]


def allocate_locally(device, args_info, alloc_repeat):
    offsets = np.array([0, 3, 3, 20, 21, 50, 70, 99, 100], "int32")
    arrays = [offsets, *(np.ones(list(shape), str(dtype)) for _, dtype, shape in args_info[1:])]
    return [[tvm.runtime.tensor(array, device) for array in arrays]] * alloc_repeat


def allocate_remotely(session, device, args_info, alloc_repeat):
    arguments = allocate_locally(device, args_info, alloc_repeat)
    session.get_function("tvm.contrib.random.random_fill_for_measure")(arguments[0][1])
    return arguments


@pytest.mark.parametrize("allocate", [None, allocate_locally, allocate_remotely])
def test_sparse_kernel_is_checked_with_user_offsets_and_generated_values(measure, allocate):
    module = tvm.IRModule({"main": sum_rows.with_attr("global_symbol", "main")})
    data = prepare_modules(module, f_alloc_argument=allocate, alloc_repeat=2)
    assert data.has_reference and measure(module, data).message == ""
    source = module["main"].script().replace("values[offsets[i] + j]", "values[j]")
    wrong = tvm.IRModule({"main": tvm.script.from_source(source, s_tir=True)})
    assert measure(wrong, data).outcome == Outcome.WRONG_RESULT


def test_allocator_with_wrong_shape_is_rejected():
    with pytest.raises(Error, match=r"returned \(float32\[3\]\), expected \(float32\[4\]\)"):
        prepare_bare(("float32", [4]), f_alloc_argument=lambda *_: [[np.ones(3, "float32")]])


def test_unsupported_module_warns_and_has_summaries(measure, caplog):
    values = te.placeholder((8,), "float32")
    module = wrap_tensors(
        values, te.compute((8,), lambda i: tvm.tirx.call_pure_extern("float32", "cbrtf", values[i]))
    )
    data = prepare_modules(module)
    assert not data.has_reference and "external function cbrtf is not supported" in caplog.text
    assert measure(module, data).summary


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_arcsine_and_c_library_call_have_reference(measure, dtype):
    def define_module(function):
        values, c_name = te.placeholder((4096,), dtype), "expf" if dtype == "float32" else "exp"
        results = te.compute(
            values.shape,
            lambda i: function(values[i]) + T.call_pure_extern(dtype, c_name, values[i]),
        )
        return wrap_tensors(values, results)

    for function, other in itertools.permutations([tvm.tirx.asin, tvm.tirx.acos]):
        data = prepare_modules(module := define_module(function))
        assert data.has_reference and measure(module, data).message == ""
        assert measure(define_module(other), data).outcome == Outcome.WRONG_RESULT


@T.prim_func(s_tir=True)
def count_digits(numbers: T.Buffer((50,), "uint32"), counts: T.Buffer((50,), "int32")):
    for i in range(50):
        with T.sblock("count"):
            v = T.axis.spatial(50, i)
            counts[v] = 0
            while counts[v] < 31 and numbers[v] >> T.Cast("uint32", counts[v]) > T.uint32(0):
                counts[v] = counts[v] + 1


def test_while_loop_has_reference(measure):
    module = tvm.IRModule({"main": count_digits.with_attr("global_symbol", "main")})
    data = prepare_modules(module)
    assert data.has_reference and measure(module, data).message == ""
    source = module["main"].script().replace("< 31", "< 30")
    wrong = tvm.IRModule({"main": tvm.script.from_source(source, s_tir=True)})
    assert measure(wrong, data).outcome == Outcome.WRONG_RESULT


def test_float64_product_has_wider_reference():
    a, b = te.placeholder((3, 500), "float64"), te.placeholder((4, 500), "float64")
    function = wrap_tensors(a, b, topi.nn.dense(a, b))["main"]
    rng, wide_dtype = np.random.default_rng(0), get_wide_dtype("float64")
    arrays = [rng.normal(size=shape) for shape in [(3, 500), (4, 500), (3, 4)]]
    values = [Value(each.astype(wide_dtype)) for each in arrays]
    result = interpreter.Interpreter().run_function(function, values)[2].contents.array
    left, right = (np.vectorize(Fraction)(each) for each in arrays[:2])
    actual = np.array([[Fraction(*each.as_integer_ratio()) for each in row] for row in result])
    assert float(abs(actual - left @ right.T).max()) < 64 * np.finfo(wide_dtype).eps


def test_disabled_check_accepts_wrong_candidate(measure):
    module = create_module("dense-float32")
    reply = measure(
        create_mutant(module, "half_reduction", 0), prepare_modules(module, check_outputs=False)
    )
    assert (reply.outcome, reply.summary) == (Outcome.OK, b"")


def test_in_place_function_is_checked_from_its_initial_contents(measure):
    @T.prim_func(s_tir=True)
    def main(step: T.Buffer((40,), "float32"), total: T.Buffer((50,), "float32")):
        for i in range(40):
            with T.sblock("add"):
                v = T.axis.spatial(40, i)
                total[v] = total[v] + step[v]

    module = tvm.IRModule({"main": main})
    assert measure(module, data := prepare_modules(module)).message == ""
    assert (
        measure(create_mutant(module, "omitted_operand", 0), data).outcome == Outcome.WRONG_RESULT
    )


@pytest.mark.parametrize("chunk_size", [7, 1 << 21])
def test_interpreter_matches_numpy_in_any_chunk_size(monkeypatch, chunk_size):
    monkeypatch.setattr(interpreter, "_CHUNK_ELEMENTS", chunk_size)
    a, b = te.placeholder((6, 10), "float32"), te.placeholder((4, 10), "float32")
    module = wrap_tensors(a, b, topi.cumsum(topi.nn.softmax(topi.nn.dense(a, b)), 0))
    rng = np.random.default_rng(0)
    arrays = [rng.normal(size=shape) for shape in [(6, 10), (4, 10), (6, 4)]]
    exponentials = np.exp(arrays[0] @ arrays[1].T)
    result = (
        interpreter.Interpreter().run_function(module["main"], list(map(Value, arrays)))[2].contents
    )
    np.testing.assert_allclose(
        result.array, (exponentials / exponentials.sum(1, keepdims=True)).cumsum(0), 1e-12
    )
    assert result.error.min() > 0 and result.error.max() < 1e-4


@pytest.mark.parametrize(
    "get_indices",
    [
        lambda i, j: (j, i),
        lambda i, j: (8 - i, 2 * j + 1),
        lambda i, j: (i + j, 3),
        lambda i, j: (i // 2, (i * j) % 9),
    ],
)
def test_interpreter_indexes_as_numpy_does(monkeypatch, get_indices):
    monkeypatch.setattr(interpreter, "_CHUNK_ELEMENTS", 7)
    table, array = te.placeholder((9, 9)), np.arange(81.0).reshape(9, 9)
    module = wrap_tensors(table, te.compute((5, 4), lambda i, j: table[get_indices(i, j)]))
    values = [Value(array), Value(np.zeros((5, 4)))]
    result = interpreter.Interpreter().run_function(module["main"], values)[1].contents.array
    np.testing.assert_array_equal(result, array[get_indices(*np.indices((5, 4)))])


@pytest.mark.parametrize(
    "dtype",
    [
        "float16",
        "bfloat16",
        *(n for n in dir(ml_dtypes) if n.startswith("float8") and not n.endswith("u")),
    ],
)
def test_generator_encodes_narrow_floats_as_ml_dtypes_does(dtype):
    spec = DataSpec(-7, 7, 0.5, 0.9, seed=3)
    expected = generate_array(spec, TensorType("float64", (1000,)))
    assert set(expected) == {step / 2 for step in range(-7, 8)}
    np.testing.assert_array_equal(
        generate_array(spec, TensorType(dtype, (1000,))).astype(float), expected
    )
