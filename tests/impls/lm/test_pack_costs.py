"""What packs are for: few operators, no waiting for the device, and few compiled graphs."""

import copy

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from accum_impls import causal_lm, fused, pack, split, token_normalized
from accum_impls._core import products
from accum_impls._lm import passes, row_attention
from tests.support.packs import padded
from tests.support.pretrained import tiny_model

pytestmark = pytest.mark.filterwarnings("error:causal_lm")
TUNED = causal_lm(chunked_head=True)


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.calls.append((str(func), getattr(args[0], "shape", None) if args else None))
        return func(*args, **(kwargs or {}))


def operators_of(model, step):
    for _ in range(2):
        model.zero_grad()
        with torch.autocast("cpu", torch.bfloat16), Operators() as seen:
            step()
    return seen.calls


def gap(model, other):
    first, second = (torch.cat([p.grad.flatten() for p in m.parameters()]) for m in (model, other))
    return (first - second).norm() / second.norm()


def test_a_window_dispatches_under_half_the_operators_and_attention_sees_single_rows():
    lengths = torch.randint(10, 105, (32,)).tolist()
    model, batch = tiny_model("llama", num_hidden_layers=8), padded(lengths)
    plain = operators_of(model, lambda: token_normalized(model, split(batch, 4), causal_lm()))
    tuned = operators_of(model, lambda: fused(model, pack(batch, 1024), TUNED))
    assert len(tuned) <= 0.45 * len(plain)
    attended = [s[2] for name, s in tuned if "scaled_dot" in name and "backward" not in name]
    assert sorted(attended) == sorted(8 * lengths)


@pytest.mark.parametrize("with_cudas_kernels", [False, True])
def test_a_later_window_reads_nothing_from_the_device(monkeypatch, with_cudas_kernels):
    """Reading a value on the meta device raises, and CUDA's kernels check their arguments there."""
    if with_cudas_kernels and torch.__version__ < "2.12":
        pytest.skip("varlen_attn has another signature")
    model = tiny_model("llama").train().bfloat16()
    fused(model, pack(padded(), 32), TUNED)
    model.zero_grad()
    if with_cudas_kernels:
        monkeypatch.setattr(passes, "kernels_for", lambda *_: ((torch.bfloat16, 8),))
        monkeypatch.setattr(products, "_widens_as_it_multiplies", lambda *_: True)
    with Operators() as seen:
        assert fused(model.to("meta"), pack(padded([30, 2, 9, 25]), 32), TUNED).loss.is_meta
    for kernel in ("varlen_attn", "addmm.dtype"):
        assert any(kernel in name for name, _ in seen.calls) == with_cudas_kernels


@pytest.mark.gpu
def test_on_a_gpu_a_later_window_never_waits_and_uses_both_kernels():
    model = tiny_model("llama", hidden_size=128, head_dim=64).cuda().train()
    plain, batch = copy.deepcopy(model), padded([30, 2, 9, 25, 60])
    plain(**{name: each.cuda() for name, each in batch.items()}).loss.backward()
    with torch.autocast("cuda", torch.bfloat16):
        fused(model, pack(padded(), 32), TUNED)
        model.zero_grad()
        torch.cuda.set_sync_debug_mode("error")
        try:
            with Operators() as seen:
                fused(model, pack(batch, 64), TUNED)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert gap(model, plain) < 0.03
    if torch.cuda.get_device_capability() >= (8, 0) and torch.__version__ >= "2.12":
        for kernel in ("varlen_attn", "addmm.dtype"):
            assert any(kernel in name for name, _ in seen.calls)


def test_a_kernel_is_used_only_if_it_agrees_with_its_twin(monkeypatch):
    def right(query, key, value, bounds, longest, scale):
        return row_attention.row_by_row(query, key, value, bounds, None, 0.0, scale)

    def one_row(query, key, value, bounds, longest, scale):
        return right(query, key, value, bounds[[0, -1]], longest, scale)

    def wrong_backward(*args):
        return 2 * right(*args) - right(*args).detach()

    agrees = row_attention._kernel_agrees.__wrapped__
    assert not agrees(torch.device("cpu"), torch.bfloat16, 8)  # the real one raises here
    for kernel in (right, one_row, wrong_backward):
        monkeypatch.setattr(row_attention, "_by_the_kernel", kernel)
        assert agrees(torch.device("cpu"), torch.bfloat16, 8) == (kernel is right)


@pytest.mark.parametrize(
    ("name", "settings", "part"),
    [("llama", {}, "whole"), ("llama", {}, "blocks"), ("mistral", {"sliding_window": 6}, "whole")],
)
def test_a_compiled_model_is_exact_in_few_graphs(name, settings, part):
    def counting(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    model, graphs = tiny_model(name, **settings).train(), []
    plain, options = (
        copy.deepcopy(model),
        {"backend": counting, "fullgraph": True, "dynamic": False},
    )
    for block in model.model.layers if part == "blocks" else ():
        block.compile(**options)
    compiled = torch.compile(model, **options) if part == "whole" else model
    for rows in range(8, 20, 2):
        batch = padded([32, *torch.randint(2, 32, (rows,)).tolist()])
        plain(**batch).loss.backward()
        fused(compiled, pack(batch, 128), TUNED)
        assert gap(model, plain) < 1e-5
    assert 1 <= len(graphs) <= 2
    torch.testing.assert_close(compiled(**batch).logits, plain(**batch).logits)


def test_a_compiled_model_that_caps_its_logits_keeps_them():
    torch.compiler.reset()
    model, batch = tiny_model("gemma3_text", final_logit_softcapping=0.1), padded()
    (plain := copy.deepcopy(model))(**batch).loss.backward()
    with pytest.warns(UserWarning, match="compiled as a whole"):
        fused(torch.compile(model, backend="aot_eager"), pack(batch, 64), TUNED)
    assert gap(model, plain) < 1e-5
