"""Where the assistant speaks in a chat that a template has rendered."""

import os
from collections.abc import Callable

from accum_bench.data.examples import ASSISTANT, Turn

Render = Callable[[tuple[Turn, ...], bool], str]  # the second argument asks for the reply's opening


def spans_of_the_assistant(
    turns: tuple[Turn, ...], render: Render, end_marks: list[str]
) -> tuple[str, list[range]]:
    """The text, and each reply in it up to and with its end mark."""
    text, spans, done = render(turns, False), [], 0
    for number, (role, content) in enumerate(turns):
        if not (content := content.strip()):
            continue
        # Searched after the turn's opening, in which a short reply could be found by chance.
        if role == ASSISTANT and number:
            opening = os.path.commonprefix([render(turns[:number], True), text])  # noqa: RUF071
            done = max(done, len(opening))
        if (start := text.find(content, done)) < 0:
            content = content.rpartition("</think>")[2].strip()  # templates drop old reasoning
            start = text.find(content, done)
        if start < 0 and role == ASSISTANT:
            raise ValueError(f"the template changes the text of turn {number + 1}")
        if start < 0:
            continue
        done = start + len(content)
        if role == ASSISTANT:
            after = len(text) - len(text[done:].lstrip())
            marks = [mark for mark in end_marks if text.startswith(mark, after)]
            done = after + max(map(len, marks)) if marks else done
            spans.append(range(start, done))
    return text, spans
