import pytest
import torch

from accum_impls.verify._layout import _joined


def test_shares_of_one_shape_are_joined():
    (whole,) = _joined([{"x": torch.zeros(2, 3)}, {"x": torch.ones(1, 3)}])
    assert whole["x"][:, 0].tolist() == [0, 0, 1]


@pytest.mark.parametrize("other", ["table", "class_weights", "cu_seq_lens_q"])
def test_shares_whose_rows_cannot_be_told_stay_apart(other):
    shares = [{"x": torch.full((2, 3), rank), other: torch.ones(5)} for rank in range(2)]
    assert _joined(shares) is shares
