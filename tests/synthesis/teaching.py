"""A paid teacher's stand-in, which sets sums and solves them. Its reply depends on the request alone."""

import json
import random
import re
from dataclasses import replace

from tests.commands import read_jsonl
from trl_ext.synthesis import SynthConfig, synthesize


def fields_of(request):
    return tuple(re.findall(r'"(\w+)"', request.text.rpartition("Reply with one JSON object")[2]))


def sum_in(request):
    return sum(map(int, re.findall(r"What is (\d+) plus (\d+)", request.text)[-1]))


def teacher(request):
    rng, fields = random.Random(str(request.body)), fields_of(request)
    if "question" in fields:
        first, second = rng.randrange(10**6), rng.randrange(10**6)
        return reply(fields, first + second, question=f"What is {first} plus {second}?")
    if "solution" in fields or "answer" in fields:
        return reply(fields, sum_in(request))
    lists = {"topics": [f"topic {number}" for number in range(20)], "keywords": ["sums"]}
    return json.dumps({name: lists.get(name, True) for name in fields})


def reply(fields, answer, **more):
    values = {"solution": "Add them.", "final_answer": str(answer), "answer": str(answer)} | more
    return json.dumps({name: values[name] for name in fields})


def settings(endpoint, folder, **options):
    endpoint.reply = endpoint.reply or teacher
    usual = {"task": "Add numbers.", "rows": 6, "teacher": "big", "teacher_url": endpoint.url, "answer_tag": "####"}
    return usual | {"output_dir": str(folder / "out"), "workers": 4} | options


def make(endpoint, folder, **options):
    """The run's record, and its rows."""
    config = SynthConfig(**settings(endpoint, folder, **options))
    return synthesize(config), read_jsonl(folder / config.output_dir / "rows.jsonl")


def drafting(*pairs):
    """A first stage that puts these questions and answers in place of the drafts, in any order."""
    left = list(pairs)

    def given(sample, _):
        question, answer = left.pop(0)
        return replace(sample, question=question, answer=answer)

    return given


def dropped(record):
    return {reason: count for stage in record["stages"] for reason, count in stage["dropped"].items()}


def classroom(request):
    """The student is always right below 10, half of the time below 100, and else never."""
    if request.body["model"] == "small":
        total = sum_in(request)
        return f"#### {total + (total >= 100 or (total >= 10 and request.body['seed'] % 2))}"
    if way := re.search("a little (harder|easier)", request.text):
        first = 20 if way[1] == "harder" else 70
        return reply(fields_of(request), "a slip", question=f"What is {first} plus 5?")
    return teacher(request)
