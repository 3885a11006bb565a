import pytest

from tests.text import user
from tests.training import build, logged, trained
from trl_ext import InputError
from trl_ext.data import load_dataset
from trl_ext.data.holdout import prompt_key
from trl_ext.data.problems import BadRows
from trl_ext.trainers.learner.prompts import AgentReader, PromptReader


class Sums:
    def reset(self, prompt, number=7, **_):
        assert prompt == [user("")]
        return f"what is {number}"

    def get_reward(self):
        return 1.0


class Silent:
    def reset(self, **_):
        return None


def recording(seen):
    return lambda prompts, **_: seen.extend(prompt[0]["content"] for prompt in prompts) or list(range(len(prompts)))


def test_an_environment_needs_no_data_set(tmp_path):
    seen = []
    options = {"environment_factory": Sums, "reward_funcs": recording(seen), "num_generations": 4, "max_steps": 3}
    trainer = trained("GRPO", tmp_path, rows=False, **options)
    assert seen == ["what is 7"] * 24 and logged(trainer, "rewards/environment/mean") == [1] * 3


def test_its_rows_need_no_prompt_and_are_not_held_out_by_it(tmp_path):
    seen, rows = [], [{"environment": "sums", "number": 1}]
    options = {"environment_factory": {"sums": Sums}, "reward_funcs": recording(seen), "num_generations_eval": 1}
    trained("GRPO", tmp_path, rows, eval_dataset=[rows[0] | {"number": 2}], **options).evaluate()
    assert seen == ["what is 1"] * 8 + ["what is 2"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"environment_factory": Sums}, "set `max_steps`"),
        ({"environment_factory": {"sums": Sums}, "max_steps": 1}, "column `environment`"),
        ({"environment_factory": Silent, "max_steps": 1}, "`reset` must return one"),
        (
            {"environment_factory": lambda: Silent(), "max_steps": 1, "reward_funcs": None},
            "`Silent` has no `get_reward`",
        ),
        ({"max_steps": 1}, "`train_dataset` is required"),
    ],
)
def test_what_is_missing_without_a_data_set_is_named(options, words, tmp_path):
    with pytest.raises(InputError, match=words):
        build("GRPO", tmp_path, rows=False, **options).train()


@pytest.mark.parametrize("reader", [AgentReader("prompt"), PromptReader("prompt", has_environment=True)])
def test_a_task_is_known_whatever_the_order_of_its_columns(reader):
    rows = [{"level": "hard", "number": 1}, {"number": 1, "level": "hard"}, {"level": "hard", "number": 2}]
    first, same, other = (prompt_key(row.values) for row in reader.read(load_dataset(rows), BadRows()))
    assert first == same != other
