"""All knowledge of how a model is spread over ranks."""

import math
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from accum_impls import _torch
from accum_impls._containers import map_tensors
from accum_impls._loss_graph.nodes import leaves_of

_Groups = list["dist.ProcessGroup"]


class Ranks:
    """The processes that share a window. A plain model without `group` is a single rank."""

    def __init__(self, model: nn.Module, group: "dist.ProcessGroup | None" = None) -> None:
        modules = list(model.modules())
        self._model = model
        self._sharded, sharded_over = _sharding_of(modules)
        self._wrappers = [each for each in modules if isinstance(each, DistributedDataParallel)]
        averaging = [[wrapper.process_group] for wrapper in self._wrappers] + sharded_over
        # HSDP has a group for each of its two dimensions.
        self._groups = [group] if group is not None else averaging[0] if averaging else []
        self.size = _size_of(self._groups)
        self.device = compute_device(model)
        self.has_fsdp2 = bool(self._sharded)
        self.is_sharded = self.has_fsdp2 and self.size > 1
        norms = [each for each in modules if isinstance(each, nn.SyncBatchNorm) and self.size > 1]
        self.shares_statistics = any(each.training for each in norms)
        self.meets_in_forward = self.has_fsdp2 or bool(norms)
        _refuse_static_graph(self._wrappers)
        _require_size(averaging, self.size)

    def sum(self, values: Tensor) -> Tensor:
        """In place."""
        for group in self._groups if self.size > 1 else ():
            dist.all_reduce(values, group=group)
        return values

    def highest(self, numbers: list[int]) -> list[int]:
        """Each number's maximum over the ranks. The host waits for it."""
        values = torch.tensor(numbers, device=self.device)
        for group in self._groups if self.size > 1 else ():
            dist.all_reduce(values, dist.ReduceOp.MAX, group=group)
        return values.tolist()

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, in the same order on all, with its tensors on the CPU."""
        # A pickled CUDA tensor would open a context on its sender's GPU.
        values = [map_tensors(lambda tensor: tensor.detach().cpu(), value)]
        # NCCL sends objects from the current device, which is cuda:0 unless the script sets it.
        with torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext():
            for group in self._groups if self.size > 1 else ():
                lists: list[Any] = [None] * dist.get_world_size(group)
                dist.all_gather_object(lists, values, group=group)
                values = [each for own in lists for each in own]
        return values

    @property
    def place(self) -> int:
        """This rank's position in what `gather` returns."""
        place = 0
        for group in reversed(self._groups):
            place = place * dist.get_world_size(group) + dist.get_rank(group)
        return place

    def idle_pass(self, syncs: bool) -> None:
        """Makes the collectives of a pass under DDP, with no micro-batch and adding nothing."""
        with self.average_gradients(syncs), torch.enable_grad():
            for wrapper in self._wrappers:
                with _torch.ddp_calling(wrapper, _VisitWithoutGradient.apply):
                    visit = wrapper(*_trainable(wrapper))
                if syncs:
                    visit.backward()

    @contextmanager
    def average_gradients(self, enabled: bool = True) -> Iterator[None]:
        """Goes around forward *and* backward: DDP decides during forward whether it will sync."""
        with ExitStack() as stack:
            if not enabled:
                for wrapper in self._wrappers:
                    stack.enter_context(wrapper.no_sync())
            if self._sharded:
                # A weight's cast that is cached from an earlier pass runs its backward only after
                # FSDP2 has reduced that block, and the gradient is lost.
                torch.clear_autocast_cache()
            for module in self._sharded:
                module.set_requires_gradient_sync(enabled, recurse=False)
                stack.callback(module.set_requires_gradient_sync, True, recurse=False)
            yield
        if enabled and self.size > 1 and not (self._wrappers or self._sharded):
            self._average_unwrapped()

    def finish_reduction(self, loss: Tensor) -> None:
        """Call after backward, in case the micro-batch left a parameter unused.

        Default DDP waits for a gradient from every parameter. Without one it never reduces that
        bucket, and says nothing until the next window.
        """
        for wrapper in self._wrappers:
            if wrapper.require_backward_grad_sync and _torch.ddp_awaits_gradients(wrapper):
                reached = {id(leaf) for leaf in leaves_of(loss)}
                unused = [p for p in _trainable(wrapper) if id(p) not in reached]
                _VisitWithoutGradient.apply(*unused).backward()

    def _average_unwrapped(self) -> None:
        for parameter in _trainable(self._model):
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            self.sum(parameter.grad.div_(self.size))


def input_device(model: nn.Module) -> torch.device:
    """That of the first layer. FSDP2 computes on its mesh, also while shards rest on the CPU."""
    first = next(model.parameters(), None)
    if first is None:
        raise ValueError("The model has no parameters.")
    if not first.is_cpu:
        return first.device
    for parameter in model.parameters():  # the root's may be gathered, and then have no mesh
        mesh = getattr(parameter, "device_mesh", None)
        if mesh is not None and mesh.device_type != "cpu":
            index = torch.get_device_module(mesh.device_type).current_device()
            return torch.device(mesh.device_type, index)
    return first.device


def compute_device(model: nn.Module) -> torch.device:
    """Where counts and collectives belong: on an accelerator, if any layer uses one."""
    device = input_device(model)
    others = (each.device for each in model.parameters() if not (each.is_cpu or each.is_meta))
    return next(others, device) if device.type == "cpu" else device


def unwrap(model: nn.Module) -> nn.Module:
    """The module inside DDP and torch.compile, which can be called without a collective."""
    if isinstance(model, DistributedDataParallel):
        return unwrap(model.module)
    inner = _torch.without_compile(model)
    return model if inner is model else unwrap(inner)


def finds_unused_parameters(model: nn.Module) -> bool:
    wrappers = (each for each in model.modules() if isinstance(each, DistributedDataParallel))
    return any(each.find_unused_parameters for each in wrappers)


class _VisitWithoutGradient(torch.autograd.Function):
    """Its backward runs each parameter's hooks, DDP's among them, and changes no gradient."""

    @staticmethod
    def forward(ctx: Any, *parameters: Tensor) -> Tensor:
        return parameters[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[None, ...]:
        return (None,) * len(ctx.needs_input_grad)


def _trainable(model: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def _refuse_static_graph(wrappers: list[DistributedDataParallel]) -> None:
    if any(wrapper.static_graph for wrapper in wrappers):
        raise ValueError(
            "DDP with static_graph=True fails on a first pass that does not sync. "
            "Wrap the model without static_graph."
        )


def _size_of(groups: _Groups) -> int:
    return math.prod(map(dist.get_world_size, groups))


def _require_size(averaging: list[_Groups], size: int) -> None:
    for groups in averaging:
        if (averaged := _size_of(groups)) != size:
            raise ValueError(
                f"The window is shared by {size} ranks, but the model averages over {averaged}. "
                "Leave `group` out, or pass the one that DDP or FSDP2 was given."
            )


def fsdp2_modules(modules: Iterable[nn.Module]) -> list[Any]:
    # FSDP is slow to import, and a model that uses it has imported it already.
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return [each for each in modules if isinstance(each, fsdp.FSDPModule)] if fsdp else []


def _sharding_of(modules: list[nn.Module]) -> tuple[list[Any], list[_Groups]]:
    """The FSDP2 modules, and the groups that they average over."""
    fsdp, tensor = (sys.modules.get(f"torch.distributed.{name}") for name in ("fsdp", "tensor"))
    if fsdp and any(isinstance(each, fsdp.FullyShardedDataParallel) for each in modules):
        raise NotImplementedError("FSDP1 is not supported; use DDP or fully_shard.")
    sharded = fsdp2_modules(modules)
    for module in sharded:
        module.reshard()  # after a forward pass alone, the root's weights are still gathered
    parameters = (p for module in modules for p in _torch.own_parameters(module).values())
    spread = [p for p in parameters if tensor and isinstance(p, tensor.DTensor)]
    meshes = {p.device_mesh for p in spread}
    # FSDP2 shards along the mesh's last dimension, and HSDP copies along the one before.
    is_data_parallel = all(
        p.placements[-1].is_shard() and all(each.is_replicate() for each in p.placements[:-1])
        for p in spread
    )
    if meshes and not (sharded and len(meshes) == 1 and is_data_parallel):
        raise NotImplementedError(
            "Tensor parallelism is not supported, nor any model that is spread over several "
            "meshes. Use DDP, or fully_shard on one mesh."
        )
    return sharded, [mesh.get_all_groups() for mesh in meshes]
