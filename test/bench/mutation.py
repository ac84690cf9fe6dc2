"""Counts the planted faults that the output check catches, and its alarms on correct candidates.

Building takes about 20 minutes of CPU time, so modules are kept in the directory that is the first
argument. Further arguments are the names of tasks. With --check, nothing more is built.
"""

import collections
import pathlib
import sys
import tempfile
import time

sys.path.append(str(pathlib.Path(__file__).parents[1] / "system/measure"))

import tvm
from measure_client import Device, Outcome, prepare_modules
from mutants import (
    FAULT_KINDS,
    build_function,
    changes_result,
    create_mutant,
    is_algebraically_equal,
    parse_module,
)
from operators import TASK_NAMES, build_module, create_module, sample_schedules
from rpcstack import LocalRPC

SCHEDULE_COUNTS = {1: 3, 2: 12, 3: 12, 4: 8}  # by seed
TIMEOUT_SECONDS = 0.5  # some schedules of a softmax recompute its sum for each element


def build_schedules(module, directory, seed):
    for index, candidate in enumerate(sample_schedules(module, SCHEDULE_COUNTS[seed], seed)):
        try:
            build_module(candidate, directory / f"{index}.tar")
        except RuntimeError:  # TVM cannot vectorise float8
            continue
        (directory / f"{index}.json").write_text(tvm.ir.save_json(candidate))


def build_mutants(module, directory, seed):
    original = build_function(module)
    for kind in FAULT_KINDS:
        if mutant := create_mutant(module, kind, seed):
            built = build_function(mutant)
            if changes_result(original, built, module):
                build_module(mutant, directory / f"{kind}.tar")
                (directory / f"{kind}.py").write_text(mutant.script())


def build_once(build, module, directory, seed):
    if not (directory / "complete").exists():
        directory.mkdir(parents=True, exist_ok=True)
        build(module, directory, seed)
        (directory / "complete").touch()


def is_miscompiled(module, candidate, marker_path):
    """TVM miscompiles some schedules. Its unscheduled build shows that without the reference."""
    if not marker_path.exists():
        built = build_function(module), build_function(candidate)
        if changes_result(*built, module, tolerance=0.1):
            marker_path.touch()
    return marker_path.exists()


def check_task(device, name, directory, counts):
    module, paths = create_module(name), sorted(directory.glob("schedules-*/*.json"))
    candidates = [module, *(tvm.ir.load_json(path.read_text()) for path in paths)]
    start_time = time.process_time()
    data = prepare_modules(module, candidates)
    counts["seconds"] += time.process_time() - start_time
    assert data.has_reference, name
    for index, path in enumerate(paths, 1):
        reply = device.measure(
            path.with_suffix(".tar"), data, index, best=1e-9, timeout=TIMEOUT_SECONDS
        )
        counts["timeouts" if reply.outcome == Outcome.TIMED_OUT else "candidates"] += 1
        if reply.outcome in (Outcome.OK, Outcome.TIMED_OUT):
            continue
        if is_miscompiled(module, candidates[index], path.with_suffix(".miscompiled")):
            counts["miscompiled"] += 1
        else:
            counts["false alarm"] += 1
            print(f"false alarm: {path}: {reply.message}")
    for path in sorted(directory.glob("mutants-*/*.tar")):
        source_path = path.with_suffix(".py")
        if device.measure(path, data).outcome == Outcome.OK:
            mutant = parse_module(source_path.read_text())
            if path.stem != "lost_precision" and is_algebraically_equal(module, mutant):
                counts["equivalent"] += 1
                continue
            counts["misses"] += 1
            print(f"missed: {source_path}")
        counts["faults"] += 1
        counts["fault", path.stem] += 1


def main():
    arguments = [argument for argument in sys.argv[1:] if not argument.startswith("--")]
    root = pathlib.Path(arguments[0] if arguments else f"{tempfile.gettempdir()}/rpcstack-mutation")
    names, counts = arguments[1:] or TASK_NAMES, collections.Counter()
    for name in names if "--check" not in sys.argv else []:
        module = create_module(name)
        build_once(build_mutants, module, root / name / "mutants-1", 1)
        for seed in SCHEDULE_COUNTS:
            build_once(build_schedules, module, root / name / f"schedules-{seed}", seed)
    with LocalRPC(port=0, silent=True) as stack:
        tracker = tvm.rpc.connect_tracker(stack.tracker_host, stack.tracker_port)
        device = Device(tracker.request(stack.tracker_key))
        for name in names:
            check_task(device, name, root / name, counts)
    kind_count = sum(isinstance(key, tuple) for key in counts)
    caught = counts["faults"] - counts["misses"]
    print(f"{len(names)} tasks of {len({name.split('-')[0] for name in names})} operators")
    print(f"caught {caught} of {counts['faults']} faults of {kind_count} kinds")
    print(f"{counts['equivalent']} further mutants are algebraically equal to their originals")
    print(f"{counts['false alarm']} false alarms in {counts['candidates']} real candidates")
    print(f"{counts['miscompiled']} of these were rejected because TVM miscompiled them")
    print(
        f"{counts['timeouts']} further candidates exceeded {TIMEOUT_SECONDS} s, and are not counted"
    )
    print(f"references and signatures took {counts['seconds']:.1f} s of CPU time")
    sys.exit(bool(counts["false alarm"]) or caught < 0.99 * counts["faults"])


if __name__ == "__main__":
    main()
