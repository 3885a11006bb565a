"""The forms. No job is run here."""

import re

import pytest
from playwright.sync_api import expect

from tests.commands import write_jsonl
from tests.server.page.browsing import (
    MARKUP,
    assert_fits_a_phone,
    go,
    labelled,
    pick,
    picked,
    press,
    set_option,
    type_in,
)
from tests.server.serving import MODEL, PAIRS
from tests.text import make_rows

pytestmark = pytest.mark.jobs
ON_PAIRS = f"model_name_or_path={MODEL}&dataset_name={PAIRS}"


@pytest.fixture(autouse=True)
def nothing_is_queued(server):
    for kind in ("chat_prompt", "chat_completion"):
        write_jsonl(server.root / f"inputs/{kind}.jsonl", make_rows(kind))
    before = server.api.get("/jobs").json()["total"]
    yield
    assert server.api.get("/jobs").json()["total"] == before


def test_a_form_survives_another_method_back_and_a_reload(page):
    press(page, "New job", "link")
    type_in(page, {"Name": MARKUP, "Learning rate": "3e-4"})
    page.get_by_role("combobox", name="Model", exact=True).press("ArrowDown")
    page.get_by_role("option", name="tiny on the server").click()
    pick(page, "Data", "pairs.jsonl", "owner/rows")
    labelled(page, "Method").select_option("dpo")
    set_option(page, "beta", 0.3)
    page.reload()
    press(page, "Jobs", "link")
    expect(page.get_by_role("heading", name="Jobs")).to_be_visible()
    page.go_back()
    for label, value in {"Name": MARKUP, "Method": "dpo", "Learning rate": "3e-4", "beta": "0.3"}.items():
        expect(labelled(page, label)).to_have_value(value)
    expect(picked(page, "Model")).to_have_text("tiny")
    expect(picked(page, "Data")).to_have_text(["pairs.jsonl", "owner/rows"])
    labelled(page, "Method").select_option("sft")
    expect(page.get_by_text("Left out, as they do not apply here: beta.")).to_be_visible()
    assert_fits_a_phone(page)


def test_the_search_finds_lora_and_starts_nothing(page):
    go(page, f"new/train?method=dpo&{ON_PAIRS}")
    labelled(page, "Find an option").fill("lora")
    page.keyboard.press("Enter")
    expect(page.locator(".found")).to_contain_text("use_peft")
    expect(labelled(page, "lora_r")).to_be_visible()
    expect(labelled(page, "max_steps")).to_be_hidden()
    expect(page.get_by_role("button", name="Start")).to_be_visible()


def test_a_comparison_has_the_options_of_its_own_methods(page):
    go(page, "new/compare")
    pick(page, "Methods", "simpo")
    expect(labelled(page, "simpo_gamma").or_(labelled(page, "gamma"))).to_have_count(1)
    expect(labelled(page, "f_divergence_type")).to_have_count(0)
    pick(page, "Methods", "dpo")
    expect(labelled(page, "f_divergence_type")).to_have_count(1)
    expect(labelled(page, "beta")).to_have_accessible_description(re.compile(r"simpo: [\d.]+; dpo: 0\.1"))


def test_pairs_under_the_default_method_are_offered_dpo(page):
    go(page, f"new/train?{ON_PAIRS}")
    press(page, "Start")
    press(page, "Set method to dpo")
    expect(labelled(page, "Method")).to_have_value("dpo")
    labelled(page, "Method").select_option("grpo")
    expect(labelled(page, "num_generations")).to_have_count(1)
    press(page, "Start")
    press(page, "Go to reward_funcs")
    expect(page.get_by_role("combobox", name="Rewards")).to_be_focused()


def test_a_job_that_cannot_work_is_refused(page, teacher):
    for form, words in [
        ("train?method=dpo", "Fill in model_name_or_path and dataset_name"),
        (f"train?method=dpo&{ON_PAIRS}&learning_rate=fast", "learning_rate: Input should be a valid number"),
        (f"train?method=grpo&{ON_PAIRS}&reward_funcs=gsm8", "Did you mean gsm8k? Give one of gsm8k, math"),
        (f"train?method=kd&{ON_PAIRS}", "Give teacher_model_name_or_path"),
        (
            f"compare?methods=dpo&model_name_or_path={MODEL}&dataset_name=inputs/chat_completion.jsonl",
            "dpo cannot train",
        ),
        (f"compare?methods=dpo&{ON_PAIRS}&dataset_name=owner/more", "one data set"),
        (f"compare?methods=grpo&{ON_PAIRS}", "grpo learns from a reward"),
        (f"eval?model={MODEL}&dataset_name=inputs/chat_prompt.jsonl", "nothing to measure"),
        (f"eval?model={MODEL}", "no held-out rows"),
        (f"export?model={PAIRS}", "must be a model"),
        (f"export?model={MODEL}&format=gguf", "needs llama.cpp's"),
        (f"synth?task=Add.&teacher_url={teacher.url}", "Give teacher"),
    ]:
        go(page, f"new/{form}")
        press(page, "Start")
        expect(page.get_by_role("alert")).to_be_in_viewport()
        assert words in page.get_by_role("alert").inner_text()


def test_no_help_offers_what_the_server_forbids(server):
    for kind in ("train", "synth", "compare", "eval", "export"):
        options = server.api.get(f"/forms/{kind}", params={"method": "grpo"}).json()
        assert not [it["name"] for it in options if re.search(r"\.py\b|\bglob\b", it["help"])]
        assert {"llama_cpp", "task_path", "title", "file_names"}.isdisjoint(it["name"] for it in options)
