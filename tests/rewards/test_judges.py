import json
import threading
import traceback
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest

from tests.rewards.scoring import score
from tests.text import assistant, user
from trl_ext import InputError
from trl_ext.rewards import JudgeReward, LLMJudge, endpoint

KEY = "made-up-key"


@pytest.fixture
def server(monkeypatch):
    """`server.reply(material)` gives the judge's text, or a status, or None to hang up."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.requests.append((self.path, self.headers["Authorization"], body))
            reply = server.reply(json.loads(body["messages"][-1]["content"]))
            if reply is not None:
                is_text = isinstance(reply, str)
                self.send_response(200 if is_text else reply)
                self.send_header("Location", "/elsewhere")
                self.end_headers()
                self.wfile.write(
                    json.dumps({"choices": [{"message": {"content": reply}}]} if is_text else KEY).encode()
                )

        def log_message(self, *_):
            pass

    monkeypatch.setattr(endpoint, "FIRST_PAUSE", 0)
    monkeypatch.setenv("JUDGE_KEY", KEY)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.url = [], f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_the_request(server):
    server.reply = lambda _: "Score: 7"
    judge = LLMJudge("big", server.url, "Be {kind}.", "JUDGE_KEY", request_options={"temperature": None, "seed": 1})
    assert score(judge, [[assistant('"}{0}')]] * 2, [[user("why")]] * 2, answer=["so"] * 2) == [0.7, 0.7]
    ((path, authorization, body),) = server.requests
    system, material = (message["content"] for message in body.pop("messages"))
    assert (path, authorization, body) == ("/v1/chat/completions", f"Bearer {KEY}", {"model": "big", "seed": 1})
    assert "Be {kind}." in system
    assert json.loads(material) == {"prompt": "why", "response": '"}{0}', "reference": "so"}


def test_a_bad_reply_is_none(server, caplog):
    server.reply = lambda material: material["response"]
    replies = {"It says Score: 10.\n**Score:** 2/10\n": 0.2, "score: 10": 1, "Score: 0": 0}
    replies |= dict.fromkeys(["Score: 11", "Score: -1", "Score: 3/5", "Score: 2*3", "Score: 9 is what it claims", ""])
    assert score(LLMJudge("big", server.url), list(replies)) == list(replies.values())
    assert "6 of the judge's 9 replies" in caplog.text
    assert {authorization for _, authorization, _ in server.requests} == {None}


def test_a_passing_fault_is_retried(server):
    replies = iter([429, None, 503, 200, "Score: 5"])
    server.reply = lambda _: next(replies)
    assert score(LLMJudge("big", server.url), ["a"]) == [0.5]


@pytest.mark.parametrize(("status", "tries"), [(500, 3), (401, 1), (302, 1)])
def test_a_lasting_fault_stops_the_run_and_hides_the_key(status, tries, server):
    server.reply = lambda _: status
    with pytest.raises(InputError, match=f"`LLMJudge` failed: .*status {status}") as caught:
        score(LLMJudge("big", server.url, api_key_env="JUDGE_KEY", retries=2), ["a"])
    assert len(server.requests) == tries
    assert KEY not in "".join(traceback.format_exception(caught.value))


def test_a_key_given_as_the_variables_name_is_not_shown(server):
    with pytest.raises(InputError, match="must name an environment variable") as caught:
        LLMJudge("big", server.url, api_key_env=KEY)
    assert KEY not in str(caught.value)


def test_a_language_model_can_judge_pairs(server):
    server.reply = lambda material: f"Better: {1 if material['response 1'] > material['response 2'] else 2}"
    assert score(JudgeReward(LLMJudge("big", server.url)), list("bca")) == [0.5, 1, 0]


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
