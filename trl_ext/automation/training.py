"""From a model's name, and a task or a file, to a trained model."""

import json
import os
import re
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch
import xxhash
import yaml
from filelock import FileLock

from trl_ext.automation import drills
from trl_ext.automation.fitting import OF_HOLDING_OUT, ROWS_READ, Data, Fit
from trl_ext.automation.planning import PlanConfig, has_optional_reference, plan
from trl_ext.automation.verdict import BeforeAndAfter, Verdict
from trl_ext.cache import cache_folder
from trl_ext.data.convert import checked_rows, convert
from trl_ext.data.examples import ReadRows, fields_of, guess_task, is_conversational
from trl_ext.data.media_rows import row_media
from trl_ext.data.problems import BadRows
from trl_ext.data.recipes import prepare_recipe
from trl_ext.data.sources import Source, has_splits, load_dataset
from trl_ext.data.split_names import NoSuchSplit
from trl_ext.environments.lookup import find_environment, gives_reward
from trl_ext.errors import InputError, did_you_mean, is_main_process, logger, printable
from trl_ext.media.decoding import MediaError
from trl_ext.media.processing import MediaProcessor
from trl_ext.methods import METHODS, WITHOUT_REWARDS, method_named
from trl_ext.models.tokenizing import load_processing_class, load_tokenizer
from trl_ext.rewards.answers import as_number, marked_answers
from trl_ext.runs import checkpoints
from trl_ext.runs.files import to_json, write_whole
from trl_ext.runs.folder import has_weights, locked, set_aside, was_run_here
from trl_ext.runs.record import without_secrets
from trl_ext.trainers.learner.prompts import AgentReader, PromptReader
from trl_ext.trainers.ranked import BEST_WORST
from trl_ext.trainers.settings import build_trainer, finish


@dataclass(frozen=True)
class Task:
    recipe: str | Callable[..., Any]  # a recipe's name, or a function that makes one row of a drill
    method: str = "grpo"
    reward: str | None = None
    answer_tokens: int = 512
    levels: list[int] | None = None


TASKS = {
    "math": Task("gsm8k", reward="gsm8k"),
    "math-hard": Task("math", reward="math", answer_tokens=1024, levels=[4, 5]),
    "code": Task("mbpp", reward="code"),
    "instruct": Task("ultrafeedback", "dpo"),
    "reasoning": Task("openr1-math", reward="reasoning", answer_tokens=2048),
    "vision": Task(drills.shapes, reward="multimodal", answer_tokens=64),
    "audio": Task(drills.beeps, reward="multimodal", answer_tokens=64),
}
METHOD_FOR_LAYOUT = {"preference": "dpo", "unpaired": "kto", "sft": "sft", "text": "cpt", "prompt": "grpo"}
PROMPT_TOKENS, AGENTS_PROMPT_TOKENS = 512, 3584  # an agent's has its instructions, its tools and their replies
# The options for what plays an episode. Their rows need no prompt.
PLAYERS = {"agent": "an agent", "environment_factory": "an environment"}
# The flags that say how to read the data, and `load_dataset`'s names for them.
READING = {"dataset_config": "config", "dataset_train_split": "split"}
READING |= {name: name for name in ("columns", "sample_by", "as_chat", "encoding", "allow_media_urls")}
OF_EVALUATING = OF_HOLDING_OUT | {"dataset_test_split", "eval_strategy", "eval_on_start", "eval_score_func"}


def train(
    model: str, task: str | None = None, dataset: str | Path | None = None, method: str | None = None, **options: Any
) -> Any:
    """Choose a method and its settings, train, save, and say whether the model got better. Returns the trainer.

    Args:
        model: A name or a folder.
        task: math, math-hard, code, instruct, reasoning, vision or audio. It gives the method, the reward and data.
        dataset: Your own file, folder or Hub data set. Without a task, its layout gives the method.
        method: In place of the one that would be chosen.
        options: Any of the method's flags, such as `output_dir` or `max_steps`. They override what was chosen.
    """
    method, settings = choose(model, task, dataset, method, options)
    trainer, _, verdict = run(method, settings, options)
    logger.info(printable(f"The model is in {settings['output_dir']}.\n{verdict}"))
    return trainer


def run(method: str, settings: dict[str, Any], options: dict[str, Any]) -> tuple[Any, dict[str, Any], Verdict]:
    """Returns the trainer, its final metrics and the verdict. `options` are the user's part of `settings`."""
    trainer = build_trainer(method, settings)
    note_choice(method, settings)
    measuring = trainer.lifecycle.add(BeforeAndAfter(trainer))
    # The verdict takes a sample of the held-out rows. A pass over all of them may take as long as the training.
    result = finish(trainer, evaluates=bool(options.keys() & OF_EVALUATING))
    return trainer, result, measuring.verdict()


def choose(
    model: str, task: str | None, dataset: str | Path | None, method: str | None, options: dict[str, Any]
) -> tuple[str, dict[str, Any]]:
    player = next(filter(options.get, PLAYERS), None)
    if task is None and dataset is None:
        without_rows = f" To train on the tasks that the `{player}` brings, use `trl-ext grpo`." if player else ""
        raise InputError(f"Give a data set, or a `task`: {', '.join(TASKS)}.{without_rows}")
    if task is not None and task not in TASKS:
        raise InputError(f"There is no task `{task}`.{did_you_mean(task, TASKS)} There are: {', '.join(TASKS)}.")
    if not isinstance(dataset, str | Path | None):
        raise InputError("`dataset` is a file, a folder or a name here. A trainer takes rows that are in memory.")
    preset, trust = TASKS.get(task or ""), options.get("trust_remote_code", False)
    tokenizer = load_tokenizer(model, {"trust_remote_code": trust})
    if dataset is None and preset:
        dataset = _data_of(str(task), preset)
    reading = {READING[name]: options[name] for name in READING.keys() & options.keys()}
    source = load_dataset(dataset, **reading, streaming=options.get("dataset_streaming", False))
    if options.get("dataset_text_field", "text") != "text":
        source = replace(source, columns=(*source.columns, ("text", options["dataset_text_field"])))
    has_agent = player == "agent"
    layout = "prompt" if player or (preset and preset.reward) else guess_task(source)
    method = method_named(method) if method else METHOD_FOR_LAYOUT[layout]
    is_online = METHODS[method].is_online
    if player and not is_online:
        raise InputError(f"An `{player}` needs an online method, such as grpo, and {method} is none.")
    read = _reading("prompt" if is_online and layout == "sft" else layout, player)
    rows = () if has_agent else read(source, BadRows())  # an agent's rows are no prompts
    first = [row.values | row.columns for row in islice(rows, ROWS_READ)]
    folder = Path(options.get("output_dir") or f"outputs/{Path(model).name}-{task or method}")
    chosen: dict[str, Any] = {"dataset_name": [str(dataset)], "output_dir": str(folder)}
    if first and "prompt" in first[0] and not is_conversational(first[0]) and tokenizer.chat_template:
        chosen["as_chat"] = True
    if layout == METHODS[method].data == "preference" and not fields_of(source) & {"chosen", "completions"}:
        options = {name: value for name, value in options.items() if name not in READING}
        chosen["dataset_name"] = [_as_pairs(source, options)]
        source = load_dataset(chosen["dataset_name"][0])
        if name := options.get("eval_dataset_name"):
            split = options.pop("dataset_test_split", "test" if has_splits(name) else None)
            options["eval_dataset_name"] = _as_pairs(load_dataset(name, **reading | {"split": split}), options)
    usual_length = 1024
    if is_online:
        chosen["max_completion_length"] = preset.answer_tokens if preset else Task.answer_tokens
        usual_length = (chosen | options)["max_completion_length"] or Task.answer_tokens
        usual_length += AGENTS_PROMPT_TOKENS if has_agent else PROMPT_TOKENS
        chosen |= {"max_length": None} if has_agent else {}  # that length is only a guess, to plan the memory by
        is_given = options.keys() & {"reward_funcs", "reward_model_name_or_path"}
        if method not in WITHOUT_REWARDS and not is_given:
            if preset and preset.reward:
                chosen["reward_funcs"] = [preset.reward]
            elif not _plays_for_reward(options):
                chosen["reward_funcs"] = [_reward_for(first)]
    length = options.get("max_length") or usual_length + _media_tokens(model, first, options)
    requested: dict[str, Any] = {"tuning": _tuning(options), "gpus": _gpus(options), "precision": _precision(options)}
    requested["beta"] = options.get("beta") if has_optional_reference(method) else None
    planned = plan(model, PlanConfig(method, length, **requested, trust_remote_code=trust), needs_figures=False)
    purpose = f"the task {task}" if task else PLAYERS[player] if player else f"{layout} rows"
    logger.info(f"Chose {method}, for {purpose}. {planned.summary}")
    settings = planned.settings | chosen
    open_test_split = partial(_test_split, chosen["dataset_name"][0], reading)
    data = Data(source, _reading("unpaired") if METHODS[method].data == "unpaired" else read, open_test_split)
    settings |= Fit(method, data, settings, options).settings(tokenizer, planned.width) | options
    logger.info("Settings:\n" + _as_yaml(settings).rstrip())
    return method, settings


def _reading(task: str, player: str | None = None) -> ReadRows:
    if player == "agent":
        return AgentReader(task).read
    return PromptReader(task, has_environment=True).read if player else partial(checked_rows, task)


def _plays_for_reward(options: dict[str, Any]) -> bool:
    """Whether an agent or an environment brings a reward. Only of a class can it be told that it will not."""
    factory = find_environment(options.get("environment_factory"))
    return gives_reward(factory) if isinstance(factory, type) else bool(factory or options.get("agent"))


def _test_split(name: str, reading: dict[str, Any]) -> Source:
    if not has_splits(name):
        raise NoSuchSplit(f"{name} has no test split.")
    reading = reading | {"split": "test"}
    return load_dataset(name, **reading)


def note_choice(method: str, settings: dict[str, Any]) -> None:
    """Write `settings.yaml`. An earlier run's file stays if that run is to be resumed, or the new one refused."""
    if not is_main_process():
        return
    folder = Path(settings["output_dir"])
    path, text = folder / "settings.yaml", f"# trl-ext {method} --config settings.yaml\n{_as_yaml(settings)}"
    may_replace = settings.get("overwrite_output_dir") or was_run_here(folder)
    has_trained = has_weights(folder) or checkpoints.in_order(folder)
    stays = has_trained and (settings.get("resume_from_checkpoint") or not may_replace)
    if not path.exists():
        write_whole(path, text)
    elif path.read_bytes() != text.encode() and not stays:
        if not re.match(rb"# trl-ext \w+ --config settings.yaml", path.read_bytes()):
            raise InputError(f"{folder} holds settings.yaml, which this would overwrite. Choose another `output_dir`.")
        with locked(folder):
            logger.info(f"The settings of an earlier run here are now in {set_aside(folder, [path])}.")
            write_whole(path, text)


def _as_yaml(settings: dict[str, Any]) -> str:
    return yaml.safe_dump(json.loads(to_json(without_secrets(settings))), sort_keys=False)


def _as_pairs(source: Source, options: dict[str, Any]) -> str:
    """Write the rows as pairs or as lists, in a cache folder named by content so that no run's data is replaced."""
    folder = cache_folder("pairs")
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        draft = Path(scratch, "pairs.jsonl")
        keeps_lists = options.get("ranked_lists", BEST_WORST) != BEST_WORST
        convert(source, "preference", draft, options.get("skip_bad_rows", False), keeps_lists)
        home = folder / xxhash.xxh3_64_hexdigest(draft.read_bytes())
        home.mkdir(exist_ok=True)
        name = re.sub(r"[^\w.-]", "_", Path(source.name).stem)  # for messages and the model card
        return str(draft.replace(home / f"{name}-pairs.jsonl"))


def _media_tokens(model: str, rows: list[dict[str, Any]], options: dict[str, Any]) -> int:
    """The most media tokens that any of these rows needs. Media that the model refuses are left for the trainer."""
    media_by_row = [row_media(row) for row in rows]
    if not any(media_by_row):
        return 0
    processor = MediaProcessor.of(load_processing_class(model, options, None, options.get("processor_init_kwargs")))
    counts = [0]
    for media in media_by_row:
        with suppress(MediaError):
            counts.append(
                sum(len(processor.tokens_of(item)) for item in media if processor and item.kind in processor.kinds)
            )
    return max(counts)


def _gpus(options: dict[str, Any]) -> int:
    return int(os.environ.get("WORLD_SIZE", 1)) if torch.cuda.is_available() and not options.get("use_cpu") else 0


def _precision(options: dict[str, Any]) -> str | None:
    """The precision that a trainer would take from these options, or `None` if they leave it open."""
    if options.get("bf16"):
        return "bf16"
    if options.get("fp16"):
        return "fp16"
    return "float32" if options.get("bf16") is False else None


def _tuning(options: dict[str, Any]) -> str | None:
    if options.get("load_in_4bit"):
        return "qlora"
    return {True: "lora", False: "full", None: None}[options.get("use_peft")]


def _data_of(name: str, task: Task) -> Path:
    folder = cache_folder("recipes") / name
    with FileLock(folder.with_suffix(".lock")):
        if not isinstance(task.recipe, str):
            logger.info("This task's own rows are a made-up drill. Give `dataset` to train on yours.")
            path = folder / "train.jsonl"
            return path if path.exists() else drills.write_drill(task.recipe, folder)
        if not (folder / "train.jsonl").exists():
            prepare_recipe(task.recipe, folder, levels=task.levels, skip_bad_rows=True)
    return folder


def _reward_for(rows: list[dict[str, Any]]) -> str:
    """The built-in reward that suits the `answer` column of these rows."""
    answers = [str(row["answer"]) for row in rows if row.get("answer") is not None]
    finals = [(", ".join(marked_answers(answer)) or answer).strip() for answer in answers]
    if answers and all("assert " in answer for answer in answers):
        return "code"
    if answers and all(re.fullmatch("[A-J]", final) for final in finals):
        return "mcqa"
    if answers and all(as_number(final) is not None for final in finals):
        return "gsm8k"
    if answers and all(len(final) < 60 for final in finals):
        return "math" if any(re.search(r"[\\^/=]", final) for final in finals) else "multimodal"
    raise InputError("The rows have prompts, and no short `answer` to check against. Give `reward_funcs`, or a `task`.")
