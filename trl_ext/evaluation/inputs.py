"""Know by their content the models and files that each run of a comparison was trained with."""

from functools import cache
from pathlib import Path
from statistics import median

import xxhash
import yaml

from trl_ext.checksums import checksum
from trl_ext.errors import InputError
from trl_ext.evaluation.cases import read_cases
from trl_ext.evaluation.evaluator import likelihood_measures
from trl_ext.evaluation.observing import Observer
from trl_ext.evaluation.stored import FORMAT_VERSION, IN_A_RUN, INPUTS, ROWS, read_evaluation
from trl_ext.functions import names_function
from trl_ext.models import stored
from trl_ext.runs.files import read_lines, read_versioned, write_versioned
from trl_ext.runs.origin import folders_needed

CHANGED = "What `{}` names has changed since {} was trained. Restore it, or choose another `output_dir`."
ROUNDING_OF_NLL = 0.015  # how far the loss of one model may differ between devices and precisions
FILE_OPTION_SUFFIXES = ("_model", "_path", "_funcs", "_func", "_factory", "judge", "tools")
BESIDE_WEIGHTS = ("*config.json", "tokenizer*", "vocab*", "merges.txt", "*.model", "chat_template*")


def note(run: Path, only_new: bool = False) -> None:
    """Record the hashes of a run's inputs. With `only_new`, those already recorded stay as they are."""
    write_versioned(run / INPUTS, FORMAT_VERSION, {"hashes": _hashes(run) | (_noted(run) if only_new else {})})


def check(run: Path) -> None:
    """Refuse a run whose inputs have changed since they were recorded."""
    recorded = _noted(run)
    if changed := [option for option, now in _hashes(run).items() if recorded.get(option, now) != now]:
        raise InputError(CHANGED.format(changed[0], run))


def recognise_base(run: Path, base: Observer, test: Path) -> bool:
    """Check the base of a run that has no hashes, by the losses that the base had on the test rows.

    Returns whether the check was possible, and raises if the base has changed.
    """
    recorded = {_row_number(row["row"]): row["base_measures"] for row in read_lines(run / IN_A_RUN / ROWS)}
    cases, _ = read_cases(test, [base.model.encoder], None, None, skip_bad_rows=True)
    cases = [case for case in cases if "nll" in recorded.get(_row_number(case.where), ())]
    # Only a later release writes `known_held_out`. Its losses may already be those of a changed base.
    if not cases or "known_held_out" in read_evaluation(run / IN_A_RUN):
        return False
    now = map(likelihood_measures, cases, base.likelihoods(cases))
    gaps = [
        abs(found["nll"] - recorded[_row_number(case.where)]["nll"]) for case, found in zip(cases, now, strict=True)
    ]
    if median(gaps) > ROUNDING_OF_NLL:
        raise InputError(CHANGED.format("model_name_or_path", run))
    note(run)
    return True


def _row_number(where: str) -> str:
    return where.rpartition(" ")[2]


def _noted(run: Path) -> dict[str, str]:
    return read_versioned(run / INPUTS, FORMAT_VERSION).get("hashes", {})


def _hashes(run: Path) -> dict[str, str]:
    """A hash of the files that each option of the run names. A Hub model has one only once it is downloaded."""
    hashes = {}
    for option, value in yaml.safe_load((run / "settings.yaml").read_bytes()).items():
        names = [name for name in (value if isinstance(value, list) else [value]) if isinstance(name, str)]
        files = [file for name in names for file in _files(name)] if option.endswith(FILE_OPTION_SUFFIXES) else []
        if files:
            facts = [_checksum(file.absolute(), file.stat().st_size, file.stat().st_ctime_ns) for file in files]
            hashes[option] = xxhash.xxh3_128_hexdigest(ascii(facts).encode())
    return hashes


def _files(name: str) -> list[Path]:
    path = Path(name.rpartition(":")[0] if names_function(name) else name).expanduser()
    if path.is_file():
        return [path]
    home = stored.folder_of(str(path), {})
    folders = dict.fromkeys(folder.resolve() for folder in folders_needed(home)) if home else {}
    return [file for folder in folders for file in sorted(stored.weight_files(folder)) + _beside_weights(folder)]


def _beside_weights(folder: Path) -> list[Path]:
    return sorted({file for pattern in BESIDE_WEIGHTS for file in folder.glob(pattern)})


@cache
def _checksum(file: Path, *_stamp: int) -> dict[str, str]:
    """`_stamp` is the file's size and time, which key the cache. All runs of a comparison name the same base."""
    return {file.name: checksum(file)}
