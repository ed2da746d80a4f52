from accelerate import Accelerator, DistributedDataParallelKwargs, find_executable_batch_size
from torch.utils.data import DataLoader

from accum_bench.frameworks.harness import Batch, Run, weights_of


def train(run: Run, retry: bool = False) -> Batch:
    unused = DistributedDataParallelKwargs(find_unused_parameters=True)
    accelerator = Accelerator(gradient_accumulation_steps=run.k, cpu=True, kwargs_handlers=[unused])
    run.before_training(accelerator)

    def loop(micro_batch: int) -> None:
        accelerator.free_memory()
        model, optimizer, loader = accelerator.prepare(
            run.model, run.optimizer, DataLoader(run.rows, micro_batch)
        )
        for _ in range(run.epochs):
            for batch in loader:
                with accelerator.accumulate(model):
                    accelerator.backward(model(**batch).loss)
                    optimizer.step()
                    optimizer.zero_grad()

    if retry:
        find_executable_batch_size(loop, run.micro_batch)()
    else:
        loop(run.micro_batch)
    return weights_of(run.model)
