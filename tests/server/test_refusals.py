import json

import httpx2
import pytest

from tests.commands import write_jsonl
from tests.server.serving import MODEL, PAIRS, TRAINING, refusal
from tests.text import INPUTS
from trl_ext.server import links

pytestmark = pytest.mark.jobs


def test_every_route_needs_the_token(server):
    paths = server.api.get(f"{server.url}/openapi.json").json()["paths"]
    with httpx2.Client(base_url=server.url, headers={"Authorization": "Bearer a-guess"}) as stranger:
        statuses = {
            (method, path): stranger.request(method, path).status_code for path in paths for method in paths[path]
        }
    assert statuses.pop(("get", "/health")) == 200 and set(statuses.values()) == {401}
    assert server.url.startswith("http://127.0.0.1:")


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "other.invalid"},
        {"Origin": "http://other.invalid"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "same-site"},
    ],
)
def test_other_sites_are_refused(server, headers):
    assert refusal(server.api.get("/jobs", headers=headers), 403).startswith("foreign")


def test_an_uploads_name_is_no_path_and_its_size_is_limited(server):
    upload = server.api.post("/uploads", files={"file": ("../../rows.jsonl", b"{}")}).json()
    assert upload["path"] == f"uploads/{upload['id']}.jsonl" and not list(server.root.parent.rglob("rows.jsonl"))
    assert "must end in" in refusal(server.api.post("/uploads", files={"file": ("reward.py", b"")}))
    assert "2 MB" in refusal(server.api.post("/uploads", files={"file": ("large.txt", b"a" * 2_100_000)}), 413)
    unannounced = server.api.post(
        "/jobs", content=iter([b" " * 2**20] * 2), headers={"Content-Type": "application/json"}
    )
    assert refusal(unannounced, 413).startswith("too_large")
    assert len(list((server.root / "uploads").iterdir())) == 1


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"learning_rat": 1}, "Did you mean `learning_rate`"),
        ({"learning_rate": "fast"}, "`learning_rate`: Input should be a valid number"),
        ({"beta": -1}, "`beta` must be"),
        ({"dataset_name": "inputs/none.jsonl"}, "there is no inputs/none.jsonl"),
        ({"dataset_name": "jobs/0123456789ab/output"}, "There is no jobs/"),
        ({"dataset_name": "inputs/../jobs.sqlite"}, "`dataset_name` must be"),
        ({"dataset_name": str(INPUTS / "pref_text.jsonl")}, "`dataset_name` must be"),
        ({"dataset_name": [PAIRS, "--trust_remote_code"]}, "pass for a flag"),
        ({"model_name_or_path": "../tiny"}, "`model_name_or_path` must be"),
        ({"output_dir": "elsewhere"}, "cannot be set"),
        ({"trust_remote_code": True}, "cannot be set"),
        ({"model_init_kwargs": {"trust_remote_code": True}}, "`model_init_kwargs`"),
        ({"model_revision": "../main"}, "a branch, a tag or a commit"),
        ({"save_strategy": "no"}, "able to resume"),
        ({"lr_scheduler_kwargs": json.loads('{"a":' * 300 + "1" + "}" * 300)}, "nested too deeply"),
        ({"lr_scheduler_kwargs": '{"a":' * 3000}, "not valid JSON"),
        ({"hub_token": "a-login"}, "cannot be set"),
        ({"attn_implementation": "owner/kernel"}, "`attn_implementation`"),
    ],
)
def test_a_wrong_or_unsafe_option_is_named(server, options, words):
    assert words in refusal(server.ask("train", TRAINING | options, method="dpo"))
    assert server.api.get("/jobs").json()["total"] == 0


def test_no_request_names_code_or_an_endpoint(server, hub, teacher):
    synthesis, evaluation = {"task": "Add.", "teacher": MODEL}, {"model": MODEL, "dataset_name": PAIRS}
    for kind, config, words in [
        ("train", TRAINING | {"reward_funcs": "inputs/reward.py:score"}, "imports none"),
        ("train", TRAINING | {"reward_funcs": "code_unsandboxed"}, "built-in reward"),
        ("train", TRAINING | {"vllm_server_base_url": hub.url}, "cannot be set"),
        ("synth", synthesis | {"teacher_url": hub.url}, "this server's endpoints"),
        ("synth", synthesis | {"teacher_key_env": "TEACHER"}, "cannot be set"),
        ("synth", synthesis | {"stages": ["inputs/stage.py:run"]}, "`stages` may name"),
        ("eval", evaluation | {"judge": "judge.py:ask", "judge_url": teacher.url}, "imports none"),
        *(
            ("eval", evaluation | {"tasks": name}, "names of lm-eval's own tasks")
            for name in ("inputs/task.yaml", "gsm8k,inputs/tasks", "task.yaml", "inputs", "../tasks", "arc_*")
        ),
        ("eval", evaluation | {"tasks": "gsm8k", "task_path": "inputs"}, "no option `task_path`"),
        ("export", {"model": MODEL, "format": "gguf", "llama_cpp": "inputs"}, "cannot be set"),
        ("synth", synthesis | {"file_names": {"a": "b"}}, "cannot be set"),
        ("compare", TRAINING | {"methods": "dpo", "grid": {"beta": [1] * 201}}, "200 combinations"),
        ("compare", TRAINING | {"methods": "dpo", "grid": {"trust_remote_code": [True]}}, "`grid` cannot vary"),
    ]:
        assert words in refusal(server.ask(kind, config, method="grpo" if kind == "train" else None))


def test_bad_data_is_refused_by_row(server):
    upload = server.api.post(
        "/uploads", files={"file": ("a.jsonl", (INPUTS / "bad_pref_null_field.jsonl").read_bytes())}
    )
    path = upload.json()["path"]
    (bad_row,) = server.api.post("/checks", json={"data": path}).json()["bad_rows"]
    message = refusal(server.ask("train", TRAINING | {"dataset_name": path}, method="dpo"))
    assert message.startswith("invalid_dataset") and bad_row.partition(", ")[2] in message


def test_rows_are_checked_as_the_method_will_read_them(server):
    answers = {"prompt": "why", "completions": ["so", "yes", "no"], "scores": [0.3, 0.2, 0.1]}
    for method, row, options, words in [
        ("dpo", answers | {"completions": ["so", None, "no"]}, {"ranked_lists": "all_pairs"}, "row 1"),
        ("reward", {"prompt": "why", "chosen": "so", "rejected": "no", "margin": "wide"}, {}, "`margin`"),
        ("rft", answers, {}, "reaches `reward_threshold`"),
        ("dpo", {"prompt": "why", "completion": "so", "score": 1}, {}, "suit `--method rft`"),
    ]:
        write_jsonl(server.root / "inputs/odd.jsonl", [row])
        config = TRAINING | options | {"dataset_name": "inputs/odd.jsonl"}
        assert words in refusal(server.ask("train", config, method=method))


def test_a_links_key_reads_one_jobs_results_and_soon_expires(server, monkeypatch):
    job, other = (server.create("export", {"model": MODEL}) for _ in range(2))
    server.ended(job)
    session = server.api.post("/session", params={"job": job["id"]})
    assert "set-cookie" not in session.headers
    own = f"/jobs/{job['id']}"
    with httpx2.Client(base_url=f"{server.url}/api", params=session.json()) as holder:
        assert holder.get(f"{own}/download").is_success and holder.get(f"{own}/files/config.json").is_success
        closed = [holder.get(it) for it in ("/jobs", "/uploads", own, f"{own}/events", f"/jobs/{other['id']}/download")]
        assert {it.status_code for it in (*closed, holder.delete(own), holder.post("/session"))} == {401}
    monkeypatch.setattr(links, "LIFETIME", -1)
    expired = links.link_key(server.token, job["id"])
    prolonged = f"{2**33}.{expired.partition('.')[2]}"
    for key in (expired, prolonged, "é"):
        assert "expired" in refusal(httpx2.get(f"{server.url}/api{own}/download", params={"key": key}), 401)
