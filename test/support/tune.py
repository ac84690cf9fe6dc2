"""A MetaSchedule run that finds its tracker through the environment."""

import sys

import numpy as np
import tvm
import workloads
from tvm.s_tir import meta_schedule as ms

if __name__ == "__main__":
    target = tvm.target.Target({"kind": "llvm", "num-cores": 2})
    function = workloads.create_matmul(64, "main")
    database = ms.tune_tir(
        function,
        target,
        work_dir=sys.argv[1],
        max_trials_global=4,
        num_trials_per_iter=4,
        builder=ms.builder.LocalBuilder(max_workers=1, timeout_sec=120),
        runner=ms.runner.RPCRunner(
            evaluator_config=ms.runner.EvaluatorConfig(min_repeat_ms=1, enable_cpu_cache_flush=True)
        ),
        cost_model="random",
        strategy="replay-trace",
        seed=0,
    )
    times = [float(record.run_secs[0]) for record in database.get_all_tuning_records()]
    assert all(0 < seconds < 1 for seconds in times), times

    best = tvm.compile(ms.tir_integration.compile_tir(database, function, target).mod, target)
    local = tvm.rpc.LocalSession()
    workloads.check_binary(local, best["main"], np.matmul, shape=(64, 64), device=tvm.cpu())
    print(f"{len(times)} trials measured; the best is right")
