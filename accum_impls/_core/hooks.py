"""Whether anything is attached to a module or a weight that would notice a shortcut."""

from types import FunctionType

from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge


def is_compiled(module: nn.Module) -> bool:
    # Not through the attribute, which on a scripted module's class raises.
    forward = vars(module).get("forward") or vars(type(module)).get("forward")
    return (
        "_orig_mod" in module._modules
        or module._compiled_call_impl is not None
        or (isinstance(forward, FunctionType) and hasattr(forward, "_torchdynamo_orig_callable"))
    )


def has_forward_hooks(module: nn.Module) -> bool:
    every = nn.modules.module
    return any(
        (
            module._forward_hooks,
            module._forward_pre_hooks,
            every._global_forward_hooks,
            every._global_forward_pre_hooks,
        )
    )


def has_backward_hooks(module: nn.Module) -> bool:
    every = nn.modules.module
    return any(
        (
            module._backward_hooks,
            module._backward_pre_hooks,
            every._global_backward_hooks,
            every._global_backward_pre_hooks,
        )
    )


def has_gradient_hooks(weight: Tensor) -> bool:
    return bool(weight._backward_hooks or weight._post_accumulate_grad_hooks)


def has_hooks_on_its_node(weight: Tensor) -> bool:
    """torch lists them nowhere, but a new hook's handle leads to the dict that has them all."""
    node = get_gradient_edge(weight).node
    for register in (node.register_prehook, node.register_hook):
        with register(lambda *_: None) as handle:
            if len(handle.hooks_dict_ref() or ()) > 1:
                return True
    return False
