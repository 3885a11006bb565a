"""A run that fails, is run again and is used, and the list of jobs."""

import re

import pytest
from playwright.sync_api import expect

from tests.commands import write_jsonl
from tests.server.page.browsing import (
    MARKUP,
    ask,
    assert_fits_a_phone,
    download,
    labelled,
    open_job,
    pick,
    picked,
    press,
    region,
    signed_in,
    start,
    type_in,
    unzipped,
)
from tests.server.serving import TRAINING, wait_for
from tests.text import make_rows
from trl_ext.server.events import frame

pytestmark = pytest.mark.jobs
NAME = f"{MARKUP} {'a-very-long-name' * 9}"


@pytest.fixture(scope="module")
def failed(server, tmp_path_factory):
    """Three of its rows turn out to be too long only once they are tokenised."""
    rows = make_rows("chat_pair", 12)
    for row in rows[:3]:
        row["prompt"][0]["content"] *= 60
    path = write_jsonl(tmp_path_factory.mktemp("rows") / "votes.jsonl", rows)
    stored = server.api.post("/uploads", files={"file": (path.name, path.read_bytes())}).json()
    config = TRAINING | {"dataset_name": stored["path"], "use_peft": True, "max_length": 100}
    return server.ended(server.create("train", config, method="dpo", name=NAME), "failed")


@pytest.fixture(scope="module")
def mended(browser, server, failed):
    with signed_in(browser, server) as page:
        open_job(page, failed)
        expect(region(page, "Error")).to_contain_text("votes.jsonl, row 1")
        press(page, "Run again with skip_bad_rows", "link")
        expect(labelled(page, "skip_bad_rows")).to_be_focused()
        expect(picked(page, "Data")).to_have_text("votes.jsonl")
        return start(page, server)


def test_a_failed_job_is_run_again_with_the_setting_that_its_error_names(page, failed, mended):
    assert mended["config"] == failed["config"] | {"skip_bad_rows": True} and mended["name"] == f"{NAME} (2)"
    open_job(page, mended)
    expect(region(page, "Warnings")).to_contain_text("Dropped 3 of 12 rows in votes.jsonl")
    expect(region(page, "Warnings")).to_be_in_viewport()
    expect(labelled(page, "Log")).to_contain_text("Dropped 3 of 12 rows in votes.jsonl")
    assert "Dropped 3 of 12" in download(page, "Download log").path().read_text(encoding="utf-8")
    assert_fits_a_phone(page)


def test_an_adapter_says_what_it_needs_and_its_card_has_names(page, mended, tmp_path):
    open_job(page, mended)
    expect(region(page, "Model")).to_contain_text("loads only on top of tiny")
    card = (unzipped(page, "Download adapter", tmp_path) / "README.md").read_text(encoding="utf-8")
    assert f"# `{mended['name']}`" in card and "Data: `votes.jsonl`" in card and "on top of `tiny`" in card
    assert (tmp_path / "adapter_model.safetensors").exists()


def test_the_list_is_searched_and_filtered(page, failed, mended):
    rows = page.locator("tbody tr")
    type_in(page, {"Search jobs": "VOTES.json tiny very-long"})
    expect(rows).to_have_count(2)
    for name in ("tiny", "votes.jsonl"):
        expect(rows.first.get_by_role("cell", name=name, exact=True)).to_be_in_viewport(ratio=1)
    labelled(page, "Status").select_option("failed")
    page.reload()
    expect(rows).to_have_count(1)
    expect(rows).to_contain_text("cannot train")
    assert_fits_a_phone(page)
    labelled(page, "Kind").select_option("export")
    expect(page.get_by_text("No job matches.")).to_be_visible()


def test_a_run_is_run_again_with_a_change_and_laid_over_the_first(page, server, mended):
    open_job(page, mended)
    press(page, "Run again", "link")
    type_in(page, {"Learning rate": 0, "Name": "idle"})
    assert start(page, server)["config"] == mended["config"] | {"learning_rate": 0}
    expect(region(page, "Warnings")).to_contain_text("learnt nothing")

    press(page, "Overlay", "link")
    pick(page, "Runs", mended["name"])
    expect(page.get_by_role("img", name="loss by step").locator("polyline")).to_have_count(2)
    settings = region(page, "Settings that differ")
    expect(settings.get_by_role("columnheader")).to_have_text(["Setting", "idle", mended["name"]])
    expect(settings.get_by_role("cell")).to_have_text(["learning_rate", "0", "default"])
    press(page, "Jobs", "link")
    expect(page.get_by_role("row").filter(has_text="idle")).to_contain_text("completed with warnings")
    for name in ("idle", mended["name"]):
        labelled(page, f"Choose {name}").check()
    press(page, "Overlay runs")
    expect(picked(page, "Runs")).to_have_text(["idle", mended["name"]])
    assert_fits_a_phone(page)


def test_the_chat_shows_only_what_the_model_got(page, mended):
    open_job(page, mended)
    unanswered = []
    page.route("**/chat", lambda route: unanswered.append(route), times=1)
    type_in(page, {"Message": "who"})
    press(page, "Send")
    wait_for(lambda: page.title() and unanswered)
    press(page, "Reset")
    page.get_by_text("Sampling").click()
    type_in(page, {"Longest reply": 2, "Temperature": 0})
    expect(ask(page, "why\u00a0" * 40 + MARKUP)).to_contain_text("Cut off at 2 tokens.")

    page.route("**/chat", lambda route: route.fulfill(body=frame("error", "No memory.")), times=1)
    ask(page, "how")
    expect(region(page, "Model").get_by_role("alert")).to_have_text("No memory.")
    expect(labelled(page, "Message")).to_have_value("how")
    expect(page.locator(".turn")).to_have_count(2)

    long_reply = frame("piece", "line\n") * 80 + frame("result", {"text": "line\n" * 80, "stop_reason": "stop"})
    page.route("**/chat", lambda route: route.fulfill(body=long_reply), times=1)
    with page.expect_request("**/chat") as sent:
        ask(page, "what")
    assert [turn["role"] for turn in sent.value.post_data_json["messages"]] == ["user", "assistant", "user"]
    assert labelled(page, "Conversation").evaluate(
        "it => it.scrollTop > 0 && it.scrollHeight - it.scrollTop - it.clientHeight < 2"
    )


def test_long_and_flat_curves_and_long_logs_are_told_truly(page, mended):
    """No run that is quick enough has such events, so they are made up."""
    metrics = [{"step": step, "loss": 0.69314 + step * 1e-7} for step in range(1, 601)]
    metrics[-1]["eval_loss"] = 0.5
    events = [frame("metrics", line) for line in metrics] + [frame("log", f"line {it}") for it in range(3000)]
    page.route(
        "**/events*", lambda route: route.fulfill(body="".join(events) + frame("status", {"status": "completed"}))
    )
    open_job(page, mended)
    loss, held_out = (
        page.locator("figure").filter(has=labelled(page, f"{it} by step")) for it in ("loss", "eval_loss")
    )
    expect(loss).to_contain_text("the mean of 3 logged steps")
    expect(loss.locator("figcaption")).to_have_text(re.compile(r"last\s*0\.6932$"))
    labels = loss.locator("text.value").all_text_contents()
    assert len(set(labels)) == len(labels) > 1
    assert held_out.locator("circle").bounding_box()["width"] >= 8
    expect(labelled(page, "Log")).to_have_text(
        re.compile(r"^line 0\s.*1,000 lines only in the download.*line 2999\s*$", re.S)
    )
