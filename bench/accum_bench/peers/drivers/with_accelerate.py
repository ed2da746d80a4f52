from accelerate import Accelerator
from accelerate.state import AcceleratorState

from accum_bench.peers.drivers.epoch import Epoch
from accum_impls import make_exact


def train(epoch: Epoch, exact: bool = False) -> None:
    AcceleratorState._reset_state(True)  # it keeps the first precision for the whole process
    accelerator = Accelerator(
        gradient_accumulation_steps=epoch.k,
        mixed_precision="no" if epoch.precision == "fp32" else epoch.precision,
        cpu=epoch.device.type == "cpu",
    )
    if exact:
        make_exact(accelerator)
    model, optimizer, loader = accelerator.prepare(
        epoch.model, epoch.optimizer, epoch.loader(epoch.micro_batch)
    )
    epoch.begin()
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(model(**batch)["loss"])
            optimizer.step()
            optimizer.zero_grad()
