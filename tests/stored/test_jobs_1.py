"""The first release's job store and synthesis folder open whole, and go on without paying for a call twice."""

import json
import tarfile
from pathlib import Path

import pytest

from tests.commands import read_jsonl
from tests.endpoint import serving
from tests.server.hub import empty_hub
from tests.server.serving import Server, refusal
from tests.stored.jobs_1 import OWN_PORT, SERVERS_PORT, examined
from tests.synthesis.teaching import teacher

pytestmark = pytest.mark.jobs


@pytest.fixture(autouse=True)
def stored_jobs(tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).with_name("jobs_1.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


def test_a_synthesis_goes_on_and_its_earlier_files_are_kept():
    then, rows = json.loads(Path("sums/synthesis.json").read_bytes()), read_jsonl(Path("sums/rows.jsonl"))
    Path("sums/sft/train.jsonl").write_bytes(b"edited")
    with serving(teacher, OWN_PORT) as endpoint:
        now = examined(endpoint)
    assert (now["kept"], now["reused_calls"]) == (6, then["calls"])
    assert read_jsonl(Path("sums/rows.jsonl"))[:3] == rows
    assert Path("sums/earlier/1/sft/train.jsonl").read_bytes() == b"edited"


def test_a_workspace_opens_whole_and_its_jobs_resume(tmp_path):
    cancelled, base, spent = json.loads(Path("answers.json").read_bytes())
    with serving(teacher, SERVERS_PORT) as endpoint, empty_hub() as hub:
        flags = "--endpoints", json.dumps({endpoint.url: "TEACHER"})
        with Server(tmp_path / "workspace", None, hub, *flags) as server:
            for job in (cancelled, base):
                assert server.read(job).items() >= (job | {"warnings": []}).items()
            models = [it["name"] for it in server.api.get("/catalog").json()["entries"] if "model" in it["serves_as"]]
            assert models == [f"cancelled: step {cancelled['progress']['done']}", "base", "tiny"]
            warning = f"The token budget ran out, with {spent['result']['kept']} of 6 rows made."
            assert server.read(spent).items() >= (spent | {"status": "stopped", "warnings": [warning]}).items()
            (upload,) = server.api.get("/uploads").json()
            for path in (f"/uploads/{upload['id']}", f"/jobs/{base['id']}"):
                assert cancelled["id"] in refusal(server.api.delete(path), 409)

            server.api.post(f"/jobs/{spent['id']}/resume", json={"token_budget": 1000})
            assert server.ended(spent)["result"]["kept"] == 6
            assert len(endpoint.requests) == 1 + 6 * 5 - spent["result"]["calls"]

            server.api.post(f"/jobs/{cancelled['id']}/resume")
            server.reaches(cancelled, cancelled["progress"]["done"] + 1)
            metrics = read_jsonl(server.root / cancelled["output"] / "metrics.jsonl")
            assert metrics[0]["step"] == 1 and not (server.root / cancelled["output"] / "earlier").exists()
