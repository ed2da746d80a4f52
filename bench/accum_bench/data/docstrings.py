"""Ragged text that every Python has: the standard library's signatures and docstrings."""

import ast
import hashlib
import json
import platform
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from accum_bench.data.corpus import Corpus, draw
from accum_bench.data.examples import Example
from accum_bench.errors import InputError

_MODULES = """
    argparse ast asyncio/base_events asyncio/events asyncio/tasks base64 bdb calendar codecs
    collections/__init__ configparser contextlib difflib doctest email/message enum fractions
    ftplib functools gzip heapq http/client http/server imaplib inspect ipaddress
    logging/__init__ logging/handlers mailbox os pdb pickle platform pprint pydoc queue random
    shutil smtplib socket socketserver statistics subprocess tarfile tempfile textwrap threading
    traceback typing unittest/case unittest/mock urllib/parse uuid
"""


def read_docstrings(sample_size: int) -> Corpus:
    library = Path(sysconfig.get_paths()["stdlib"])
    paths = (library / f"{module}.py" for module in _MODULES.split())
    examples = [example for path in paths if path.is_file() for example in _documented(path)]
    if not examples:
        raise InputError("This Python ships without its library's source. Pass --data FILE.")
    sample, total = draw(examples, sample_size)
    return Corpus(
        name=f"Python {platform.python_version()} docstrings",
        sha256=hashlib.sha256(json.dumps(examples).encode()).hexdigest(),
        rows_read=total,
        sample=sample,
    )


def _documented(path: Path) -> Iterator[Example]:
    # Parsed and not imported, so the text is the same on every system.
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and (
            docstring := ast.get_docstring(node)
        ):
            yield Example(f"def {node.name}({ast.unparse(node.args)}):\n", docstring)
