import json

import pytest

from trl_ext.server.needs import why_needed
from trl_ext.server.store import JobRecord


@pytest.mark.parametrize("status", ["held", "queued", "running", "stopped", "failed", "cancelled", "completed"])
def test_data_stays_until_its_job_has_completed(status, tmp_path):
    job = JobRecord("reader", "train", "sft", "", inputs=["uploads/a.jsonl", "jobs/maker/output/sft"], status=status)
    for path in ("uploads/a.jsonl", "jobs/maker"):
        assert (why_needed(path, [job], tmp_path) is None) == (status == "completed")
    assert why_needed("jobs/make", [job], tmp_path) is None


def test_a_synthesis_that_can_be_refined_keeps_its_documents(tmp_path):
    dataarc = {"phase": "generation", "refinement": {"inputs": []}}
    job = JobRecord("reader", "synth", None, "", inputs=["uploads/a.pdf"], status="completed", dataarc=dataarc)
    assert "reader" in why_needed("uploads/a.pdf", [job], tmp_path)


def test_an_adapter_that_continued_another_keeps_the_first_base(tmp_path):
    for name in ("base", "second"):
        (tmp_path / "jobs" / name / "output").mkdir(parents=True)
    config = json.dumps({"base_model_name_or_path": "jobs/base/output"})
    (tmp_path / "jobs/second/output/adapter_config.json").write_text(config, encoding="utf-8")
    job = JobRecord("second", "train", "sft", "", {"model_name_or_path": "jobs/first/output"}, status="completed")
    assert "jobs/second/output runs on it" in why_needed("jobs/base", [job], tmp_path)
    assert "evaluated against it" in why_needed("jobs/first", [job], tmp_path)
    assert why_needed("jobs/second", [job], tmp_path) is None


@pytest.mark.parametrize(("rows", "is_needed"), [({}, True), ({"dataset_name": "owner/rows"}, False)])
def test_a_runs_data_stays_while_an_evaluation_will_read_its_held_out_rows(rows, is_needed, tmp_path):
    run = JobRecord("run", "train", "sft", "", inputs=["uploads/a.jsonl"], status="completed")
    exam = JobRecord("exam", "eval", None, "", {"model": run.output} | rows, inputs=[run.output])
    assert why_needed("uploads/a.jsonl", [run, exam], tmp_path) == (
        "The job exam needs it to run." if is_needed else None
    )
