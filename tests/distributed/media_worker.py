"""Trains on images, or a diffusion model, as one of some processes. Run by `test_media.py`."""

import copy
import sys

import torch
from transformers import AutoProcessor

from tests.diffusion import pipelines
from tests.distributed.worker import BACKENDS, allow_fsdp_on_a_cpu
from tests.media.models import media_rows
from tests.training import StopAt, build


def run(method, model, folder, processes, backend="ddp"):
    options = {"per_device_train_batch_size": 2 // processes, "max_grad_norm": 1000.0}
    options |= copy.deepcopy(BACKENDS[backend])
    if method == "DPO":  # in the second step one process has images and the other none, and in the third neither
        rows = media_rows("llava", chosen="yes it is", rejected="why")
        options |= {"train_sampling_strategy": "sequential", "tokenizer": AutoProcessor.from_pretrained(model)}
        trainer = build(method, folder, (*rows, rows[-1]), model, **options)
        trainer.train()
    else:
        options |= {"max_steps": 3, "eval_dataset": [{"prompt": it} for it in pipelines.PROMPTS], "learning_rate": 1e-3}
        pipelines.trained(method, folder, model, **options, callbacks=[StopAt(1)])
        trainer = pipelines.trained(method, folder, model, **options, resume_from_checkpoint=True)
        trainer.evaluate()
    trainer.save_model()


if __name__ == "__main__":
    method, model, folder, backend = sys.argv[1:]
    if backend == "fsdp2" and not torch.cuda.is_available():
        allow_fsdp_on_a_cpu()
    run(method, model, folder, 2, backend)
    torch.distributed.barrier()  # as `trainer.end` does: a process that exits while the first saves can abort
    torch.distributed.destroy_process_group()
