"""Our own loop, with each lever of the tuned path as a switch."""

import accum_impls
from accum_bench.peers.drivers.epoch import Epoch
from accum_impls import causal_lm, fused, token_normalized, windows
from accum_impls.bench_api import autocast


def train(epoch: Epoch, cut: str = "", in_place: bool = False, head: bool = False) -> None:
    strategy, objective = fused if in_place else token_normalized, causal_lm(chunked_head=head)
    budget = epoch.micro_batch * epoch.max_length
    epoch.begin()
    for window in (
        (getattr(accum_impls, cut)(batch, budget) for batch in epoch.loader(epoch.batch))
        if cut
        else windows(epoch.loader(epoch.micro_batch), epoch.k)
    ):
        with autocast(epoch.precision, epoch.device):
            strategy(epoch.model, window, objective)
        epoch.optimizer.step()
        epoch.optimizer.zero_grad()
