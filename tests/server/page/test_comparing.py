"""A comparison and its winner, runs laid over one another, and what an evaluation warns of."""

import time

import pytest
from playwright.sync_api import expect

from tests.commands import read_jsonl, write_jsonl
from tests.server.page.browsing import (
    ask,
    assert_fits_a_phone,
    labelled,
    open_job,
    pick,
    picked,
    press,
    region,
    start,
    unzipped,
)
from tests.server.serving import PAIRS, TRAINING, refusal, weights_in
from tests.text import make_rows

pytestmark = pytest.mark.jobs


@pytest.fixture(scope="module")
def idle(server):
    return server.ended(server.create("train", TRAINING | {"learning_rate": 0}, method="dpo", name="idle"))


def test_a_comparisons_winner_is_used(page, server, tmp_path):
    config = TRAINING | {"methods": ["simpo", "sft"], "eval_split": 0.3, "max_new_tokens": 2, "learning_rate": 0.01}
    job = server.ended(server.create("compare", config, name="the race"))
    winner = next(it["label"] for it in job["result"]["ranking"] if it["label"] != "base")
    open_job(page, job)
    expect(region(page, "Result")).to_contain_text(job["result"]["verdict"])
    expect(page.get_by_role("columnheader", name="Against the base")).to_be_visible()
    expect(ask(page, "why")).not_to_have_text("…")
    with page.expect_download():
        press(page, "Download files", "link")
    assert_fits_a_phone(page)

    press(page, "Export", "link")
    expect(picked(page, "Model")).to_have_text(f"the race: {winner}")
    start(page, server)
    got = weights_in(unzipped(page, "Download", tmp_path))
    assert got.equal(weights_in(server.root / job["output"] / f"runs/{winner}-seed=42"))
    assert f"# `Export of the race: {winner}`" in (tmp_path / "README.md").read_text(encoding="utf-8")

    open_job(page, job)
    press(page, "Evaluate", "link")
    measured = start(page, server)["result"]["measures"]["nll"]["mean"]
    ranked = next(it for it in job["result"]["ranking"] if it["label"] == winner)
    assert measured == pytest.approx(ranked["measures"]["nll"]["mean"], rel=1e-3)
    assert "Choose one of its runs" in refusal(server.ask("export", {"model": job["output"]}))


def test_a_run_is_run_again_with_a_change_and_laid_over_the_first(page, server, idle):
    (warning,) = idle["warnings"]
    assert "learnt nothing" in warning
    expect(page.get_by_role("row").filter(has_text="idle")).to_contain_text("completed with warnings")
    press(page, "idle", "link")
    expect(region(page, "Warnings")).to_contain_text("learnt nothing")
    press(page, "Run again", "link")
    labelled(page, "Learning rate").fill("0.01")
    again = start(page, server)
    assert again["config"] == idle["config"] | {"learning_rate": 0.01}

    press(page, "Overlay", "link")
    pick(page, "Runs", "idle")
    expect(page.get_by_role("img", name="loss by step").locator("polyline")).to_have_count(2)
    expect(region(page, "Settings that differ").locator("tbody tr")).to_have_text(["learning_rate0.010"])
    expect(region(page, "Settings that differ").get_by_role("columnheader")).to_have_text(
        ["Setting", "idle (2)", "idle"]
    )
    press(page, "Jobs", "link")
    for name in ("idle", "idle (2)"):
        labelled(page, f"Choose {name}").check()
    press(page, "Overlay runs")
    expect(picked(page, "Runs")).to_have_text(["idle", "idle (2)"])
    assert_fits_a_phone(page)


def test_an_evaluation_names_the_trained_rows_and_its_report_has_its_name(page, server, idle):
    write_jsonl(
        server.root / "inputs/mixed.jsonl", read_jsonl(server.root / PAIRS)[:2] + make_rows("chat_pair", 3, seed=1)
    )
    config = {"model": idle["output"], "dataset_name": "inputs/mixed.jsonl", "max_new_tokens": 2}
    measured = server.ended(server.create("eval", config, name="the <i>exam"))
    assert measured["result"]["rows"] == 3
    page.clock.install()
    open_job(page, measured)
    expect(region(page, "Warnings")).to_contain_text("Left out 2 rows")
    assert_fits_a_phone(page)
    assert page.locator("td[data-label=Change]").first.is_visible()

    report = page.get_by_role("link", name="Report")
    first = report.get_attribute("href")
    time.sleep(1)  # a key's expiry is in whole seconds
    page.clock.fast_forward("01:01")
    expect(report).not_to_have_attribute("href", first)
    with page.expect_popup() as popup:
        report.click()
    expect(popup.value.get_by_role("heading", name="the <i>exam")).to_be_visible()
    expect(popup.value.get_by_text("Left out 2 rows")).to_be_visible()
    assert str(server.root) not in popup.value.content()
