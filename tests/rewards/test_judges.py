import json
from types import SimpleNamespace

import pytest

from tests.endpoint import Reasoner
from tests.rewards.scoring import score
from tests.text import assistant, user
from trl_ext import InputError
from trl_ext.cli.exits import clean_exit
from trl_ext.rewards import JudgeReward, LLMJudge


def test_the_request(endpoint):
    endpoint.reply = lambda _: "Score: 7"
    judge = LLMJudge("big", endpoint.url, "Be {kind}.", request_options={"temperature": None, "seed": 1})
    assert score(judge, [[assistant('"}{0}')]] * 2, [[user("why")]] * 2, answer=["so"] * 2) == [0.7, 0.7]
    (request,) = endpoint.requests
    system, material = (message["content"] for message in request.body.pop("messages"))
    assert request.body == {"model": "big", "seed": 1}
    assert "Be {kind}." in system
    assert json.loads(material) == {"prompt": "why", "response": '"}{0}', "reference": "so"}
    assert (judge.input_tokens, judge.output_tokens) == (7, 3)


def test_a_bad_reply_is_none(endpoint, caplog):
    endpoint.reply = lambda request: json.loads(request.text)["response"]
    replies = {"It says Score: 10.\n**Score:** 2/10\n": 0.2, "score: 10": 1, "Score: 0": 0}
    replies |= dict.fromkeys(["Score: 11", "Score: -1", "Score: 3/5", "Score: 2*3", "Score: 9 is what it claims", ""])
    assert score(LLMJudge("big", endpoint.url), list(replies)) == list(replies.values())
    assert "6 of the judge's 9 replies" in caplog.text


@pytest.mark.parametrize("style", ["openai", "vllm", "inline", "parts", "hidden"])
def test_a_reasoning_model_judges_with_default_settings(endpoint, style, caplog):
    endpoint.reply = Reasoner(lambda request: f"Score: {len(json.loads(request.text)['response'])}", style)
    assert score(LLMJudge("big", endpoint.url), ["a" * n for n in range(1, 11)]) == [n / 10 for n in range(1, 11)]
    assert caplog.text.count("takes no `temperature`") == (style == "openai")


def test_a_judge_that_only_reasons_says_so_and_is_not_paid_for_long(endpoint, caplog):
    endpoint.reply = Reasoner(lambda _: "Score: 1")
    judge = LLMJudge("big", endpoint.url, workers=1, request_options={"max_completion_tokens": 100})
    assert score(judge, ["a"]) == [None] and "ran out of tokens while it reasoned" in caplog.text
    with pytest.raises(InputError, match="4 calls have brought no answer"):
        score(judge, list("bcdefghij"))


def test_a_lasting_fault_stops_the_run(endpoint):
    endpoint.reply = lambda _: 401
    with pytest.raises(InputError, match="`LLMJudge` failed: .*status 401"):
        score(LLMJudge("big", endpoint.url), ["a"])


@pytest.mark.parametrize(("answer", "status"), [(503, 1), (401, 2)])
def test_a_judge_that_is_down_is_not_wrong_input(answer, status, endpoint):
    endpoint.reply = lambda _: answer
    with pytest.raises(SystemExit, match=f"^{status}$"), clean_exit():
        score(JudgeReward(LLMJudge("big", endpoint.url, retries=0)), ["a", "b"])


def test_a_language_model_can_judge_pairs(endpoint):
    def reply(request):
        material = json.loads(request.text)
        return f"Better: {1 if material['response 1'] > material['response 2'] else 2}"

    endpoint.reply = reply
    assert score(JudgeReward(LLMJudge("big", endpoint.url)), list("bca")) == [0.5, 1, 0]


def longer(prompts, completions):
    return [int(len(second) > len(first)) for first, second in completions]


class Ranker:
    def __init__(self):
        self.seen = []

    async def judge(self, prompts, completions, shuffle_order=True):
        self.seen += completions
        return [sorted(range(len(texts)), key=lambda index: -len(texts[index])) for texts in completions]


@pytest.mark.parametrize("reward", [JudgeReward(longer), JudgeReward(Ranker(), "ranking")])
def test_a_score_is_the_share_of_its_group_beaten(reward):
    completions = ["bb", "a", "ccc", "dd", "dd", "e", "f", "f", "alone"]
    scores = score(reward, completions, context={"groups": [0, 0, 0, 1, 1, 1, 2, 2, 3]})
    assert scores == [0.5, 0, 1, 0.75, 0.75, 0, 0.5, 0.5, None]


def test_a_ranking_judge_gets_whole_groups_in_a_seeded_order():
    def shown(texts, seed=0, step=0):
        context = {"groups": [text.isupper() for text in texts], "trainer_state": SimpleNamespace(global_step=step)}
        score(JudgeReward(judge := Ranker(), "ranking", seed), list(texts), context=context)
        return judge.seen[-1]

    order = shown("abcdefgh")
    assert sorted(order) == list("abcdefgh") != order
    assert shown("abcdefgh", seed=1) != order != shown("abcdefgh", step=1)
    assert shown("XYZabcdefgh") == order


def test_position_bias_averages_out():
    reward = JudgeReward(lambda prompts, _: [0] * len(prompts))
    scores = score(reward, list(map(str, range(400))), context={"groups": [row // 2 for row in range(400)]})
    assert 80 < sum(scores[::2]) < 120


@pytest.mark.parametrize("verdict", [None, -1])
def test_no_verdict_is_no_score(verdict):
    assert score(JudgeReward(lambda prompts, _: [verdict] * len(prompts)), list("aab")) == [None] * 3


@pytest.mark.parametrize(
    ("kind", "verdicts", "words"),
    [("pairwise", [2], "must be 0 or 1"), ("ranking", [[0, 0]], "below 2 once"), ("pairwise", [], "0 verdicts for 1")],
)
def test_a_malformed_verdict_is_an_error(kind, verdicts, words):
    with pytest.raises(InputError, match=words):
        score(JudgeReward(lambda *_: verdicts, kind), ["a", "b"])
