import shutil
import time
import zipfile

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.commands import read_jsonl, write_jsonl
from tests.server.serving import ENDLESS, MODEL, PAIRS, TRAINING
from tests.synthesis.documents import write_pdf
from tests.text import assistant, make_rows, user

pytestmark = pytest.mark.jobs

QUIET = [f"--disable-{it}" for it in ("gpu", "quic", "background-networking", "component-update", "sync")]
MARKUP = "<img src=x><b>sky</b>"
expect.set_options(timeout=120_000)


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=QUIET)


@pytest.fixture
def page(browser, server):
    page, faults = browser.new_page(), []
    page.set_default_timeout(120_000)
    page.on("pageerror", lambda error: faults.append(error))
    page.on("request", lambda request: request.url.startswith(server.url) or faults.append(request.url))
    page.goto(server.link)
    expect(page.get_by_role("heading", name="Jobs")).to_be_visible()
    assert server.token not in page.url
    yield page
    assert not page.context.cookies()  # a browser would send one to every port of the host
    page.close()
    assert not faults


def press(page, name, role="button"):
    page.get_by_role(role, name=name, exact=True).press("Enter")


def type_in(page, **values):
    for label, value in values.items():
        page.get_by_label(label, exact=True).fill(str(value))


def upload(page, path):
    press(page, "Data", "link")
    page.get_by_label("Upload files").set_input_files(path)


def test_from_an_upload_to_a_download(page, tmp_path):
    rows = [{"prompt": [user("why")], "completion": [assistant(MARKUP)]}, *make_rows("chat_completion", 7)]
    upload(page, write_jsonl(tmp_path / "rows.jsonl", rows))
    expect(page.get_by_text("Good rows")).to_be_visible()
    type_in(page, Model=MODEL)
    press(page, "Check")
    expect(page.locator("pre mark").first).to_have_text(f"{MARKUP}<|im_end|>")
    press(page, "Train on it", "link")
    type_in(page, learning_rate="fast", name=MARKUP)
    press(page, "Start")
    expect(page.get_by_role("alert")).to_contain_text("`learning_rate`")
    type_in(page, learning_rate="1e-3")
    press(page, "Start")
    expect(page.get_by_role("heading", name=MARKUP)).to_be_visible()
    with page.expect_download() as download:
        press(page, "Download", "link")
    assert "model.safetensors" in zipfile.ZipFile(download.value.path()).namelist()
    expect(page.get_by_text("trl-ext sft ")).to_be_visible()

    type_in(page, Message="why")
    press(page, "Send")
    expect(page.locator(".turn.assistant")).not_to_have_text("…")
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360 and not page.locator("main img").count()


def test_a_run_is_watched_through_a_reload_cancelled_and_compared(page, server):
    other, job = (
        server.train(),
        server.train("grpo", **ENDLESS, reward_funcs="format", num_generations=2, max_completion_length=4),
    )
    page.goto(f"{server.url}/#/job/{job['id']}")
    for _ in range(2):
        expect(page.get_by_role("img", name="reward by step")).to_be_visible()
        expect(page.get_by_role("heading", name="Samples")).to_be_visible()
        expect(page.get_by_label("Log")).not_to_be_empty()
        page.reload()
    press(page, "Cancel")
    expect(page.get_by_role("button", name="Resume")).to_be_visible()
    assert server.read(job)["status"] == "cancelled"
    press(page, "Jobs", "link")
    for it in (other, job):
        page.locator(f"#choose-{it['id']}").check()
    press(page, "Compare chosen runs")
    expect(page.get_by_role("img", name="loss by step").locator("polyline")).to_have_count(2)


def test_rows_stand_beside_their_passages(page, teacher, tmp_path):
    upload(page, write_pdf(tmp_path / "manual.pdf"))
    press(page, "Make data from it", "link")
    type_in(page, task="Ask about the pump.", rows=3, teacher="big", teacher_url=teacher.url)
    page.get_by_text("more options").click()
    type_in(page, stages='["deduplicate"]')
    press(page, "Start")
    expect(page.locator(".pair").first).to_contain_text("manual.pdf · page")
    expect(page.locator(".pair")).to_have_count(3)


def test_a_spent_budget_stands_out_and_is_raised(page, server, teacher):
    options = {"task": "Sum.", "rows": 6, "teacher": "big", "teacher_url": teacher.url, "answer_tag": "####"}
    server.create("synth", options | {"token_budget": 200, "workers": 1}, name="sums")
    expect(page.get_by_role("row").filter(has_text="The token budget ran out")).to_contain_text("stopped")
    press(page, "sums", "link")
    expect(page.get_by_label("Warnings")).to_contain_text("of 6 rows made")
    type_in(page, **{"Token budget": 1000})
    press(page, "Resume")
    expect(page.locator(".status")).to_have_text("completed")
    expect(page.locator(".pair")).to_have_count(6)
    expect(page.get_by_label("Warnings")).to_be_hidden()


def test_a_run_that_learnt_nothing_and_rows_that_were_trained_on_are_named(page, server):
    write_jsonl(
        server.root / "inputs/mixed.jsonl", read_jsonl(server.root / PAIRS)[:2] + make_rows("chat_pair", 3, seed=1)
    )
    job = server.create("train", TRAINING | {"learning_rate": 0}, method="dpo", name="idle")
    measured = server.create(
        "eval", {"model": job["output"], "dataset_name": "inputs/mixed.jsonl", "max_new_tokens": 2}
    )
    (warning,) = server.ended(job)["warnings"]
    assert "learnt nothing" in warning
    expect(page.get_by_role("row").filter(has_text=warning).last).to_contain_text("completed with warnings")
    press(page, "idle", "link")
    expect(page.get_by_label("Warnings")).to_have_text(warning)

    assert server.ended(measured)["result"]["rows"] == 3
    page.clock.install()
    page.goto(f"{server.url}/#/job/{measured['id']}")
    expect(page.get_by_label("Warnings")).to_contain_text("Left out 2 rows")
    report = page.get_by_role("link", name="Report")
    first = report.get_attribute("href")
    time.sleep(1)  # a key's expiry is in whole seconds
    page.clock.fast_forward("01:01")
    expect(report).not_to_have_attribute("href", first)
    with page.expect_popup() as popup:
        report.click()
    expect(popup.value.get_by_text("Left out 2 rows")).to_be_visible()
