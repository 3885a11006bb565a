"""Making data."""

import pytest
from playwright.sync_api import expect

from tests.commands import read_jsonl
from tests.server.page.browsing import (
    MARKUP,
    assert_fits_a_phone,
    go,
    labelled,
    open_job,
    pick,
    picked,
    press,
    region,
    set_option,
    start,
    type_in,
    unzipped,
    upload,
)
from tests.synthesis.documents import write_pdf
from tests.synthesis.teaching import classroom, fields_of

pytestmark = pytest.mark.jobs
SUMS = {"task": "Sum.", "rows": 6, "teacher": "big", "answer_tag": "####"}


def test_rows_are_made_from_two_documents_and_keep_their_names(page, server, teacher, tmp_path):
    (tmp_path / "notes.md").write_text("The pump is oiled once a month, and its valve is red. " * 4, encoding="utf-8")
    upload(page, write_pdf(tmp_path / "manual.pdf"), tmp_path / "notes.md")
    expect(region(page, "Uploads").get_by_role("link", name="notes.md")).to_be_visible()
    press(page, "manual.pdf", "link")
    press(page, "Make data from it", "link")
    pick(page, "Documents", "notes")
    type_in(page, {"Task": "Ask about the pump.", "Rows": 8})
    pick(page, "Teacher", "big")
    pick(page, "Teacher's API", teacher.url)
    set_option(page, "stages", '["deduplicate"]')
    job = start(page, server)
    expect(region(page, "Rows").locator("article")).to_have_count(8)
    expect(region(page, "Rows")).to_contain_text("manual.pdf · page")
    rows = read_jsonl(unzipped(page, "Download files", tmp_path / "got") / "rows.jsonl")
    assert {row["file"] for row in rows} == {"manual.pdf", "notes.md"}
    assert_fits_a_phone(page)

    page.route("**/rows/dropped*", lambda route: route.fulfill(status=500, json={"detail": "Not now."}), times=1)
    labelled(page, "Which rows").select_option("dropped")
    expect(region(page, "Rows").get_by_role("alert")).to_have_text("Not now.")
    expect(labelled(page, "Which rows")).to_have_value("rows")

    press(page, "Train with sft", "link")
    expect(picked(page, "Data")).to_have_text(f"{job['name']}: questions with answers")
    page.get_by_role("combobox", name="Data", exact=True).fill(f"{job['name']}:")
    offered = page.get_by_role("listbox").get_by_role("option")
    expect(offered).to_contain_text(["questions with answers", "prompts for rewards"])
    expect(offered.filter(has_text="pairs")).to_have_count(0)

    go(page, f"new/export?model={job['output']}")
    press(page, "Start")
    expect(page.get_by_role("alert")).to_have_text(f"The job {job['name']} makes no model to load.")


def test_when_no_draft_can_be_read_the_replies_are_shown(page, server, teacher, monkeypatch):
    monkeypatch.setattr(teacher, "reply", lambda it: MARKUP if "question" in fields_of(it) else classroom(it))
    open_job(page, server.ended(server.create("synth", SUMS | {"teacher_url": teacher.url, "rows": 2}), "failed"))
    expect(labelled(page, "Which rows")).to_have_value("dropped")
    expect(region(page, "Rows").locator("pre")).to_have_text([MARKUP] * 2)


def test_a_spent_budget_stands_out_and_is_raised(page, server, teacher):
    server.create("synth", SUMS | {"teacher_url": teacher.url, "token_budget": 200, "workers": 1}, name="thrifty")
    expect(page.get_by_role("row").filter(has_text="The token budget ran out")).to_contain_text("stopped")
    press(page, "thrifty", "link")
    expect(region(page, "Warnings")).to_contain_text("of 6 rows made")
    type_in(page, {"Token budget": 1000})
    press(page, "Resume")
    expect(page.locator(".status")).to_have_text("completed")
    expect(region(page, "Rows").locator("article")).to_have_count(6)
    expect(region(page, "Warnings")).to_be_hidden()
