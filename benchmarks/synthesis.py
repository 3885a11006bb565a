"""How busy a synthesis keeps a slow endpoint, and whether its memory grows. See docs/synthesis.md."""

import asyncio
import json
import sys
import tempfile
import time
from pathlib import Path

import psutil
import tyro


class SlowTeacher:
    """Answers each request after a fixed time, and takes little of the CPU for it."""

    def __init__(self, latency: float) -> None:
        self.latency, self.answered = latency, list[float]()

    async def __call__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            while head := await reader.readuntil(b"\r\n\r\n"):
                asked = json.loads(await reader.readexactly(int(head.lower().split(b"content-length:")[1].split()[0])))
                await asyncio.sleep(self.latency)
                seed = asked["seed"]
                fields = {"topics": [str(seed)], "question": f"What is {seed} plus {seed % 977}?", "answer": "A sum."}
                body = json.dumps({"choices": [{"message": {"content": json.dumps(fields)}}]})
                head = f"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
                writer.write((head + body).encode())
                self.answered.append(time.monotonic())
        except asyncio.IncompleteReadError:
            writer.close()


async def measure(rows: int, workers: int, latency: float, stages: tuple[str, ...]) -> None:
    server = await asyncio.start_server(teacher := SlowTeacher(latency), "127.0.0.1", 0)
    with tempfile.TemporaryDirectory() as scratch:
        config = {"task": "Add.", "rows": rows, "workers": workers, "stages": stages, "output_dir": f"{scratch}/out"}
        config |= {"teacher": "slow", "teacher_url": f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1"}
        Path(scratch, "synth.yaml").write_text(json.dumps(config), encoding="utf-8")
        began, memory = time.monotonic(), list[tuple[int, int]]()
        process = psutil.Popen([sys.executable, "-m", "trl_ext", "synth", f"{scratch}/synth.yaml"], stdout=sys.stderr)
        while process.poll() is None:
            memory.append((len(teacher.answered), process.memory_info().rss))
            await asyncio.sleep(0.1)
    if process.returncode:
        sys.exit("The run failed.")
    calls, seconds = len(teacher.answered), time.monotonic() - began
    ideal, calling = calls * latency / workers, teacher.answered[-1] - teacher.answered[0] + latency
    print(f"{calls:,} calls: {ideal / calling:.0%} of the ideal rate, and {ideal / seconds:.0%} with start and export")
    for share in (0.1, 0.5, 1):
        peak = max(rss for done, rss in memory if done <= share * calls)
        print(f"Peak by {share:.0%} of the calls: {peak / 1e6:.0f} MB")


def main(
    rows: int = 50_000, workers: int = 64, latency: float = 0.2, stages: tuple[str, ...] = ("deduplicate",)
) -> None:
    asyncio.run(measure(rows, workers, latency, stages))


if __name__ == "__main__":
    tyro.cli(main)
