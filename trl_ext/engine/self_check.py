"""Find the fastest path on which a model gives the values and the gradient that it gives on plain rows.

This tries the model's wiring on a tiny tree. Each kernel is tried apart, at length, by `kernels.passes`.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple, Protocol, Self
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from trl_ext.engine import kernels, layouts, probes
from trl_ext.engine.attention import without_cudnn
from trl_ext.engine.fusions import Fusion, find_fusions, sparing_adapter_casts
from trl_ext.engine.media import MediaInputs
from trl_ext.engine.path import Path
from trl_ext.engine.tiles import LogitTransform
from trl_ext.errors import InputError, logger
from trl_ext.sequences import TokenSequence
from trl_ext.together import gather

HALF_ROUNDING = 2.0**-8
NOISE_MARGIN = 3  # a gradient may be off by this many times the effect of `HALF_ROUNDING` on it

# What `_try_media` found, by processor and class of model.
_media_findings = WeakKeyDictionary[object, dict[type, tuple[bool, str | None]]]()


class CheckedEngine(Protocol):
    """What the self-check needs of an `Engine`. Paths are tried on copies, so the engine itself never changes."""

    model: Any
    config: Any
    device: torch.device
    autocast: torch.dtype | None
    is_wrapped: bool
    media: MediaInputs | None

    def trying(self, path: Path, unwrapped: bool = False) -> Self: ...
    def active(self) -> AbstractContextManager[None]: ...
    def lay_out(self, sequences: list[TokenSequence]) -> layouts.Layout: ...
    def probe(self, layout: layouts.Layout, sequences: list[TokenSequence]) -> Tensor: ...
    def plain_outputs(self, plain: dict[str, Any], sequences: list[TokenSequence]) -> tuple[Tensor, float]: ...
    def find_transform(self, plain: dict[str, Any]) -> LogitTransform | None: ...
    def evident_fault(self) -> str | None: ...


class _Outcome(NamedTuple):
    outputs: Tensor
    gradient: Tensor | None


def choose_path(engine: CheckedEngine, trains: bool, requested: Sequence[Fusion]) -> Path:
    """All processes of a wrapped model call this together, and get the same path. Each fallback is logged."""
    name = type(engine.model).__name__
    try:
        with torch.no_grad(), without_cudnn():
            check = _SelfCheck(engine, trains)
            path, fault = check.trees()
            if fault:
                logger.warning(f"{name} runs on padded rows, with equal results but slower: {fault}.")
            return check.with_fusions(path, requested)
    except torch.OutOfMemoryError as error:
        raise InputError(
            f"Out of memory while {name} ran on under a hundred tokens, so no lower batch size or `max_length` helps. "
            "Free the device, or use an adapter, quantisation or sharding."
        ) from error


class _SelfCheck:
    def __init__(self, engine: CheckedEngine, trains: bool) -> None:
        self.engine, self.trains = engine, trains
        self.sequences = probes.probe_sequences(engine.config.vocab_size)
        self.padded = Path(engine.find_transform(engine.lay_out(self.sequences[:2]).inputs))
        is_tf32 = engine.device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
        has_half_weights = any(weight.dtype.itemsize < 4 for weight in engine.model.parameters())
        self.in_half = engine.autocast is not None or has_half_weights or is_tf32

    # Trees

    def trees(self) -> tuple[Path, str | None]:
        """The path with trees, or that without them and the reason."""
        if fault := self.engine.trying(self.padded).evident_fault():
            return self.padded, fault
        path, fault = self._on_text(replace(self.padded, uses_trees=True))
        if not fault and self.engine.media:
            path, fault = self._on_media(path, self.engine.media)
        return self.padded if fault else path, fault

    def _on_text(self, path: Path) -> tuple[Path, str | None]:
        wanted = self._plain  # outside the `try`: a model that fails on plain rows cannot be run at all
        trial = self.engine.trying(path)
        layout = trial.lay_out(self.sequences)
        attention = layout.inputs["tree_attention"]
        try:
            fault = self._disagreement(self._run(path, layout), *wanted, "a tree's")
            calls, path = attention.calls, replace(path, keeps_attention_weights=attention.was_eager)
            attention.may_fuse = False  # a kernel that works in blocks spreads a NaN over them, and has its own trial
            with trial.active(), probes.first_root_poisoned(trial.model, layout) as healthy:
                has_leak = trial.probe(layout, self.sequences)[healthy].isnan().any()
            if has_leak or calls < trial.config.num_hidden_layers:
                fault = "it mixes tokens by other means than attention"
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # whatever a model's code makes of a tree, padded rows remain
            fault = f"a tree fails in it ({type(error).__name__}: {error})"
        return path, self._agreed(fault)

    def _on_media(self, path: Path, media: MediaInputs) -> tuple[Path, str | None]:
        """Checking media costs passes through the encoders, so it is done once for each class of model."""
        findings = _media_findings.setdefault(media.processor, {})
        model_class = type(self.engine.model)
        if model_class not in findings:
            findings[model_class] = self._try_media(path, media)
        looks_ahead, fault = findings[model_class]
        return replace(path, images_look_ahead=looks_ahead), fault

    def _try_media(self, path: Path, media: MediaInputs) -> tuple[bool, str | None]:
        """Whether an image's tokens all see each other, and the fault if neither that nor causal attention fits."""
        engine, cases = self.engine, []
        for kind in media.processor.kinds:
            sequences = probes.media_probe(media.probe(kind), engine.config.vocab_size)
            plain = layouts.as_padded_rows([sequences[-1].tokens], sequences[-1:], engine.device, media=media)
            wanted, spread = engine.plain_outputs(plain.inputs, sequences[-1:])
            cases.append((sequences, wanted, spread))

        def misfit_if(looks_ahead: bool) -> float:
            trial = engine.trying(replace(path, images_look_ahead=looks_ahead))
            return max(_media_misfit(trial, *case, self.in_half) for case in cases)

        try:
            best = misfit_if(False), False
            if self.in_half or best[0] > 1:  # in half precision, the wrong one may pass too
                best = min(best, (misfit_if(True), True))
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # as for any tree
            return False, self._agreed(f"a tree with media fails in it ({type(error).__name__}: {error})")
        return best[1], self._agreed(_off_by("a tree's outputs differ", best[0]))

    # Fused layers

    def with_fusions(self, path: Path, requested: Sequence[Fusion]) -> Path:
        model = self.engine.model
        for fusion in requested:
            if fusion.patches:
                path = self._adding(path, [fusion])
            else:
                logger.warning(f"Running without {fusion.name}, as {type(model).__name__} has no part that they serve.")
        if path.fusions:
            return path
        fusions = list(find_fusions(model)) if kernels.run_on(self.engine.device) else []
        if self.engine.autocast and (casts := sparing_adapter_casts(model)).patches:
            fusions.append(casts)
        return self._adding(path, fusions)

    def _adding(self, path: Path, fusions: list[Fusion]) -> Path:
        """With all of them if they pass together, and else with those that pass one at a time."""
        if not fusions:
            return path
        extended = replace(path, fusions=(*path.fusions, *fusions))
        if not (fault := self._fusion_fault(extended)):
            return extended
        if len(fusions) == 1:
            logger.warning(f"Running without {fusions[0].name}, with equal results but slower: {fault}.")
            return path
        for fusion in fusions:
            path = self._adding(path, [fusion])
        return path

    def _fusion_fault(self, path: Path) -> str | None:
        wanted = self._plain if path.uses_trees else self._on_padded_rows
        try:
            fault = self._disagreement(self._run(path), *wanted, "their")
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # the model's own layers remain
            fault = f"they fail in this model ({type(error).__name__}: {str(error).strip()[:300]})"
        return self._agreed(fault)

    # Running and comparing

    @cached_property
    def _plain(self) -> tuple[_Outcome, float]:
        """From the model's own logits, with the spread of such outputs."""
        trial, spreads = self.engine.trying(self.padded, unwrapped=self.trains), []

        def run() -> Tensor:
            outputs, spread = trial.plain_outputs(trial.lay_out(self.sequences).inputs, self.sequences)
            spreads.append(spread)
            return outputs

        return self._with_gradient(run), spreads[0]

    @cached_property
    def _on_padded_rows(self) -> tuple[_Outcome, float]:
        """Stands in for `_plain` with models whose outputs only the engine can line up, such as encoder-decoders."""
        outcome = self._run(self.padded)
        return outcome, outcome.outputs.std().item()

    @cached_property
    def _gradient_noise(self) -> float:
        """Deep models, and routers above all, can magnify rounding past any fixed tolerance."""
        jittered = self._run(self.padded, jitter=HALF_ROUNDING)
        return probes.gradient_error(jittered.gradient, self._on_padded_rows[0].gradient)

    def _run(self, path: Path, layout: layouts.Layout | None = None, jitter: float = 0.0) -> _Outcome:
        trial = self.engine.trying(path, unwrapped=self.trains)
        with trial.active():
            return self._with_gradient(
                lambda: trial.probe(layout or trial.lay_out(self.sequences), self.sequences), jitter
            )

    def _with_gradient(self, run: Callable[[], Tensor], jitter: float = 0.0) -> _Outcome:
        gradient, embeddings = probes.PrefixGradient(self.sequences, jitter), self.engine.model.get_input_embeddings()
        with (
            torch.set_grad_enabled(self.trains),
            embeddings.register_forward_hook(gradient.hook) if self.trains else nullcontext(),
        ):
            outputs = run()
            return _Outcome(outputs.detach(), gradient.of(outputs))

    def _disagreement(self, got: _Outcome, wanted: _Outcome, spread: float, whose: str) -> str | None:
        error = probes.gradient_error(got.gradient, wanted.gradient)
        tolerance = probes.HALF_GRADIENT_TOLERANCE if self.in_half else probes.FLOAT32_GRADIENT_TOLERANCE
        # Measuring the noise runs the model, which all processes must then do.
        if self.in_half and self._agreed(_off_by("", error / tolerance)):
            tolerance = max(tolerance, NOISE_MARGIN * self._gradient_noise)
        misfit = probes.misfit(got.outputs, wanted.outputs, spread, self.in_half)
        return _off_by(f"{whose} outputs differ", misfit) or _off_by(f"{whose} gradient differs", error / tolerance)

    def _agreed(self, fault: str | None) -> str | None:
        """Any process's fault is that of all."""
        if self.engine.is_wrapped:
            return next(filter(None, gather(fault)), None)
        return fault


def _media_misfit(
    engine: CheckedEngine, sequences: list[TokenSequence], wanted: Tensor, spread: float, in_half: bool
) -> float:
    """A media item's own tokens show how they attend, and those after it show their positions."""
    with engine.active():
        outputs = engine.probe(engine.lay_out(sequences), sequences)[-len(wanted) :]
    ((start, end, _),) = sequences[-1].media
    parts = slice(start, end), slice(end, None)
    return max(probes.misfit(outputs[part], wanted[part], spread, in_half) for part in parts)


def _off_by(what: str, misfit: float) -> str | None:
    return None if misfit <= 1 else f"{what} from the plain model's by {misfit:.2g} times what rounding explains"
