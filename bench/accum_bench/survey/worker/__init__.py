"""What runs under torchrun. It needs only torch, transformers and the framework."""
