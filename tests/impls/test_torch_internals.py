"""torch's private names still do what accum_impls/_torch.py takes them for."""

import ast
import copy
import re
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

from accum_impls import _torch
from tests import ROOT

LIBRARY = ROOT / "accum_impls"


@pytest.fixture(autouse=True)
def _say_what_a_failure_means(request):
    hint = f"If torch {torch.__version__} has changed this, adapt accum_impls/_torch.py."
    request.node.add_report_section("call", "hint", hint)


@pytest.fixture
def one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def test_trees():
    leaves, spec = _torch.tree_flatten({"a": [1, (2.0,)]})
    assert leaves == _torch.tree_leaves({"a": [1, (2.0,)]}) == [1, 2.0]
    assert _torch.tree_unflatten([3, 4], spec) == {"a": [3, (4,)]}
    assert _torch.tree_map(str, [1]) == ["1"]
    assert _torch.tree_map_only(int, str, [1, 2.0]) == ["1", 2.0]


def test_a_change_in_place_shows_in_the_version():
    tensor = torch.zeros(1)
    assert _torch.version_of(tensor) < _torch.version_of(tensor.add_(1))


def test_a_tensors_hooks():
    weight = torch.ones(1, requires_grad=True)
    assert not _torch.gradient_hooks(weight, after_accumulation=False)
    weight.register_hook(torch.neg)
    weight.register_post_accumulate_grad_hook(print)
    assert [*_torch.gradient_hooks(weight, after_accumulation=True).values()] == [print]
    _torch.gradient_hooks(weight, after_accumulation=False).clear()
    weight.sum().backward()
    assert weight.grad == 1


def test_function_modes_and_subclasses():
    class Seen(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            return _torch.is_reading_grad(function)

    class Marked(torch.Tensor):
        pass

    tensor = torch.ones(1).as_subclass(Marked)
    with Seen():
        assert (tensor.grad, tensor.data) == (True, False)
    with _torch.without_subclass_functions():
        assert type(tensor + 1) is torch.Tensor


def test_dispatch_modes_and_transforms():
    with FlopCounterMode(display=False) as counter, _torch.without_dispatch_modes():
        torch.eye(2) @ torch.eye(2)
    assert counter.get_total_flops() == 0
    assert not _torch.is_inside_functorch()
    assert torch.vmap(lambda each: each * _torch.is_inside_functorch())(torch.ones(1)) == 1


def test_what_a_dispatch_mode_is_told():
    class Seen(_torch.TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            calls.append(_torch.call_of(operator, args, kwargs or {}))
            return operator(*args, **(kwargs or {}))

    calls, tensor = [], torch.ones(2)
    with Seen():
        tensor.cumsum_(0)
    assert calls == [("cumsum", {"self": tensor, "dim": 0, "dtype": None})]


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_softmax_in_place(name):
    logits = torch.randn(3, 70)
    expected = getattr(torch, name)(logits, 1)
    getattr(_torch, f"{name}_")(logits)
    torch.testing.assert_close(logits, expected)


def test_what_a_node_has_saved():
    targets = torch.tensor([0, 1])
    node = F.cross_entropy(torch.randn(2, 3, requires_grad=True), targets, reduction="sum").grad_fn
    assert _torch.saved(node, "target").equal(targets)
    assert _torch.saved(node, "reduction") == 2
    assert (_torch.has_saved(node, "weight"), _torch.has_saved(node, "dim")) == (True, False)
    (result,) = _torch.outputs_of(node.next_functions[0][0])
    assert (list(result.shape), result.dtype) == ([2, 3], torch.float32)
    assert not _torch.is_custom_function(node)


def test_a_saved_tensor_can_be_replaced():
    first, second = (torch.ones((), requires_grad=True) for _ in range(2))
    product = first * second
    assert not _torch.has_saved_hooks(product.grad_fn, "other")
    _torch.replace_saved(product.grad_fn, "other", lambda: torch.tensor(7.0))
    assert _torch.has_saved_hooks(product.grad_fn, "other")
    product.backward()
    assert (first.grad, second.grad) == (7, 1)


def test_a_custom_function_during_backward():
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, first, second):
            _torch.set_saved(ctx, "reduction", 2)
            return first * second

        @staticmethod
        def backward(ctx, grad):
            will_run.extend(_torch.will_run(node) for node, _ in ctx.next_functions)
            return grad, grad

    will_run, (first, second) = [], (torch.ones((), requires_grad=True) for _ in range(2))
    product = Product.apply(first, second)
    assert _torch.is_custom_function(product.grad_fn)
    assert _torch.saved(product.grad_fn, "reduction") == 2
    product.backward(inputs=[first])
    assert will_run == [True, False]


def test_the_hooks_on_saved_tensors():
    assert _torch.saved_tensors_hooks() is None
    with torch.autograd.graph.saved_tensors_hooks(torch.neg, torch.abs):
        assert tuple(_torch.saved_tensors_hooks()) == (torch.neg, torch.abs)


def test_a_modules_own_tensors():
    norm = nn.BatchNorm1d(2)
    assert list(_torch.own_parameters(norm)) == ["weight", "bias"]
    _torch.own_buffers(norm)["running_mean"] = other = torch.ones(2)
    assert norm.running_mean is other


@pytest.mark.parametrize("is_global", [False, True])
@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_a_modules_hooks(monkeypatch, kind, is_global):
    monkeypatch.setattr(nn.modules.module, "_global_is_full_backward_hook", None)
    module, is_forward = nn.ReLU(), "forward" in kind
    owner, infix = (nn.modules.module, "module_") if is_global else (module, "")
    with getattr(owner, f"register_{infix}{kind}_hook")(print):
        assert _torch.has_forward_hooks(module) == is_forward
        assert _torch.has_backward_hooks(module) != is_forward
        own = _torch.forward_hooks(module, before="pre" in kind)
        assert len(own) == (is_forward and not is_global)
    assert not _torch.has_forward_hooks(module)
    assert not _torch.has_backward_hooks(module)


def test_each_way_to_compile():
    def refuse(*_):
        raise AssertionError("compiled")

    plain = nn.Linear(1, 1)
    wrapped, in_place, by_forward = (
        torch.compile(plain, backend=refuse),
        *map(copy.deepcopy, [plain] * 2),
    )
    in_place.compile(backend=refuse)
    by_forward.forward = torch.compile(by_forward.forward, backend=refuse)
    assert [*map(_torch.is_compiled, (plain, wrapped, in_place, by_forward))] == [0, 1, 1, 1]
    assert _torch.without_compile(wrapped) is _torch.without_compile(plain) is plain
    with _torch.uncompiled():
        assert wrapped(torch.ones(1)) == plain(torch.ones(1))


@pytest.mark.usefixtures("one_rank")
def test_ddp():
    wrapper = DistributedDataParallel(nn.Linear(1, 1))
    assert _torch.process_groups() == [dist.group.WORLD]
    with _torch.ddp_calling(wrapper, lambda: wrapper.module.bias.sum()):
        wrapper().backward()
    assert _torch.ddp_awaits_gradients(wrapper)
    wrapper.module.weight.sum().backward()
    assert not _torch.ddp_awaits_gradients(wrapper)
    assert wrapper(torch.ones(1)).shape == (1,)


@pytest.mark.usefixtures("one_rank")
@pytest.mark.filterwarnings("ignore")
def test_fsdp1():
    from torch.distributed.fsdp import FullyShardedDataParallel

    wrapper = FullyShardedDataParallel(nn.Linear(1, 1), device_id=torch.device("cpu"))
    assert (_torch.is_fsdp1(wrapper), _torch.is_fsdp1(nn.Linear(1, 1))) == (True, False)


@pytest.mark.gpu
def test_the_flight_recorder():
    assert _torch.pending_nccl_collectives() == []


def test_the_names_that_the_observer_replaces(monkeypatch):
    seen, layer = [], nn.BatchNorm1d(2)
    monkeypatch.setattr(nn.utils.clip_grad, _torch.CLIP_WITH_NORM, lambda *_: seen.append("clip"))
    monkeypatch.setattr(nn.Module, _torch.MODULE_CALL, lambda *_: seen.append("call"))
    layer(None)
    nn.utils.clip_grad_norm_(layer.parameters(), 1)
    assert seen == ["call", "clip"]
    assert _torch.is_batch_norm(layer)
    assert _torch.is_saved_buffer(layer, "running_mean")
    assert _torch.own_modules(nn.Sequential(layer)) == {"0": layer}


def test_a_nodes_unpack_hooks_and_whether_it_runs():
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.detach):
        result = torch.ones((), requires_grad=True).exp()
    node, seen = result.grad_fn, []
    assert _torch.unpack_hooks(node) == [torch.detach]
    node.register_hook(lambda *_: seen.append(_torch.is_running(node)))
    result.backward()
    assert (seen, _torch.is_running(node)) == ([True], False)


# Not torch's. tests/impls/trainers uses them on the oldest and the pinned releases.
OF_THE_FRAMEWORKS = {
    *("_get_num_items_in_batch", "_metrics", "_models", "_optimizers", "_prepare_inputs"),
    "_total_train_tokens",
}


def test_no_other_file_uses_a_private_name_of_torchs():
    def is_private(name):
        return re.search(r"(^|\.)_(?!_)", name)

    trees = {path: ast.parse(path.read_text("utf-8")) for path in LIBRARY.rglob("*.py")}
    del trees[LIBRARY / "_torch.py"]
    found = []
    for path, tree in trees.items():
        nodes = list(ast.walk(tree))
        own = {each.name for each in nodes if isinstance(each, ast.FunctionDef)}
        own |= {"_getframe", "_replace"}  # of Python's own sys and named tuples
        own |= OF_THE_FRAMEWORKS if path.parent.name == "_trainers" else set()
        own |= {each.id for each in nodes if isinstance(each, ast.Name)}
        attributes = [each for each in nodes if isinstance(each, ast.Attribute)]
        own |= {each.attr for each in attributes if ast.unparse(each.value) in ("self", "cls")}
        names = [each.attr for each in attributes if each.attr not in own]
        for each in nodes:
            if isinstance(each, ast.ImportFrom) and str(each.module).startswith("torch"):
                names += [f"{each.module}.{alias.name}" for alias in each.names]
            elif isinstance(each, ast.Import):
                names += [alias.name for alias in each.names]
        found += [f"{path.name}: {name}" for name in names if is_private(name)]
    assert found == []


def test_the_verifier_loads_on_first_use():
    code = (
        "import sys, accum_impls\n"
        "assert not {'accum_impls.verify', 'hypothesis', 'transformers'} & sys.modules.keys()\n"
        "accum_impls.verify.check"
    )
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)
