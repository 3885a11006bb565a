"""Write a run's model as a folder that plain transformers and vLLM load, or as GGUF, and check it."""

import re
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import HfApi
from torch import Tensor

from trl_ext.engine.media import MediaInputs
from trl_ext.errors import InputError, logger
from trl_ext.media.processing import MediaProcessor, tokenizer_of
from trl_ext.models import tokenizing
from trl_ext.models.outputs import PROBE
from trl_ext.runs import checkpoints, merging, survival
from trl_ext.runs.card import model_card, run_title, write_card
from trl_ext.runs.folder import check_writable, explaining_write_errors, has_weights
from trl_ext.runs.gguf.tools import Gguf
from trl_ext.runs.gguf.writer import GgufWriter, check_kind
from trl_ext.runs.probes import Probes
from trl_ext.runs.record import read_run
from trl_ext.runs.survival import Survival

# The mean error allowed, as a share of the spread of the logits. A quantised base also rounds its activations.
TOLERANCES = {"float32": 1e-3, "float16": 0.03, "bfloat16": 0.1}
QUANTISED_TOLERANCE = 0.1
LARGEST_ROUNDING_ERROR = 0.5  # nats a token


@dataclass(frozen=True)
class Export:
    """What was written, and what its checks found. docs/export.md explains each field."""

    source: Path
    output: Path
    logit_error: float
    summary: str
    survived: float | None = None
    survived_margin: float | None = None
    training_change: float | None = None
    rounding_error: float | None = None
    file: Path | None = None
    reply: str | None = None
    warnings: list[str] = field(default_factory=list)


def export(
    run: Path,
    output: Path,
    dtype: str = "float32",
    trust_remote_code: bool = False,
    gguf: Gguf | None = None,
    allow_loss: bool = False,
) -> Export:
    """Merge the run's model and save it. `output` appears only after what was saved has passed every check."""
    source, options = find_model(run), {"trust_remote_code": trust_remote_code}
    _check_places(source, output)
    record, step, title = _run_of(source)
    model = merging.load_trained(source, options)
    if gguf:
        check_kind(model)
    processing_class = tokenizing.load_processing_class(
        tokenizing.tokenizer_home(str(source), model), options, model.config
    )
    expected = _logits(model, processing_class)
    allowed = max(TOLERANCES[dtype], QUANTISED_TOLERANCE if getattr(model, "is_quantized", False) else 0)
    model = merging.merged(model)
    is_rounded = gguf is not None or dtype != "float32"
    probes = None
    if is_rounded and model.can_generate():
        probes = Probes(model, processing_class, record.get("config", {}).get("system_prompt"))
    with tempfile.TemporaryDirectory(dir=output.absolute().parent, prefix=f".{output.name}-") as temporary:
        draft = Path(temporary) / "model"
        with explaining_write_errors(output):
            model.to(getattr(torch, dtype)).save_pretrained(draft)
            processing_class.save_pretrained(draft)
        del model
        model = merging.load_trained(draft, options)
        logit_error = _check_logits(_logits(model, processing_class), expected, allowed, dtype)
        found: dict[str, Any] = {}
        if probes is None:
            kept = survival.unmeasured("a reward model's base gives no scores") if is_rounded else survival.UNROUNDED
        elif gguf is None:
            rounded = probes.of_model(model)
            del model
            kept = survival.measure(source, options, probes, rounded, lambda it: probes.of_model(_rounded(it, dtype)))
            found = {"rounding_error": probes.distance(rounded)}
        else:
            writer = GgufWriter(gguf, model, probes, title, Path(temporary), trust_remote_code)
            del model
            file, checked = writer.write(draft, source)
            kept = survival.measure(source, options, probes, checked.log_probs, writer.round_and_score)
            draft, found = file.parent, {"rounding_error": probes.distance(checked.log_probs), "reply": checked.reply}
            found |= {"file": output / file.name, "warnings": checked.warnings}
        result = Export(source, output, logit_error, kept.summary, kept.share, kept.margin, kept.change, **found)
        result = _judge(result, kept, allow_loss)
        write_card(draft, model_card(record, step, title, "gguf" if gguf else "transformers", _card_note(result)))
        _publish(draft, output)
    return result


def push(folder: Path, repository: str, private: bool, token: str | None = None, **upload_options: Any) -> str:
    try:
        hub = HfApi(token=token)
        url = hub.create_repo(repository, private=private, exist_ok=True, repo_type=upload_options.get("repo_type"))
        hub.upload_folder(repo_id=url.repo_id, folder_path=folder, **upload_options)
    except Exception as error:  # the client's errors have no common base
        raise OSError(f"The export is in {folder}, but pushing it failed: {error}. Try `hf auth login`.") from error
    return str(url)


def find_model(run: Path) -> Path:
    """Where a run's result is: its saved model, unless a checkpoint is newer, or is the one that it chose to keep."""
    if (run / checkpoints.SEAL).exists() or (run.name.startswith("checkpoint-") and (run.parent / "run.json").exists()):
        checkpoints.verify(run)
        return run
    record, found = read_run(run), checkpoints.in_order(run)
    saved_at = record.get("saved_at_step", record.get("model_step", -1))
    if not has_weights(run) or (found and saved_at < checkpoints.step_of(found[-1])):
        best = run / f"checkpoint-{record['kept_step']}" if record.get("kept_step") else None
        checkpoint = checkpoints.find(best or "auto", run)
        if checkpoint and (best or not has_weights(run) or saved_at < checkpoints.step_of(checkpoint)):
            logger.info(f"Taking {checkpoint.name}, which has the {'best' if best else 'newest'} weights in {run}.")
            return checkpoint
    if has_weights(run) or merging.has_shards(run):
        return run
    raise InputError(f"{run} holds no model and no whole checkpoint. Give a run's `output_dir`, or a checkpoint.")


@torch.no_grad()
def _logits(model: Any, processing_class: Any) -> Tensor:
    """The model's logits on the test sentence. A classifier has one output for a text, so it is run on each prefix."""
    probe_ids = tokenizer_of(processing_class).encode(PROBE)
    tokens = torch.tensor([probe_ids], device=model.device)
    if not model.can_generate():
        return torch.cat([model(tokens[:, :end]).logits for end in range(2, tokens.shape[1])]).float().cpu()
    inputs: dict[str, Any] = {"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {}
    if processor := MediaProcessor.of(processing_class):  # so that the encoders are checked too
        media = MediaInputs(model, processor, model.device)
        probes = [media.probe(kind) for kind in media.kinds]
        tokens = tokens.new_tensor([[*(token for probe in probes for token in probe.tokens.tolist()), *probe_ids]])
        inputs = media.for_rows([tuple(probe.media[0] for probe in probes)], tokens)
    return model(input_ids=tokens, **inputs).logits[:, -len(probe_ids) :].float().cpu()


def _check_places(source: Path, output: Path) -> None:
    if any(source.glob("pytorch_lora_*")) or (source / "model_index.json").exists():
        raise InputError(f"{source} holds a diffusion model's weights, which diffusers loads as they are.")
    if output.exists() and not (output.is_dir() and not any(output.iterdir())):
        raise InputError(f"{output} exists, and is not an empty folder. Choose another `--output`.")
    check_writable(output.absolute().parent, "--output")


def _check_logits(got: Tensor, expected: Tensor, allowed: float, dtype: str) -> float:
    error = ((got - expected).abs().mean() / (expected.std() + 1e-9)).item()
    if not error <= allowed:
        fix = "Use `--dtype float32`." if dtype != "float32" else "Load the run folder itself instead."
        raise InputError(f"The export's logits are off by {error:.2g} of their spread, so it was not kept. {fix}")
    return error


def _rounded(model: Any, dtype: str) -> Any:
    """As if saved in `dtype` and loaded in float32. `model.to` would also round buffers that are never saved."""
    for weight in model.state_dict().values():
        if weight.is_floating_point():
            weight.copy_(weight.to(getattr(torch, dtype)))
    return model


def _judge(result: Export, kept: Survival, allow_loss: bool) -> Export:
    """Refuse an export that rounding has spoilt, or add that to its warnings."""
    error, change = result.rounding_error or 0.0, result.training_change
    losses, warnings = [], list(result.warnings)
    if kept.is_mostly_lost:
        losses.append(f"Rounding lost most of what training changed: {kept.share:.0%} of it is left.")
    if not error <= LARGEST_ROUNDING_ERROR:
        losses.append(f"Rounding has damaged the model: its log-probabilities are off by {error:.2g} nats a token.")
    if losses and not allow_loss:
        finer = "a finer type with `--quantize`" if result.file else "`--dtype float32`"
        raise InputError(f"{' '.join(losses)} The export was not kept. Use {finer}, or go on with `--allow_loss`.")
    if change is not None and error > change:
        warnings.append(f"Rounding moved the model further than training did: {error:.2g} nats against {change:.2g}.")
    return replace(result, warnings=losses + warnings)


def _run_of(source: Path) -> tuple[dict[str, Any], int | None, str]:
    """The run's record, the step that the weights are from, and the run's name."""
    is_checkpoint = re.fullmatch(r"checkpoint-\d+", source.name)
    folder = source.parent if is_checkpoint else source
    run = read_run(folder)
    return run, checkpoints.step_of(source) if is_checkpoint else run.get("model_step"), run_title(run, folder)


def _card_note(result: Export) -> str:
    if result.file:
        use = (
            f"Run it with `llama-server -m {result.file.name}`, or `ollama create NAME -f Modelfile`. "
            "In llama.cpp it was given the same prompt tokens as in training, and its end token stopped it."
        )
    else:
        use = (
            "It loads in plain transformers. On a test sentence, its logits differ from the trained model's by "
            f"{result.logit_error:.1g} of their spread."
        )
    rounding = result.summary
    if result.rounding_error is not None:
        error = f"{result.rounding_error:.2g} nats a token"
        rounding += f" On test conversations, its log-probabilities differ from the trained model's by {error}."
    return "\n\n".join([use, rounding, *result.warnings])


def _publish(draft: Path, output: Path) -> None:
    for file in draft.iterdir():  # safetensors makes its files private, and a server may be another user's
        file.chmod(draft.stat().st_mode & (0o777 if file.is_dir() else 0o666))
    if output.exists():
        output.rmdir()
    draft.rename(output)
