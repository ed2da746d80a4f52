"""torchrun's options for several nodes, checked, and the addresses that follow from them."""

from dataclasses import dataclass, fields
from urllib.parse import urlsplit

from accum_bench.errors import InputError

_STATIC_PORT, _C10D_PORT = 29500, 29400  # torchrun's own defaults


@dataclass(frozen=True)
class Rendezvous:
    nnodes: int = 1
    node_rank: int | None = None
    master_addr: str | None = None
    master_port: int | None = None
    rdzv_backend: str | None = None
    rdzv_endpoint: str | None = None
    rdzv_id: str | None = None
    rdzv_conf: str | None = None
    local_addr: str | None = None

    def __post_init__(self) -> None:
        if self.nnodes < 1:
            raise InputError(f"--nnodes has to be at least 1, not {self.nnodes}.")
        if self.node_rank is not None and not 0 <= self.node_rank < self.nnodes:
            raise InputError(
                f"--node-rank has to be from 0 to {self.nnodes - 1}, one below --nnodes."
            )
        if self.nnodes == 1:
            return
        if self.rdzv_backend not in (None, "static", "c10d"):
            raise InputError(f"--rdzv-backend is static or c10d, not {self.rdzv_backend!r}.")
        if self.node_rank is None and self.rdzv_backend != "c10d":
            raise InputError("Several nodes need --node-rank, or --rdzv-backend c10d.")
        if not 0 < self.endpoint[1] < 2**16 - 1:
            raise InputError("The rendezvous port has to be from 1 to 65534: the next is used too.")

    @property
    def endpoint(self) -> tuple[str, int]:
        default = _C10D_PORT if self.rdzv_backend == "c10d" else _STATIC_PORT
        port = default if self.master_port is None else self.master_port
        if not self.rdzv_endpoint:
            if not self.master_addr:
                raise InputError("Several nodes need --master-addr or --rdzv-endpoint.")
            return self.master_addr, port
        try:
            parts = urlsplit(f"//{self.rdzv_endpoint}")
            if parts.hostname:
                return parts.hostname, port if parts.port is None else parts.port
        except ValueError:
            pass
        raise InputError(f"--rdzv-endpoint takes HOST:PORT, not {self.rdzv_endpoint!r}.")

    def for_torchrun(self, launch: int, is_first: bool, own_address: str) -> list[str]:
        """The options as they were given, and what torchrun would otherwise guess from names."""
        options = {each.name: getattr(self, each.name) for each in fields(self)}
        options["rdzv_id"] = f"{self.rdzv_id or 'accum-bench'}-{launch}"
        if self.rdzv_backend == "c10d":
            host, port = self.endpoint
            options["rdzv_endpoint"] = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
            options["rdzv_conf"] = ",".join(filter(None, (self.rdzv_conf, f"is_host={is_first}")))
            options["local_addr"] = self.local_addr or own_address
        elif self.rdzv_endpoint and urlsplit(f"//{self.rdzv_endpoint}").port is None:
            options["rdzv_endpoint"] = f"{self.rdzv_endpoint}:{self.endpoint[1]}"
        given = ((name, value) for name, value in options.items() if value is not None)
        return [f"--{name.replace('_', '-')}={value}" for name, value in given]
