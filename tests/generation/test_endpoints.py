import json
import subprocess
import sys
import threading
import time
import traceback
from pathlib import Path

import pytest

from tests.distributed.launching import free_port
from tests.endpoint import KEY, Raw, Reasoner, refusal
from tests.text import user
from trl_ext import InputError
from trl_ext.generation.chat import Ask, Reply
from trl_ext.generation.endpoints import AnthropicEndpoint, EndpointError, OpenAIEndpoint
from trl_ext.generation.local_model import LocalModel
from trl_ext.rewards import LLMJudge

ASK = Ask([user("why")], max_tokens=8)
SCHEMA = {"type": "object", "properties": {"a": {"type": "string"}}}
both = pytest.mark.parametrize("kind", [OpenAIEndpoint, AnthropicEndpoint])


@both
def test_only_the_named_key_is_sent(kind, endpoint, monkeypatch):
    for name in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"):
        monkeypatch.setenv(name, "for-another-server")
    endpoint.reply = lambda _: "so"
    assert kind("big", endpoint.url, "SOME_KEY").reply([ASK]) == [Reply("so", False, 7, 3)]
    kind("big", endpoint.url).reply([ASK])
    with_key, without = (request.headers for request in endpoint.requests)
    assert with_key["Authorization"] == f"Bearer {KEY}" and not {"authorization", "x-api-key"} & set(
        map(str.lower, without)
    )
    assert "for-another-server" not in f"{with_key}{without}"


@both
def test_passing_faults_are_retried(kind, endpoint):
    replies = iter([429, None, 503, Raw(200, '{"choices": [{"mess'), "so"])
    endpoint.reply = lambda _: next(replies)
    assert kind("big", endpoint.url).reply([ASK])[0].text == "so"


def test_retry_after_is_respected(endpoint):
    replies = iter([Raw(429, headers={"Retry-After": "1"}), "so"])
    endpoint.reply = lambda _: next(replies)
    OpenAIEndpoint("big", endpoint.url).reply([ASK])
    assert endpoint.requests[1].time - endpoint.requests[0].time >= 1


@both
@pytest.mark.parametrize(
    ("status", "tries", "error"), [(500, 3, EndpointError), (401, 1, InputError), (302, 1, InputError)]
)
def test_a_lasting_fault_hides_the_key(kind, status, tries, error, endpoint):
    endpoint.reply = lambda _: status
    with pytest.raises(error, match=f"status {status}") as caught:
        kind("big", endpoint.url, "SOME_KEY", retries=2).reply([ASK])
    assert len(endpoint.requests) == tries
    assert KEY not in "".join(traceback.format_exception(caught.value))


def test_a_key_given_as_the_variables_name_is_not_shown(endpoint):
    with pytest.raises(InputError, match="must name an environment variable") as caught:
        OpenAIEndpoint("big", endpoint.url, KEY)
    assert KEY not in str(caught.value)


def test_one_refused_request_is_told_from_wrong_settings(endpoint):
    endpoint.reply = lambda request: 400 if request.text == "why" else "yes"
    assert "status 400" in OpenAIEndpoint("big", endpoint.url).reply([ASK])[0].refusal
    endpoint.reply = lambda _: 400
    with pytest.raises(InputError, match="refuses these settings"):
        OpenAIEndpoint("big", endpoint.url).reply([ASK])


def test_structured_output_is_given_up_where_it_is_refused(endpoint):
    endpoint.reply = lambda request: 400 if "response_format" in request.body else "{}"
    replies = OpenAIEndpoint("big", endpoint.url).reply([Ask([user("why")], schema=SCHEMA)] * 3)
    assert [reply.text for reply in replies] == ["{}"] * 3
    assert endpoint.requests[0].body["response_format"]["json_schema"]["schema"] == SCHEMA
    assert sum("response_format" in request.body for request in endpoint.requests) == 2


def test_a_field_is_given_up_only_if_any_request_with_it_is_refused(endpoint):
    quoting = refusal("Unsupported content: 'what temperature is it?'")
    endpoint.reply = lambda request: quoting if request.text == "why" else "yes"
    model = OpenAIEndpoint("big", endpoint.url)
    assert [bool(reply.refusal) for reply in model.reply([ASK, Ask([user("how")])])] == [True, False]
    assert all("temperature" in request.body for request in endpoint.requests)


@pytest.mark.parametrize("options", [{"temperature": 0.5}, {"max_tokens": 9}], ids=str)
def test_a_field_that_the_user_set_is_not_given_up(endpoint, options):
    endpoint.reply = Reasoner(lambda _: "so")
    with pytest.raises(InputError, match=f"refuses these settings.*'{next(iter(options))}'"):
        OpenAIEndpoint("big", endpoint.url, request_options=options).reply([ASK])


def test_a_temperature_out_of_range_is_an_error(endpoint):
    endpoint.reply = lambda _: refusal("Invalid 'temperature': decimal above maximum value. Expected a value <= 2.")
    with pytest.raises(InputError, match="above maximum"):
        OpenAIEndpoint("big", endpoint.url).reply([Ask([user("why")], temperature=3)])


def test_the_room_for_reasoning_shrinks_to_the_servers_context(endpoint):
    endpoint.reply = Reasoner(lambda _: "so", "vllm", context=4096)
    assert OpenAIEndpoint("big", endpoint.url).reply([ASK])[0].text == "so"


def test_a_model_that_does_not_reason_keeps_its_limit(endpoint):
    cut = {"choices": [{"message": {"content": "so and"}, "finish_reason": "length"}]}
    endpoint.reply = lambda _: Raw(200, json.dumps(cut))
    assert all(reply.is_cut for reply in OpenAIEndpoint("big", endpoint.url).reply([ASK] * 2))
    assert [request.body["max_tokens"] for request in endpoint.requests] == [8, 8]


def test_anthropics_shapes(endpoint):
    endpoint.reply = lambda _: "{}"
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    messages = [{"role": "system", "content": "Be brief."}, user([image, {"type": "text", "text": "what"}])]
    AnthropicEndpoint("big", endpoint.url.removesuffix("/v1")).reply([Ask(messages, schema=SCHEMA)])
    (request,) = endpoint.requests
    assert (request.path, request.body["system"]) == ("/v1/messages", "Be brief.")
    assert request.body["output_config"] == {"format": {"type": "json_schema", "schema": SCHEMA}}
    source = {"type": "base64", "media_type": "image/png", "data": "AAAA"}
    assert request.body["messages"][0]["content"][0] == {"type": "image", "source": source}


def test_requests_overlap_up_to_the_bound(endpoint):
    three, running, most = threading.Barrier(3, timeout=20), set(), []

    def reply(request):
        running.add(request.text)
        three.wait()
        most.append(len(running))
        three.wait()
        running.remove(request.text)
        return "Score: 1"

    endpoint.reply = reply
    assert LLMJudge("big", endpoint.url, workers=3)(["q"] * 9, list("abcdefghi")) == [0.1] * 9
    assert max(most) == 3


@pytest.mark.jobs
def test_a_real_server_answers_as_the_model_does_here(tiny, tmp_path):
    port = free_port()
    command = [
        Path(sys.executable).with_name("transformers"),
        "serve",
        tiny,
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
    ]
    with (tmp_path / "log").open("wb") as log, subprocess.Popen(command, stdout=log, stderr=log) as server:
        try:
            model, replies = OpenAIEndpoint(tiny, f"http://127.0.0.1:{port}/v1", retries=0), None
            while not replies:
                assert server.poll() is None, (tmp_path / "log").read_text(encoding="utf-8")
                try:
                    replies = model.reply([ASK])
                except EndpointError as error:
                    assert "status" not in str(error)
                    time.sleep(0.5)
        finally:
            server.terminate()
    (wanted,) = LocalModel(tiny, precision="float32").reply([ASK])
    assert json.dumps(replies[0].text) == json.dumps(wanted.text)
    assert (replies[0].input_tokens, replies[0].output_tokens) == (wanted.input_tokens, wanted.output_tokens)
