import io
import json
import shlex
import shutil
import zipfile

import pytest
from PIL import Image

from tests.commands import run
from tests.endpoint import KEY
from tests.server.hub import HUB_TOKEN
from tests.server.serving import ENDLESS, MODEL, PAIRS, frames_of, refusal, weights_in
from tests.text import assistant, user
from tests.training import assert_same_update

pytestmark = pytest.mark.jobs


@pytest.fixture(scope="module")
def trained(server):
    return server.ended(server.train(learning_rate=0.01))


def test_its_command_line_gives_the_weights_that_are_downloaded(server, trained, tmp_path, monkeypatch, capsys):
    zipfile.ZipFile(io.BytesIO(server.api.get(f"/jobs/{trained['id']}/download").content)).extractall(tmp_path / "got")
    monkeypatch.chdir(server.root)
    run(capsys, *shlex.split(trained["command"].replace(trained["output"], str(tmp_path / "own")))[1:])
    got, own, start = (weights_in(it) for it in (tmp_path / "got", tmp_path / "own", server.root / MODEL))
    assert_same_update(got, own, start)
    assert not list((tmp_path / "got").glob("checkpoint-*"))


def test_events_go_on_from_the_last_id(server, trained):
    events = list(server.events(trained))
    assert {it["event"] for it in events} == {"log", "metrics", "progress", "status"}
    assert [it["data"]["step"] for it in events if it["event"] == "metrics" and "loss" in it["data"]] == [1, 2]
    for place, event in enumerate(events[:-1]):
        assert list(server.events(trained, event["id"])) == events[place + 1 :]
    assert trained["progress"] == {"done": 2, "total": 2, "unit": "steps"}


def test_a_finished_model_talks_and_has_a_report(server, trained):
    asked = {"messages": [{"role": "user", "content": "why"}], "max_new_tokens": 5}
    *pieces, result = frames_of(server.api.post(f"/jobs/{trained['id']}/chat", json=asked))
    assert result["event"] == "result" and "".join(it["data"] for it in pieces) == result["data"]["text"]
    assert "<svg" in server.api.get(f"/jobs/{trained['id']}/report").text


def test_a_push_keeps_no_token(server, trained, hub):
    def push(token):
        return server.api.post(f"/jobs/{trained['id']}/push", json={"repo_id": "team/tuned", "hf_token": token})

    assert "a-wrong-login" not in refusal(push("a-wrong-login"))
    assert push(HUB_TOKEN).json()["repo_url"] == f"{hub.url}/team/tuned"
    assert {"model.safetensors", "README.md"} <= set(hub.files) and "run.json" not in hub.files
    assert not server.holds(HUB_TOKEN)


def test_one_jobs_output_is_the_next_ones_input(server, teacher):
    options = {"task": "Add.", "rows": 12, "teacher": "big", "teacher_url": teacher.url, "test_share": 0.3}
    data = server.create("synth", options | {"answer_tag": "####"})
    model = server.train("sft", dataset_name=f"{data['output']}/sft", use_peft=True)
    merged = server.create("export", {"model": model["output"]})
    assert "makes no model" in refusal(server.ask("export", {"model": data["output"]}))
    assert "makes no data" in refusal(server.ask("eval", {"model": MODEL, "dataset_name": model["output"]}))
    held_out = {"dataset_name": f"{data['output']}/prompts", "reward_funcs": "gsm8k", "max_new_tokens": 4}
    measured = server.create("eval", {"model": merged["output"], **held_out})
    assert refusal(server.api.delete(f"/jobs/{merged['id']}"), 409).startswith("in_use")
    assert server.ended(measured)["result"]["rows"] == server.read(data)["result"]["files"]["prompts/test.jsonl"]
    assert server.api.get(f"/jobs/{data['id']}/rows/rows?offset=10").json()["total"] == 12
    assert teacher.requests[-1].headers["Authorization"] == f"Bearer {KEY}"
    assert not server.holds(KEY) and not server.holds(server.token)


def test_a_base_stays_while_a_job_or_an_adapter_needs_it(server):
    def delete(job):
        return server.api.delete(f"/jobs/{job['id']}")

    base = server.ended(server.train())
    tuned = server.ended(server.train(model_name_or_path=base["output"], use_peft=True))
    copy = shutil.copytree(server.root / tuned["output"], server.root / "inputs" / "adapter")
    assert tuned["id"] in refusal(delete(base), 409) and delete(tuned).status_code == 204
    assert "inputs/adapter runs on it" in refusal(delete(base), 409)
    shutil.rmtree(copy)
    assert delete(base).status_code == 204


def test_a_cancelled_job_keeps_its_base_its_rows_and_their_images(server, trained):
    Image.new("RGB", (32, 32)).save(picture := io.BytesIO(), "png")
    image = server.api.post("/uploads", files={"file": ("a.png", picture.getvalue())}).json()
    row = {"prompt": [user("why")], "completion": [assistant("sky")], "image": f"{image['id']}.png"}
    rows = server.api.post("/uploads", files={"file": ("a.jsonl", json.dumps(row))}).json()
    job = server.train("sft", model_name_or_path=trained["output"], dataset_name=rows["path"])
    server.api.post(f"/jobs/{job['id']}/cancel")
    server.ended(job, "cancelled")
    uploads = [f"/uploads/{it['id']}" for it in (rows, image)]
    for path in (*uploads, f"/jobs/{trained['id']}"):
        assert job["id"] in refusal(server.api.delete(path), 409)
    assert [server.api.delete(path).status_code for path in (f"/jobs/{job['id']}", *uploads)] == [204] * 3


def test_a_spent_budget_is_said_and_a_larger_one_pays_for_no_call_twice(server, teacher):
    def resume(**body):
        return server.api.post(f"/jobs/{job['id']}/resume", json=body)

    options = {"task": "Add up.", "rows": 6, "teacher": "big", "teacher_url": teacher.url, "answer_tag": "####"}
    calls, job = len(teacher.requests), server.create("synth", options | {"token_budget": 10, "workers": 1})
    follower = server.train("sft", dataset_name=f"{job['output']}/sft")
    assert server.ended(job, "stopped")["warnings"] == ["The token budget ran out, with 0 of 6 rows made."]
    assert job["id"] in server.ended(follower, "failed")["error"]
    assert "larger `token_budget`" in refusal(resume()) and "larger" in refusal(resume(token_budget=10))

    assert "--token_budget 250 " in resume(token_budget=250).json()["command"]
    assert 0 < server.ended(job, "stopped")["result"]["kept"] < 6
    server.api.post(f"/jobs/{follower['id']}/resume")
    assert server.ended(follower)["warnings"] == [f"Its data is from the job {job['id']}, which stopped early."]

    resume(token_budget=None)
    done = server.ended(job)
    assert (done["warnings"], done["result"]["kept"], len(teacher.requests) - calls) == ([], 6, 1 + 6 * 5)


def test_cancelling_keeps_a_checkpoint_and_resuming_goes_on_from_it(server):
    job = server.train(**ENDLESS)
    follower = server.create("export", {"model": job["output"]})
    server.reaches(job, 2)
    assert refusal(server.api.delete(f"/jobs/{job['id']}"), 409).startswith("in_use")
    server.api.post(f"/jobs/{job['id']}/cancel")
    step = server.ended(job, "cancelled")["progress"]["done"]
    assert (server.root / job["output"] / f"checkpoint-{step}").is_dir()
    assert not [it for it in server.processes() if job["id"] in " ".join(it.cmdline())]
    assert job["id"] in server.ended(follower, "failed")["error"]

    server.api.post(f"/jobs/{job['id']}/resume")
    server.reaches(job, step + 1)
    server.api.post(f"/jobs/{job['id']}/cancel")
    steps = [it["data"]["step"] for it in server.events(job) if it["event"] == "metrics" and "loss" in it["data"]]
    assert steps == list(range(1, len(steps) + 1))
    assert [server.api.delete(f"/jobs/{it['id']}").status_code for it in (job, follower, job)] == [409, 204, 204]
    assert not (server.root / "jobs" / job["id"]).exists() and (server.root / PAIRS).exists()
