"""Search and the allocation of trials, with a simulated builder and runner that compile nothing."""

import collections
import itertools
import math
import re
import sys
import types
import zlib

import numpy as np
import pytest
import tuning_workloads
import tvm
import workloads
from rpcstack.tuning import Search
from rpcstack.tuning._run import get_pending_batch
from rpcstack.tuning._tvm import build_module, derived_object
from tuning_workloads import TARGET, create_dense, create_product
from tvm import relax, te, topi
from tvm.s_tir import meta_schedule as ms
from tvm.s_tir.meta_schedule.testing import te_workload

AVX2 = tvm.target.Target(
    {"kind": "llvm", "mtriple": "x86_64-linux", "mcpu": "haswell", "num-cores": 1}
)


@derived_object
class NullBuilder(ms.builder.PyBuilder):
    def build(self, inputs):
        return [ms.builder.BuilderResult("unused", None) for _ in inputs]


@derived_object
class SimulatedRunner(ms.runner.PyRunner):
    """`get_seconds(task, schedule)` returns a time, or an error message."""

    def __init__(self, get_seconds, batches, is_asynchronous):
        self.get_seconds, self.batches, self.is_asynchronous = get_seconds, batches, is_asynchronous

    def run(self, _):
        _, task, candidates = get_pending_batch()
        self.batches.append((task.name, [each.sch for each in candidates]))
        return [self.create_future(self.get_seconds(task, each.sch)) for each in candidates]

    def create_future(self, outcome):
        arguments = (None, outcome) if isinstance(outcome, str) else ([outcome], None)
        return ms.runner.RunnerFuture(
            lambda: not self.is_asynchronous, lambda: ms.runner.RunnerResult(*arguments)
        )


def get_tiles(schedule):
    instructions = [each for each in schedule.trace.insts if each.kind.name == "SamplePerfectTile"]
    return [tuple(map(int, schedule.trace.get_decision(each))) for each in instructions]


def get_arbitrary_seconds(_, schedule):
    return 1 + zlib.crc32(str(schedule.trace).encode()) % 1000 / 1000


def simulate_tuning(
    directory,
    tensors,
    trial_count,
    get_seconds=get_arbitrary_seconds,
    is_asynchronous=False,
    **keywords,
):
    """`tensors` has those of each task by name. Returns each batch's task name and schedules."""
    functions = {name: te.create_prim_func(list(each)) for name, each in tensors.items()}
    batches = []
    defaults = {
        "builder": NullBuilder(),
        "runner": SimulatedRunner(get_seconds, batches, is_asynchronous),
        "strategy": Search(),
        "measure_callbacks": [
            ms.measure_callback.AddToDatabase(),
            ms.measure_callback.UpdateCostModel(),
        ],
        "target": TARGET,
        "seed": 1,
    }
    ms.tune_tir(
        tvm.IRModule(functions),
        work_dir=str(directory),
        max_trials_global=trial_count,
        **defaults | keywords,
    )
    return batches


def count_trials(batches):
    return collections.Counter(name for name, schedules in batches for _ in schedules)


def list_hashes(batches):
    return [ms.utils.shash2hex(each.mod) for _, schedules in batches for each in schedules]


def create_convolution(layout, group_count, channel_count=16):
    data = te.placeholder((1, 8, 10, 10) if layout == "nchw" else (1, 10, 10, 8))
    shape = (
        (channel_count, 8 // group_count, 3, 3)
        if layout == "nchw"
        else (3, 3, 8 // group_count, channel_count)
    )
    weight = te.placeholder(shape)
    return [
        data,
        weight,
        getattr(topi.nn, f"group_conv2d_{layout}")(data, weight, 2, 1, 1, group_count),
    ]


CONSTRUCTED = {
    "copied": lambda: create_product(64, 512, 64),
    "transposed": lambda: create_dense(32, 48, 40, is_layout_free=False),
    "three vectors": lambda: create_dense(12, 24, 50),
    "prime": lambda: create_product(7, 67, 131),
    "nchw": lambda: create_convolution("nchw", 1),
    "channel vectors": lambda: create_convolution("nchw", 1, channel_count=64),
    "grouped": lambda: create_convolution("nhwc", 2),
}


@pytest.mark.parametrize("name", CONSTRUCTED)
def test_constructed_candidates_replay_from_database_and_are_correct(tmp_path, name):
    simulate_tuning(tmp_path, {"main": CONSTRUCTED[name]()}, 2)
    records = ms.database.JSONDatabase(work_dir=str(tmp_path)).get_all_tuning_records()
    assert len(records) == 2
    rng = np.random.default_rng(0)
    shapes = [tuple(map(int, each.shape)) for each in CONSTRUCTED[name]()]
    arrays = [rng.integers(-3, 4, shape).astype("float32") for shape in shapes]
    outputs = []
    for module in [
        records[0].workload.mod,
        *(each.as_measure_candidate().sch.mod for each in records),
    ]:
        tensors = list(map(tvm.runtime.tensor, arrays))
        tvm.tirx.build(module, TARGET)["main"](*tensors)
        outputs.append(tensors[-1].numpy())
    assert outputs[0].any() and all(np.array_equal(outputs[0], each) for each in outputs)


def test_first_candidates_keep_accumulators_in_vector_registers(tmp_path):
    """The third is 3 vectors wide, which LLVM splits into scalars if the epilogue has 24 lanes."""
    ((_, schedules),) = simulate_tuning(
        tmp_path, {"main": create_dense(24, 96, 128)}, 3, target=AVX2
    )
    for schedule in schedules:
        source = build_module(schedule.mod, AVX2, None).inspect_source("ll")
        assert "fmuladd.v" in source and "fmuladd.f32" not in source
        assert "phi <24 x float>" not in source
    assert any(tiles[1][2] == 3 for tiles in map(get_tiles, schedules))


def test_awkward_last_axis_gets_vectors_along_channels(tmp_path):
    tasks = {"main": create_convolution("nchw", 1, channel_count=64)}
    ((_, (schedule,)),) = simulate_tuning(tmp_path, tasks, 1, target=AVX2)
    assert math.prod(get_tiles(schedule)[3]) == 64 and get_tiles(schedule)[3][-1] >= 8


def test_refinement_follows_measurements_against_the_estimate(tmp_path):
    def get_seconds(_, schedule):
        """Best with 16 rows of 2 columns, which no CPU would favour."""
        rows, columns, _ = get_tiles(schedule)
        return 1 + abs(math.log2(rows[-1] / 16)) + abs(math.log2(columns[-1] / 2))

    batches = simulate_tuning(tmp_path, {"main": create_product(64, 64, 64)}, 96, get_seconds)
    best_by_batch = [min(get_seconds(None, each) for each in batch) for _, batch in batches]
    assert best_by_batch[0] > 2 >= min(best_by_batch)
    assert len(set(list_hashes(batches))) == 96


def test_evolution_gets_measured_parents_in_new_work_directory(tmp_path):
    tasks = {"main": te_workload.softmax_mn(16, 32)}
    simulate_tuning(tmp_path, tasks, 8, num_trials_per_iter=4, strategy=Search(population_size=16))
    assert "Picked top 4 candidate(s) from database" in tuning_workloads.read_task_logs(tmp_path)


@pytest.mark.parametrize("is_asynchronous", [False, True])
@pytest.mark.parametrize("trial_count", [2, 9, 21])
def test_trial_count_equals_global_limit(tmp_path, trial_count, is_asynchronous):
    tasks = {f"task{size}": create_product(16, size, 16) for size in (16, 32, 48)}
    counts = count_trials(
        simulate_tuning(tmp_path, tasks, trial_count, is_asynchronous=is_asynchronous)
    )
    assert counts.total() == trial_count and len(counts) == min(trial_count, 3)


def test_allocation_favours_slow_task_and_stops_at_convergence(tmp_path):
    seconds = {"slow": 1.0, "medium": 0.2, "negligible": 0.001}
    tasks = {name: create_product(32, 32 * n, 32) for n, name in enumerate(seconds, 1)}
    batches = simulate_tuning(tmp_path, tasks, 300, lambda task, _: seconds[task.name])
    assert batches[3][0] == "slow"
    assert count_trials(batches) == {"slow": 36, "medium": 36, "negligible": 4}


@pytest.mark.parametrize("tensors", [create_product(32, 32, 32), te_workload.softmax_mn(16, 32)])
def test_second_run_repeats_no_schedule(tmp_path, tensors):
    strategy = Search(population_size=16)
    runs = [simulate_tuning(tmp_path, {"main": tensors}, 8, strategy=strategy) for _ in range(2)]
    assert len({*list_hashes(runs[0]), *list_hashes(runs[1])}) == 16


def test_changed_model_tunes_only_changed_task(tmp_path):
    tasks = {f"task{size}": create_product(16, size, 16) for size in (16, 32)}
    simulate_tuning(tmp_path, tasks, 16, max_trials_per_task=8)
    tasks["changed"] = create_product(8, 16, 8)
    assert count_trials(simulate_tuning(tmp_path, tasks, 16)) == {"changed": 16}


def test_similar_shape_starts_from_best_tiles_of_other_task(tmp_path):
    trial_numbers = itertools.count(1)
    batches = simulate_tuning(
        tmp_path,
        {"main": create_dense(48, 96, 64)},
        4,
        lambda *_: 1 / next(trial_numbers),
        target=AVX2,
    )
    winner = [factors[1:] for factors in get_tiles(batches[-1][1][-1])]
    for directory, is_expected in [(tmp_path, True), (tmp_path / "new", False)]:
        ((_, batch),) = simulate_tuning(
            directory, {"main": create_dense(96, 192, 64)}, 2, target=AVX2
        )
        tiles = [[factors[1:] for factors in get_tiles(each)] for each in batch]
        assert (winner in tiles) == is_expected


def test_records_for_other_target_are_reported_and_not_resumed(tmp_path, caplog):
    tasks = {"main": create_product(2, 2, 2)}
    runs = [simulate_tuning(tmp_path, tasks, 1, target=target) for target in [AVX2, TARGET]]
    assert [count_trials(each).total() for each in runs] == [1, 1]
    assert re.search("task 'main' has records for another target.*haswell", caplog.text)


@pytest.mark.parametrize("tensors", [create_product(32, 32, 32), te_workload.softmax_mn(16, 32)])
def test_seed_repeats_first_batch_and_leaves_numpy_generator(tmp_path, tensors):
    np.random.seed(0)
    runs = [
        simulate_tuning(tmp_path / name, {"main": tensors}, 6, num_tuning_cores=3) for name in "ab"
    ]
    assert list_hashes(runs[0]) == list_hashes(runs[1])
    assert np.random.rand() == np.random.RandomState(0).rand()


def test_failed_batch_and_unscheduled_task_are_reported(tmp_path, caplog):
    tasks = {"good": create_product(16, 16, 16), "bad": create_product(16, 32, 16)}
    simulate_tuning(tmp_path, tasks, 16, lambda task, _: "planted" if task.name == "bad" else 1.0)
    assert [each.getMessage() for each in caplog.records if each.name == "rpcstack.tuning"] == [
        "rpcstack: task 'bad': all 4 candidates of a batch failed: planted",
        "rpcstack: 1 of 2 tasks have no valid schedule: bad",
    ]


def test_batch_is_filled_where_few_samples_are_valid(tmp_path):
    """As on a GPU, which limits threads and memory."""
    sample_numbers = itertools.count(1)

    @derived_object
    class RarelyValid(ms.postproc.PyPostproc):
        def _initialize_with_tune_context(self, _):
            pass

        def clone(self):
            return RarelyValid()

        def apply(self, _):
            return next(sample_numbers) % 40 == 0

    space = ms.space_generator.PostOrderApply(postprocs=[RarelyValid()])
    batches = simulate_tuning(tmp_path, {"main": create_product(8, 8, 8)}, 3, space=space)
    assert count_trials(batches).total() == 3


def test_search_ends_when_space_is_exhausted(tmp_path):
    batches = []
    ms.tune_tir(
        *(workloads.create_add(size=4), TARGET, str(tmp_path), 1000),
        builder=NullBuilder(),
        runner=SimulatedRunner(get_arbitrary_seconds, batches, False),
        strategy=Search(),
        measure_callbacks=[ms.measure_callback.AddToDatabase()],
    )
    assert count_trials(batches).total() == 1


def test_gpu_target_is_sampled_and_evolved(tmp_path, monkeypatch):
    # Registering the intrinsics takes 10 s or more, and sm_70 uses none.
    monkeypatch.setitem(sys.modules, "tvm.s_tir.tensor_intrin", types.ModuleType("unused"))
    limits = {"max_threads_per_block": 1024, "max_shared_memory_per_block": 49152}
    target = tvm.target.Target({"kind": "cuda", "arch": "sm_70", "thread_warp_size": 32} | limits)
    tasks = {"main": create_product(64, 64, 64)}
    strategy = Search(population_size=8)
    batches = simulate_tuning(
        tmp_path, tasks, 8, target=target, num_trials_per_iter=4, strategy=strategy
    )
    assert len(set(list_hashes(batches))) == 8
    assert "Evolve iter #2" in tuning_workloads.read_task_logs(tmp_path)


@pytest.mark.parametrize("is_fused", [True, False])
def test_compile_relax_applies_every_schedule(tmp_path, monkeypatch, is_fused):
    builder, weight = relax.BlockBuilder(), np.ones((8, 8), "float32")
    x = relax.Var("x", tuning_workloads.tensor_type((4, 8), "float32"))
    with builder.function("main", [x]):
        with builder.dataflow():
            output = builder.emit_output(relax.op.nn.relu(relax.op.matmul(x, relax.const(weight))))
        builder.emit_func_output(output)
    prepare = relax.get_pipeline("zero") if is_fused else relax.transform.LegalizeOps()
    model = prepare(builder.get())
    database = ms.relax_integration.tune_relax(
        *(model, {}, TARGET, str(tmp_path), 2),
        builder=NullBuilder(),
        runner=SimulatedRunner(get_arbitrary_seconds, [], False),
        strategy=Search(),
        measure_callbacks=[ms.measure_callback.AddToDatabase()],
    )
    kernels, build = [], tvm.tirx.build

    def record_kernels(module, *arguments, **keywords):
        kernels.extend(module.functions.values())
        return build(module, *arguments, **keywords)

    monkeypatch.setattr(tvm.tirx, "build", record_kernels)
    executable = ms.relax_integration.compile_relax(database, model, TARGET, {})
    assert [each.attrs.get("tirx.is_scheduled") for each in kernels] == [True] * (2 - is_fused)
    data = np.arange(-16, 16, dtype="float32").reshape(4, 8)
    result = relax.VirtualMachine(executable, tvm.cpu())["main"](tvm.runtime.tensor(data))
    np.testing.assert_array_equal(result.numpy(), np.maximum(data @ weight, 0))
