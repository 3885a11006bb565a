import pytest

from tests.commands import write_jsonl
from trl_ext.data.media_cells import ROOT_VARIABLE
from trl_ext.data.sources import load_dataset
from trl_ext.errors import InputError
from trl_ext.runs.held_out_rows import HeldOutPart
from trl_ext.server.names import Names
from trl_ext.server.products import check_use
from trl_ext.server.store import JobRecord
from trl_ext.server.work.policy import Policy


def test_a_jobs_model_can_lend_its_chat_template(tmp_path):
    job, policy = JobRecord("a" * 12, "train", "sft", "", status="completed"), Policy({})
    policy.check({"chat_template_path": job.output}, {})
    assert policy.inputs == [job.output]
    check_use(job, job.output, job.output in policy.models, tmp_path)


def test_a_card_gives_no_input_the_name_of_another(tmp_path):
    base, first, second = (JobRecord(letter * 12, "synth", None, f"job {letter}") for letter in "abc")
    config = {"model_name_or_path": base.output, "dataset_name": [f"{first.output}/sft", f"{second.output}/sft"]}
    job = JobRecord("d" * 12, "train", "sft", "mixed", config)
    assert Names([base, first, second, job], [], tmp_path).for_card(job) == {"": "mixed", "output": "job a"}


def test_a_runs_record_leads_to_no_rows_outside_the_workspace(tmp_path, monkeypatch):
    root, rows = tmp_path.resolve() / "workspace", [{"text": "one"}, {"text": "two"}]
    (root / "inputs").mkdir(parents=True)
    write_jsonl(tmp_path / "private.jsonl", rows)
    (root / "inputs/linked.jsonl").symlink_to(tmp_path / "private.jsonl")
    monkeypatch.chdir(root)
    monkeypatch.setenv(ROOT_VARIABLE, str(root))

    def reopened(name):
        source = load_dataset(name)
        _, second = source.rows()
        return [raw for _, _, raw in HeldOutPart.of(source, [second[:2]], "text").open(False).rows()]

    assert reopened("inputs/linked.jsonl") == rows[1:]
    for name in ("../private.jsonl", str(tmp_path / "private.jsonl")):
        with pytest.raises(InputError, match="outside the server's workspace"):
            reopened(name)
