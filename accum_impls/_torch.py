"""Every use that the library makes of torch's private names.

When a release of torch changes one, tests/impls/test_torch_internals.py says which.
"""

import pickle
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from types import FunctionType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils import _python_dispatch, _pytree

Node = Any  # each kind of autograd node has attributes of its own

# For arguments and outputs, which torch nests by its own rules. Batches go through _containers.
tree_flatten = _pytree.tree_flatten
tree_leaves = _pytree.tree_leaves
tree_map = _pytree.tree_map
tree_map_only = _pytree.tree_map_only
tree_unflatten = _pytree.tree_unflatten


# Tensors


def version_of(tensor: Tensor) -> int:
    """Grows with each change in place."""
    return tensor._version


def gradient_hooks(tensor: Tensor, *, after_accumulation: bool) -> dict[int, Any]:
    """The tensor's own dict, if it has hooks, so that clearing it removes them."""
    hooks = tensor._post_accumulate_grad_hooks if after_accumulation else tensor._backward_hooks
    return hooks or {}


def is_reading_grad(function: Any) -> bool:
    """Whether this is what a TorchFunctionMode is handed for `tensor.grad`."""
    return function == vars(torch._C.TensorBase)["grad"].__get__


def without_subclass_functions() -> AbstractContextManager[Any]:
    return torch._C.DisableTorchFunctionSubclass()


def without_dispatch_modes() -> AbstractContextManager[Any]:
    return torch._C._DisableTorchDispatch()


class TorchDispatchMode(_python_dispatch.TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or its first use would import dynamo, which takes a second


def call_of(operator: Any, args: Any, kwargs: Any) -> tuple[str, dict[str, Any]]:
    """An operator's name, the same in place or not, and all its arguments by name."""
    schema = operator._schema
    named = {each.name: each.default_value for each in schema.arguments}
    name = schema.name.partition("::")[2].strip("_")
    return name, named | dict(zip(named, args, strict=False)) | kwargs


def is_inside_functorch() -> bool:
    return torch._C._are_functorch_transforms_active()


def softmax_(logits: Tensor) -> None:
    """Along each row, in place. The public one takes no `out`."""
    torch._softmax(logits, 1, False, out=logits)


def log_softmax_(logits: Tensor) -> None:
    torch._log_softmax(logits, 1, False, out=logits)


# The autograd graph


def saved(node: Node, name: str) -> Any:
    """What the node's operation kept for backward, such as "target" or "reduction"."""
    return getattr(node, f"_saved_{name}")


def has_saved(node: Node, name: str) -> bool:
    return hasattr(type(node), f"_saved_{name}")


def set_saved(node: Node, name: str, value: Any) -> None:
    """Lets a Function of ours be read as one of torch's operations."""
    setattr(node, f"_saved_{name}", value)


def has_saved_hooks(node: Node, name: str) -> bool:
    return getattr(node, f"_raw_saved_{name}").unpack_hook is not None


def has_its_saved_tensors(node: Node) -> bool:
    """False where sharding has freed one, or a hook has taken it away."""
    for name in (each.removeprefix("_raw") for each in dir(node) if each.startswith("_raw_saved")):
        raw = getattr(node, f"_raw{name}")
        if any(each.unpack_hook for each in (raw if isinstance(raw, tuple) else (raw,))):
            return False
        for each in tree_leaves(getattr(node, name)):
            is_plain = type(each) in (Tensor, nn.Parameter) and not each.is_sparse
            if each is not None and not (is_plain and each.untyped_storage().size()):
                return False
    return True


def unpack_hooks(node: Node) -> list[Any]:
    """For each tensor that the node's operation may keep, the hook that hands it back, or None."""
    kind: Any = type(node)
    names = _raw_names(kind)
    found = [getattr(node, name) for name in names]
    flat = [one for each in found for one in (each if isinstance(each, tuple) else (each,))]
    return [None if each is None else each.unpack_hook for each in flat]


@cache
def _raw_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def replace_saved(node: Node, name: str, make: Callable[[], Tensor]) -> None:
    """The node lets go of that tensor, and calls `make` whenever it needs it."""
    getattr(node, f"_raw_saved_{name}").register_hooks(lambda _: None, lambda _: make())


def outputs_of(node: Node) -> list[Any]:
    """The `shape` and `dtype` of each result of the node's operation."""
    return node._input_metadata


def is_custom_function(node: Node) -> bool:
    return hasattr(node, "_forward_cls")


def will_run(node: Node) -> bool:
    """During backward. It raises if autograd.grad() is asking for the node's own gradient."""
    return torch._C._will_engine_execute_node(node)


def is_running(node: Node) -> bool:
    """Whether this thread is inside that node's backward."""
    return torch._C._current_autograd_node() is node


def saved_tensors_hooks() -> Any:
    """The innermost pair that is in force, such as a checkpoint's, or None."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


# Modules

# Every call of a module goes through this method. Unlike a hook for all modules, a replacement
# does not make torch or our own fast paths choose other kernels.
MODULE_CALL = "_call_impl"
# clip_grad_norm_ looks this up in its module at each call, however it was imported itself.
CLIP_WITH_NORM = "_clip_grads_with_norm_"


def is_batch_norm(module: nn.Module) -> bool:
    return isinstance(module, nn.modules.batchnorm._BatchNorm)


def is_saved_buffer(module: nn.Module, name: str) -> bool:
    return name not in module._non_persistent_buffers_set


def own_modules(module: nn.Module) -> dict[str, Any]:
    return module._modules


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """Much faster than `parameters(recurse=False)`. A value may be None."""
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Any]:
    """The module's own dict, so that writing to it replaces a buffer and calls no hook."""
    return module._buffers


def forward_hooks(module: nn.Module, *, before: bool) -> dict[int, Any]:
    return module._forward_pre_hooks if before else module._forward_hooks


def has_forward_hooks(module: nn.Module) -> bool:
    """Its own, or those for all modules."""
    every = nn.modules.module
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or every._global_forward_hooks
        or every._global_forward_pre_hooks
    )


def has_backward_hooks(module: nn.Module) -> bool:
    """Its own, or those for all modules."""
    every = nn.modules.module
    return bool(
        module._backward_hooks
        or module._backward_pre_hooks
        or every._global_backward_hooks
        or every._global_backward_pre_hooks
    )


# torch.compile


def is_compiled(module: nn.Module) -> bool:
    # Not through the attribute, which on a scripted module's class raises.
    forward = vars(module).get("forward") or vars(type(module)).get("forward")
    return (
        without_compile(module) is not module
        or module._compiled_call_impl is not None
        or (isinstance(forward, FunctionType) and hasattr(forward, "_torchdynamo_orig_callable"))
    )


def without_compile(module: nn.Module) -> nn.Module:
    """The module that torch.compile has wrapped, or else this one."""
    return module.get_submodule("_orig_mod") if "_orig_mod" in module._modules else module


def uncompiled() -> AbstractContextManager[Any]:
    """Compiled code runs eagerly inside."""
    # dynamo is slow to import, and a compiled model has imported it already.
    is_loaded = "torch._dynamo" in sys.modules
    return torch.compiler.set_stance("force_eager") if is_loaded else nullcontext()


# Several ranks


@contextmanager
def ddp_calling(wrapper: DistributedDataParallel, forward: Callable[..., Any]) -> Iterator[None]:
    """DDP does all that it does around a forward pass, but calls `forward` and not its module."""
    vars(wrapper)["_run_ddp_forward"] = forward
    try:
        yield
    finally:
        del vars(wrapper)["_run_ddp_forward"]


def ddp_awaits_gradients(wrapper: DistributedDataParallel) -> bool:
    try:
        wrapper._check_reducer_finalized()
    except RuntimeError:
        return True
    return False


def is_fsdp1(module: nn.Module) -> bool:
    """Without importing FSDP, which is slow."""
    return hasattr(module, "_fsdp_wrapped_module")


def is_fsdp(module: nn.Module) -> bool:
    return is_fsdp1(module) or hasattr(type(module), "_get_fsdp_state")


def fsdp2_twins(module: nn.Module) -> list[tuple[Tensor, Tensor]]:
    """Each gathered parameter of this unit, where the gradient arrives, and the optimizer's."""
    if not hasattr(type(module), "_get_fsdp_state"):
        return []
    state = module._get_fsdp_state()  # type: ignore[operator]
    groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
    found = (each for group in groups if group is not None for each in group.fsdp_params)
    return [(e._unsharded_param, e.sharded_param) for e in found if hasattr(e, "_unsharded_param")]


def fsdp1_shards(module: Any) -> tuple[Tensor, int, list[tuple[Tensor, int]]] | None:
    """A unit's flat parameter, its whole size, and the optimizer's parts with where they start."""
    if not is_fsdp1(module) or (handle := getattr(module, "_handle", None)) is None:
        return None
    flat = handle.flat_param
    start = handle.rank * flat._sharded_size.numel() if handle.uses_sharded_strategy else 0
    parts = [(flat, start)]
    if flat._params is not None:  # use_orig_params
        places = zip(flat._params, flat._shard_param_infos, strict=True)
        parts = [(each, start + (place.offset_in_shard or 0)) for each, place in places]
    return flat, flat._unpadded_unsharded_size.numel(), parts


def default_store() -> Any:
    return dist.distributed_c10d._get_default_store()


def process_groups() -> list[Any]:
    return list(dist.distributed_c10d._world.pg_map)


def pending_nccl_collectives() -> list[dict[str, Any]]:
    """From torch's flight recorder, which is on by default."""
    c10d: Any = torch._C._distributed_c10d
    trace = pickle.loads(c10d._dump_nccl_trace(includeStackTraces=False, onlyActive=True))
    return [each for each in trace.get("entries", ()) if not each["retired"]]
