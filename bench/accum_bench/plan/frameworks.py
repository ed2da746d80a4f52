"""The settings that give a planned batch in each framework, where one is exact."""


def settings_for(batch: int, rows: int, even_rows: int, has_equal_counts: bool) -> dict[str, str]:
    """They all take micro-batches of one size, so `even_rows` divides the batch."""
    k = batch // even_rows
    nearest = "" if rows == even_rows else "none gives this split; the nearest is "
    trainer = f"{nearest}per_device_train_batch_size={even_rows}, gradient_accumulation_steps={k}"
    trainer += ". It miscounts for some models, so confirm with accum-bench audit"
    means = {"Accelerate": "gradient_accumulation_steps", "Lightning": "accumulate_grad_batches"}
    if k > 1 and not has_equal_counts:
        why = "no setting is exact: it averages means, and these rows differ in their targets"
        return {"Trainer": trainer} | dict.fromkeys(means, why)
    return {"Trainer": trainer} | {
        name: f"{nearest}batch_size={even_rows}, {option}={k}" for name, option in means.items()
    }
