"""What a release promises."""

import shlex
import shutil
import subprocess
import sys
import tomllib
import zipfile
from dataclasses import dataclass
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version
from transformers import HfArgumentParser

import trl_ext
from tests.surface import pinned, surface
from trl_ext import GRPOConfig, TrlParser
from trl_ext.errors import import_extra
from trl_ext.methods import ALL_METHODS


def test_the_public_surface_is_the_pinned_one():
    now, promised = surface(), pinned()
    assert not promised - now, "Users rely on these."
    assert not now - promised, "If these are meant to be public for good, run `python -m tests.surface`."


def project():
    return tomllib.loads(Path("pyproject.toml").read_text(encoding="utf-8"))["project"]


def requirements(*left_out):
    extras = [lines for name, lines in project()["optional-dependencies"].items() if name not in left_out]
    return [Requirement(line) for lines in (project()["dependencies"], *extras) for line in lines]


def pins(file):
    lines = (line.partition("#")[0].strip() for line in Path(file).read_text(encoding="utf-8").splitlines())
    return {canonicalize_name(name): Version(version) for name, version in (line.split("==") for line in lines if line)}


def test_each_lower_bound_is_the_version_that_is_tested():
    lowest = pins("constraints-lowest.txt")
    for requirement in requirements("dev", "vllm"):
        (bound,) = (bound.version for bound in requirement.specifier if bound.operator == ">=")
        assert Version(bound) == lowest[canonicalize_name(requirement.name)], requirement


def test_each_requirement_is_pinned_within_its_bounds():
    pinned_versions = pins("constraints.txt")
    for requirement in requirements("dev", "vllm"):
        assert pinned_versions[canonicalize_name(requirement.name)] in requirement.specifier, requirement


def wheels():
    lines = Path("benchmarks/wheels.txt").read_text(encoding="utf-8").splitlines()
    return {canonicalize_name(line) for line in lines if not line.startswith("#")}


def test_each_wheel_to_carry_is_pinned():
    assert wheels() <= pins("constraints.txt").keys()


def gpu_tests(*hidden_modules):
    flags = ["-m", "gpu", "--collect-only", "-q", "--disable-plugin-autoload"]
    hide = f"import sys, pytest; sys.modules.update(dict.fromkeys({hidden_modules}))"
    command = [sys.executable, "-c", f"{hide}; sys.exit(pytest.main({flags}))"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return [line for line in done.stdout.splitlines() if line.startswith("tests/") and "::" in line]


@pytest.mark.jobs
def test_the_gpu_tests_are_all_found_without_the_extras():
    named = {canonicalize_name(requirement.name) for requirement in requirements()}
    needed = {canonicalize_name(Requirement(line).name) for line in project()["dependencies"]}
    on_the_image = {"pillow", "pytest", "pytest-xdist", "tensorboard", "triton"}
    absent = named - needed - wheels() - on_the_image
    modules = [name for name, owners in packages_distributions().items() if canonicalize_name(owners[0]) in absent]
    assert "diffusers" in modules
    assert gpu_tests(*modules) == gpu_tests()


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


def test_a_missing_extra_is_installed_by_its_packages_names():
    with pytest.raises(trl_ext.InputError) as error:
        import_extra("no_such_module", "quantization")
    named = shlex.split(str(error.value).partition("pip install")[2])
    assert set(map(Requirement, named)) == set(map(Requirement, project()["optional-dependencies"]["quantization"]))


@pytest.mark.jobs
def test_a_wheel_has_every_file_of_the_package(tmp_path):
    shutil.copytree("trl_ext", tmp_path / "trl_ext", ignore=shutil.ignore_patterns("__pycache__"))
    files = {path.relative_to(tmp_path).as_posix() for path in tmp_path.rglob("*") if path.is_file()}
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(name, tmp_path)
    subprocess.run([sys.executable, "-m", "uv", "build", "--quiet"], cwd=tmp_path, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("dist/*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if name.startswith("trl_ext/")} == files
