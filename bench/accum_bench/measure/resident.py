import re
from pathlib import Path


class ResidentGrowth:
    """How far this process's resident set has risen since this was made. Linux keeps the mark."""

    def __init__(self) -> None:
        self._start: int | None = None
        try:
            Path("/proc/self/clear_refs").write_text("5")  # lowers the mark to the present size
            self._start = _high_water_mark()
        except OSError:
            pass

    def bytes(self) -> int | None:
        return None if self._start is None else _high_water_mark() - self._start


def _high_water_mark() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
