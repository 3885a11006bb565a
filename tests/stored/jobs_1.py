"""The workspace and the synthesis in `jobs_1.tar.xz`.

To write it, run this file in an empty folder with the `trl_ext` of release e8a4408 on the path.
"""

import json
import os
import shutil
from pathlib import Path
from unittest.mock import patch

from tests.endpoint import serving
from tests.server.hub import empty_hub
from tests.server.serving import ENDLESS, PAIRS, Server
from tests.synthesis.teaching import teacher
from tests.training import save_tiny
from trl_ext.synthesis import SynthConfig, synthesize

SERVERS_PORT, OWN_PORT = 28417, 28418  # a call is saved under its teacher's URL
SUMS = {"task": "Add numbers.", "rows": 6, "teacher": "big", "answer_tag": "####", "workers": 1}


def examined(endpoint, **options):
    """A synthesis with an endpoint and a local model, in the precision that every machine has."""
    local = {"student": "model", "max_tokens": 8, "stages": ["vote", {"difficulty": {"samples": 2}}]}
    with patch("trl_ext.generation.local_model.has_bf16", return_value=False):
        return synthesize(SynthConfig(**SUMS | local | {"teacher_url": endpoint.url, "output_dir": "sums"} | options))


def fill(server, endpoint):
    upload = server.api.post("/uploads", files={"file": ("pairs.jsonl", (server.root / PAIRS).read_bytes())}).json()
    server.ended(server.create("synth", SUMS | {"teacher_url": endpoint.url, "token_budget": 200}, name="spent"))
    options = {"model_name_or_path": "inputs/tiny", "dataset_name": upload["path"], "per_device_train_batch_size": 2}
    base = server.ended(server.create("train", options | {"max_steps": 1}, method="dpo", name="base"))
    options |= {"model_name_or_path": base["output"], "use_peft": True, "lora_r": 2, "save_total_limit": 1}
    job = server.create("train", options | ENDLESS, method="dpo", name="cancelled")
    server.reaches(job, 1)
    server.api.post(f"/jobs/{job['id']}/cancel")
    server.ended(job, "cancelled")
    answers = [server.read(it) for it in server.api.get("/jobs").json()["jobs"]]
    Path("answers.json").write_text(json.dumps(answers), encoding="utf-8")


if __name__ == "__main__":
    save_tiny("model", hidden_size=8, intermediate_size=8, num_hidden_layers=1, initializer_range=0.3)
    os.utime("model/model.safetensors", (10**9, 10**9))  # an archive keeps no nanoseconds
    with serving(teacher, OWN_PORT) as endpoint:
        examined(endpoint, rows=3)
    with serving(teacher, SERVERS_PORT) as endpoint, empty_hub() as hub:
        flags = "--endpoints", json.dumps({endpoint.url: "TEACHER"})
        with Server(Path("workspace").resolve(), "model", hub, *flags) as server:
            fill(server, endpoint)
    for name in ("cache", "hf"):
        shutil.rmtree(name, ignore_errors=True)
    shutil.make_archive(str(Path(__file__).with_suffix("")), "xztar")
