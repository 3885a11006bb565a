"""The quickest proof that trained weights reach a real vLLM. CI runs this file on each change."""

import pytest

from tests.training import logged, trained
from tests.vllm.comparing import GAP, GREEDY, PROMPTS, plain_greedy, through
from tests.vllm.servers import run_beside_vllm, servable

pytestmark = pytest.mark.vllm


def test_after_training_the_server_answers_as_the_trained_model(server, tmp_path, caplog):
    trainer = trained("GRPO", tmp_path, **through(server, max_steps=2))
    with trainer.learner.sampler.serving():
        got = [completion.tokens for completion in trainer.learner.sampler.generator.generate(PROMPTS, GREEDY)]
    assert got == [plain_greedy(trainer.model.eval(), prompt) for prompt in PROMPTS]
    assert got != [plain_greedy(servable(), prompt) for prompt in PROMPTS]
    assert max(logged(trainer, GAP)) < 0.01
    assert caplog.text.count("not the faster NCCL, as training runs on no CUDA device") == 1


def test_weights_take_nccls_routes_with_gloo_in_its_place(server, tmp_path):
    run_beside_vllm("linked", server.url, tmp_path)
