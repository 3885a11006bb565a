"""The reward for code that passes its tests."""

import ast
import os
import re
import textwrap
import warnings
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

from trl_ext.errors import InputError
from trl_ext.generation.waiting import map_in_threads
from trl_ext.rewards.calling import NeedsSetUp, Scores, note_unscored
from trl_ext.rewards.sandbox import Sandbox
from trl_ext.rewards.texts import Text, after_thought, replies_of

if TYPE_CHECKING:  # so that importing a reward does not import torch
    from trl_ext.runtime import Runtime

FENCED = re.compile(r"```(\w*)[ \t\r]*\n(.*?)(?:^[ \t]*```|```[ \t]*$|\Z)", re.DOTALL | re.MULTILINE)


class _Case(NamedTuple):
    """The arguments of `Sandbox.passes`."""

    solution: str
    tests: str
    helpers: str
    entry_point: str


class CodeReward(NeedsSetUp):
    """1 if the first Python block, or else the whole completion, passes the assert statements in `answer`.

    With an `entry_point` column, rows are HumanEval's: a plain-text prompt is the start of the program, and `answer`
    defines `check(candidate)`.

    Args:
        timeout: Seconds for one completion.
        memory_mb: Address space for one completion.
        workers: How many run at once. The default is one for each core, up to 8.
        unsafe_no_sandbox: Run the code with the user's files, network and rights.
    """

    def __init__(
        self, timeout: float = 5.0, memory_mb: int = 1024, workers: int | None = None, unsafe_no_sandbox: bool = False
    ) -> None:
        if timeout <= 0 or memory_mb <= 0 or (workers is not None and workers <= 0):
            raise InputError("`timeout`, `memory_mb` and `workers` must be above 0.")
        self.__name__ = "code_unsandboxed" if unsafe_no_sandbox else "code"
        self._sandbox = Sandbox(timeout, memory_mb, isolated=not unsafe_no_sandbox)
        self._workers = workers or min(8, os.cpu_count() or 1)

    def set_up(self, runtime: "Runtime", template_options: dict[str, Any]) -> None:
        """Check that the sandbox works, before anything is generated."""
        if not self._sandbox.passes("from json import loads", "assert loads('1')"):
            raise InputError("The simplest program fails in the sandbox. Raise `timeout` or `memory_mb`.")

    def __call__(
        self,
        completions: list[Text],
        answer: list[Any],
        prompts: list[Text] | None = None,
        entry_point: list[str | None] | None = None,
        prompt_texts: list[str] | None = None,
        **_: Any,
    ) -> Scores:
        cases = []
        for row, (reply, tests) in enumerate(zip(replies_of(completions, prompt_texts), answer, strict=True)):
            name = entry_point[row] if entry_point else None
            start = str(prompts[row]) if name and prompts and isinstance(prompts[row], str) else ""
            tests = "\n".join(map(str, tests)) if isinstance(tests, list) else str(tests)
            if name and "def check(" in tests:
                tests += f"\ncheck({name})"
            program = start + _program(after_thought(reply), continues=bool(start))
            cases.append(_Case(program, tests, _helpers_in(start), name or ""))
        distinct = [case for case in dict.fromkeys(cases) if _tests_something(case.tests)]
        passed = map_in_threads(lambda case: float(self._sandbox.passes(*case)), distinct, self._workers)
        by_case = dict(zip(distinct, passed, strict=True))
        scores = [by_case.get(case) for case in cases]
        note_unscored(self.__name__, "tests that compile, and call or assert something", answer, scores)
        return scores


def _program(reply: str, continues: bool) -> str:
    blocks = (block for language, block in FENCED.findall(reply) if language.lower() in ("python", "python3", "py", ""))
    block = next(blocks, reply)
    return block if continues else textwrap.dedent(block)


def _helpers_in(start: str) -> str:
    """The whole statements at the start of a program. Tests that use them must not get the solution's version."""
    ends = [len(start), *reversed([line.start() for line in re.finditer(r"^\S", start, re.MULTILINE)])]
    for end in ends:
        with suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
            ast.parse(start[:end])
            return start[:end]
    return ""


def _tests_something(tests: str) -> bool:
    """Whether the tests compile, and call or assert something. If not, all programs would fail, or all pass."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(tests)
            compile(tree, "tests", "exec")
    except (SyntaxError, ValueError):
        return False
    run = [node for node in tree.body if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef)]
    return any(isinstance(node, ast.Assert | ast.Call) for statement in run for node in ast.walk(statement))


code = CodeReward()
code_unsandboxed = CodeReward(unsafe_no_sandbox=True)
