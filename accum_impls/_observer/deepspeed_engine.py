"""DeepSpeed keeps the gradient in buffers of its own, and clips and steps inside one method."""

import sys
from typing import Any

from .gradients import Unit

STEP = "_take_model_step"
_SHARD = "_get_fp32_grad_state_partition"


def engine_class() -> Any:
    return getattr(sys.modules.get("deepspeed.runtime.engine"), "DeepSpeedEngine", None)


def units_of(engine: Any) -> list[Unit]:
    return [_unit(each) for each in engine.module.parameters() if each.requires_grad]


def loss_scale(engine: Any) -> float:
    if (scaler := getattr(engine, "torch_autocast_z0_gradscaler", None)) is not None:
        return float(scaler.get_scale())
    scales = (getattr(engine.optimizer, name, None) for name in ("loss_scale", "cur_scale"))
    return float(next(filter(None, scales), 1))


def _unit(parameter: Any) -> Unit:
    """DeepSpeed's own `safe_get_full_grad` would gather each whole gradient at every step."""
    own, size = vars(parameter), getattr(parameter, "ds_numel", parameter.numel())
    if "ds_id" in own and "_z3_optimizer" in own:
        optimizer = own["_z3_optimizer"]
        if (without_a_copy := getattr(optimizer, _SHARD, None)) is not None:
            part = without_a_copy(parameter, release_swap_buffers=True)[0]
        else:
            part = optimizer.get_local_fp32_grad_for_param(parameter)
        rank = sys.modules["torch.distributed"].get_rank(parameter.ds_process_group)
        return Unit(id(parameter), size, [(part, rank * part.numel(), part.numel())])
    whole = own.get("_hp_grad")
    if "_hp_mapping" not in own or whole is not None:
        return Unit(id(parameter), size, [(parameter.grad if whole is None else whole, 0, size)])
    if (mapping := own["_hp_mapping"]) is None:
        return Unit(id(parameter), size, [])
    part, place = (
        mapping.get_lp_grad_fragment(own["_index_in_param_group"]),
        mapping.lp_fragment_address,
    )
    part = part.flatten()[place.start :] if part.numel() == size else part
    return Unit(id(parameter), size, [(part, place.start, place.numel)])
