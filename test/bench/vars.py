"""The variable service compared with torch.distributed, Redis and a bare socket.

It needs Debian's python3-torch and redis-server. torch listens everywhere, so run it in a network
namespace of its own, as `make bench` does.
"""

import multiprocessing
import os
import pathlib
import socket
import subprocess
import tempfile
import threading
import time

import numpy as np
import torch
import torch.distributed as dist
from rpcstack._program import Process, find_program
from rpcstack.vars import Vars
from timing import (
    MIB,
    format_ratio,
    format_value,
    measure_median,
    measure_once,
    print_row,
    time_bare_socket,
)
from torch.distributed import rpc

TRAINER_COUNT, STEP_COUNT, ROUND_COUNT = 2, 300, 5
DENSE_SIZE, ROW_COUNT, ROW_WIDTH, IDS_PER_STEP = 425_000, 1_000_000, 10, 26_000


def generate_id_batches(rank):
    return np.random.default_rng(rank).integers(0, ROW_COUNT, (STEP_COUNT, IDS_PER_STEP))


def time_steps(step):
    return float(
        np.median(
            [measure_once(lambda n=n: step(n)) for n in range(STEP_COUNT)][STEP_COUNT // 10 :]
        )
    )


def fill_table(trainer):
    trainer.declare_table("table", ROW_WIDTH, "sgd", 0.1)
    for ids in np.arange(ROW_COUNT).reshape(-1, 25000):
        trainer.send("table", np.ones((len(ids), ROW_WIDTH), np.float32), ids)
        trainer.batch_barrier()
    trainer.fetch_barrier()
    trainer.wait()


def run_rpcstack_trainer(rank, endpoints):
    ids, value, rows = (
        generate_id_batches(rank),
        np.zeros(DENSE_SIZE, np.float32),
        np.ones((IDS_PER_STEP, ROW_WIDTH), np.float32),
    )
    gradient, row_gradient = (
        np.ones(DENSE_SIZE, np.float32),
        np.ones((IDS_PER_STEP, ROW_WIDTH), np.float32),
    )
    with Vars(endpoints, rank, TRAINER_COUNT) as trainer:
        trainer.declare("dense", value, "sgd", 0.1)
        fill_table(trainer)

        def run_dense_step(_):
            trainer.send("dense", gradient)
            trainer.batch_barrier()
            trainer.get("dense", value)
            trainer.wait()

        def run_sparse_step(n):
            trainer.send("table", row_gradient, ids[n - 1])
            trainer.batch_barrier()
            trainer.prefetch("table", ids[n], rows)
            trainer.wait()

        return time_steps(run_dense_step), time_steps(run_sparse_step)


class TorchServer:
    """Also one round trip a step: the reply waits for all trainers, and carries the new values."""

    lock, waiting = threading.Lock(), []
    dense = table = None

    @classmethod
    def arrive(cls, request, apply):
        future = torch.futures.Future()
        with cls.lock:
            cls.waiting.append((future, request))
            if len(cls.waiting) == TRAINER_COUNT:
                futures, requests = zip(*cls.waiting, strict=True)
                cls.waiting = []
                for each, result in zip(futures, apply(requests), strict=True):
                    each.set_result(result)
        return future


@rpc.functions.async_execution
def run_torch_dense_step(gradient):
    def apply(gradients):
        for each in gradients:
            TorchServer.dense.add_(each, alpha=-0.1 / TRAINER_COUNT)
        return [TorchServer.dense] * TRAINER_COUNT

    return TorchServer.arrive(gradient, apply)


@rpc.functions.async_execution
def run_torch_sparse_step(*request):
    def apply(requests):
        for ids, gradient, _ in requests:
            TorchServer.table.index_add_(0, ids, gradient, alpha=-0.1 / TRAINER_COUNT)
        return [
            TorchServer.table.index_select(0, requested_ids) for _, _, requested_ids in requests
        ]

    return TorchServer.arrive(request, apply)


def run_torch_member(rank, _):
    torch.set_num_threads(1)
    if rank == TRAINER_COUNT:
        TorchServer.dense, TorchServer.table = (
            torch.zeros(DENSE_SIZE),
            torch.ones(ROW_COUNT, ROW_WIDTH),
        )
    options = rpc.TensorPipeRpcBackendOptions(init_method="tcp://127.0.0.1:29500")
    rpc.init_rpc(
        f"member{rank}", rank=rank, world_size=TRAINER_COUNT + 1, rpc_backend_options=options
    )
    server, durations = f"member{TRAINER_COUNT}", None
    if rank < TRAINER_COUNT:
        ids = [torch.from_numpy(row.copy()) for row in generate_id_batches(rank)]
        gradient, rows = torch.ones(DENSE_SIZE), torch.ones(IDS_PER_STEP, ROW_WIDTH)
        durations = (
            time_steps(lambda _: rpc.rpc_sync(server, run_torch_dense_step, (gradient,))),
            time_steps(
                lambda n: rpc.rpc_sync(server, run_torch_sparse_step, (ids[n - 1], rows, ids[n]))
            ),
        )
    rpc.shutdown()
    return durations


def run_gloo_member(rank, _):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", "tcp://127.0.0.1:29501", rank=rank, world_size=TRAINER_COUNT)
    value, gradient = torch.zeros(DENSE_SIZE), torch.zeros(DENSE_SIZE)
    return time_steps(lambda _: (dist.all_reduce(gradient), value.add_(gradient, alpha=-0.1)))


def run_ranks(member, count, argument=None):
    with multiprocessing.get_context("spawn").Pool(count) as pool:
        return pool.starmap(member, [(rank, argument) for rank in range(count)], 1)[0]


class Redis:
    """Requests are encoded beforehand and replies are not parsed, so only the server counts."""

    def __init__(self):
        command = ["redis-server", "--bind", "127.0.0.1", "--save", ""]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE)
        next(line for line in self.process.stdout if b"Ready to accept" in line)
        self.socket = socket.create_connection(("127.0.0.1", 6379))

    def prepare(self, words, reply_size):
        parts = [b"*%d\r\n" % len(words), *(b"$%d\r\n%s\r\n" % (len(w), w) for w in words)]
        request, reply = b"".join(parts), bytearray(reply_size)
        return lambda: (
            self.socket.sendall(request),
            self.socket.recv_into(reply, 0, socket.MSG_WAITALL),
        )

    def set_and_get(self, size):
        store = self.prepare([b"SET", b"x", bytes(size)], len(b"+OK\r\n"))
        return store, self.prepare([b"GET", b"x"], len(b"$%d\r\n\r\n" % size) + size)

    def time_lookup(self, ids):
        for start in range(0, ROW_COUNT, 10000):
            pairs = [
                w for id in range(start, start + 10000) for w in (b"%d" % id, bytes(4 * ROW_WIDTH))
            ]
            self.prepare([b"MSET", *pairs], len(b"+OK\r\n"))()
        size = len(b"*%d\r\n" % IDS_PER_STEP) + IDS_PER_STEP * (len(b"$40\r\n\r\n") + 4 * ROW_WIDTH)
        requests = [self.prepare([b"MGET", *(b"%d" % id for id in row)], size) for row in ids[:50]]
        return float(np.median([measure_once(request) for request in requests]))


def print_comparison(name, rpcstack_seconds, peer, peer_seconds, *more):
    print_row(
        name,
        format_value(rpcstack_seconds),
        peer,
        format_value(peer_seconds),
        format_ratio(peer_seconds / rpcstack_seconds),
        *more,
        first=30,
        width=13,
    )


def start_service(**flags):
    process = Process("vars", port=0, silent=True, **{"checkpoint_dir": "none"} | flags)
    return process, process._variables["RPCSTACK_VARS"]


def measure_rpcstack_steps():
    process, endpoints = start_service()
    with process:
        durations = run_ranks(run_rpcstack_trainer, TRAINER_COUNT, endpoints)
        resident = subprocess.check_output(["ps", "-o", "rss=", "--ppid", str(process.pid)])
    return *durations, int(resident) * 1024


def benchmark_steps():
    """In several rounds, since a run's speed depends on where the scheduler happens to put it."""
    rounds = [
        (*measure_rpcstack_steps(), *run_ranks(run_torch_member, TRAINER_COUNT + 1))
        for _ in range(ROUND_COUNT)
    ]
    *rpcstack_seconds, resident_bytes, dense, sparse = np.median(rounds, axis=0)
    peer_seconds = dense, sparse
    print_comparison("dense step, 1.7 MB", rpcstack_seconds[0], "torch RPC", peer_seconds[0])
    print_comparison("", rpcstack_seconds[0], "Gloo", run_ranks(run_gloo_member, TRAINER_COUNT))
    print_comparison("sparse step, 26,000 ids", rpcstack_seconds[1], "torch RPC", peer_seconds[1])
    data_bytes = (ROW_COUNT + TRAINER_COUNT * IDS_PER_STEP) * (8 + 4 * ROW_WIDTH) + 4 * (
        1 + TRAINER_COUNT
    ) * DENSE_SIZE
    data, resident = format_value(data_bytes, "B"), format_value(resident_bytes, "B")
    return f"The shard held {data} of ids, values and gradients in {resident}."


def benchmark_transfers():
    redis, (process, endpoints) = Redis(), start_service(mode="async")
    with process, Vars(endpoints) as trainer:
        for size in MIB, 64 * MIB:
            value, name, socket_seconds = np.ones(size, "uint8"), str(size), time_bare_socket(size)
            trainer.declare(name, value)
            calls = {"send": trainer.send, "get": trainer.get}
            for (verb, call), peer in zip(calls.items(), redis.set_and_get(size), strict=True):
                operations = lambda c=call, n=name, v=value: (c(n, v), trainer.wait()), peer
                rounds = [
                    [measure_median(work, 0.2) for work in operations] for _ in range(ROUND_COUNT)
                ]
                rpcstack_seconds, peer_seconds = np.median(rounds, axis=0)
                print_comparison(
                    f"{verb} {size // MIB} MiB",
                    rpcstack_seconds,
                    "Redis",
                    peer_seconds,
                    f"{socket_seconds / rpcstack_seconds:.0%}",
                )
        fill_table(trainer)
        ids, rows = generate_id_batches(0), np.empty((IDS_PER_STEP, ROW_WIDTH), np.float32)
        rpcstack_seconds = time_steps(
            lambda n: (trainer.prefetch("table", ids[n], rows), trainer.wait())
        )
        print_comparison("look up 26,000 rows", rpcstack_seconds, "Redis", redis.time_lookup(ids))
    redis.process.terminate()


def drop_from_cache(directory):
    for path in directory.iterdir():
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def time_disk(directory, size):
    """Seconds to read the checkpoints from the disk and to write and sync so many bytes."""

    def read_checkpoints():
        for path in checkpoints:
            with path.open("rb", 0) as file:
                while file.readinto(chunk):
                    pass

    def write_file():
        with (directory / "bare").open("wb", 0) as file:
            for _ in range(size // MIB):
                file.write(chunk)
            os.fsync(file.fileno())

    chunk, checkpoints = bytearray(os.urandom(MIB)), list(directory.glob("*.checkpoint"))
    drop_from_cache(directory)
    durations = measure_once(read_checkpoints), measure_once(write_file)
    (directory / "bare").unlink()
    return durations


def benchmark_export_and_resume(directory):
    """Each starts with nothing cached, as does the bare reading and writing beside it."""
    process, endpoints = start_service(shards=2, checkpoint_dir=directory)
    with process, Vars(endpoints) as trainer:
        trainer.declare_table("table", ROW_WIDTH, "adagrad", 0.1)
        for ids in np.arange(10 * ROW_COUNT).reshape(-1, 250_000):
            trainer.load("table", np.ones((len(ids), ROW_WIDTH), np.float32), ids)

    def export_model():
        subprocess.run(
            [find_program(), "export", f"--checkpoint-dir={directory}", model], check=True
        )

    def resume_service():
        process, endpoints = start_service(shards=3, checkpoint_dir=directory)
        Vars(endpoints, observer=True).close()
        return process

    model, rounds = directory / "model", []
    for _ in range(ROUND_COUNT):
        drop_from_cache(directory)
        export_seconds = measure_once(export_model)
        size = model.stat().st_size
        model.unlink()
        read_seconds, write_seconds = time_disk(directory, size)
        drop_from_cache(directory)
        start = time.perf_counter()
        with resume_service():
            rounds.append(
                (
                    export_seconds,
                    read_seconds + write_seconds,
                    time.perf_counter() - start,
                    read_seconds,
                )
            )
        for path in directory.glob("*"):  # the files that the stop wrote
            if path.name not in ("vars.0.0.checkpoint", "vars.1.0.checkpoint"):
                path.unlink()
    export_seconds, copy_seconds, reshard_seconds, read_seconds = np.median(rounds, axis=0)
    print_comparison("export 10,000,000 rows", export_seconds, "the disk", copy_seconds)
    print_comparison("resume them, 2 shards to 3", reshard_seconds, "the disk", read_seconds)


if __name__ == "__main__":
    os.environ.update(GLOO_SOCKET_IFNAME="lo", TP_SOCKET_IFNAME="lo", GLOG_minloglevel="1")
    print_row(
        "Variables", "rpcstack", "peer", "its time", "ratio", "of a socket", first=30, width=13
    )
    memory = benchmark_steps()
    benchmark_transfers()
    with tempfile.TemporaryDirectory(dir="build") as directory:
        benchmark_export_and_resume(pathlib.Path(directory))
    print(memory)
