"""The page when its server goes away."""

import subprocess

import pytest
from playwright.sync_api import expect

from tests.commands import write_jsonl
from tests.server.page.browsing import go, open_job, signed_in
from tests.server.serving import Server
from trl_ext.server.events import EVENTS
from trl_ext.server.store import JobRecord, JobStore, new_id

pytestmark = pytest.mark.jobs


def test_an_old_link_signs_no_one_out(page, server):
    page.goto(f"{server.url}/#token=of-an-earlier-start")
    expect(page.get_by_text("still signed in")).to_be_visible()
    page.reload()
    expect(page.get_by_role("heading", name="Jobs")).to_be_visible()


def test_more_runs_are_overlaid_than_a_browser_has_connections(page, server):
    store, runs = JobStore(server.root / "jobs.sqlite"), []
    for number in range(8):
        runs.append(store.save(JobRecord(new_id(), "train", "sft", f"waits {number}", status="held")))
        (folder := server.root / "jobs" / runs[-1].id).mkdir()
        write_jsonl(folder / EVENTS, [{"event": "metrics", "data": {"step": it, "loss": number}} for it in (1, 2)])
    go(page, f"compare/{','.join(run.id for run in runs)}")
    expect(page.get_by_role("img", name="loss by step").locator("polyline")).to_have_count(8)
    open_job(page, server.read(vars(runs[0])))


def test_a_stop_is_quiet_and_the_page_tells_of_it(browser, tmp_path, tiny, hub, monkeypatch):
    monkeypatch.setenv("TRL_EXT_TOKEN", "the-same-at-each-start")
    server = Server(tmp_path / "workspace", tiny, hub)
    job = JobStore(server.root / "jobs.sqlite").save(JobRecord(new_id(), "export", None, "waits", status="held"))
    try:
        with signed_in(browser, server.start(stderr=subprocess.PIPE)) as page:
            with page.expect_response("**/events*"):
                open_job(page, server.read(vars(job)))
            server.process.terminate()
            assert server.process.communicate()[1] == ""
            expect(page.get_by_text("cannot be reached")).to_be_visible()
            expect(page.get_by_text("unknown")).to_be_visible()
            expect(page.get_by_text("held")).to_be_hidden()
            server.start("--port", server.url.rpartition(":")[2])
            expect(page.get_by_text("held")).to_be_visible()
    finally:
        server.kill_all()
