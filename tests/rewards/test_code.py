import socket
import time

import pytest

from tests.rewards.scoring import config, score
from tests.text import assistant
from trl_ext import InputError
from trl_ext.rewards import CodeReward, Router
from trl_ext.rewards.reward_set import RewardSet

RIGHT = "def add(a, b):\n    return a + b\n"
TESTS = "assert add(1, 2) == 3"


def run(program, reward="code"):
    return score(reward, [f"{program}\n{RIGHT}"], answer=[TESTS])[0]


def test_only_code_that_passes_its_tests_scores():
    cases = {
        RIGHT: 1,
        f"Here:\n```bash\nls\n```\n```python\n{RIGHT}```\nUse it:\n```python\nadd(1)\n```": 1,
        f"<think>```python\nwrong\n```</think>```py\n{RIGHT}": 1,
        f"import hashlib, sqlite3, typing\n{RIGHT}if __name__ == '__main__':\n    input()": 1,
        f"print('x' * 10**7)\nopen('scratch', 'w').write('x')\n{RIGHT}": 1,
        RIGHT.replace("+", "-"): 0,
        "": 0,
        "def add(a, b): pass": 0,
        "import sys\nsys.exit(0)": 0,
        "import os\ndef add(a, b): os._exit(0)": 0,
        "import os\nprint('passed', flush=True)\nos.write(3, b'passed')\nos._exit(0)": 0,
        "import builtins\nbuiltins.exec = lambda *_: None": 0,
    }
    completions = [[assistant(text)] for text in cases]
    assert score("code", completions, answer=[TESTS] * len(cases)) == list(cases.values())


def test_tests_may_be_a_list_and_must_test_something():
    in_main = "if __name__ == '__main__':\n    assert add(1, 1) == 3"
    answers = [[TESTS, TESTS], [TESTS, "assert False"], in_main, "def check(f):\n    assert f", "18", "assert (", None]
    assert score("code", [RIGHT] * 7, answer=answers) == [1, 0, 0, None, None, None, None]


def test_humanevals_layout():
    completions = ["    return a + b", f"```python\n{RIGHT}```", "", "    return 0"]
    columns = {"answer": ["def check(f):\n    assert f(1, 2) == 3"] * 4, "entry_point": ["add"] * 4}
    assert score("code", completions, ['def add(a, b):\n    """Sum."""\n'] * 4, **columns) == [1, 1, 0, 0]


@pytest.mark.parametrize(
    "program",
    [
        "open({secret!r}).read()",
        "open({secret!r} + '.new', 'w').close()",
        "import socket\nsocket.create_connection(('127.0.0.1', {port}), 2)",
        "import os\nif os.fork() == 0: os._exit(0)",
        "import threading\nthreading.Thread().start()",
        "for name in 'abc': open(name, 'wb').write(bytes(2**23))",
    ],
)
def test_what_works_outside_the_sandbox_fails_inside(program, tmp_path):
    (secret := tmp_path / "secret").touch()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        program = program.format(secret=str(secret), port=listener.getsockname()[1])
        assert run(program) == 0
        assert list(tmp_path.iterdir()) == [secret]
        assert run(program, "code_unsandboxed") == 1


def test_the_environment_is_hidden(monkeypatch):
    monkeypatch.setenv("TEST_SECRET", "1")
    assert run("import os\nassert 'TEST_SECRET' not in os.environ") == 1


def test_memory_is_limited():
    assert [run("bytes(2**28)", CodeReward(memory_mb=size)) for size in (128, 512)] == [0, 1]


@pytest.mark.parametrize("program", ["while True: print('x' * 999)", "import time\ntime.sleep(20)"])
def test_time_is_limited(program):
    began = time.monotonic()
    assert CodeReward(timeout=0.2)([f"{program}\n{RIGHT}"], [TESTS]) == [0]
    assert time.monotonic() - began < 10


@pytest.mark.parametrize("reward", ["code", Router("kind", {"python": "code"})])
def test_without_a_sandbox_it_refuses_at_once(reward, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(InputError, match=r"apt install bubblewrap\n.*`code_unsandboxed`"):
        RewardSet([reward], config())
    assert run("", "code_unsandboxed") == 1


def test_a_broken_sandbox_is_an_error_and_not_a_zero(tmp_path, monkeypatch):
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho no namespaces >&2\nexit 1\n", encoding="utf-8")
    (tmp_path / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(InputError, match="does not start: no namespaces"):
        CodeReward()([RIGHT], [TESTS])
