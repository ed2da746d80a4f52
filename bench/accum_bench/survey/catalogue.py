"""What the survey covers, in words. The worker reads this too, so it imports no library."""

SCENARIOS = {
    "equal": "all rows have 12 tokens",
    "ragged": "rows have 3 to 12 tokens",
    "short_window": "equal rows, and the epoch's last window has 2 micro-batches of the 4",
    "masked": "equal rows, and one micro-batch has no target",
}

# Checks of the rows alone. They do not depend on the model, so each framework gets them once.
ODD_ROWS, OUT_OF_MEMORY = "odd_rows", "out_of_memory"
ODD_COUNT = 15
OOM_MICRO_BATCH, OOM_K, OOM_LIMIT = 16, 2, 4

ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "",
    "DS_ACCELERATOR": "cpu",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
}
