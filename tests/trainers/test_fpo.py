import math

import pytest
import torch.nn.functional as F
from torch import tensor

from tests.text import make_rows
from tests.training import assert_same_update, build, logged, trained, weights
from trl_ext.models.entities import EntityModel

NER = "dslim/bert-base-NER"


def test_with_no_weight_it_is_dpo(tmp_path):
    runs = trained("FPO", tmp_path, entity_weight=0.0), trained("DPO", tmp_path)
    assert_same_update(*(weights(run.model) for run in runs))


def test_a_rejected_answer_that_strays_widens_the_margin(tmp_path):
    rows = [{"prompt": "the sky is blue", "chosen": " blue it is", "rejected": " green"}]
    trainer = trained("FPO", tmp_path, rows, entity_weight=3.0)
    assert logged(trainer, "entity_mismatch/chosen") == [0]
    assert logged(trainer, "entity_mismatch/rejected") == pytest.approx([math.tanh(2)])
    assert logged(trainer, "loss") == pytest.approx([F.softplus(tensor(3 * math.tanh(2))).item()])


@pytest.mark.real_model
def test_a_real_model_finds_entities_past_its_window_and_only_once(tmp_path):
    rows = [{"prompt": "Who runs Paris?", "chosen": " Paris has a mayor.", "rejected": " Ask Angela Merkel."}]
    trainer = build("FPO", tmp_path, rows + make_rows("pair", 1), ner_model=NER)
    assert trainer.train_dataset[0].numbers == pytest.approx((0, math.tanh(2)))
    texts = ["It rained that day. " * 200 + "Then Marie Curie left Warsaw."]
    assert trainer.find_entities(texts) == [["Marie Curie", "Warsaw"]]
    again = EntityModel(NER, trainer.args.runtime)
    again._tag = None
    assert again(texts) == [["Marie Curie", "Warsaw"]]
