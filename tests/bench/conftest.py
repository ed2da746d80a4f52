import shlex
import subprocess
import sys

import pytest

COMMAND = [sys.executable, "-m", "accum_bench"]
TINY_SUITE = """
max_length = 48
steps = 1
repeats = 1
[builtin_model]
vocabulary = 512
width = 16
mlp_width = 16
layers = 1
heads = 2
[sweep]
micro_batch = 2
batch = 8
"""


@pytest.fixture
def suite(tmp_path):
    (tmp_path / "tiny.toml").write_text(TINY_SUITE)
    return tmp_path / "tiny.toml"


def accum_bench(folder, arguments, isolated=False):
    """`isolated` keeps the folder off the import path, as the installed command does."""
    command = [sys.executable, *["-I"] * isolated, *COMMAND[1:], *shlex.split(arguments)]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=380)
