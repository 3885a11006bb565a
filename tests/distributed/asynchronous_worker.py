"""Trains asynchronously in each process, with a stop in between. Run by `test_asynchronous.py`."""

import copy
import json
import sys
import threading
from pathlib import Path

import torch

from tests.distributed.worker import BACKENDS, allow_fsdp_on_a_cpu
from tests.text import user
from tests.training import StopAt, build, logged

ROWS = [{"prompt": [user(f"why {n}")], "number": n} for n in range(11)]  # the last round has one, for two processes


def run(backend, model, folder):
    """Row 0 cannot end before the stop. Odd rows have more turns, so the processes generate unevenly."""
    has_resumed, rounds = threading.Event(), []

    class Uneven:
        def reset(self, number, **_):
            self._turns = 1 + number % 2
            if number == 0:
                has_resumed.wait()

        def step(self, reply):
            self._turns -= 1
            return "why", sum(reply.encode()) % 7 + 0.1 * len(reply), not self._turns

    options = {"num_generations": 2, "per_device_train_batch_size": 2, "shuffle_dataset": False}
    options |= {"environment_factory": Uneven, "reward_funcs": None, "max_completion_length": 40}
    options |= {"stop_strings": list("aeiou"), "resume_from_checkpoint": "auto"}
    options |= {"ds3_gather_for_generation": False} if backend == "zero3" else {}

    def train(*callbacks):
        settings = options | copy.deepcopy(BACKENDS[backend])
        trainer = build("AsyncGRPO", folder, ROWS, model, callbacks=list(callbacks), **settings)
        begin = trainer.steps.begin_round
        trainer.steps.begin_round = lambda groups: rounds.append([it.example.row - 1 for it in groups]) or begin(groups)
        trainer.train()
        return trainer

    train(StopAt(3))
    has_resumed.set()
    gaps = logged(train(), "sampling/sampling_logp_difference/mean")
    return {"rounds": rounds, "gaps": gaps}


if __name__ == "__main__":
    backend, model, folder = sys.argv[1:]
    if backend == "fsdp2" and not torch.cuda.is_available():
        allow_fsdp_on_a_cpu()
    facts = run(backend, model, folder)
    Path(folder, f"facts-{torch.distributed.get_rank()}.json").write_text(json.dumps(facts), encoding="utf-8")
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
