from dataclasses import make_dataclass
from types import SimpleNamespace

import pytest

from tests.training import assert_same_update, build, trained, weights
from trl_ext import InputError, PairedConfig, PairedTrainer, objectives


def library(objective, fields=(), **members):
    config = make_dataclass("OwnConfig", [(name, float, 1.0) for name in fields], bases=(PairedConfig,))
    trainer = type("OwnTrainer", (PairedTrainer,), {"config_class": config, "objective": objective} | members)
    return SimpleNamespace(OwnConfig=config, OwnTrainer=trainer)


def huber(pairs, beta, target=0.0):
    return (1 + (beta * pairs.margin - target) ** 2).sqrt()


def by_hand(self, pairs, batch):
    return self.loss.call(huber, pairs)


@pytest.mark.parametrize(
    ("own", "words"),
    [
        (library(huber, ["targte"]), "takes `target`, and OwnConfig has no such field. Did you mean `targte`"),
        (library(huber, ["targte"], pair_loss=by_hand), "takes `target`"),
        (library(huber, ["goal"]), "has the field `goal`, which the objective does not take"),
        (library(huber, ["betta", "target"]), "Did you mean `beta`"),
        (library(lambda pairs, bta=0.1: -bta * pairs.margin), "Did you mean `beta`"),
        (library(lambda pairs, scale: -scale * pairs.margin), "takes `scale`"),
        (library(huber, pair_loss=lambda self, pairs, _: self.loss.call(objectives.alpha_dpo, pairs)), "whole step"),
    ],
)
def test_a_name_that_would_be_ignored_is_refused(own, words, tmp_path):
    with pytest.raises(InputError, match=words):
        trained("Own", tmp_path, library=own)


def test_a_field_may_be_for_the_trainers_own_methods(tmp_path):
    own = library(huber, ["scale"], normaliser=lambda self, step: self.args.scale)
    assert build("Own", tmp_path, library=own, scale=3.0).normaliser(None) == 3


def test_a_loss_with_state_does_not_depend_on_the_split(tmp_path):
    def run(**options):
        own = library(lambda pairs, state: huber(pairs, 1.0, state.average_in(pairs.chosen.mean_logp.mean()) + 6))
        return weights(trained("Own", tmp_path, library=own, num_train_epochs=3, **options).model)

    assert_same_update(run(per_device_train_batch_size=2, gradient_accumulation_steps=4), run(), tolerance=1e-3)
