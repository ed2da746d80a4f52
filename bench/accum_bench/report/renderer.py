"""The HTML page and its Markdown twin, from the same content."""

import base64
import re
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined


def render(folder: Path, content: dict[str, Any], prefix: str = "", *templates: Path) -> None:
    """`templates` are further folders to look in."""

    def embedded(path: str) -> str:  # so that the page can be sent on as one file
        return "data:image/png;base64," + base64.b64encode((folder / path).read_bytes()).decode()

    options: dict[str, Any] = {
        "loader": FileSystemLoader([*templates, Path(__file__).with_name("templates")]),
        "undefined": StrictUndefined,
        "trim_blocks": True,
        "lstrip_blocks": True,
        "keep_trailing_newline": True,
    }
    html = Environment(autoescape=True, **options).get_template(f"{prefix}index.html")
    markdown = Environment(finalize=_as_markdown_text, **options).get_template(f"{prefix}README.md")
    page = html.render(content, embedded=embedded)
    (folder / "index.html").write_text(page, encoding="utf-8")
    (folder / "README.md").write_text(
        markdown.render(content, block=_block, verbatim=_Verbatim), encoding="utf-8"
    )


class _Verbatim(str):
    """Markdown that is finished and must not be escaped."""


def _as_markdown_text(value: object) -> str:
    if isinstance(value, _Verbatim):
        return value
    # An underscore inside a word means nothing to Markdown, and strategy names are full of them.
    special = r"[\\`*\[\]<>|~$&#@!]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.|^[-+=](?=.)"
    return re.sub(special, r"\\\g<0>", " ".join(str(value).split()))


def _block(code: str, language: str) -> _Verbatim:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
    return _Verbatim(f"{fence}{language}\n{code}\n{fence}")
