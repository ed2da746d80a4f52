import datasets
import tokenizers
import transformers
import trl

from accum_bench.peers.drivers.epoch import Epoch
from accum_bench.peers.drivers.with_transformers import dicts, options, padded, parts
from accum_impls import make_exact


def train(
    epoch: Epoch, sampling: str = "random", padding_free: bool = False, exact: bool = False
) -> None:
    config = trl.SFTConfig(
        **options(epoch, sampling),
        gradient_checkpointing=False,  # on by default, which would cost it a forward pass
        padding_free=padding_free,
        max_length=None,  # the rows are cut already
        dataset_kwargs={"skip_prepare_dataset": True},
    )
    # The rows are tokenized already, but SFTTrainer would look for a tokenizer on the hub.
    unused = tokenizers.Tokenizer(tokenizers.models.WordLevel({"0": 0}, "0"))
    trainer = trl.SFTTrainer(
        epoch.model,
        config,
        None if padding_free else padded,  # it takes only its own for that
        **parts(epoch),
        train_dataset=datasets.Dataset.from_list(dicts(epoch)),
        processing_class=transformers.PreTrainedTokenizerFast(
            tokenizer_object=unused, pad_token="0", eos_token="0"
        ),
    )
    (make_exact(trainer) if exact else trainer).train()
