"""The model that the policy is compared with, at the least cost in memory."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file

from trl_ext.errors import InputError
from trl_ext.models import identity, weights
from trl_ext.models.loading import has_adapter
from trl_ext.models.snapshot import Snapshot

WEIGHTS_FILE = "reference.safetensors"


class Reference:
    """The given model, or else the policy as it was before training. All processes call each method together.

    That earlier policy is the policy itself until the first step, and then the policy with a snapshot put back in.
    If no snapshot was kept, it is loaded again.

    Args:
        load: Loads a model by name, as the policy was loaded.
        share: How far `blend` moves the reference, if it moves.
    """

    def __init__(self, policy: Any, given: Any | None, load: Callable[[str], Any], share: float | None) -> None:
        if given is policy:
            raise InputError("`ref_model` is the model being trained. Leave it out to compare with its first weights.")
        self.policy = policy
        self.moves = share is not None
        self.policy_has_moved = False
        self.fingerprint = ""
        self.settings = weights.settings(policy if given is None else given)
        self._is_given = given is not None
        self._separate_model: Any = given
        self._snapshot: Snapshot | None = None
        self._origin = policy.name_or_path
        self._load, self._share = load, share
        if self.moves and given is not None and weights.policy_names(given) != weights.policy_names(policy):
            raise InputError("`sync_ref_model` needs a `ref_model` with the same weights as the model. Leave it out.")

    def begin(self, base: str | None = None) -> None:
        """Record which weights are the reference. Only the first call counts, so the policy may be edited until then.

        `base` is passed to `identity.of_model`.
        """
        if self.fingerprint:
            return
        if self._is_given:
            self.fingerprint = identity.of_model(self._separate_model)
            return
        self.fingerprint = identity.of_model(self.policy, base)
        if has_adapter(self.policy):
            self._snapshot = Snapshot(self.policy, weights.trainable_names(self.policy), share=self._share)

    def keep(self, is_parked: bool = False) -> None:
        """Make sure that the reference can still be run after the policy changes.

        With `is_parked` its weights are kept off the device, which suits a reference that is seldom run.
        """
        if self._separate_model is not None or self._snapshot is not None:
            return
        if not self.policy_has_moved:
            self._snapshot = self._whole_snapshot(is_parked)
            return
        reason = "The reference is needed, the model has been trained, and its first weights"
        fix = "Pass the model that training began with as `ref_model`."
        if not self._origin:
            raise InputError(f"{reason} are in no folder. {fix}")
        original = self._load(self._origin)
        hash_of = weights.fingerprint if identity.is_of_format_1(self.fingerprint) else identity.of_model
        if hash_of(original) != self.fingerprint:
            raise InputError(f"{reason} are not those in `{self._origin}`. {fix}")
        if not weights.is_partitioned(self.policy):  # so that it rounds as a snapshot in the policy would
            for name, weight in original.named_parameters():
                weight.data = weight.data.to(self.policy.get_parameter(name).dtype)
        self._separate_model = original

    @property
    def is_a_second_model(self) -> bool:
        return self._separate_model is not None

    def release(self) -> None:
        """Free a reference that can be loaded again. Call this once the run no longer needs it."""
        if not (self._is_given or has_adapter(self.policy)):
            self._separate_model = self._snapshot = None

    @contextmanager
    def model(self) -> Iterator[Any]:
        """A model that computes the reference while this is open. It may be the policy."""
        if self.policy_has_moved:
            self.keep()
        with self._snapshot.applied() if self._snapshot else nullcontext():
            yield self._separate_model or self.policy

    def blend(self) -> None:
        """Move the reference toward the policy."""
        if self._snapshot:
            self._snapshot.blend()
            return
        assert self._share is not None
        for name in weights.trainable_names(self.policy):
            (old,), (target,) = (weights.read(model, [name]).values() for model in (self._separate_model, self.policy))
            weights.write(self._separate_model, {name: old.lerp_(target.to(old), self._share)})

    def save(self, checkpoint: Path, should_write: bool) -> dict[str, Any]:
        """Return a record for `restore`. The weights are saved too, if they could not be loaded from elsewhere."""
        is_stored = self.moves or (has_adapter(self.policy) and not self._is_given)
        if is_stored:
            names = weights.trainable_names(self.policy)
            if self._snapshot:
                stored = self._snapshot.read(names, should_write)
            else:
                stored = weights.read(self._separate_model, names, "cpu")
            if should_write:
                save_file(stored, checkpoint / WEIGHTS_FILE)
        return {"fingerprint": self.fingerprint, "origin": self._origin, "stored": is_stored}

    def restore(self, checkpoint: Path, record: dict[str, Any]) -> None:
        """Take up the reference of a stopped run. Call this before the checkpoint's weights reach the policy."""
        mismatch = InputError(f"{checkpoint} was trained against another reference. Resume it with the same one.")
        recorded = record["fingerprint"]
        if record["stored"]:
            if not (self.moves or (has_adapter(self.policy) and not self._is_given)):
                raise mismatch
            self._replace(load_file(checkpoint / WEIGHTS_FILE))
        elif self._has_fingerprint(recorded):
            recorded = self.fingerprint
        elif self._is_given or has_adapter(self.policy):
            raise mismatch
        else:  # the model given is the checkpoint, most likely
            self.policy_has_moved, self._separate_model, self._snapshot = True, None, None
        self.fingerprint, self._origin = recorded, record["origin"]

    def _replace(self, stored: weights.Weights) -> None:
        if self._is_given:
            weights.write(self._separate_model, stored)
            return
        self._snapshot = self._snapshot or self._whole_snapshot(is_parked=False)
        self._snapshot.replace(stored)

    def _has_fingerprint(self, recorded: str) -> bool:
        if identity.is_of_format_1(recorded):
            return weights.fingerprint(self._separate_model or self.policy) == recorded
        return self.fingerprint == recorded

    def _whole_snapshot(self, is_parked: bool) -> Snapshot:
        """Snapshot all parameters, and the buffers too, since batch norms change theirs in training."""
        saved = weights.identifying(self.policy)
        buffers = [name for name, _ in self.policy.named_buffers() if name in saved]
        return Snapshot(self.policy, weights.policy_names(self.policy) + buffers, is_parked, self._share)
