"""Know by their content the models and files that each run of a comparison was trained with."""

import hashlib
from functools import cache
from pathlib import Path
from statistics import median

import xxhash
import yaml
from huggingface_hub import try_to_load_from_cache

from trl_ext.errors import InputError
from trl_ext.evaluation.cases import read_cases
from trl_ext.evaluation.evaluator import likelihood_measures
from trl_ext.evaluation.observing import Observer
from trl_ext.evaluation.stored import FORMAT_VERSION, IN_A_RUN, INPUTS, ROWS, read_evaluation
from trl_ext.functions import names_function
from trl_ext.runs.files import read_lines, read_versioned, write_versioned

CHANGED = "What `{}` names has changed since {} was trained. Restore it, or choose another `output_dir`."
ROUNDING_OF_NLL = 0.015  # between devices and precisions
NAMING = ("_model", "_path", "_funcs", "_func", "_factory", "judge", "tools")  # the ends of options' names
OF_A_MODEL = (
    *("*.safetensors", "pytorch_model*.bin", "adapter_model.bin", "config.json", "adapter_config.json"),
    *("generation_config.json", "tokenizer*", "vocab*", "merges.txt", "*.model", "chat_template*", "*processor*.json"),
)


def note(run: Path, only_new: bool = False) -> None:
    write_versioned(run / INPUTS, FORMAT_VERSION, {"hashes": _hashes(run) | (_noted(run) if only_new else {})})


def check(run: Path) -> None:
    then = _noted(run)
    if changed := [option for option, now in _hashes(run).items() if then.get(option, now) != now]:
        raise InputError(CHANGED.format(changed[0], run))


def recognise_base(run: Path, base: Observer, test: Path) -> bool:
    """By the losses that it had on the test rows, for a run without hashes. Returns whether it could tell."""
    then = {_number(row["row"]): row["base_measures"] for row in read_lines(run / IN_A_RUN / ROWS)}
    cases, _ = read_cases(test, [base.model.encoder], None, None, skip_bad_rows=True)
    cases = [case for case in cases if "nll" in then.get(_number(case.where), ())]
    if not cases or "known_held_out" in read_evaluation(run / IN_A_RUN):  # losses taken since then prove nothing
        return False
    now = map(likelihood_measures, cases, base.likelihoods(cases))
    gaps = [abs(found["nll"] - then[_number(case.where)]["nll"]) for case, found in zip(cases, now, strict=True)]
    if median(gaps) > ROUNDING_OF_NLL:
        raise InputError(CHANGED.format("model_name_or_path", run))
    note(run)
    return True


def _number(where: str) -> str:
    return where.rpartition(" ")[2]


def _noted(run: Path) -> dict[str, str]:
    return read_versioned(run / INPUTS, FORMAT_VERSION).get("hashes", {})


def _hashes(run: Path) -> dict[str, str]:
    """By option. A model of the Hub has one once it has been downloaded."""
    hashes = {}
    for option, value in yaml.safe_load((run / "settings.yaml").read_bytes()).items():
        names = value if isinstance(value, list) else [value]
        if option.endswith(NAMING) and (
            files := [it for name in names if isinstance(name, str) for it in _files(name)]
        ):
            facts = [(file.name, _hash(file.resolve(), file.stat().st_size, file.stat().st_mtime_ns)) for file in files]
            hashes[option] = xxhash.xxh3_128_hexdigest(ascii(facts).encode())
    return hashes


def _files(name: str) -> list[Path]:
    path = Path(name.rpartition(":")[0] if names_function(name) else name).expanduser()
    if path.is_file():
        return [path]
    folders = [path] if path.is_dir() else _downloaded(name)
    return [file for folder in folders for file in sorted({it for kind in OF_A_MODEL for it in folder.glob(kind)})]


def _downloaded(name: str) -> list[Path]:
    try:
        config = try_to_load_from_cache(name, "config.json")
    except ValueError:  # it is no name of the Hub's
        return []
    return [Path(config).parent] if isinstance(config, str) else []


@cache
def _hash(file: Path, *_stamp: int) -> str:
    """The size and the time are for the cache, as all runs of a comparison name the same base."""
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, xxhash.xxh3_128).hexdigest()  # type: ignore[arg-type]
