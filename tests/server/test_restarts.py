import sqlite3
import subprocess
import sys
from contextlib import closing

import psutil
import pytest

from tests.server.serving import ENDLESS, Server, wait_for, weights_in
from trl_ext import InputError
from trl_ext.server.config import ServerConfig
from trl_ext.server.store import JobStore

LONG = {"max_steps": 150, "save_steps": 10, "learning_rate": 1e-3}


def of_job(server, job):
    return [it for it in server.processes() if job["id"] in " ".join(it.cmdline())]


@pytest.mark.jobs
def test_a_job_outlives_the_server_a_stop_and_the_machine(tmp_path, tiny, hub):
    with Server(tmp_path / "workspace", tiny, hub) as server:
        job, unbroken = server.train(**LONG), server.train(**LONG)
        server.reaches(job, 1)
        for process in (running := of_job(server, job)):
            process.suspend()
        server.process.kill()
        server.process.wait()
        server.start()
        assert [server.read(it)["status"] for it in (job, unbroken)] == ["running", "queued"]
        assert of_job(server, job) == running
        for process in running:
            process.resume()

        server.process.terminate()
        server.process.wait()
        saved = list((server.root / job["output"]).glob("checkpoint-*"))
        assert saved and not of_job(server, job)
        server.start()
        wait_for(lambda: set((server.root / job["output"]).glob("checkpoint-*")) - set(saved))
        server.kill_all()
        assert not (server.root / job["output"] / "checkpoint-150").exists()

        server.start()
        got, want = (weights_in(server.root / server.ended(it)["output"]) for it in (job, unbroken))
        assert got.equal(want)


@pytest.mark.jobs
def test_a_job_of_two_processes_that_will_not_stop_is_killed(tmp_path, tiny, hub):
    with Server(tmp_path / "workspace", tiny, hub, "--processes", 2, "--stop_seconds", 1) as server:
        assert server.ended(server.train(use_cpu=True))["result"]["train_loss"] > 0
        job = server.train(**ENDLESS, use_cpu=True)
        server.reaches(job, 1)
        running = of_job(server, job)
        assert len(running) == 4  # the runner, the launcher and two ranks
        for process in running:
            process.suspend()
        server.api.post(f"/jobs/{job['id']}/cancel")
        server.ended(job, "cancelled")
        wait_for(lambda: all(not it.is_running() or it.status() == psutil.STATUS_ZOMBIE for it in running), 5)

        second = [sys.executable, "-m", "trl_ext", "serve", "--workspace", server.root, "--port", "0"]
        assert b"Another server" in subprocess.run(second, capture_output=True, timeout=60).stderr


def test_a_store_of_a_later_release_is_left_alone(tmp_path):
    with closing(sqlite3.connect(tmp_path / "jobs.sqlite")) as database:
        database.execute("PRAGMA user_version = 3")
    with pytest.raises(InputError, match="newer trl-ext"):
        JobStore(tmp_path / "jobs.sqlite")


@pytest.mark.parametrize("url", ["https://me:secret@host/v1", "https://host/v1?key=secret"])
def test_no_key_is_stored_as_part_of_an_endpoint(url):
    with pytest.raises(InputError, match="login or query"):
        ServerConfig(endpoints={url: None})
