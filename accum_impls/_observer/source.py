"""What the script's frames and their source say about its loss."""

import ast
import linecache
import os
import sys
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType, FrameType

import torch

_LIBRARY = os.path.dirname(os.path.dirname(__file__))
# In an audit this is a copy inside the probe, whose frames are not the script's either.
_OWN = _LIBRARY if __name__.startswith("accum_impls.") else os.path.dirname(_LIBRARY)
_HOSTS = ("_pytest.", "unittest.", "IPython.", "runpy")
_SKIPPED = (_OWN + os.sep, torch.__path__[0] + os.sep)


def frames() -> Iterator[FrameType]:
    """Those outside the library and torch, from the nearest up to a test runner's or a shell's."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not str(frame.f_globals.get("__name__")).startswith(_HOSTS):
        if not frame.f_code.co_filename.startswith(_SKIPPED):
            yield frame
        frame = frame.f_back


def is_installed(frame: FrameType) -> bool:
    return "-packages" in frame.f_code.co_filename


def site() -> str:
    """The nearest line of the script's own, and failing that of a library."""
    found = list(frames())
    frame = next((each for each in found if not is_installed(each)), found[0] if found else None)
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else ""


@lru_cache(256)
def literal_factors(code: CodeType, name: str) -> list[float]:
    """The numbers that this code multiplies the variable by, as 0.01 in `0.01 * aux`."""
    nodes, found = list(ast.walk(_tree_of(code))), []
    assignments = (each for each in nodes if isinstance(each, ast.Assign))
    own = {id(n) for each in assignments if name in _names(each, ast.Store) for n in ast.walk(each)}
    for node in nodes:
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult):
            for number, other in ((node.left, node.right), (node.right, node.left)):
                value = number.value if isinstance(number, ast.Constant) else None
                is_its_own = id(node) in own or getattr(other, "id", "") == name
                if is_its_own and isinstance(value, int | float) and value:
                    found.append(abs(float(value)))
    return found


@lru_cache(256)
def carried_into_the_loss(code: CodeType, line: int) -> set[str]:
    """The variables that `line` depends on, and that the loop only ever makes from themselves."""
    loops = [
        node
        for node in ast.walk(_tree_of(code))
        if isinstance(node, ast.For | ast.While) and node.lineno <= line <= (node.end_lineno or 0)
    ]
    if not loops:
        return set()
    sources: dict[str, set[str]] = {}
    fresh, needed = set[str](), set[str]()
    for node in ast.walk(loops[0]):
        if isinstance(node, ast.Expr) and node.lineno <= line <= (node.end_lineno or 0):
            needed |= _names(node, ast.Load)
        elif isinstance(node, ast.For | ast.comprehension):
            fresh |= _names(node.target, ast.Store)
        elif isinstance(node, ast.Assign | ast.AugAssign | ast.AnnAssign | ast.NamedExpr):
            read = _names(node, ast.Load)
            for name in _names(node, ast.Store):
                sources.setdefault(name, set()).update(read)
                if name not in read and not isinstance(node, ast.AugAssign):
                    fresh.add(name)
    while more := {each for name in needed & sources.keys() for each in sources[name]} - needed:
        needed |= more
    return needed - fresh


def _names(node: ast.AST, context: type) -> set[str]:
    found = (each for each in ast.walk(node) if isinstance(each, ast.Name))
    return {each.id for each in found if isinstance(each.ctx, context)}


@lru_cache(64)
def _tree_of(code: CodeType) -> ast.AST:
    try:
        tree = ast.parse("".join(linecache.getlines(code.co_filename)))
    except (SyntaxError, ValueError):
        return ast.Pass()
    own = (
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.FunctionDef)
        and node.name == code.co_name
        and (node.end_lineno or 0) >= code.co_firstlineno
    )
    return min(own, key=lambda node: node.lineno, default=tree)
