"""What a release promises."""

import tomllib
from dataclasses import dataclass
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from transformers import HfArgumentParser

import trl_ext
from tests.surface import pinned, surface
from trl_ext import GRPOConfig, TrlParser
from trl_ext.methods import ALL_METHODS


def test_the_public_surface_is_the_pinned_one():
    now, promised = surface(), pinned()
    assert not promised - now, "Users rely on these."
    assert not now - promised, "If these are meant to be public for good, run `python -m tests.surface`."


def test_each_lower_bound_is_the_version_that_is_tested():
    project = tomllib.loads(Path("pyproject.toml").read_text(encoding="utf-8"))["project"]
    extras = [own for name, own in project["optional-dependencies"].items() if name not in ("dev", "vllm")]
    lines = Path("constraints.txt").read_text(encoding="utf-8").splitlines()[1:]
    pins = {canonicalize_name(it.name): it.specifier for it in map(Requirement, lines)}
    for it in map(Requirement, (line for group in (project["dependencies"], *extras) for line in group)):
        (lowest,) = (bound.version for bound in it.specifier if bound.operator == ">=")
        assert lowest in pins[canonicalize_name(it.name)], it


def test_a_trl_script_keeps_an_option_that_the_config_has_too(tmp_path):
    @dataclass
    class Script:
        reward_funcs: list[str] | None = None

    flags = ["--reward_funcs", "mine", "--beta", "0.3", "--output_dir", str(tmp_path)]
    script, config = TrlParser((Script, GRPOConfig)).parse_args_and_config(flags)
    assert (script.reward_funcs, type(config), config.reward_funcs, config.beta) == (["mine"], GRPOConfig, None, 0.3)


@pytest.mark.parametrize("stem", [method.stem for method in ALL_METHODS.values()])
def test_transformers_parser_makes_each_config_with_its_defaults(stem, tmp_path):
    config_class = getattr(trl_ext, f"{stem}Config")
    parser = HfArgumentParser(config_class)
    (config,) = parser.parse_args_into_dataclasses(["--output_dir", str(tmp_path)])
    assert config.to_dict() == config_class(str(tmp_path)).to_dict()
    assert "--skip_bad_rows" in parser.format_help()
