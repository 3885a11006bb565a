"""From a saved model to a folder with a checked GGUF file and its Modelfile."""

import re
import shutil
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from trl_ext.errors import InputError, logger
from trl_ext.models import loading, stored
from trl_ext.runs.folder import explaining_write_errors
from trl_ext.runs.gguf import checks, conversion
from trl_ext.runs.gguf.modelfile import modelfile
from trl_ext.runs.gguf.server import Server, serving
from trl_ext.runs.gguf.tools import Gguf
from trl_ext.runs.origin import base_of
from trl_ext.runs.probes import Probes

# In nats a token. Even in float32, llama.cpp keeps attention's keys and values in half precision.
CONVERSION_TOLERANCE = 0.05


def check_kind(model: Any) -> None:
    if not model.can_generate():
        kind = "a reward model"
    elif model.config.is_encoder_decoder:
        kind = "an encoder-decoder model"
    elif loading.is_multimodal(model.config):
        kind = "a model that takes images or audio"
    else:
        return
    raise InputError(f"A GGUF export is for text-only language models, and this is {kind}. Use `--format safetensors`.")


class GgufWriter:
    """Works in `scratch`, and deletes each large file as soon as it can. It does not keep `model`."""

    def __init__(
        self, gguf: Gguf, model: Any, probes: Probes, title: str, scratch: Path, trust_remote_code: bool
    ) -> None:
        self._gguf, self._probes, self._scratch, self._trusts = gguf, probes, scratch.absolute(), trust_remote_code
        self._name = re.sub(r"[^A-Za-z0-9_.]+", "-", title).strip("-.")[:80] or "model"
        self._sampling = model.generation_config.to_diff_dict()
        self._homes: list[Path] = []
        tokenizer = probes.tokenizer
        if tokenizer.chat_template and not probes.is_chat:
            raise InputError("The chat template refuses a plain question, so a GGUF file could not be checked.")
        ends = [probes.encoder.chat.end_of_turn if probes.is_chat else None, tokenizer.eos_token]
        ours = tokenizer.convert_tokens_to_ids(list(filter(None, ends)))
        self._stops = list(dict.fromkeys([*ours, *loading.stop_tokens(model)]))
        # A tokenizer may add a BOS token that the chat template, and so training, does not have.
        self._adds_bos = probes.rows[0][0][0] == probes.tokens("a")[0] == tokenizer.bos_token_id

    def write(self, saved: Path, source: Path) -> tuple[Path, checks.Checked]:
        """Returns the file, in a new folder. The model in `saved`, which came from `source`, is deleted."""
        file = self._scratch / "gguf" / f"{self._name}-{self._gguf.type}.gguf"
        file.parent.mkdir()
        self._homes = _tokenizer_homes(source)
        logger.info(f"Writing {file.name}.")
        exact = self._convert(saved.absolute(), file)
        logger.info("Checking it in llama.cpp.")
        with self._serving(file) as server:
            checked = checks.check(server, self._probes, self._stops)
        if not self._probes.distance(checked.log_probs) <= CONVERSION_TOLERANCE:
            self._check_conversion(exact)
        exact.unlink()
        bos = self._probes.tokenizer.bos_token if self._adds_bos else ""
        text, warnings = modelfile(file.name, self._probes, self._stops, self._sampling, bos)
        (file.parent / "Modelfile").write_bytes(text.encode())
        return file, replace(checked, warnings=checked.warnings + warnings)

    def round_and_score(self, base: Any) -> Tensor:
        logger.info("Rounding the base in the same way, to see how much of training's change survived.")
        saved, file = self._scratch / "base", self._scratch / "base.gguf"
        with explaining_write_errors(self._scratch.parent):
            base.save_pretrained(saved)
            self._probes.tokenizer.save_pretrained(saved)
        base.to("meta")  # llama.cpp needs the memory now
        self._convert(saved, file).unlink()
        return self._score(file)

    def _convert(self, saved: Path, file: Path) -> Path:
        """Write `file`, and return the float32 file that it was made from."""
        exact = self._scratch / "exact.gguf"
        conversion.prepare(saved, self._probes.tokenizer, self._homes, self._trusts)
        conversion.convert(self._gguf.tools, saved, exact, self._name)
        shutil.rmtree(saved)
        conversion.quantize(self._gguf, exact, file, self._metadata())
        return exact

    def _metadata(self) -> conversion.Metadata:
        """What the converter guesses from the tokenizer's files, as the tokenizer really behaves."""
        tokenizer = self._probes.tokenizer
        word = tokenizer.tokenize(checks.in_place(self._probes, "a"))
        metadata: conversion.Metadata = {
            "add_bos_token": self._adds_bos,
            "add_eos_token": False,
            "add_space_prefix": any(token.startswith("▁") for token in word),
        }
        # The converter takes only the EOS token as an end, and llama.cpp has room for two more.
        others = [token for token in self._stops if token != tokenizer.eos_token_id]
        metadata |= zip(("eot_token_id", "eom_token_id"), others, strict=False)
        return {f"tokenizer.ggml.{key}": value for key, value in metadata.items()}

    def _check_conversion(self, exact: Path) -> None:
        """Tell a large error of rounding, which the user may accept, from a model that llama.cpp gets wrong."""
        if not (error := self._probes.distance(self._score(exact))) <= CONVERSION_TOLERANCE:
            raise InputError(
                f"llama.cpp computes another model: even in float32, its log-probabilities are off by {error:.2g} nats "
                "a token, so the file was not kept. It may ignore a setting in config.json, and a newer one may not."
            )

    def _score(self, file: Path) -> Tensor:
        with self._serving(file) as server:
            return self._probes.of_server(server.log_probs)

    def _serving(self, file: Path) -> AbstractContextManager[Server]:
        context = max(len(prompt) for prompt, _ in self._probes.rows) + checks.REPLY_LENGTH + 8
        return serving(self._gguf.tools.server, file, context, self._scratch / "server.log")


def _tokenizer_homes(source: Path) -> list[Path]:
    """A run's folder, its base's, and that one's base's, since a run may have begun with another run."""
    homes = [source]
    with suppress(InputError, OSError):  # measuring the change will tell of a base that is gone
        while (home := stored.folder_of(base_of(str(homes[-1])) or "", {})) and home not in homes:
            homes.append(home)
    return homes
