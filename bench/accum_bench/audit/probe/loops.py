"""The training loop in the script's source: when the script leaves it, and what it reads."""

from __future__ import annotations

import ast
import linecache
import sys
from collections.abc import Callable, Iterator
from types import FrameType, FunctionType
from typing import Any

from torch.utils import data

from .epochs import length_of
from .position import frames_of_the_script

Loop = ast.For | ast.While


def _loops() -> Iterator[tuple[FrameType, list[Loop]]]:
    """The frames that are inside loops, and those loops. The outermost come first."""
    for frame in reversed(list(frames_of_the_script())):
        code = frame.f_code
        try:
            tree = ast.parse("".join(linecache.getlines(code.co_filename)))
        except (SyntaxError, ValueError):
            continue
        around = [
            node
            for node in ast.walk(tree)
            if isinstance(node, Loop)
            and code.co_firstlineno <= node.lineno <= frame.f_lineno <= (node.end_lineno or 0)
        ]
        if around:
            yield frame, around


def call_after_the_loop(callback: Callable[[], None]) -> bool:
    """Calls back before each line that follows the loop. False if no loop was found."""
    if (outermost := next(_loops(), None)) is None:
        return False
    frame, (loop, *_) = outermost
    lines, has_raised = range(loop.lineno, (loop.end_lineno or 0) + 1), False

    def trace(traced: FrameType, event: str, argument: Any) -> Any:
        nonlocal has_raised
        if event == "exception":  # a crash is to be seen as one
            has_raised = not issubclass(argument[0], StopIteration)
        elif event == "line" and traced.f_lineno in lines:
            has_raised = False
        elif not has_raised:
            callback()
        return trace

    frame.f_trace = trace
    sys.settrace(lambda *_: None)  # without one, no frame is traced
    return True


def reads_the_length(rows: int, numbers: set[int]) -> bool:
    """Whether the loop may know where the epoch ends without asking its loader."""
    for frame, around in _loops():
        if "-packages" in frame.f_code.co_filename:
            continue
        scope = {**frame.f_globals, **frame.f_locals}
        for node in _outside_messages(around[-1]):
            value = _value_of(node, scope)
            if type(value) is int and value in numbers:
                return True
            is_len = isinstance(node, ast.Call) and getattr(node.func, "id", "") == "len"
            if isinstance(node, ast.Attribute) and node.attr in ("shape", "size"):
                value = _value_of(node.value, scope)
            elif is_len and isinstance(node, ast.Call) and node.args:
                value = _value_of(node.args[0], scope)
            else:
                continue
            if not isinstance(value, data.DataLoader) and length_of(value) in (rows, *numbers):
                return True
    return False


def sizes_of_data() -> Iterator[int]:
    """The lengths of the lists and tables that the loop names, itself or in a function it calls."""
    for frame, around in _loops():
        if "-packages" in frame.f_code.co_filename:
            continue
        scope = {**frame.f_globals, **frame.f_locals}
        values = [_value_of(node, scope) for node in ast.walk(around[0])]
        for function in [each for each in values if type(each) is FunctionType]:
            values += map(function.__globals__.get, function.__code__.co_names)
        for value in values:
            is_a_table = type(value).__name__ in ("Tensor", "ndarray") and value.ndim > 1
            is_of_rows = (
                type(value) is list and value and not isinstance(value[0], (int, float, str))
            )
            if is_a_table or is_of_rows:
                yield len(value)


def _outside_messages(node: ast.AST) -> Iterator[ast.AST]:
    yield node
    if not isinstance(node, ast.JoinedStr):
        for child in ast.iter_child_nodes(node):
            yield from _outside_messages(child)


def _value_of(node: ast.AST, scope: dict[str, Any]) -> Any:
    if isinstance(node, ast.Attribute):
        return getattr(_value_of(node.value, scope), "__dict__", {}).get(node.attr)
    if isinstance(node, ast.Name):
        return scope.get(node.id)
    return node.value if isinstance(node, ast.Constant) else None
