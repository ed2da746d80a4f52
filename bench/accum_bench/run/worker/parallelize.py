"""Spreads a model over the ranks."""

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from accum_bench.results.schema import Parallel
from accum_impls.bench_api import repeated_blocks


def parallelize(model: nn.Module, parallel: Parallel, nodes: int) -> nn.Module:
    """FSDP2 and HSDP change the model itself. Each repeated block is a unit of its own."""
    if parallel == "none":
        return model
    if parallel == "ddp":
        return DistributedDataParallel(model)
    from torch.distributed.fsdp import fully_shard

    ranks, copies = dist.get_world_size(), max(2, nodes)
    sizes = {"shard": ranks} if parallel == "fsdp2" else {"copy": copies, "shard": ranks // copies}
    mesh = dist.device_mesh.init_device_mesh(
        next(model.parameters()).device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes)
    )
    for unit in (*repeated_blocks(model), model):
        fully_shard(unit, mesh=mesh)
    return model
