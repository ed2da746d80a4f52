"""Whatever loss a model has, causal_lm gives the full batch's gradient or says why it cannot."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from accum_impls import Objective, causal_lm, fused, naive, split, split_by_tokens, token_normalized
from accum_impls.verify._cases.toy_model import ToyLM, make_batch
from tests.support.judging import error_of
from tests.support.objectives import streamed

pytestmark = pytest.mark.filterwarnings("ignore:causal_lm")

ROWS = ["tttttttttt", "..ttt", "...", "tttt..tt", "tt", ".tttttt"]
WEIGHTS = torch.where(torch.arange(13) >= 9, 5.0, 0.5).double()


class WithLoss(ToyLM):
    def __init__(self, loss):
        super().__init__()
        self.loss, self.log_scale = loss, nn.Parameter(torch.tensor(0.3))

    def forward(self, labels, **inputs):
        logits = super().forward(**inputs)["logits"]
        return {"loss": self.loss(self, logits, labels), "logits": logits}


def entropy(logits, labels, shift=1, **options):
    logits = logits[:, : logits.shape[1] - shift]
    return F.cross_entropy(logits.flatten(0, 1), labels[:, shift:].flatten(), **options)


def by_token(logits, labels):
    losses = F.cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:], reduction="none")
    return losses, labels[:, 1:] != -100


def weighted_by_hand(_, logits, labels):
    losses, is_target = by_token(logits, labels)
    weights = WEIGHTS[labels[:, 1:].clamp(min=0)] * is_target
    return (losses * weights).sum() / weights.sum()


def focal(_, logits, labels):
    losses, is_target = by_token(logits, labels)
    return ((1 - (-losses).exp()) ** 2 * losses)[is_target].mean()


def mean_of_rows(_, logits, labels):
    losses, is_target = by_token(logits, labels)
    return (losses.sum(1) / is_target.sum(1).clamp(min=1)).mean()


def loop_over_rows(_, logits, labels):
    rows = zip(logits.split(1), labels.split(1), strict=True)
    return sum(entropy(*row).nan_to_num() for row in rows) / len(labels)


def weights_that_add_up_to_one(_, logits, labels):
    losses, is_target = by_token(logits, labels)
    return torch.dot(losses.flatten(), (is_target / is_target.sum().double()).flatten())


def normalised(losses, weights):
    return (losses * (weights / weights.double().mean())).mean()


def hardest_half(_, logits, labels):
    losses, is_target = by_token(logits, labels)
    return losses[losses >= losses[is_target].nanmedian()].mean()


def easiest_masked(_, logits, labels):
    losses, is_target = by_token(logits.detach(), labels)
    is_easy = F.pad(losses < losses[is_target].nanmedian(), (1, 0))
    return entropy(logits, labels.masked_fill(is_easy, -100))


def in_chunks(_, logits, labels):
    pairs = zip(logits[:, :-1].split(3, 1), labels[:, 1:].split(3, 1), strict=True)
    sums = [entropy(*pair, shift=0, reduction="sum") for pair in pairs]
    return sum(sums) / (labels[:, 1:] != -100).sum()


class Kernel(torch.autograd.Function):
    """A fused loss, whose graph shows nothing."""

    @staticmethod
    def forward(ctx, logits, labels, options):
        with torch.enable_grad():
            own = logits.detach().requires_grad_()
            loss = entropy(own, labels, **options)
            (ctx.slopes,) = torch.autograd.grad(loss, own)
        return loss.detach()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.slopes, None, None


EXACT = {
    "class weights": lambda m, x, y: entropy(x, y, weight=WEIGHTS),
    "smoothing and class weights": lambda m, x, y: entropy(
        x, y, weight=WEIGHTS, label_smoothing=0.1
    ),
    "weights by hand": weighted_by_hand,
    "one id left out": lambda m, x, y: entropy(x, y.masked_fill(y == 7, -100)),
    "one id left out in place": lambda m, x, y: entropy(x, y.masked_fill_(y == 7, -100)),
    "its own ignore_index": lambda m, x, y: entropy(x, y.clamp(min=0), ignore_index=0),
    "no shift": lambda m, x, y: entropy(x, y, shift=0),
    "words second": lambda m, x, y: F.cross_entropy(x[..., :-1, :].permute(0, 2, 1), y[:, 1:]),
    "sum, then divided": lambda m, x, y: entropy(x, y, reduction="sum") / by_token(x, y)[1].sum(),
    "guarded division": lambda m, x, y: (
        by_token(x, y)[0].sum() / by_token(x, y)[1].sum().clamp(min=1)
    ),
    "sum for each row": lambda m, x, y: entropy(x, y, reduction="sum") / len(y),
    "mean over padding too": lambda m, x, y: by_token(x, y)[0].mean(),
    "mean of the rows' means": mean_of_rows,
    "focal": focal,
    "weights that add up to one": weights_that_add_up_to_one,
    "in chunks": in_chunks,
    "a mask that averages to one": lambda m, x, y: normalised(*by_token(x, y)),
    "a mean of one number": lambda m, x, y: entropy(x, y).reshape(1).mean(),
    "divided before the sum": lambda m, x, y: (by_token(x, y)[0] / by_token(x, y)[1].sum()).sum(),
    "in a checkpoint": lambda m, x, y: checkpoint(entropy, x, y, use_reentrant=False),
    "in a reentrant one": lambda m, x, y: checkpoint(entropy, x, y, use_reentrant=True),
    "kernel that sums": lambda m, x, y: (
        Kernel.apply(x, y, {"reduction": "sum"}) / by_token(x, y)[1].sum()
    ),
    "scaled": lambda m, x, y: 0.5 * entropy(x, y),
    "learned weight": lambda m, x, y: (-m.log_scale).exp() * entropy(x, y) + m.log_scale,
    "weight decay": lambda m, x, y: entropy(x, y) + 0.1 * m.lm_head.weight.square().mean(),
    "kernel": lambda m, x, y: Kernel.apply(x, y, {}),
    "kernel without a shift": lambda m, x, y: Kernel.apply(x, y, {"shift": 0}),
}
REFUSED = {
    "sum": (lambda m, x, y: entropy(x, y, reduction="sum"), "no mean"),
    "fixed divisor": (lambda m, x, y: entropy(x, y, reduction="sum") / 4096, "no mean"),
    "perplexity": (lambda m, x, y: entropy(x, y).exp(), "no mean"),
    "z-loss on padding": (
        lambda m, x, y: entropy(x, y) + 1e-9 * x.logsumexp(-1).square().mean(),
        "same targets",
    ),
    "second head, further on": (lambda m, x, y: entropy(x, y) + entropy(x, y, 2), "same targets"),
    "balance without a name": (
        lambda m, x, y: entropy(x, y) + 0.01 * x.softmax(-1).mean((0, 1)).square().sum(),
        "same targets",
    ),
    "factor from the batch": (
        lambda m, x, y: entropy(x, y) * (y != -100).double().mean(),
        "follows the batch",
    ),
    "rows' means in a checkpoint": (
        lambda m, x, y: checkpoint(mean_of_rows, m, x, y, use_reentrant=True),
        "kernel",
    ),
    "weights that average to one": (
        lambda m, x, y: normalised(by_token(x, y)[0], WEIGHTS[y[:, 1:].clamp(min=0)]),
        "follows the batch",
    ),
    "class weights from the batch": (
        lambda m, x, y: entropy(x, y, weight=1 / y[y >= 0].bincount(minlength=13).add(1).double()),
        "follows the batch",
    ),
    "easiest half masked": (easiest_masked, "follows the batch"),
    "hardest half": (hardest_half, "follows the batch"),
    "loop over rows": (loop_over_rows, "same targets|follows the batch"),
    "weighted kernel": (lambda m, x, y: Kernel.apply(x, y, {"weight": WEIGHTS}), "kernel"),
}
STEPS = {
    "plain": lambda m, b: token_normalized(m, split(b, 2), causal_lm()),
    "row by row": lambda m, b: fused(m, split(b, 1), causal_lm(chunked_head=True)),
    "tuned": lambda m, b: fused(m, split_by_tokens(b, 14), causal_lm(chunked_head=True)),
    "stream": lambda m, b: streamed(m, split(b, 4), causal_lm()),
}


def own_loss(model, batch):
    return model(**{name: each.clone() for name, each in batch.items()})["loss"]


def padded_batch():
    batch = make_batch(ROWS)
    batch["input_ids"] *= batch["attention_mask"]
    return batch


@pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)
@pytest.mark.parametrize("loss", EXACT.values(), ids=EXACT)
def test_the_gradient_and_the_loss_are_the_full_batchs(loss, step):
    model, batch, losses = WithLoss(loss), padded_batch(), []

    def run(model):
        losses.extend((step(model, batch).loss.item(), own_loss(model, batch).item()))

    assert error_of(run, model, batch, own_loss) < 1e-12
    assert losses[0] == pytest.approx(losses[1], rel=1e-12)
    assert torch.equal(batch["labels"], padded_batch()["labels"])


@pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)
@pytest.mark.parametrize(("loss", "cause"), REFUSED.values(), ids=REFUSED)
def test_a_loss_that_does_not_add_up_is_refused(loss, cause, step):
    with pytest.raises(ValueError, match=f"({cause}).*grad_cached.*per_micro_batch_statistics"):
        step(WithLoss(loss).double(), padded_batch())


@pytest.mark.parametrize("name", REFUSED)
def test_but_not_for_the_full_batch_in_one_piece(name):
    model, batch = WithLoss(REFUSED[name][0]), padded_batch()
    step = lambda m: token_normalized(m, [batch], causal_lm())  # noqa: E731
    assert error_of(step, model, batch, own_loss) < 1e-12


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("with_its_loss", [False, True])
def test_a_checkpointed_head_is_exact(reentrant, with_its_loss):
    class Checkpointed(ToyLM):
        def forward(self, labels, **inputs):
            def tail(hidden):
                logits = self.lm_head(hidden)
                return entropy(logits, labels) if with_its_loss else logits

            result = checkpoint(tail, self.hidden(**inputs), use_reentrant=reentrant)
            return {"loss": result if with_its_loss else entropy(result, labels)}

    model, batch = Checkpointed().double(), padded_batch()
    own_loss(model, batch).backward()
    right = [each.grad for each in model.parameters()]
    model.zero_grad()
    STEPS["tuned"](model, batch)
    torch.testing.assert_close([each.grad for each in model.parameters()], right)


@pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)
def test_targets_count_where_none_were_expected(step):
    batch = padded_batch()
    batch["labels"][:, 1:] = -100
    model = WithLoss(EXACT["no shift"])
    assert error_of(lambda m: step(m, batch), model, batch, own_loss) < 1e-12


def test_weights_from_the_batch_are_refused_where_they_are_normalised_by_it():
    class Weighted(ToyLM):
        def forward(self, labels, weights, **inputs):
            losses, _ = by_token(super().forward(**inputs)["logits"], labels)
            return {"loss": (losses.sum(1) * (weights / weights.mean())).mean()}

    batch = padded_batch() | {"weights": torch.ones(len(ROWS))}
    with pytest.raises(ValueError, match="follows the batch"):
        STEPS["plain"](Weighted(), batch)


@pytest.mark.parametrize(("name", "is_rescaled"), [("no shift", True), ("scaled", False)])
def test_an_earlier_gradient_is_never_rescaled(name, is_rescaled):
    model, batch = WithLoss(EXACT[name]), padded_batch()
    STEPS["plain"](model, batch)
    once = model.lm_head.weight.grad.clone()
    if is_rescaled:
        with pytest.raises(ValueError, match="Clear them before a window"):
            STEPS["plain"](model, batch)
    else:
        STEPS["plain"](model, batch)
        torch.testing.assert_close(model.lm_head.weight.grad, 2 * once)


def test_naive_still_averages_the_models_means():
    model, batch = WithLoss(EXACT["class weights"]), padded_batch()

    def means(model, batch):
        return sum(own_loss(model, each) for each in split(batch, 2)) / 3

    assert error_of(lambda m: naive(m, split(batch, 2), causal_lm()), model, batch, means) < 1e-12


def test_where_no_window_can_correct_the_count_it_has_to_be_given():
    def own_loop(model, objective):
        count = sum(map(objective.count, pieces))
        for piece in pieces:
            (objective.loss(model, piece) / count).backward()

    model, batch = WithLoss(EXACT["no shift"]), padded_batch()
    pieces, default = split(batch, 2), causal_lm()
    doubled = Objective(lambda m, b: 2 * default.loss(m, b), default.count)
    for step in (lambda: own_loop(model, default), lambda: fused(model, pieces, doubled)):
        with pytest.raises(ValueError, match=r"by 13, where the objective counts 12.*count="):
            step()
    given = causal_lm(count=lambda batch: (batch["labels"] != -100).sum())
    assert error_of(lambda m: own_loop(m, given), model, batch, own_loss) < 1e-12


def test_an_objective_with_a_count_of_its_own_keeps_it():
    model, batch = WithLoss(EXACT["no shift"]), padded_batch()
    by_rows = Objective(causal_lm().loss, lambda batch: len(batch["labels"]))

    def reference(model, batch):
        return own_loss(model, batch) * (batch["labels"] != -100).sum() / len(ROWS)

    assert error_of(lambda m: fused(m, split(batch, 2), by_rows), model, batch, reference) < 1e-12


@pytest.mark.parametrize(
    ("name", "stays_compiled"), [("scaled", True), ("no shift", True), ("one id left out", False)]
)
def test_a_compiled_loss_is_exact(name, stays_compiled):
    def counting(graph, inputs):
        compiled = torch._dynamo.lookup_backend("aot_eager")(graph, inputs)
        return lambda *args: calls.append(1) or compiled(*args)

    torch.compiler.reset()
    model, batch, calls = WithLoss(EXACT[name]).double(), padded_batch(), []
    own_loss(model, batch).backward()
    right = model.lm_head.weight.grad
    model.zero_grad()
    token_normalized(torch.compile(model, backend=counting), split(batch, 3), causal_lm())
    torch.testing.assert_close(model.lm_head.weight.grad, right, rtol=1e-12, atol=1e-15)
    assert bool(calls) == stays_compiled


def test_a_compiled_loss_that_does_not_add_up_is_refused():
    model = torch.compile(WithLoss(REFUSED["z-loss on padding"][0]), backend="aot_eager")
    with pytest.raises(ValueError, match="same targets"):
        token_normalized(model, split(padded_batch(), 3), causal_lm())
