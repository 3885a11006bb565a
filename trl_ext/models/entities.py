"""Find named entities with a token-classification model."""

import json

from transformers import AutoModelForTokenClassification, pipeline

from trl_ext.cache import Store
from trl_ext.models import loading, tokenizing, weights
from trl_ext.runtime import Runtime

OVERLAP = 32  # tokens that the windows of a long text share
BATCH = 16


class EntityModel:
    """Finds the entities that each text mentions, with repeats. Results are cached on disk, across runs."""

    def __init__(self, name: str, runtime: Runtime) -> None:
        options, device = {"trust_remote_code": runtime.trust_remote_code}, runtime.device
        with loading.unsharded():
            model = loading.load_model(name, options, AutoModelForTokenClassification, trained=True)
        self._store = Store("entities", weights.fingerprint(model))
        self._tag = pipeline(
            "token-classification",
            model,
            tokenizer=tokenizing.load_tokenizer(name, options),
            device=device,
            aggregation_strategy="first",
            stride=OVERLAP,
            batch_size=1 if device.type == "cpu" else BATCH,  # on a CPU, padding costs more than batches save
        )

    def __call__(self, texts: list[str]) -> list[list[str]]:
        keys = [text.encode() for text in texts]
        found = self._store.get(keys)
        new = [text for text, entry in zip(texts, found, strict=True) if entry is None]
        if new:
            mentions = [
                [text[entity["start"] : entity["end"]] for entity in entities]
                for text, entities in zip(new, self._tag(new), strict=True)
            ]
            self._store.put([text.encode() for text in new], [json.dumps(names).encode() for names in mentions])
            found = self._store.get(keys)
        return [json.loads(entry or "") for entry in found]
