"""The program that torchrun starts on each rank."""
