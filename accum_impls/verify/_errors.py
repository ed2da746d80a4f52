"""What can keep a check from reaching a verdict, and how another's exception is quoted."""

import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_LIBRARY = Path(__file__).parents[1]
_NOT_THE_USERS = (
    str(_LIBRARY),
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    "<",
)
NOT_THE_COPY = (
    "The strategy uses your model itself, perhaps through an optimizer. It has to use the model "
    "that it is given, a copy: for example model.zero_grad()."
)


class UnusableError(ValueError):
    """The strategy, model, batch or objective cannot be checked. The message says why."""


class StrategyRaisedError(UnusableError):
    """The strategy, or something it called, raised an exception."""


class NotFiniteError(UnusableError):
    """With nudged weights, the full batch raised an exception or has no finite gradient."""


class RanksStuckError(Exception):
    """A collective timed out or lost another rank. The ranks' process group is of no more use."""


@contextmanager
def blaming(what: str, advice: str = "") -> Iterator[None]:
    """Turns an exception from the user's code into an UnusableError that quotes it."""
    try:
        yield
    except UnusableError:
        raise
    except Exception as error:
        place = Path(traceback.extract_tb(error.__traceback__)[-1].filename)
        if type(error) is ValueError and place.is_relative_to(_LIBRARY / "_lm"):
            raise UnusableError(f"causal_lm() refuses this model or batch: {error}") from error
        raise UnusableError(f"{what} raised {quote(error)}{advice}") from error


def quote(error: BaseException) -> str:
    """One line: the exception, and the last place in the user's own code that it passed."""
    lines = str(error).strip().splitlines()
    text = f"{type(error).__name__}: {lines[0][:300]}" if lines else type(error).__name__
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith(_NOT_THE_USERS)]
    return f"{text} ({Path(own[-1].filename).name}, line {own[-1].lineno})" if own else text
