"""How fast a busy server lists its jobs. See docs/server.md."""

import asyncio
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import httpx2
import tyro

from tests.commands import write_jsonl
from tests.text import make_rows
from tests.training import save_tiny
from trl_ext.server.store import JobRecord, JobStore, new_id

TRAINING = {"model_name_or_path": "inputs/tiny", "dataset_name": "inputs/pairs.jsonl", "max_steps": 10**6}


async def measure(link: str, streams: int, requests: int) -> None:
    url, token = link.strip().split("/#token=")
    options = {"headers": {"Authorization": f"Bearer {token}"}, "limits": httpx2.Limits(), "timeout": 120}
    async with httpx2.AsyncClient(base_url=f"{url}/api", **options) as api:
        job = (await api.post("/jobs", json={"kind": "train", "method": "dpo", "config": TRAINING})).json()["id"]
        steps: Counter[int] = Counter()

        async def listen(number: int) -> None:
            async with api.stream("GET", f"/jobs/{job}/events") as response:
                async for part in response.aiter_bytes():
                    steps[number] += part.count(b"event: metrics")

        listeners = asyncio.gather(*map(listen, range(streams)))
        while len(+steps) < streams and not listeners.done():
            await asyncio.sleep(0.1)
        for limit in (50, 1000):
            times = []
            for _ in range(requests):
                began = time.perf_counter()
                (await api.get("/jobs", params={"limit": limit})).raise_for_status()
                times.append(1000 * (time.perf_counter() - began))
                await asyncio.sleep(0.03)
            median, slow = statistics.median(times), statistics.quantiles(times, n=20)[-1]
            print(f"Listing {limit:,} jobs: median {median:.0f} ms, 95th percentile {slow:.0f} ms")
        (await api.post(f"/jobs/{job}/cancel")).raise_for_status()  # so it was running throughout
        await listeners
        print(f"Each of {len(steps)} streams got at least {min(steps.values())} steps.")


def main(jobs: int = 1000, streams: int = 100, requests: int = 300) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        save_tiny((root := Path(scratch)) / TRAINING["model_name_or_path"])
        write_jsonl(root / TRAINING["dataset_name"], make_rows("chat_pair", 64))
        store = JobStore(root / "jobs.sqlite")
        for number in range(jobs):
            store.save(JobRecord(new_id(), "train", "dpo", f"Run {number}", TRAINING, status="completed"))
        command = [sys.executable, "-m", "trl_ext", "serve", "--workspace", scratch, "--port", "0"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
            try:
                asyncio.run(measure(server.stdout.readline(), streams, requests))
            finally:
                server.terminate()


if __name__ == "__main__":
    tyro.cli(main)
