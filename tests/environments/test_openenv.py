"""Against OpenEnv's own server and classes. `make test-environments` installs it."""

import socket
import threading
import time
from concurrent.futures import CancelledError
from contextlib import contextmanager
from importlib import import_module

import pytest
import uvicorn

from tests.commands import read_jsonl, run
from tests.environments.scripts import script
from tests.text import user
from tests.training import build, logged, trained
from trl_ext import InputError, OpenEnv, RewardError
from trl_ext.environments.lookup import find_environment
from trl_ext.generation.episodes import Episode

pytestmark = pytest.mark.environments
SIZES = {"num_generations": 2, "per_device_train_batch_size": 4, "max_steps": 2, "reward_funcs": None}


@pytest.fixture
def games():
    return import_module("tests.environments.games")


@contextmanager
def serving(kind, action, sessions):
    from openenv.core.env_server import Observation, create_fastapi_app

    app = create_fastapi_app(kind, action, Observation, max_concurrent_envs=sessions)
    server = uvicorn.Server(uvicorn.Config(app, log_level="critical"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        while thread.is_alive() and not server.started:
            time.sleep(0.01)
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = server.force_exit = True
            thread.join()


def clumsy_then_counting(prompt):
    replies = ["hm", '{"number": "x"}', *(f'I say {{"number": {number}}}.' for number in range(3))]
    return replies[prompt.count("<|im_start|>assistant") - 1]


@pytest.mark.parametrize("is_served", [True, False])
def test_an_episode_earns_its_steps_rewards(is_served, games, tiny, tmp_path, capsys, monkeypatch):
    script(monkeypatch, clumsy_then_counting)
    with serving(games.Guessing, games.Guess, 32) as url:
        name = f"openenv:{url},size=60" if is_served else f"{games.__file__}:Guessing"
        flags = "--output_dir", tmp_path, "--max_rows", 6, "--max_new_tokens", 900
        run(capsys, "eval", tiny, "--environment_factory", name, *flags)
    rows = read_jsonl(tmp_path / "rows.jsonl")
    seeds = [int(row["prompt"][0]["content"].split()[1]) for row in rows]
    assert [row["measures"]["reward"] for row in rows] == [1 - 0.25 * (seed % 3) for seed in seeds]
    assert [row["measures"]["turns"] for row in rows] == [3 + seed % 3 for seed in seeds]
    assert "number: Input should be a valid integer" in rows[0]["answers"][0]["text"]
    assert set(seeds).isdisjoint(row["seed"] for row in OpenEnv(games.Guessing).rows("train"))


def test_a_class_is_trained_with_one_task_to_a_group(games, tmp_path):
    trainer = trained("GRPO", tmp_path, rows=False, environment_factory=games.Echo, log_completions=True, **SIZES)
    lines = read_jsonl(tmp_path / "completions.jsonl")
    prompts = [line["prompt"][0]["content"] for line in lines]
    assert prompts[::2] == prompts[1::2] and len(set(prompts)) == 4
    for line in lines:
        assert line["reward"] == sum(line["completion"][0]["content"].strip().encode()) % 5
    assert max(logged(trainer, "grad_norm")) > 0


def test_a_server_needs_room_for_one_round(games, tmp_path):
    options = SIZES | {"rows": False, "max_steps": 4, "max_tool_calling_iterations": 1}
    with serving(games.Guessing, games.Guess, 4) as url:
        trainer = trained("GRPO", tmp_path / "a", environment_factory=OpenEnv(url, 20, invalid_reward=-2), **options)
    assert logged(trainer, "reward") == [-2] * 4
    with serving(games.Guessing, games.Guess, 1) as url, pytest.raises(RewardError, match="max_concurrent_envs"):
        trained("GRPO", tmp_path / "b", environment_factory=OpenEnv(url, 20), **options)


def test_an_episode_that_is_given_up_frees_its_session(games, monkeypatch, tmp_path):
    opened, closed, reset = [], [], games.Guessing.reset
    monkeypatch.setattr(games.Guessing, "reset", lambda self, seed: opened.append(self) or reset(self, seed))
    monkeypatch.setattr(games.Guessing, "close", lambda self: closed.append(self))
    sampler = build("GRPO", tmp_path, rows=False, environment_factory=games.Guessing, **SIZES).steps.sampler
    (caller := sampler.queue.caller()).close()
    with pytest.raises(CancelledError):
        sampler.runner.run([Episode({"prompt": [user("")], "seed": 1}, [])], caller, sampler.sampling)
    assert closed == opened != []


def test_an_environment_that_ignores_its_seed_is_refused(games, tmp_path):
    with pytest.raises(RewardError, match="began differently"):
        trained("GRPO", tmp_path, rows=False, environment_factory=OpenEnv(games.Unseeded, 20), **SIZES)
    with pytest.raises(InputError, match="Give its class"):
        find_environment(games.Guessing())


def test_mcp_tools_are_listed_and_called(games):
    from openenv.core.env_server import CallToolAction

    with serving(games.Adding, CallToolAction, 2) as url:
        for given in (url, games.Adding):
            episode = OpenEnv(given)()
            assert "Add two numbers." in episode.reset(prompt=[user("")], seed=0)
            assert "42" in episode.step('{"tool_name": "add", "arguments": {"a": 40, "b": 2}}')[0]
            episode.get_reward()
