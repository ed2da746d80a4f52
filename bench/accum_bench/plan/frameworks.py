"""The settings that give a planned batch in each framework, where one is exact."""

_OPTIONS = {
    "Trainer": ("per_device_train_batch_size", "gradient_accumulation_steps"),
    "Accelerate": ("batch_size", "gradient_accumulation_steps"),
    "Lightning": ("batch_size", "accumulate_grad_batches"),
}


def settings_for(
    batch: int, rows: int, even_rows: int, has_equal_counts: bool, loss: str = "causal_lm"
) -> dict[str, str]:
    """They all take micro-batches of one size, so `even_rows` divides the batch."""
    k = batch // even_rows
    nearest = "" if rows == even_rows else "none gives this split; the nearest is "
    settings = {}
    for name, (size, steps) in _OPTIONS.items():
        counts_targets = name == "Trainer" and loss == "causal_lm"
        if k > 1 and loss == "whole_batch":
            text = "no setting is exact: its loss would see one micro-batch at a time"
        elif k > 1 and not (has_equal_counts or counts_targets):
            text = "no setting is exact: it averages means, and these rows differ in their targets"
        else:
            text = f"{nearest}{size}={even_rows}, {steps}={k}"
            if name == "Trainer":
                text += ". It miscounts for some models, so confirm with accum-bench audit"
        settings[name] = text
    return settings
