"""The model that the policy is compared with, at the least cost in memory."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file

from trl_ext.errors import InputError
from trl_ext.models import weights
from trl_ext.models.loading import grow_embeddings, has_adapter, load_model

WEIGHTS_FILE = "reference.safetensors"


class Reference:
    """The given model, or else the policy as it was before training.

    That earlier policy is had in the cheapest way that is still exact: it is the policy itself until the first step;
    with an adapter, the policy with its first trainable weights swapped back in; otherwise a second model.
    """

    def __init__(self, policy: Any, given: Any | None, load_options: dict[str, Any], moves: bool) -> None:
        if given is policy:
            raise InputError("`ref_model` is the model being trained. Leave it out to compare with its first weights.")
        self.policy = policy
        self.moves = moves
        self.policy_has_moved = False
        self.fingerprint = ""
        self._is_given = given is not None
        self._second: Any = given
        self._swapped: weights.Weights | None = None
        self.settings = weights.settings(policy if given is None else given)
        self._origin = policy.name_or_path
        self._load_options = load_options
        if moves and given is not None and weights.policy_names(given) != weights.policy_names(policy):
            raise InputError("`sync_ref_model` needs a `ref_model` with the same weights as the model. Leave it out.")

    def begin(self) -> None:
        """Fix the reference, once. Until now the user may still change the policy."""
        if self.fingerprint:
            return
        if not self._is_given and has_adapter(self.policy):
            self._swapped = weights.read(self.policy, weights.trainable_names(self.policy))
        self.fingerprint = weights.fingerprint(self._second or self.policy)

    def keep(self) -> None:
        """Make sure that the reference can be run however the policy changes."""
        if self._second is not None or self._swapped is not None:
            return
        if not (self.policy_has_moved or weights.is_partitioned(self.policy)):
            self._second = _copy_of(self.policy)
            return
        reason = "The reference is needed, the model has been trained, and its first weights"
        fix = "Pass the model that training began with as `ref_model`."
        if not self._origin:
            raise InputError(f"{reason} are in no folder. {fix}")
        original = load_model(self._origin, self._load_options)
        if not self.policy_has_moved:  # a sharded model cannot be copied, and may have grown tokens since it was loaded
            grow_embeddings(original, self.policy.config.get_text_config(decoder=True).vocab_size)
            for name in weights.policy_names(self.policy):
                weights.write(original, weights.read(self.policy, [name]))
        if weights.fingerprint(original) != self.fingerprint:
            raise InputError(f"{reason} are not those in `{self._origin}`. {fix}")
        self._second = original

    def release(self) -> None:
        if not self._is_given:
            self._second = None

    @contextmanager
    def model(self) -> Iterator[Any]:
        """A model that computes the reference while this is open. It may be the policy."""
        if self._swapped is not None:
            current = weights.read(self.policy, self._swapped)
            weights.write(self.policy, self._swapped)
            try:
                yield self.policy
            finally:
                weights.write(self.policy, current)
            return
        if self.policy_has_moved:
            self.keep()
        yield self._second or self.policy

    def blend(self, share: float) -> None:
        """Move the reference `share` of the way to the policy."""
        for name in weights.trainable_names(self.policy):
            (target,) = weights.read(self.policy, [name]).values()
            if self._swapped is not None:
                self._swapped[name].lerp_(target.to(self._swapped[name]), share)
            else:
                (old,) = weights.read(self._second, [name]).values()
                weights.write(self._second, {name: old.lerp_(target.to(old), share)})

    def save(self, checkpoint: Path, should_write: bool) -> dict[str, Any]:
        """All processes call this. Weights are stored only where they cannot be had again from elsewhere."""
        stored = self._swapped
        if stored is None and self.moves:
            stored = weights.read(self._second, weights.trainable_names(self.policy), "cpu")
        if stored is not None and should_write:
            save_file(stored, checkpoint / WEIGHTS_FILE)
        return {"fingerprint": self.fingerprint, "origin": self._origin, "stored": stored is not None}

    def restore(self, checkpoint: Path, record: dict[str, Any]) -> None:
        """Take up the reference of a stopped run. Call this before the checkpoint's weights reach the policy."""
        stored = load_file(checkpoint / WEIGHTS_FILE) if record["stored"] else None
        if stored is not None and not self.moves and self._swapped is None:
            raise InputError(f"{checkpoint} was trained against another reference. Resume it with the same one.")
        if self._swapped is not None and stored is not None:
            self._swapped = {name: value.to(self.policy.device) for name, value in stored.items()}
            self.fingerprint = weights.fingerprint(self.policy, self._swapped)
        elif stored is not None:
            self.policy_has_moved &= weights.is_partitioned(self.policy)  # any copy will do, to be overwritten
            self.keep()
            weights.write(self._second, stored)
        if self.fingerprint != record["fingerprint"] and not self.moves:
            if self._is_given or self._swapped is not None:
                raise InputError(f"{checkpoint} was trained against another reference. Resume it with the same one.")
            self.policy_has_moved, self._second = True, None  # the model given is the checkpoint, most likely
        self.fingerprint, self._origin = record["fingerprint"], record["origin"]


def _copy_of(model: Any) -> Any:
    twin = copy.deepcopy(model, {id(getattr(model, weights.CRITIC, None)): None})
    vars(twin).pop("forward", None)  # Accelerate's mixed-precision wrapper; the engine brings its own
    return twin.requires_grad_(False)
