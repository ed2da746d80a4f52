"""Which work a pass may skip, because nothing in the model would notice."""

from typing import Any

from torch import Tensor, nn

from accum_impls import _torch
from accum_impls._core.in_place import is_plain_linear
from accum_impls._core.parallel import finds_unused_parameters, fsdp2_modules, unwrap
from accum_impls._lm.model_io import head_of
from accum_impls._torch import has_backward_hooks, has_forward_hooks, is_compiled


def obstacle_to_chunking(model: nn.Module) -> str | None:
    """Why the head has to compute all its logits, if it has to."""
    inner = unwrap(model)
    head: Any = head_of(inner)
    if not isinstance(head, nn.Module):
        return "has neither get_output_embeddings() nor lm_head"
    if not is_plain_linear(head):
        return f"has a head ({type(head).__name__}) that is not a plain nn.Linear"
    holders = _holders_of(head, model)
    if is_compiled(head):
        return "has a head that is compiled on its own"
    if compiles_its_loss(model) and (fsdp2_modules(holders) or finds_unused_parameters(model)):
        return "is compiled as a whole, inside FSDP2 or a DDP that looks for unused parameters"
    # FSDP2 gathers the head's weight for its unit's forward pass, and reshards in a hook.
    if (units := fsdp2_modules([*holders, head])) and units != [inner]:
        return "is sharded in a way that leaves its head whole only inside the head's forward"
    if not units and type(head.weight) not in (nn.Parameter, Tensor):
        return f"has a head whose weight is a {type(head.weight).__name__}"
    outside = (*_holders_of(inner, model), head) if model is not inner else (head,)
    if any(map(has_forward_hooks, outside)) or any(map(has_backward_hooks, (*holders, head))):
        return "has a hook that sees its logits or their gradient"
    if units and len(_torch.forward_hooks(inner, before=False)) > 1:
        return "has a hook that sees its logits after FSDP2 has resharded the head"
    return None


def compiles_its_loss(model: nn.Module) -> bool:
    """Blocks that are compiled one by one leave the head and the loss in the open."""
    inner = unwrap(model)
    return any(
        map(is_compiled, (*_holders_of(head_of(inner), model), *_holders_of(inner, model), inner))
    )


def observes_padding(model: nn.Module) -> bool:
    """Whether a hook could see the mask, or what the padded positions hold without it."""
    sharded = set(fsdp2_modules(model.modules()))
    for module in model.modules():
        if isinstance(module, nn.Embedding):  # it comes before any attention
            continue
        hooks = sum(len(_torch.forward_hooks(module, before=each)) for each in (True, False))
        if has_backward_hooks(module):
            return True
        if module in sharded and hooks == 2:  # FSDP2's own
            continue
        if has_forward_hooks(module):
            return True
    return False


def _holders_of(head: nn.Module | None, module: nn.Module) -> list[nn.Module]:
    """The modules around the head, outermost first."""
    path = next((name for name, each in module.named_modules() if each is head), "").split(".")
    return [module.get_submodule(".".join(path[:depth])) for depth in range(len(path))]
