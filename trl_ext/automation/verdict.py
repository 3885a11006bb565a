"""Say whether a run made its model better: the same held-out rows, before the first step and after the last."""

import random
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from itertools import islice
from pathlib import Path
from statistics import fmean
from textwrap import shorten
from typing import Any

import numpy as np
import xxhash

from trl_ext.automation.fitting import FEWEST_MEASURED, MOST_HELD_OUT
from trl_ext.data.interface import FixedData
from trl_ext.evaluation.measures import column, describe_all, describe_gap
from trl_ext.evaluation.statistics import difference, estimate, mean_of_known
from trl_ext.generation.interface import Prompt, Sampling
from trl_ext.generation.reply_text import ReplyText
from trl_ext.models.loading import stop_tokens
from trl_ext.models.weights import is_partitioned
from trl_ext.rewards.texts import transcript
from trl_ext.seeds import random_state_kept, seed_from
from trl_ext.sequences import Example, batched, sequences_of
from trl_ext.step.batch import Step
from trl_ext.trainers.learner.needs import Needs
from trl_ext.trainers.learner.prompts import prompt_of
from trl_ext.trainers.learner.sampler import EVALUATION, RolloutRequest
from trl_ext.trainers.online.trainer import OnlineTrainer
from trl_ext.trainers.run.stateful import State, Stateful

SAMPLES = 4  # to each prompt, for an online method
SHOWN, SHOWN_TOKENS, SHOWN_CHARACTERS = 3, 48, 240
# The words for each measure, and 1 if more is better, -1 if less is, or 0 if neither.
MEASURES = {
    "reward": ("the reward", 1),
    "accuracy": ("the share of pairs that it ranks rightly", 1),
    "margin": ("the lead of the good answers over the bad", 1),
    "nll": ("the loss on the good answers", -1),
    "answer_tokens": ("the length of its answers", 0),
    "answers_cut": ("the share of answers that are cut short", 0),
}

Measured = dict[str, float | None]  # of one row. The first decides the verdict.


@dataclass
class Observation:
    fingerprint: str  # of the rows' tokens
    measures: list[Measured]
    answers: list[str]  # to the first rows
    questions: list[str] = field(default_factory=list)  # of those rows, where an environment has asked them


@dataclass
class Verdict:
    outcome: str  # better, worse, within noise or not measured
    summary: str
    measures: dict[str, Any] = field(default_factory=dict)
    answers: list[dict[str, str]] = field(default_factory=list)

    def __str__(self) -> str:
        lines = []
        for answer in self.answers:
            texts = {name: shorten(text, SHOWN_CHARACTERS, placeholder=" ...") for name, text in answer.items()}
            lines += [texts["prompt"], f"  Before: {texts['before']}", f"  After:  {texts['after']}", ""]
        for name, figure in self.measures.items():
            before, after = describe_all([figure["before"], figure["after"]], intervals=False)
            change = describe_gap(figure["change"], figure["before"]["mean"], figure["after"]["mean"])
            lines.append(f"{name}: {before} before, {after} after; change {change}")
        return "\n".join([*lines, self.summary])


class BeforeAndAfter(Stateful):
    """Measures the live model, so it has the run's own tokens, rewards and tools, and needs no second model's memory.

    All processes call each method together.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._is_online = trainer, isinstance(trainer, OnlineTrainer)
        self._before: Observation | None = None

    def load_state_dict(self, state: State, checkpoint: Path | None) -> None:
        self._before = Observation(**state["before_training"]) if state.get("before_training") else None

    def on_train_begin(self) -> None:
        if self._trainer.state.global_step == 0 and not self._obstacle():
            self._before = self._observe(self._examples())

    def state_dict(self, checkpoint: Path) -> State:
        return {"before_training": self._before and asdict(self._before)}

    def verdict(self) -> Verdict:
        """Call this after training. The figures also go into `run.json`."""
        verdict = self._compare()
        figures = {name: value for name, value in vars(verdict).items() if name != "answers"}  # the file may be pushed
        self._trainer.lifecycle.update_record(held_out=figures)
        return verdict

    def _compare(self) -> Verdict:
        if obstacle := self._obstacle():
            return _not_measured(obstacle)
        examples, before = self._examples(), self._before
        if before is None or before.fingerprint != _fingerprint(examples):
            return _not_measured("The run did not begin with these held-out rows. `trl-ext eval` can compare it.")
        after = self._observe(examples)
        if self._is_online:
            self._trainer.steps.sampler.runner.close()  # an agent's endpoint, which the end of training had closed
        rows = [
            {"prompt": _prompt_key(example), "before": first, "after": last}
            for example, first, last in zip(examples, before.measures, after.measures, strict=True)
        ]
        verdict = judge(rows)
        if verdict.measures and self._trainer.lifecycle.kept_step:
            verdict.summary += " These rows also chose the checkpoint, which flatters it."
        if before.questions != after.questions:  # the environment draws them at random
            return verdict
        shown = zip(after.questions or self._questions(examples[:SHOWN]), before.answers, after.answers, strict=False)
        return replace(verdict, answers=[dict(zip(("prompt", "before", "after"), it, strict=True)) for it in shown])

    def _obstacle(self) -> str | None:
        if self._is_online and not self._trainer.steps.scorer.names:
            return "This method has no reward to measure by. `trl-ext eval` can measure the model."
        if self._trainer.eval_dataset is None:
            return "No rows were held out. Give `eval_dataset_name`."
        return None

    def _examples(self) -> list[Example]:
        training_data = self._trainer.training_data
        data = training_data.prepare_eval(training_data.eval)
        if isinstance(data, FixedData):  # the first rows of a sorted file would all be of one kind
            examples = [data[index] for index in random.Random(0).sample(range(len(data)), len(data))[:MOST_HELD_OUT]]
        else:
            examples = list(islice(data, MOST_HELD_OUT))
        if getattr(self._trainer.args, "packing", False):  # a block holds several rows
            return [Example((sequence,), 0) for sequence in sequences_of(examples)][:MOST_HELD_OUT]
        return examples

    def _observe(self, examples: list[Example]) -> Observation:
        with random_state_kept(self._trainer.args.device):
            if self._is_online:
                return Observation(_fingerprint(examples), *self._rewards(examples))
            return Observation(_fingerprint(examples), self._likelihoods(examples), self._answers(examples[:SHOWN]))

    def _rewards(self, examples: list[Example]) -> tuple[list[Measured], list[str], list[str]]:
        """Answers are sampled as in training, and with the same seeds before and after."""
        args, scorer = self._trainer.args, self._trainer.steps.scorer
        size, seed = min(SAMPLES, args.num_generations), seed_from(args.seed, EVALUATION)
        measures: list[Measured] = []
        answers, questions = [], []
        for batch in batched(examples, args.prompts_per_round):
            groups = scorer.roll_out(RolloutRequest(batch, size, seed, scorer.sampler.sampling))
            self._trainer.steps.samples.save_held_out(groups)
            found = {group.example: group for group in groups}  # an agent that fails before any call leaves none
            for group in map(found.get, batch):
                episodes, rewards = (group.episodes, group.rewards) if group else ([], np.empty(0))
                measures.append(
                    {
                        "reward": mean_of_known(rewards[~np.isnan(rewards)].tolist()),
                        "answer_tokens": mean_of_known(episode.num_sampled for episode in episodes),
                        "answers_cut": mean_of_known(episode.stop_reason == "length" for episode in episodes),
                    }
                )
                answers.append(transcript(episodes[0].completion) if episodes else "")
                if scorer.sampler.runner.environment_factory:
                    questions.append(transcript(episodes[0].fields["prompt"][-1:]) if episodes else "")
        return measures, answers[:SHOWN], questions[:SHOWN]

    def _likelihoods(self, examples: list[Example]) -> list[Measured]:
        task, good = self._trainer.task, fmean(bool(example.numbers and example.numbers[0]) for example in examples)
        measures: list[Measured] = []
        for example, totals in zip(examples, self._totals(examples), strict=True):
            lengths = [sequence.num_scored for sequence in example.sequences]
            if task in ("preference", "ranking"):
                margin = totals[0] - totals[-1]
                loss = {"nll": -totals[0] / lengths[0]} if task == "preference" else {}
                measures.append({"accuracy": float(np.sign(margin) + 1) / 2, "margin": margin, **loss})
            elif task == "unpaired":
                # Weighted so that the mean is that of the good answers less that of the bad, however few either are.
                logp, is_good = totals[0] / lengths[0], bool(example.numbers[0])
                margin = logp / good if is_good else -logp / (1 - good)
                measures.append({"margin": margin, "nll": -logp if is_good else None})
            else:
                measures.append({"nll": -sum(totals) / sum(lengths)})
        return measures

    def _totals(self, examples: list[Example]) -> Iterator[list[float]]:
        """For each example, the log-probability of each of its answers, or a reward model's score."""
        trainer, args = self._trainer, self._trainer.args
        for batch in batched(examples, args.per_device_eval_batch_size * args.world_size):
            step = Step(batch)
            scores = trainer.learner.policy.score(step, Needs(), args.per_device_eval_batch_size)
            totals = step.batch(scores).sums(scores.values if trainer.trains_a_classifier else scores.logps).tolist()
            yield from ([totals[index] for index in group] for group in step.groups)

    def _answers(self, examples: list[Example]) -> list[str]:
        """Greedy ones, since a model can score better on the data's answers and still write worse ones."""
        trainer, prompts = self._trainer, list(map(prompt_of, examples))
        # A sharded model would have to be gathered, and may not fit. Plain text has no prompt.
        if trainer.trains_a_classifier or is_partitioned(trainer.model) or min(map(len, prompts)) < 2:
            return []
        room = trainer.args.max_length or max(map(len, prompts)) + SHOWN_TOKENS
        asked = [Prompt(tuple(it.tokens.tolist()), 0, min(SHOWN_TOKENS, room - len(it)), it.media) for it in prompts]
        generator = trainer.learner.policy.local_generator(SHOWN)
        greedy = Sampling(temperature=0, stop_tokens=stop_tokens(trainer.model))
        with generator.serving(trainer.model, 0):
            answers = generator.generate(asked, greedy)
        text = ReplyText(trainer.encoder.tokenizer)
        return [text.decode(it.tokens, greedy.stop_tokens) + " ..." * (it.stop_reason == "length") for it in answers]

    def _questions(self, examples: list[Example]) -> list[str]:
        """The prompts without the lines that all have, which are the template's and the system prompt's."""
        decode = self._trainer.encoder.tokenizer.decode
        prompts = [prompt_of(example).tokens.tolist() for example in examples]
        texts = [decode(tokens, skip_special_tokens=True).splitlines() for tokens in prompts]
        shared = set(texts[0]).intersection(*texts)
        return [" ".join([line for line in lines if line not in shared] or lines) for lines in texts]


def judge(rows: list[dict[str, Any]]) -> Verdict:
    """Each row has its `prompt`, and its measures `before` and `after`. Rows with one prompt count as one."""
    figures = {}
    for name in rows[0]["after"]:
        before, after = (column(rows, name, side) for side in ("before", "after"))
        figures[name] = {"before": estimate(before), "after": estimate(after), "change": difference(after, before)}
    lead, *others = figures
    if not (count := figures[lead]["change"]["rows"]):
        return _not_measured("No held-out prompt got a reward both before and after training.")
    outcome = _outcome(lead, figures[lead])
    opening = "There is no clear change" if outcome == "within noise" else f"The model got {outcome}"
    summary = f"{opening}: on {count:,} held-out prompt{'s' * (count > 1)}, {_describe(lead, figures[lead])}"
    if outcome != "within noise":
        summary += "."
    elif count < FEWEST_MEASURED:
        summary += ". They are too few to show any change."
    else:
        summary += ", which is within noise."
    for name in others:
        if MEASURES[name][1] and (other := _outcome(name, figures[name])) not in (outcome, "within noise"):
            summary += f" But {_describe(name, figures[name])}, which is {other}."
    return Verdict(outcome, summary, {name: figure for name, figure in figures.items() if figure["change"]["rows"]})


def _outcome(name: str, figure: dict[str, Any]) -> str:
    if figure["change"]["within_noise"]:
        return "within noise"
    return "better" if figure["change"]["mean"] * MEASURES[name][1] > 0 else "worse"


def _describe(name: str, figure: dict[str, Any]) -> str:
    before, after = describe_all([figure["before"], figure["after"]], intervals=False)
    return f"{MEASURES[name][0]} {f'stayed at {after}' if before == after else f'went from {before} to {after}'}"


def _not_measured(reason: str) -> Verdict:
    return Verdict("not measured", f"Whether the model got better was not measured. {reason}")


def _prompt_key(example: Example) -> str | None:
    """`None` for plain text, where each row stands alone."""
    prompt = prompt_of(example)
    return xxhash.xxh3_64_hexdigest(prompt.identities().tobytes()) if len(prompt) > 1 else None


def _fingerprint(examples: list[Example]) -> str:
    return xxhash.xxh3_64_hexdigest(b"".join(sequence.identities().tobytes() for sequence in sequences_of(examples)))
