import json

import pytest

from tests.server.serving import MODEL, frames_of, refusal
from tests.synthesis.documents import write_pdf

pytestmark = pytest.mark.jobs

ROWS = "".join(json.dumps({"input": f"why {word}", "output": word}) + "\n" for word in ("sky", "sea", "grass", "yes"))
SFT = {"method": "sft", "model": {"path": MODEL}, "trainer": {"total_epochs": 1}, "wandb": {"api_key": "their-key"}}
JOB_FIELDS = {"job_id", "status", "created_at", "updated_at", "error"}


def create_training(server, config=SFT, rows=ROWS):
    return server.api.post("/train", data={"config": json.dumps(config)}, files={"train_file": ("train.jsonl", rows)})


def synthesis(teacher, source):
    return {
        "task": {"name": "sums", "task_instruction": "Add numbers.", "num_samples": 3, "text": {source: {}}},
        "llm": {"provider": "openai", "model": "big", "base_url": teacher.url},
        "base_model": {"path": MODEL},
        "answer_extraction": {"tag": "####"},
        "evaluation": {"scoring": {"n": 2}},
        "postprocess": {"methods": ["majority_voting"], "majority_voting": {"n": 2}},
    }


def test_synthesis_generates_refines_and_downloads(server, teacher):
    created = server.api.post("/sdg", data={"config": json.dumps(synthesis(teacher, "distill"))}).json()
    job = f"/sdg/{created['job_id']}"
    assert refusal(server.api.post(f"{job}/refine")).startswith("invalid_state")
    *progress, last = frames_of(server.api.post(f"{job}/generate"))
    assert {it["event"] for it in progress} == {"progress"} and last["event"] == "generation_complete"
    assert set(last["data"]) == JOB_FIELDS | {"task_type", "task_name", "phase", "step", "output"}
    raw, calls = server.api.get(f"{job}/download/raw").text, len(teacher.requests)
    assert [set(json.loads(line)) for line in raw.splitlines()] == [{"input", "output"}] * 3

    *_, last = frames_of(server.api.post(f"{job}/refine"))
    assert (last["event"], len(teacher.requests)) == ("complete", calls)
    assert last["data"]["output"]["counts"] == {"raw": 3, "solved": 0, "learnable": 0, "unsolved": 3}
    statuses = [server.api.get(f"{job}/download/{it}").status_code for it in ("unsolved", "solved", "other")]
    assert statuses == [200, 404, 400] and server.api.get(f"{job}/download/raw").text == raw


def test_synthesis_takes_documents_and_is_cancelled(server, teacher, tmp_path):
    form = {"config": json.dumps(synthesis(teacher, "local"))}
    assert "Upload the documents" in refusal(server.api.post("/sdg", data=form))
    created = server.api.post(
        "/sdg", data=form, files={"documents": ("a.pdf", write_pdf(tmp_path / "a.pdf").read_bytes())}
    )
    view = server.api.post(f"/sdg/{created.json()['job_id']}/cancel").json()
    assert (view["status"], view["task_type"]) == ("cancelled", "local")


def test_training_streams_its_log_and_keeps_no_key(server):
    created = create_training(server).json()
    job = f"/train/{created['job_id']}"
    assert created["ignored"] == ["wandb.api_key"]
    assert refusal(server.api.post(f"{job}/upload", json={"hf_token": "a", "repo_id": "a/b"})).startswith(
        "job_not_comp"
    )
    *log, last = frames_of(server.api.post(f"{job}/start"))
    assert {it["event"] for it in log} == {"log"} and last["event"] == "complete"
    assert set(last["data"]) == JOB_FIELDS | {"method", "config", "output_dir", "wandb_url"}
    assert server.api.post(f"{job}/start").json()["status"] == "completed" and not server.holds("their-key")
    assert refusal(server.api.post(f"{job}/cancel")).startswith("cannot_cancel")


def test_errors_have_dataarcs_codes(server):
    uploads = server.api.get("/uploads").json()
    assert refusal(server.api.post("/sdg", data={"config": "{"})).startswith("invalid_json")
    assert refusal(create_training(server, {})).startswith("missing_method")
    assert refusal(create_training(server, {"method": "ppo"})).startswith("invalid_method")
    assert refusal(create_training(server, {"method": "sft"})).startswith("invalid_config")
    assert refusal(create_training(server, rows=ROWS + '{"input": "why"}\n')).startswith("invalid_dataset")
    assert server.api.post("/train/none/start").json() == {"detail": "Job not found"}
    assert server.api.get("/uploads").json() == uploads
    grpo = create_training(server, SFT | {"method": "grpo", "reward": {"data_source": "openai/gsm8k"}}).json()
    assert server.api.post(f"/train/{grpo['job_id']}/cancel").json()["status"] == "cancelled"
    assert refusal(server.api.post(f"/train/{grpo['job_id']}/start")).startswith("job_finished")
