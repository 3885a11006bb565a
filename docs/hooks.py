"""Add the pages at the top of the checkout and an API reference from the docstrings to the MkDocs site."""

import html
import inspect
import re
from collections.abc import Iterator
from dataclasses import MISSING, Field, fields, is_dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parent.parent
PACKAGES = ("trl_ext", *(f"trl_ext.{name}" for name in ("data", "diffusion", "objectives", "rewards", "synthesis")))
TOP_PAGES = {"README.md": "index.md", "CONTRIBUTING.md": "contributing.md", "CHANGELOG.md": "changelog.md"}
LINK_OUT_OF_DOCS = re.compile(r"\[([^]]+)\]\((?:\.\./)*(examples/[^)]*|LICENSE)\)")


def on_files(files: Files, config: Any) -> Files:
    pages = {f"api/{name}.md": "\n\n".join([f"# {name}", *_module(import_module(name), set())]) for name in PACKAGES}
    for source, page in TOP_PAGES.items():
        text = (ROOT / source).read_text("utf-8").replace("](docs/", "](")
        for linked_source, linked_page in TOP_PAGES.items():
            text = text.replace(f"]({linked_source}", f"]({linked_page}")
        pages[page] = text
    for page, text in pages.items():
        files.append(File.generated(config, page, content=text))
    return files


def on_page_markdown(markdown: str, **_: Any) -> str:
    """The site does not hold the checkout's other files, so their links become their paths."""

    def as_path(link: re.Match[str]) -> str:
        if not (ROOT / link[2]).exists():
            raise FileNotFoundError(link[2])
        return link[1] if link[2] in link[1] else f"{link[1]} (`{link[2]}`)"

    return LINK_OUT_OF_DOCS.sub(as_path, markdown)


def _module(module: Any, shown: set[type], prefix: str = "") -> Iterator[str]:
    yield _prose(module)
    for name in module.__all__:
        value = getattr(module, name)
        yield f"## {prefix}{name}"
        if inspect.ismodule(value):
            yield from _module(value, shown, f"{name}.")
        elif isinstance(value, dict):
            yield "\n".join(f"- `{key}`: {' '.join(_prose(item).split())}" for key, item in value.items())
        elif not value.__module__.startswith("trl_ext"):
            yield "TRL's own."
        elif inspect.isclass(value) and _options_of(value):
            yield from _config(value, shown)
        else:
            yield f"```python\n{name}{_signature(value)}\n```\n\n{_prose(value)}"


def _config(config: type, shown: set[type]) -> Iterator[str]:
    """Each class's options stand once, and its heirs link to them."""
    yield _prose(config)
    classes = [cls for cls in config.__mro__ if _options_of(cls, own=True)]
    if earlier := [f"[{cls.__name__}](#options-{cls.__name__})" for cls in classes if cls in shown]:
        yield f"It has the options of {', '.join(earlier)}."
    for cls in classes:
        if cls not in shown:
            shown.add(cls)
            rows = [f"| `{it.name}` | {_default(it)} | {it.metadata['help']} |" for it in _options_of(cls, own=True)]
            yield f'<a id="options-{cls.__name__}"></a>'
            yield "\n".join([f"| Option of {cls.__name__} | Default | |", "|---|---|---|", *rows])


def _options_of(cls: type, own: bool = False) -> list[Field[Any]]:
    if not (is_dataclass(cls) and cls.__module__.startswith("trl_ext")):
        return []
    return [it for it in fields(cls) if "help" in it.metadata and (not own or it.name in inspect.get_annotations(cls))]


def _default(item: Field[Any]) -> str:
    value = item.default if item.default_factory is MISSING else item.default_factory()
    return "Required" if value is MISSING else f"`{value!r}`"


def _signature(value: Any) -> str:
    if inspect.isclass(value) and issubclass(value, BaseException):
        return "(message)"
    parameters = [it.replace(annotation=it.empty) for it in inspect.signature(value).parameters.values()]
    return str(inspect.Signature(parameters))


def _prose(value: Any) -> str:
    """An `Args:` section becomes a list."""
    text, _, arguments = html.escape(inspect.cleandoc(value.__doc__ or ""), quote=False).partition("\nArgs:\n")
    text += re.sub(r"(?m)^    (\w+):", r"- `\1`:", f"\n{arguments}").replace("\n        ", " ")
    return re.sub(r"`[^`]*`", lambda code: html.unescape(code[0]), text)
