"""An online run that is watched and cancelled, and what becomes of its checkpoint."""

import re
import zipfile

import pytest
import yaml
from playwright.sync_api import expect
from transformers import AutoModelForCausalLM

from tests.commands import read_jsonl, write_jsonl
from tests.server.page.browsing import (
    ask,
    assert_fits_a_phone,
    download,
    fact,
    labelled,
    open_job,
    pick,
    picked,
    press,
    region,
    set_option,
    signed_in,
    start,
    type_in,
    unzipped,
)
from tests.server.serving import ENDLESS, TRAINING, refusal, weights_in
from tests.text import make_rows

pytestmark = pytest.mark.jobs


@pytest.fixture(scope="module")
def cancelled(browser, server):
    rows = [row | {"answer": str(700 + number)} for number, row in enumerate(make_rows("chat_prompt", 12))]
    write_jsonl(server.root / "inputs/sums.jsonl", rows)
    config = {"dataset_name": "inputs/sums.jsonl", "reward_funcs": ["soft_math", "format"], "eval_split": 0.25}
    config |= {"num_generations": 2, "max_completion_length": 4, "learning_rate": 0.01}
    job = server.create("train", TRAINING | ENDLESS | config, method="grpo", name="sums")
    with signed_in(browser, server) as page:
        open_job(page, job)
        for _ in range(2):
            page.reload()
            expect(page.get_by_role("img", name="reward by step")).to_be_visible()
            expect(region(page, "Samples")).to_be_visible()
            expect(labelled(page, "Log")).not_to_be_empty()
        server.reaches(job, 9)
        press(page, "Cancel")
        expect(page.get_by_role("button", name="Resume")).to_be_visible()
    return server.ended(job, "cancelled")


def test_samples_are_paged_and_filtered_with_each_reward(page, server, cancelled):
    saved = read_jsonl(server.root / cancelled["output"] / "completions.jsonl")
    open_job(page, cancelled)
    samples, place = region(page, "Samples"), region(page, "Samples").get_by_role("status")
    expect(samples.locator("article").first).to_contain_text(f"Step {saved[-1]['step']}")
    expect(samples.locator("article").first).to_contain_text(f"Gold answer {saved[-1]['answer']}")
    expect(samples.locator(".sample").first).to_contain_text(
        re.compile(r"soft_math \S+ · format \S+ .*(cut off|finished)")
    )
    press(page, "Next")
    expect(place).to_have_text(f"9 to 16 of {len(saved):,}")
    type_in(page, {"Step": 2})
    expect(place).to_have_text("1 to 2 of 2")
    type_in(page, {"Step": "", "Search samples": saved[0]["answer"]})
    labelled(page, "Ending").select_option("length")
    wanted = [it for it in saved if it["answer"] == saved[0]["answer"] and it["stop_reason"] == "length"]
    expect(place).to_contain_text(f"of {len(wanted)}")
    assert_fits_a_phone(page)


def test_a_checkpoint_is_downloaded_chatted_with_and_exported(page, server, cancelled, tmp_path):
    open_job(page, cancelled)
    checkpoint = server.root / cancelled["models"][0]["path"]
    AutoModelForCausalLM.from_pretrained(unzipped(page, "Download", tmp_path))
    assert weights_in(tmp_path).equal(weights_in(checkpoint)) and not list(tmp_path.glob("*.pt"))
    expect(ask(page, "why")).not_to_have_text("…")

    press(page, "Export", "link")
    expect(picked(page, "Model")).to_have_text(f"sums: step {cancelled['progress']['done']}")
    exported = start(page, server)
    expect(fact(page, "Training that survived")).to_have_text("100%")
    assert weights_in(server.root / exported["output"]).equal(weights_in(checkpoint))
    archive = download(page, "Download").path()
    assert f"# `{exported['name']}`" in zipfile.ZipFile(archive).read("README.md").decode()
    assert "choose a model that it saved" in refusal(server.ask("export", {"model": cancelled["output"]}))


def test_a_checkpoint_is_measured_on_its_own_rows_and_a_benchmark(page, server, cancelled):
    # `datasets` takes a folder before a name on the Hub, so lm-eval's own task gets made-up documents.
    home, choices = server.root / "allenai/ai2_arc", {"text": ["yes", "why"], "label": ["A", "B"]}
    home.mkdir(parents=True)
    write_jsonl(
        home / "rows.jsonl", [{"question": f"why {it}", "choices": choices, "answerKey": "A"} for it in range(9)]
    )
    files = [{"split": split, "path": "rows.jsonl"} for split in ("train", "validation", "test")]
    card = yaml.safe_dump({"configs": [{"config_name": "ARC-Easy", "data_files": files}]})
    (home / "README.md").write_text(f"---\n{card}---\n", encoding="utf-8")

    open_job(page, cancelled)
    press(page, "Evaluate", "link")
    pick(page, "Benchmarks", "arc_eazy")
    press(page, "Start")
    expect(page.get_by_role("alert")).to_contain_text("Did you mean arc_easy?")
    press(page, "Remove arc_eazy")
    pick(page, "Benchmarks", "arc_easy")
    type_in(page, {"Examples": 1, "Documents of each": 4})
    set_option(page, "max_new_tokens", 4)
    measured = start(page, server)
    assert measured["result"]["rows"] == 3
    for words in ("reward", "arc_easy"):
        expect(region(page, "Result").get_by_role("row").filter(has_text=words).first).to_be_visible()
    assert_fits_a_phone(page)


def test_a_checkpoint_that_another_job_began_with_is_not_resumed_away(server, cancelled):
    follower = server.train(model_name_or_path=cancelled["models"][0]["path"])
    server.api.post(f"/jobs/{follower['id']}/cancel")
    server.ended(follower, "cancelled")
    assert follower["id"] in refusal(server.api.post(f"/jobs/{cancelled['id']}/resume"), 409)
