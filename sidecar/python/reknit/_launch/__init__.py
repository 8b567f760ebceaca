"""Runs scripts that never name Reknit, and those that torchrun or `accelerate launch` starts."""
