import json
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from accum_bench.errors import InputError
from accum_bench.plan import sizes
from accum_bench.plan.frameworks import settings_for


@given(batch=st.integers(1, 500))
def test_every_candidate_keeps_every_row_and_every_divisor_is_one(batch):
    found = sizes.candidates(batch)
    assert found == sorted({-(-batch // k) for k in range(1, batch + 1)})
    assert all(sum(sizes.sizes_of(batch, rows)) == batch for rows in found)
    for limit in (1, len(found) // 2 + 1):
        timed = sizes.worth_timing(found[:limit], batch)
        assert timed[-1] == found[limit - 1]
        assert any(batch % rows == 0 for rows in timed)


def test_the_remainder_is_kept():
    assert sizes.sizes_of(10, 4) == [4, 4, 2]  # where 10 // 4 passes of 4 train on 8


def test_amounts_of_memory():
    amounts = {
        "2GiB": 2**31,
        "2 gb": 2 * 10**9,
        "1.5G": 3 * 2**29,
        "300MB": 3 * 10**8,
        "64Mi": 2**26,
    }
    assert {text: sizes.bytes_in(text) for text in amounts} == amounts
    for text in ("24", "0GB", "-1GB", "lots"):
        with pytest.raises(InputError, match="with its unit"):
            sizes.bytes_in(text)


def test_averaged_means_are_offered_only_where_they_are_exact():
    ragged, equal = (settings_for(12, 5, 4, flag) for flag in (False, True))
    assert (
        "nearest is per_device_train_batch_size=4, gradient_accumulation_steps=3"
        in ragged["Trainer"]
    )
    assert ragged["Lightning"].startswith("no setting is exact")
    assert equal["Lightning"].endswith("batch_size=4, accumulate_grad_batches=3")
    assert settings_for(12, 12, 12, False)["Accelerate"].endswith("gradient_accumulation_steps=1")


@pytest.mark.timeout(400)
def test_a_prime_batch_is_planned_within_the_memory(tmp_path):
    command = [sys.executable, "-m", "accum_bench", "plan", "--batch=13", "--memory=32MiB"]
    command += ["--max-length=64", "--steps=1", "--repeats=1", "--device=cpu", "--json=plan.json"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    plan = json.loads((tmp_path / "plan.json").read_text())
    assert sum(plan["micro_batch_sizes"]) == 13
    assert max(plan["micro_batch_sizes"]) < 13
    assert 14 < plan["peak_mib"] <= 32  # weights, gradient and AdamW's state take 14
    assert "too large" in done.stdout
