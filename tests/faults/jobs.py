"""Real runs in processes of their own. They are forked from one that has imported everything, so they start at once."""

import multiprocessing
import os
import sys
import time
from contextlib import contextmanager

import torch

from tests.distributed.launching import free_port
from tests.text import make_rows
from tests.training import build, kind_for
from trl_ext.cli.exits import clean_exit

STEPS = 8
SETTINGS = {
    "optim": "adamw_torch",
    "learning_rate": 0.003,
    "lr_scheduler_type": "linear",
    "max_steps": STEPS,
    "save_strategy": "steps",
    "save_steps": 2,
    "save_total_limit": 1,
    "eval_strategy": "steps",
    "eval_steps": 3,
    "eval_on_start": True,
    "resume_from_checkpoint": "auto",
}
JOBS = {
    "dpo": ("DPO", 1, {}),
    "grpo": ("GRPO", 1, {"beta": 0.1, "num_iterations": 3}),  # so that checkpoints fall inside rounds
    "two processes": ("DPO", 2, {}),
}


def train(job, folder, environment, options):
    os.environ.update(environment)
    torch.set_num_threads(1)
    sys.stdout = sys.stderr = open(f"{folder}.log", "a", 1, encoding="utf-8")  # noqa: SIM115, PTH123
    method, _, own = JOBS[job]
    rows = make_rows(kind_for(method), 21)
    with clean_exit():
        trainer = build(method, folder, rows[2:], eval_dataset=rows[:2], **SETTINGS | own | options)
        trainer.train()
        trainer.save_model()
        trainer.end()


@contextmanager
def started(job, folder, **options):
    context, count = multiprocessing.get_context("forkserver"), JOBS[job][1]
    context.set_forkserver_preload([__name__, "trl_ext.trainers.dpo", "trl_ext.trainers.online.grpo", "deepspeed"])
    shared, processes = {"TRL_EXT_CACHE": f"{folder}.cache"}, []
    if count > 1:
        shared |= {"WORLD_SIZE": str(count), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    for rank in range(count):
        own = dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)) if count > 1 else {}
        processes.append(context.Process(target=train, args=(job, str(folder), shared | own, options)))
        processes[-1].start()
    try:
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.join()


def statuses(processes):
    for process in processes:
        process.join(120)
    return [process.exitcode for process in processes]


def finish(job, folder, **options):
    with started(job, folder, **options) as processes:
        assert not any(statuses(processes)), log_of(folder)
    return folder


def log_of(folder):
    return folder.with_name(f"{folder.name}.log").read_text(encoding="utf-8")


def wait_for(has_happened, processes):
    while not has_happened():
        assert all(process.is_alive() for process in processes)
        time.sleep(0.001)


def lines_in(folder):
    return (folder / "metrics.jsonl").read_bytes().count(b"\n") if (folder / "metrics.jsonl").exists() else 0
