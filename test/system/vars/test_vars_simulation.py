"""Random jobs with kills, restarts, stops and rejected calls, compared with a model.

VARS_SEEDS is the number of seeds for each mode, and VARS_FIRST_SEED is the first.
"""

import copy
import os
import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.numpy
from harness import run_rpcstack
from rpcstack import Error
from rpcstack.vars import Vars
from trainers import (
    InterceptedTrainer,
    ReferenceOptimizer,
    fetch,
    finish_step,
    get_endpoints,
    kill_shard,
)

FIRST_SEED = int(os.environ.get("VARS_FIRST_SEED", "0"))
SEEDS = range(FIRST_SEED, FIRST_SEED + int(os.environ.get("VARS_SEEDS", "4")))
JOB_COUNT = 25
IDS = np.array([0, 1, 2, 3, 4, 5, -1, -8, 2**40, 2**40 + 1])
RULES = {"w": "adagrad", "bias": "sgd", "t": "adam", "labels": "assign"}
TABLES = ["t", "labels"]


def order_rows_by_id(ids, rows):
    stored = dict(zip(ids, rows, strict=True))
    assert len(stored) == len(ids) and set(stored) <= set(IDS)
    return np.array([stored.get(id, [0, 0]) for id in IDS])


class Model:
    """What the service must hold. A dense variable is treated as rows that are all sent."""

    def __init__(self):
        self.step = 0
        self.variables = {
            n: ReferenceOptimizer(rule, np.zeros((len(IDS), 2))) for n, rule in RULES.items()
        }

    def apply(self, sends_by_rank):
        for name, variable in self.variables.items():
            total, senders = np.zeros_like(variable.value), np.zeros(len(IDS))
            for sends in sends_by_rank:
                rank_sum, sent = np.zeros_like(total), np.zeros(len(IDS))
                for _, rows, values in (send for send in sends if send[0] == name):
                    if variable.rule == "assign":
                        rank_sum[rows] = 0
                    np.add.at(rank_sum, rows, values)
                    sent[rows] = 1
                total, senders = total + rank_sum, senders + sent
            rows = np.flatnonzero(senders)
            if variable.rule == "assign":
                variable.value[rows] = total[rows] / senders[rows, None]
            elif len(rows):
                variable.update(total / len(sends_by_rank), rows)

    def matches(self, at_step, values):
        return at_step == self.step and all(
            np.allclose(values[name], self.variables[name].value, 0, 1e-9) for name in RULES
        )


class Simulation:
    def __init__(self, start, directory, mode, seed):
        self.start, self.directory, self.mode = start, directory, mode
        self.random, self.rng = random.Random(seed), np.random.default_rng(seed)
        self.job_actions = [self.train] * 4 + [
            self.save,
            self.exceed_memory_limit,
            self.make_invalid_calls,
        ]
        self.job_actions += [self.set_rate, self.load, self.check_as_observer]
        self.endings = [
            self.complete,
            self.abandon_step,
            self.die_during_commit,
            self.kill_random_shard,
        ]
        self.idle_actions = [self.restart, self.restart, self.launch_incomplete_job] + [
            lambda: None
        ] * 2
        self.reset_service()

    def reset_service(self):
        shutil.rmtree(self.directory, ignore_errors=True)
        self.possible_models, self.saved, self.saved_steps, self.files = (
            [Model()],
            None,
            set(),
            set(),
        )
        self.start_service()

    def start_service(self):
        self.shard_count, self.kill_count, self.has_stopped = self.random.randint(1, 3), 0, False
        flags = ["--checkpoint-dir", self.directory, "--mode", self.mode, "--memory-limit=1M"]
        self.service = self.start("vars", "--shards", self.shard_count, *flags)

    def run(self):
        for _ in range(JOB_COUNT):
            self.open_job()
            for action in self.random.choices(self.job_actions, k=self.random.randint(0, 6)):
                self.run_action(action)
                self.check_state(self.random.choice(self.trainers), self.model.step)
            self.possible_models = [self.model]
            self.run_action(self.random.choice(self.endings))
            self.run_action(self.random.choice(self.idle_actions))
            for trainer in self.trainers:
                trainer.close()

    def run_action(self, action):
        print(action.__name__, f"with {len(self.trainers)} ranks on {self.shard_count} shards")
        action()

    def open_job(self):
        ranks = self.random.randint(1, 3)
        order = self.random.sample(range(ranks), ranks)
        opened = {rank: InterceptedTrainer(self.service, rank, ranks, timeout=20) for rank in order}
        self.trainers = [opened[rank] for rank in range(ranks)]
        for trainer in opened.values():
            self.declare(trainer)
        assert len({trainer.step for trainer in self.trainers}) == 1
        self.check_state(self.trainers[0], self.trainers[0].step, self.has_stopped)
        self.has_stopped, self.last_round = False, self.model.step

    def declare(self, trainer):
        for name, rule in RULES.items():
            rate = () if rule == "assign" else (0.1,)
            if name in TABLES:
                trainer.declare_table(name, 2, rule, *rate, dtype="float64")
            else:
                trainer.declare(name, np.full((len(IDS), 2), float(trainer.rank)), rule, *rate)
        trainer.wait()

    def check_state(self, reader, at_step, is_saved=False):
        values = {name: fetch(reader, name, IDS if name in TABLES else None) for name in RULES}
        matching = [model for model in self.possible_models if model.matches(at_step, values)]
        assert matching, f"no state fits step {at_step} with {values}"
        self.model = matching[0]
        self.possible_models = [self.model]
        if is_saved:
            self.record_save()
        files = {path.name for path in self.directory.glob("*.checkpoint")}
        for name in self.files - files:
            newer = [saved for saved in self.saved_steps if saved > int(name.split(".")[2])]
            assert len(newer) >= 2, f"{name} was removed too soon"
        self.files = files

    def record_save(self):
        self.saved = copy.deepcopy(self.model)
        self.saved_steps.add(self.model.step)

    def draw_values(self, name, unique=False):
        rows = np.arange(len(IDS))
        if name in TABLES:
            count = self.random.randint(1, 6)
            rows = self.rng.choice(rows, count, replace=not unique and name != "labels")
        return name, rows, self.rng.uniform(1, 2, (len(rows), 2))

    def submit_values(self, call, name, rows, values):
        call(name, values, IDS[rows] if name in TABLES else None)

    def send_random_gradients(self, trainer, model):
        """Returns what is left for the barrier to apply."""
        sends = [
            self.draw_values(n) for n in self.random.choices([*RULES], k=self.random.randint(0, 5))
        ]
        for send in sends:
            self.submit_values(trainer.send, *send)
            if self.mode == "async":
                model.apply([[send]])
        trainer.wait()
        return [] if self.mode == "async" else sends

    def end_step(self, model, sends):
        model.apply(sends)
        model.step = max(model.step, self.trainers[0].step)

    # Actions during a job.

    def train(self):
        sends = [self.send_random_gradients(trainer, self.model) for trainer in self.trainers]
        finish_step(*self.random.sample(self.trainers, len(self.trainers)))
        self.end_step(self.model, sends)

    def save(self):
        with ThreadPoolExecutor(3) as pool:
            steps = set(pool.map(Vars.checkpoint, self.trainers))
        if self.mode == "async":
            self.model.step = self.last_round = max(self.model.step, self.last_round + 1)
        assert steps == {self.model.step}
        self.record_save()

    def exceed_memory_limit(self):
        trainer = self.random.choice(self.trainers)
        ids = np.r_[IDS, 6 * np.arange(1, 20000) + self.random.randrange(6)]
        trainer.send("t", np.ones((len(ids), 2)), ids)
        with pytest.raises(Error, match="memory-limit"):
            trainer.wait()
        self.train()

    def make_invalid_calls(self):
        trainer = self.random.choice(self.trainers)
        early = trainer.get("w")
        with pytest.raises(TypeError):
            early + 1
        with pytest.raises(Error, match="needs a rule"):
            trainer.declare("other", np.zeros(2), rate=0.1)

    def set_rate(self):
        name, rate = self.random.choice(["w", "bias", "t"]), self.random.choice([0, 0.05, 0.3])
        self.trainers[0].set_rate(name, rate)
        self.model.variables[name].rate = rate
        self.trainers[0].wait()

    def load(self):
        trainer = self.random.choice(self.trainers)
        name, rows, values = self.draw_values(self.random.choice([*RULES]), unique=True)
        self.submit_values(trainer.load, name, rows, values)
        self.model.variables[name].value[rows] = values
        trainer.wait()

    def check_as_observer(self):
        with Vars(get_endpoints(self.service), observer=True) as observer:
            assert np.array_equal(
                order_rows_by_id(*observer.export("t")), fetch(observer, "t", IDS)
            )
            self.check_state(observer, observer.step)

    # Actions that end a job.

    def complete(self):
        for trainer in self.trainers:
            trainer.complete()

    def abandon_step(self):
        """Its trainers may still be connected when the service stops."""
        for trainer in self.trainers:
            self.send_random_gradients(trainer, self.model)
        for trainer in self.trainers[1:] if self.mode == "sync" else []:
            trainer.batch_barrier()
            trainer.wait()

    def die_during_commit(self):
        if self.shard_count == 1:
            return
        dying_trainer, after = self.random.choice(self.trainers), copy.deepcopy(self.model)
        missed_shards = self.random.sample(
            range(self.shard_count), self.random.randint(1, self.shard_count)
        )
        self.possible_models = [after, self.model]
        if self.mode == "sync" and self.random.random() < 0.7:
            sends = [self.send_random_gradients(trainer, after) for trainer in self.trainers]
            for trainer in set(self.trainers) - {dying_trainer}:
                trainer.batch_barrier()
                trainer.wait()
            with dying_trainer.die_during("batch_barrier", missed_shards):
                dying_trainer.batch_barrier()
            after.apply(sends)
            after.step += 1
            return
        name, rows, values = self.draw_values(self.random.choice(TABLES), unique=True)
        changes_value = self.model.variables[name].rate > 0
        sends = self.mode == "async" and changes_value and self.random.random() < 0.7
        with dying_trainer.die_during("commit", missed_shards):
            self.submit_values(
                dying_trainer.send if sends else dying_trainer.load, name, rows, values
            )
        if sends:
            after.apply([[(name, rows, values)]])
        else:
            after.variables[name].value[rows] = values

    def kill_random_shard(self):
        if self.kill_count == 2:  # more would trigger the supervisor's backoff
            return
        self.kill_count += 1
        kill_shard(self.service, f"vars.{self.random.randrange(self.shard_count)}")
        self.trainers[0].close()
        if (
            len(self.trainers) > 1 and self.shard_count > 1
        ):  # one reconnects before the others leave
            with pytest.raises(Error):
                Vars(get_endpoints(self.service), 0, len(self.trainers), 0.02).checkpoint()
        for trainer in self.trainers:
            trainer.close()
        self.possible_models = [copy.deepcopy(self.saved)]
        if not self.saved:
            with pytest.raises(Error, match=r"no checkpoint"):
                Vars(get_endpoints(self.service), 0, 1)
            self.service.stop()
            self.reset_service()

    # Actions between jobs.

    def restart(self):
        assert self.service.stop() == 0
        file, was_used = self.directory.parent / "model", any(self.directory.glob("*.checkpoint"))
        if was_used:
            assert run_rpcstack("export", "--checkpoint-dir", self.directory, file).returncode == 0
            tensors = safetensors.numpy.load_file(file)
            for name in TABLES:
                tensors[name] = order_rows_by_id(tensors[f"{name}.ids"], tensors[f"{name}.rows"])
            self.possible_models = [
                model for model in self.possible_models if model.matches(model.step, tensors)
            ]
        self.start_service()
        self.has_stopped = was_used

    def launch_incomplete_job(self):
        """Only one rank of the job connects, and it dies while it waits for the others."""
        for trainer in self.trainers:
            trainer.close()
        if self.mode == "sync":
            only_trainer = Vars(get_endpoints(self.service), 0, self.random.randint(2, 3))
            self.declare(only_trainer)
            only_trainer.send("w", np.full((len(IDS), 2), 1000.0))
            only_trainer.batch_barrier()
            only_trainer.wait()
            only_trainer.close()


@pytest.mark.parametrize("update_mode", ["sync", "async"])
@pytest.mark.parametrize("seed", SEEDS)
def test_service_under_random_faults_matches_model(start, tmp_path, update_mode, seed):
    Simulation(start, tmp_path / "saved", update_mode, seed).run()
