"""`python -m reknit.export`: the model in a checkpoint-dir, as a safetensors file."""
