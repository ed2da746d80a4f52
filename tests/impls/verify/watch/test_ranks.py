"""DDP, FSDP1, FSDP2 and DeepSpeed, all in one launch of two ranks."""

import json
import os
import subprocess
import sys

import pytest

from tests import ROOT
from tests.impls.verify.watch.on_ranks import CASES


def test_each_rank_gets_the_right_verdict_and_the_weights_that_it_would_have(tmp_path):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    command += ["--local-addr=127.0.0.1", "-m", "tests.impls.verify.watch.on_ranks", tmp_path]
    variables = {"GLOO_SOCKET_IFNAME": "lo", "DS_ACCELERATOR": "cpu", "DS_BUILD_OPS": "0"}
    done = subprocess.run(
        command, cwd=ROOT, env=os.environ | variables, capture_output=True, text=True, timeout=280
    )
    if done.returncode:
        pytest.fail(done.stderr[-6000:])
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1))
    assert first == second
    assert {case: found for case, found in first.items() if found[:2] != [CASES[case], True]} == {}
