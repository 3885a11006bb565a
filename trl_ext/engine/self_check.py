"""Find the fastest path on which a model gives what it gives on plain rows."""

from typing import TYPE_CHECKING

import torch.distributed as dist
from torch import Tensor

from trl_ext.engine import layouts
from trl_ext.engine.media import MediaInputs
from trl_ext.engine.probes import disagreement, first_root_poisoned, media_probe, misfit, probe_sequences
from trl_ext.errors import logger
from trl_ext.sequences import TokenSequence

if TYPE_CHECKING:
    from trl_ext.engine.engine import Engine


def choose_path(engine: "Engine") -> str | None:
    """Sets it on the engine. Returns why trees cannot be used, if so."""
    fault = _check_trees(engine) or _check_media(engine)
    engine.uses_trees = not fault
    engine.keeps_no_attention_weights &= engine.uses_trees
    return fault


def _check_trees(engine: "Engine") -> str | None:
    sequences = probe_sequences(engine.config.vocab_size)
    plain = engine.lay_out(sequences).inputs
    engine.find_head(plain)
    if fault := engine.evident_fault():
        return fault
    wanted = engine.plain_outputs(plain, sequences)
    engine.uses_trees = True
    fault = _tree_fault(engine, sequences, *wanted)
    if fault and engine.may_fuse:
        engine.may_fuse, fused_fault = False, fault
        if not (fault := _tree_fault(engine, sequences, *wanted)):
            logger.warning(f"Using portable attention, since with the fused kernel {fused_fault}.")
    return fault


def _tree_fault(engine: "Engine", sequences: list[TokenSequence], wanted: Tensor, spread: float) -> str | None:
    layout = engine.lay_out(sequences)
    try:
        with engine.active():
            outputs = engine.probe(layout, sequences)
            calls = layout.inputs["tree_attention"].calls
            engine.keeps_no_attention_weights = not layout.inputs["tree_attention"].was_eager
            with first_root_poisoned(engine.model, layout) as healthy:
                poisoned = engine.probe(layout, sequences)
    except Exception as error:  # whatever a model's code makes of a tree, padded rows remain
        fault: str | None = f"a tree fails in it ({type(error).__name__}: {error})"
    else:
        fault = disagreement(misfit(outputs, wanted, spread, _is_in_half(engine)))
        if calls < engine.config.num_hidden_layers or poisoned[healthy].isnan().any():
            fault = "it mixes tokens by other means than attention"
    return _agreed(engine, fault)


def _check_media(engine: "Engine") -> str | None:
    """It costs encoder passes, so it is done once for each class of model."""
    if (media := engine.media) is None:
        return None
    if (kind := type(engine.model)) not in media.processor.checked:
        media.processor.checked[kind] = _try_media(engine, media)
    media.looks_ahead, fault = media.processor.checked[kind]
    return fault


def _try_media(engine: "Engine", media: MediaInputs) -> tuple[bool, str | None]:
    """Whether a medium's tokens see each other, and the fault if neither that nor causal attention fits."""
    probes = [media_probe(media.probe(kind), engine.config.vocab_size) for kind in media.processor.kinds]
    plain = [layouts.as_padded_rows([it[-1].tokens], it[-1:], engine.device, media=media).inputs for it in probes]
    wanted = [engine.plain_outputs(inputs, it[-1:]) for inputs, it in zip(plain, probes, strict=True)]

    def misfit_if(looks_ahead: bool) -> float:
        media.looks_ahead = looks_ahead
        return max(_media_misfit(engine, probe, *it) for probe, it in zip(probes, wanted, strict=True))

    try:
        best = misfit_if(False), False
        if _is_in_half(engine) or best[0] > 1:  # in half precision, the wrong one may pass too
            best = min(best, (misfit_if(True), True))
    except Exception as error:  # as for any tree
        return False, _agreed(engine, f"a tree with media fails in it ({type(error).__name__}: {error})")
    return best[1], _agreed(engine, disagreement(best[0]))


def _media_misfit(engine: "Engine", sequences: list[TokenSequence], wanted: Tensor, spread: float) -> float:
    """Its own tokens show how they attend, and those after it show their positions."""
    with engine.active():
        outputs = engine.probe(engine.lay_out(sequences), sequences)[-len(wanted) :]
    ((start, end, _),) = sequences[-1].media
    return max(
        misfit(outputs[it], wanted[it], spread, _is_in_half(engine)) for it in (slice(start, end), slice(end, None))
    )


def _is_in_half(engine: "Engine") -> bool:
    return engine.autocast is not None or any(weight.dtype.itemsize < 4 for weight in engine.model.parameters())


def _agreed(engine: "Engine", fault: str | None) -> str | None:
    """Any process's fault is that of all."""
    if engine.is_wrapped and dist.is_initialized():
        faults: list[str | None] = [None] * dist.get_world_size()
        dist.all_gather_object(faults, fault)
        return next(filter(None, faults), None)
    return fault
