"""Writes docs/api.md from the docstrings of the public names. `nox -s api` runs it."""

import inspect
import re
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

MODULES = ["accum_impls", "accum_impls.verify", "accum_impls.verify.properties"]
PAGE = Path(__file__).with_name("api.md")

_INTRODUCTION = """\
# API reference

These are all the public names. [A short page](mean-of-means.md#the-words) defines window, k,
count and term. `nox -s api` makes this page from the docstrings."""
_SECTION = re.compile(r"^(Args|Attributes|Returns|Raises):\n", re.MULTILINE)
_COLUMNS = {"Args": "argument", "Attributes": "attribute"}


def public_names(module_name: str) -> dict[str, Any]:
    module = import_module(module_name)
    found = {name: getattr(module, name) for name in sorted(module.__all__, key=str.lower)}
    return {name: each for name, each in found.items() if not inspect.ismodule(each)}


def methods_of(name: str, value: Any) -> dict[str, Any]:
    members = vars(value).items() if inspect.isclass(value) else ()
    public = ((key, each) for key, each in members if not key.startswith("_"))
    return {f"{name}.{key}": each for key, each in public if inspect.isfunction(each)}


def sections_of(value: Any) -> tuple[str, dict[str, str]]:
    """A docstring's description, and the text under each of its headings."""
    description, *parts = _SECTION.split(inspect.getdoc(value) or "")
    return description.strip(), dict(zip(parts[::2], parts[1::2], strict=True))


def entries_of(section: str) -> list[tuple[list[str], str]]:
    """Each `name, name: text` of a section. Its further lines are indented more."""
    pairs = (each.split(": ", 1) for each in re.split(r"\n(?= {4}\S)", section.rstrip()))
    return [(names.strip().split(", "), " ".join(text.split())) for names, text in pairs]


def _signature(name: str, value: Any) -> str:
    """Without annotations, which name private types and print differently in each Python."""
    parameters = inspect.signature(value).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return f"```py\n{name}{inspect.Signature(bare)}\n```"


def _blocks(name: str, value: Any) -> Iterator[str]:
    description, sections = sections_of(value)
    yield _signature(name, value)
    yield description
    for title, section in sections.items():
        if title == "Returns":
            yield f"**Returns:** {' '.join(section.split())}"
            continue
        entries = [(f"`{'`, `'.join(names)}`", text) for names, text in entries_of(section)]
        if title == "Raises":
            yield from (f"**Raises** {names}: {text}" for names, text in entries)
        else:
            rows = [f"| {names} | {text} |" for names, text in entries]
            yield "\n".join([f"| {_COLUMNS[title]} | meaning |", "|---|---|", *rows])


def page() -> str:
    contents, blocks = [], []
    for module in MODULES:
        names = public_names(module)
        links = ", ".join(f"[`{name}`](#{name.lower()})" for name in names)
        contents.append(f"- `{module}`: {links}")
        blocks.append(f"## {module}")
        for name, value in names.items():
            blocks += [f"### {name}", *_blocks(name, value)]
            for method, function in methods_of(name, value).items():
                blocks += [f"#### {method}", *_blocks(method, function)]
    return "\n\n".join([_INTRODUCTION, "\n".join(contents), *blocks]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
