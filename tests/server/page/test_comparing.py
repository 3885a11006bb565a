"""A comparison, and what becomes of its winner."""

import time

import pytest
from playwright.sync_api import expect

from tests.server.page.browsing import (
    ask,
    assert_fits_a_phone,
    open_job,
    pick,
    picked,
    press,
    region,
    set_option,
    start,
    type_in,
    unzipped,
)
from tests.server.serving import TRAINING, refusal, weights_in

pytestmark = pytest.mark.jobs


@pytest.fixture(scope="module")
def race(server):
    config = TRAINING | {"methods": "simpo", "eval_split": 0.3, "max_new_tokens": 2, "learning_rate": 0.01}
    return server.ended(server.create("compare", config, name="the race"))


def test_the_winner_is_chatted_with_downloaded_and_can_be_exported(page, server, race, tmp_path):
    open_job(page, race)
    expect(region(page, "Result")).to_contain_text(race["result"]["verdict"])
    expect(page.get_by_role("columnheader", name="Against the base")).to_be_visible()
    expect(ask(page, "why")).not_to_have_text("…")
    got = weights_in(unzipped(page, "Download", tmp_path))
    assert got.equal(weights_in(server.root / race["output"] / "runs/simpo-seed=42"))
    assert "# `the race: simpo" in (tmp_path / "README.md").read_text(encoding="utf-8")
    assert_fits_a_phone(page)

    press(page, "Export", "link")
    expect(picked(page, "Model")).to_have_text("the race: simpo")
    press(page, "Start")
    press(page, "Cancel")  # a checkpoint's export is run to its end
    server.ended({"id": page.url.rpartition("/")[2]}, "cancelled")
    assert "Choose one of its runs" in refusal(server.ask("export", {"model": race["output"]}))


def test_the_winner_is_evaluated_without_its_trained_rows_and_the_report_has_the_name(page, server, race):
    page.clock.install()
    open_job(page, race)
    press(page, "Evaluate", "link")
    pick(page, "Data", "pairs.jsonl")
    type_in(page, {"Name": "the <i>exam"})
    set_option(page, "max_new_tokens", 2)
    measured = start(page, server)["result"]["measures"]["nll"]["mean"]
    ranked = next(it for it in race["result"]["ranking"] if it["label"] == "simpo")
    assert measured == pytest.approx(ranked["measures"]["nll"]["mean"], rel=1e-3)
    expect(region(page, "Warnings")).to_contain_text("Left out 8 rows")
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
    expect(popup.value.get_by_text("Left out 8 rows")).to_be_visible()
    assert str(server.root) not in popup.value.content()
