"""A user's tuning script: CONTENDER WORKLOAD PROCESSOR SEED TRIAL_COUNT WORK_DIRECTORY."""

import contextlib
import logging
import os
import pathlib
import sys
import time

import tuning_kernels
import tuning_workloads
from tvm.s_tir import meta_schedule as ms

CORE_COUNT = len(os.sched_getaffinity(0))  # TVM's default ignores taskset


@contextlib.contextmanager
def use_upstream():
    """TVM's default script: LocalBuilder, LocalRunner and its evolutionary search.

    A build worker's imports can take longer than the default timeout, which fails every build.
    """
    yield {"builder": ms.builder.LocalBuilder(max_workers=CORE_COUNT, timeout_sec=300)}


@contextlib.contextmanager
def use_upstream_rpc():
    """The same with TVM's RPCRunner, tracker and server."""
    from contenders import UpstreamStack

    with UpstreamStack() as stack:
        config = ms.runner.RPCConfig(stack.host, stack.port, "key")
        yield {"runner": ms.runner.RPCRunner(config, max_workers=1)}


@contextlib.contextmanager
def use_rpcstack():
    import rpcstack.tuning

    with rpcstack.tuning.as_default():
        yield {}


CONTENDERS = {"upstream": use_upstream, "upstream-rpc": use_upstream_rpc, "rpcstack": use_rpcstack}


def record_first_build_time(path):
    def create_record(*arguments, **keywords):
        record = logging.LogRecord(*arguments, **keywords)
        if "to builder" in str(record.msg) and not path.exists():
            path.write_text(str(time.time()))
        return record

    logging.setLogRecordFactory(create_record)


if __name__ == "__main__":
    contender, workload, processor, seed, trial_count, work_directory = sys.argv[1:]
    record_first_build_time(pathlib.Path(work_directory, "first_build_time"))
    common = tuning_kernels.create_target(workload, processor), work_directory, int(trial_count)
    with CONTENDERS[contender]() as parts:
        parts["num_tuning_cores"] = CORE_COUNT
        if workload == "network":
            network = tuning_workloads.create_network()
            ms.relax_integration.tune_relax(network, {}, *common, seed=int(seed), **parts)
        else:
            ms.tune_tir(tuning_kernels.create_function(workload), *common, seed=int(seed), **parts)
