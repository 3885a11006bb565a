"""The teacher, the student and the translator. None is loaded before a call needs it."""

from typing import Any

from trl_ext.generation.chat import ChatModel
from trl_ext.generation.endpoints import AnthropicEndpoint, Endpoint, OpenAIEndpoint
from trl_ext.synthesis.config import SynthConfig
from trl_ext.synthesis.journal import Journal


def models_of(config: SynthConfig) -> dict[str, ChatModel]:
    limits = {name: getattr(config, name) for name in ("workers", "timeout", "retries", "reasoning_tokens")}
    models: dict[str, ChatModel] = {}
    if url := config.teacher_url:
        kind = AnthropicEndpoint if config.teacher_api == "anthropic" else OpenAIEndpoint
        models["teacher"] = kind(
            config.teacher, url, config.teacher_key_env, request_options=config.request_options, **limits
        )
    else:
        models["teacher"] = _local(config.teacher, config)
    if config.student and config.student_url:
        models["student"] = OpenAIEndpoint(config.student, config.student_url, config.student_key_env, **limits)
    elif config.student:
        models["student"] = _local(config.student, config)
    if config.translator:
        models["translator"] = _local(config.translator, config)
    return models


def identity_of(model: Any, journal: Journal) -> Any:
    """The identity that a model's calls are saved under. For a local model, it changes with the model's files."""
    if isinstance(model, Endpoint):
        return model.identity()
    from trl_ext.generation.model_files import model_digest

    return journal.identity_of(model.identity(), model_digest(model.home))


def _local(name: str, config: SynthConfig) -> ChatModel:
    from trl_ext.generation.local_model import LocalModel

    return LocalModel(name, precision="bfloat16", batch_size=1 if config.images else config.workers)
