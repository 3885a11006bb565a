"""Uploads, and the data check."""

import pytest
from openpyxl import Workbook
from playwright.sync_api import expect

from tests.commands import write_jsonl
from tests.server.page.browsing import (
    MARKUP,
    assert_fits_a_phone,
    fact,
    labelled,
    pick,
    picked,
    press,
    region,
    type_in,
    upload,
)
from tests.server.serving import MODEL, wait_for
from tests.text import make_rows

pytestmark = pytest.mark.jobs


def test_a_sheet_is_mended_with_the_checks_own_controls(page, tmp_path):
    book = Workbook()
    for cells in [["Frage", "Antwort"], ["why", MARKUP], [], ["what is the sky", None], ["how", "so"]]:
        book.active.append(cells)
    book.save(tmp_path / "sheet.xlsx")
    upload(page, tmp_path / "sheet.xlsx")
    expect(page.get_by_role("alert").first).to_contain_text("Cannot tell what sheet.xlsx is for")
    labelled(page, "Layout").select_option("sft")
    expect(fact(page, "Good rows")).to_have_text("0")
    expect(page.get_by_role("link", name="Train on")).to_have_count(0)

    labelled(page, "prompt").select_option("Frage")
    labelled(page, "completion").select_option("Antwort")
    expect(fact(page, "Good rows")).to_have_text("2")
    expect(region(page, "Bad rows")).to_contain_text("Row 4 of the sheet (data row 2)")
    expect(region(page, "Bad rows")).to_contain_text("what is the sky")
    expect(region(page, "Findings")).to_contain_text("without the model's chat template")
    press(page, "Read as chat")
    pick(page, "Model", "tiny")
    page.reload()
    expect(page.locator("pre mark").first).to_have_text(f"{MARKUP}<|im_end|>")
    assert_fits_a_phone(page)

    press(page, "Train on the 2 good rows", "link")
    expect(picked(page, "Data")).to_have_text("sheet.xlsx")
    expect(picked(page, "Model")).to_have_text("tiny")
    expect(labelled(page, "columns")).to_have_value("prompt=Frage,completion=Antwort")
    for switch in ("as_chat", "skip_bad_rows"):
        expect(labelled(page, switch)).to_be_checked()


def test_all_that_was_found_is_shown(page, tmp_path):
    long = "the sky is très blue and the café is über full"
    rows = [("why", long, "no"), ("how", long, "no"), ("why", long, "no"), ("how", "no", long), ("who", long, "no")]
    lines = ["prompt,good_answer,bad_answer", *map(",".join, rows)]
    (tmp_path / "votes.csv").write_bytes("\r\n".join(lines).encode("cp1252"))
    upload(page, tmp_path / "votes.csv")
    press(page, "Use chosen=good_answer,rejected=bad_answer")
    expect(fact(page, "Longer answer wins")).to_have_text("80%")
    expect(region(page, "Findings")).to_contain_text("votes.csv is read as")
    expect(region(page, "Duplicates").locator("b")).to_contain_text(["Row 2 of the sheet", "Row 4 of the sheet"])
    expect(region(page, "Contradictions").locator("b")).to_contain_text(["Row 3 of the sheet", "Row 5 of the sheet"])
    type_in(page, {"Encoding": "cp1252", "Length limit": 12})
    pick(page, "Model", "tiny")
    expect(fact(page, "Rows cut")).to_have_text("5")
    expect(region(page, "Findings")).not_to_contain_text("is read as")


def test_scored_answers_are_offered_a_method_that_takes_them(page, tmp_path):
    rows = [{"prompt": "why", "completion": answer, "score": score} for score, answer in enumerate(("no", "so"))]
    upload(page, write_jsonl(tmp_path / "scored.jsonl", rows))
    press(page, "Train on it", "link")
    expect(labelled(page, "Method")).to_have_value("rft")


def test_a_model_that_is_gone_or_broken_stops_no_check(page, tmp_path):
    page.evaluate("localStorage.model = 'jobs/0123456789ab/output'")
    upload(page, write_jsonl(tmp_path / "few.jsonl", make_rows("chat_pair", 3)))
    expect(fact(page, "Good rows")).to_have_text("3")
    expect(picked(page, "Model")).to_have_count(0)
    pick(page, "Model", "inputs/none")
    expect(page.get_by_role("alert").first).to_contain_text("checked without the model")
    expect(fact(page, "Good rows")).to_have_text("3")


def test_a_refused_file_is_named_and_the_others_arrive(page, tmp_path):
    files = [write_jsonl(tmp_path / name, make_rows("text", 2)) for name in ("one.jsonl", "two.exe", "three.jsonl")]
    upload(page, *files)
    expect(page.get_by_role("alert").filter(has_text="two.exe was not uploaded")).to_be_visible()
    expect(region(page, "Uploads").get_by_role("link", name="three.jsonl")).to_be_visible()
    for name in ("one.jsonl", "three.jsonl"):
        labelled(page, f"Choose {name}").check()
    press(page, "Train on these", "link")
    expect(picked(page, "Data")).to_have_text(["one.jsonl", "three.jsonl"])


def test_an_upload_shows_and_leaves_the_user_in_their_form(page, tmp_path):
    held = []
    page.route(
        "**/api/uploads", lambda route: held.append(route) if route.request.method == "POST" else route.continue_()
    )
    upload(page, write_jsonl(tmp_path / "slow.jsonl", make_rows("text", 2)))
    press(page, "New job", "link")
    expect(labelled(page, "Uploading slow.jsonl")).to_be_visible()
    wait_for(lambda: page.title() and held)
    held[0].continue_()
    expect(labelled(page, "Uploads in progress")).to_contain_text("Uploaded")
    expect(labelled(page, "Uploads in progress")).to_be_empty()
    pick(page, "Data", "slow.jsonl")
    assert "#/new/train" in page.url and "dataset_name=uploads" in page.url


def test_a_refused_delete_says_why_beside_the_file(page, server, tmp_path):
    rows = write_jsonl(tmp_path / "needed.jsonl", make_rows("chat_pair", 4))
    stored = server.api.post("/uploads", files={"file": (rows.name, rows.read_bytes())}).json()
    config = {"model_name_or_path": MODEL, "dataset_name": stored["path"]}
    job = server.create("train", config, method="dpo", name="the reader")
    server.api.post(f"/jobs/{job['id']}/cancel")
    server.ended(job, "cancelled")
    press(page, "Data", "link")
    press(page, "Delete needed.jsonl")
    reason = page.get_by_role("row").filter(has_text="needed.jsonl").get_by_role("alert")
    expect(reason).to_contain_text("The job the reader needs it")
    expect(reason).to_be_in_viewport()
    assert_fits_a_phone(page)
