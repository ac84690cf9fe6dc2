"""A task's recorded times stay comparable when the device's speed changes."""

import contextlib
import re
import shutil
import tempfile

import pytest
import tvm
from rpcstack.tuning import Builder
from tvm import te
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule as ms

ELEMENT_COUNT = 1000


def find_artifact(module):
    return re.search(r'"artifact": "(.*?)"', str(module))[1]


def copy_artifact(path):
    return shutil.copy(path, tempfile.mkdtemp())


@derived_object
class FixedSearch(ms.search_strategy.PySearchStrategy):
    def __init__(self, batches, on_results):
        self.batches, self.on_results = batches, on_results

    def _initialize_with_tune_context(self, _context):
        pass

    def pre_tuning(self, *_):
        pass

    def post_tuning(self):
        pass

    def clone(self):
        return FixedSearch(self.batches, self.on_results)

    def generate_measure_candidates(self):
        return self.batches.pop(0) if self.batches else None

    def notify_runner_results(self, *_):
        self.on_results()


def tune_artifacts(runner, work_directory, batches, on_results):
    """Tunes the function that candidate.c computes, with the given inputs as its trials."""
    data = te.placeholder((ELEMENT_COUNT,), "float32")
    function = te.create_prim_func([data, te.compute(data.shape, lambda i: data[i] * 2 + 10)])
    module = tvm.IRModule({"main": function})

    def create_trial(runner_input):
        schedule = tvm.s_tir.Schedule(module)
        schedule.annotate(schedule.get_sblock("root"), "artifact", str(runner_input.artifact_path))
        return ms.MeasureCandidate(schedule, runner_input.args_info)

    builder = Builder(
        max_workers=1, f_build=lambda mod, *_: find_artifact(mod), f_export=copy_artifact
    )
    with contextlib.closing(builder):
        return ms.tune_tir(
            module,
            tvm.target.Target({"kind": "llvm", "num-cores": 1}),
            str(work_directory),
            sum(map(len, batches)),
            builder=builder,
            runner=runner,
            strategy=FixedSearch([list(map(create_trial, batch)) for batch in batches], on_results),
            space=ms.space_generator.ScheduleFn(lambda _: None, [], [], {}),
            cost_model="random",
        )


@pytest.mark.parametrize("is_resumed", [False, True])
def test_database_ranks_kernels_across_slowdown(
    start, create_runner, create_inputs, tmp_path, is_resumed
):
    slowdown_path = tmp_path / "slowdown"
    runner = create_runner(start("up", "--env", f"SLOWDOWN_FILE={slowdown_path}"))
    inputs = create_inputs([20, 60, 35, 10], size=ELEMENT_COUNT)
    batches = [inputs[:2], inputs[2:]]
    for run in [batches[:1], batches[1:]] if is_resumed else [batches]:
        database = tune_artifacts(
            runner, tmp_path / "tuning", run, lambda: slowdown_path.write_text("4")
        )
    ranking = [
        find_artifact(record.as_measure_candidate().sch.mod)
        for record in sorted(database.get_all_tuning_records(), key=lambda r: float(r.run_secs[0]))
    ]
    assert ranking == [inputs[index].artifact_path for index in [3, 0, 2, 1]]
