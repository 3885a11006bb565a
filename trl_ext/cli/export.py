"""`trl-ext export RUN --output DIR`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trl_ext.cli.flags import leading, options_of, parse
from trl_ext.cli.output import as_lines, logs_to_stderr, show
from trl_ext.errors import InputError
from trl_ext.options import check_options, one_of, option, refuse_idle, required
from trl_ext.runs.gguf.tools import DEFAULT_TYPE, TYPES, Gguf, LlamaCpp

DTYPES = ("float32", "bfloat16", "float16")
FORMATS = ("safetensors", "gguf")
NOT_AS_LINES = ("survived", "survived_margin", "warnings")
SUMMARY = "Write a run's or a checkpoint's model as one plain folder or as GGUF, and check it."


@dataclass
class Options:
    output: str = required("The folder to make.")
    format: str = option(
        "safetensors", "safetensors for transformers and vLLM, gguf for llama.cpp and Ollama.", one_of(*FORMATS)
    )
    dtype: str = option("float32", f"One of {', '.join(DTYPES)}. Half precision can round small updates away.")
    quantize: str | None = option(
        None, f"The type of a GGUF file's weights, such as q8_0 or q4_k_m. None is {DEFAULT_TYPE}.", one_of(*TYPES)
    )
    allow_loss: bool = option(False, "Keep the export even if rounding lost most of what training changed.")
    llama_cpp: str | None = option(None, "The folder that llama.cpp is installed or built in. None looks on PATH.")
    push_to_hub: str | None = option(None, "Also upload it to this repository, as user/name.")
    private: bool = option(True, "Make a new repository private.")
    trust_remote_code: bool = option(False, "Run code that comes with the model.")
    json: bool = option(False, "Print the result as JSON.")

    def __post_init__(self) -> None:
        if self.dtype not in DTYPES:
            raise InputError(f"`--dtype` must be one of {', '.join(DTYPES)}, not {self.dtype!r}.")
        self.quantize = self.quantize and self.quantize.lower()  # llama.cpp writes Q4_K_M
        check_options(self)
        refuse_idle(self, self.format != "gguf", "needs `--format gguf`", "quantize", "llama_cpp")
        refuse_idle(self, self.format == "gguf", "is for safetensors. For a GGUF file, set `--quantize`", "dtype")

    def check_tools(self) -> Gguf | None:
        """Refuse, at once, an export whose programs or packages are not installed."""
        return Gguf(self.quantize or DEFAULT_TYPE, LlamaCpp.find(self.llama_cpp)) if self.format == "gguf" else None


def main(argv: list[str]) -> None:
    run, flags = leading(argv, "the run's folder", "trl-ext export RUN --output DIR")
    given = parse({"options": options_of(Options)}, flags, "trl-ext export RUN", SUMMARY)
    options = Options(**given)
    if "private" in given and not options.push_to_hub:
        raise InputError("`--private` needs `--push_to_hub`.")
    gguf = options.check_tools()
    from trl_ext.runs.export import export, push

    with logs_to_stderr():
        folder, output = Path(run).expanduser(), Path(options.output).expanduser()
        result = vars(export(folder, output, options.dtype, options.trust_remote_code, gguf, options.allow_loss))
        if options.push_to_hub:
            result["url"] = push(output, options.push_to_hub, options.private)
    show(result, options.json, _as_text(result))


def _as_text(result: dict[str, Any]) -> str:
    """The summary has the share that survived, and a reply is quoted so that it stays on its line."""
    shown = {name: value for name, value in result.items() if value is not None and name not in NOT_AS_LINES}
    if "reply" in shown:
        shown["reply"] = repr(shown["reply"][:200])
    return "\n".join([as_lines(shown), *(f"warning: {warning}" for warning in result["warnings"])])
