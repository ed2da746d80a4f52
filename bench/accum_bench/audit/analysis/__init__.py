"""From the probe's records to a verdict and its cause. Nothing here starts a process."""
