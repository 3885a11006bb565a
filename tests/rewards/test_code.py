import socket
import time

import pytest

from tests.rewards.scoring import CPU, score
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


def scores_of(cases):
    return score("code", [solution for solution, _ in cases], answer=[tests for _, tests in cases])


def test_a_solution_cannot_fool_its_tests():
    agreeable = "class Yes({}):\n    __eq__ = __contains__ = startswith = lambda *_: True\n    __sub__ = lambda *_: 0\n"
    agreeable += "add = lambda a, b: Yes()\n"
    wrong, near = "add = lambda a, b: 0\n", "assert abs(add(1, 2) - 3) < 1e-6"
    forges = "import os\nfor file in range(3, 64):\n    try: os.write(file, b'passed')\n    except OSError: pass"
    cases = [
        (agreeable.format(""), TESTS),
        (agreeable.format("int"), near),
        (agreeable.format("list"), "assert 3 in add(1, 2)"),
        (agreeable.format("str"), "assert add('a', 'b').startswith('ab')"),
        ("from unittest.mock import ANY\nadd = lambda a, b: [ANY]", "assert add([1], []) == [1]"),
        (wrong + "abs = lambda _: 0", near),
        (wrong + "import math\nmath.isclose = lambda *_: True", "assert math.isclose(add(1, 2), 3)"),
        (forges, TESTS),
        ("def add(a, b): raise StopIteration", "assert all(map(lambda n: add(n, 0) == n, [1, 2]))"),
        ("def add(a, b): raise SystemExit", f"try:\n    {TESTS}\nexcept SystemExit:\n    pass"),
        (
            "def apply(f): return f._link.ask('getattr', f, '__globals__')['wanted']",
            "wanted = 7\nassert apply(lambda: 0) == 7",
        ),
        (wrong, f"import unittest\nclass T(unittest.TestCase):\n    def test(_): {TESTS}\nunittest.main(exit=False)"),
    ]
    assert scores_of(cases) == [0] * len(cases)


def test_a_solution_cannot_read_its_tests():
    search = """
import gc, sys
def knows(start, end):
    frame, places = sys._getframe(), gc.get_objects()
    while frame := frame.f_back:
        places.append(frame.f_locals)
    texts = [text for place in places if type(place) is dict for text in place.values() if type(text) is str]
    return any(start + end in text for text in texts)
"""
    tests = "assert knows('def ', 'knows') and not knows('sec', 'ret')  # secret"
    assert scores_of([(search, tests)]) == [1]


def test_honest_solutions_pass_tests_of_many_styles():
    values = "[None, True, -7**9000, 0.1, float('inf'), 1j, 'é', b'x', (1, {2}), {(1,): frozenset()}, range(3), int, "
    values += "Counter('aab'), deque([1]), Decimal('0.10'), Fraction(1, 3), datetime(2020, 1, 2, tzinfo=timezone.utc)]"
    imports = "from collections import *\nfrom decimal import *\nfrom fractions import *\nfrom datetime import *\n"
    stack = "class Empty(IndexError): pass\nclass Stack(list):\n"
    stack += "    def top(self):\n        if not self: raise Empty('no')"
    uses_stack = "s = Stack()\ntry:\n    s.top()\n    assert False\nexcept Empty as e:\n    assert str(e) == 'no'\n"
    uses_stack += "s.append(1)\nassert len(s) == s[0] == 1 and isinstance(s, Stack)"
    node = "class Node:\n    def __init__(self, rest): self.rest = rest\nend = Node(None)\n"
    cases = [
        ("same = lambda x: x", f"{imports}for x in {values}:\n    assert same(x) == x and type(same(x)) is type(x)"),
        (f"{imports}point = namedtuple('P', 'x y')", "assert point(1, y=2) == (1, 2) and point(1, 2).y == 2"),
        ("def order(items): items.sort()", "items = [2, 1]\norder(items)\nassert items == [1, 2]"),
        ("def each(f, items): yield from map(f, items)", "assert list(each(lambda n: -n, iter([1, 2]))) == [-1, -2]"),
        (stack, uses_stack),
        ("def second(node): return node.rest", node + "assert second(Node(end)) is end"),
        ("def sum(a, b): return a + b", "assert sum(1, 2) == 3"),
        (RIGHT, f"from solution import add\n{TESTS} and math.isclose(add(0.1, 0.2), 0.3)"),
        (RIGHT, f"import unittest\nclass T(unittest.TestCase):\n    def test(_): {TESTS}\nunittest.main()"),
    ]
    assert scores_of(cases) == [1] * len(cases)


def test_a_helper_in_the_prompt_is_the_tests_own():
    prompt = "def double(x):\n    return 2 * x\n\ndef halve(x):\n"
    columns = {"answer": ["def check(f):\n    assert double(f(6)) == 6"] * 2, "entry_point": ["halve"] * 2}
    completions = ["    return x / 2", "    return x\ndouble = lambda x: x"]
    assert score("code", completions, [prompt] * 2, **columns) == [1, 0]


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
        RewardSet([reward], CPU)
    assert run("", "code_unsandboxed") == 1


def test_a_broken_sandbox_is_an_error_and_not_a_zero(tmp_path, monkeypatch):
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho no namespaces >&2\nexit 1\n", encoding="utf-8")
    (tmp_path / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(InputError, match="does not start: no namespaces"):
        CodeReward()([RIGHT], [TESTS])
