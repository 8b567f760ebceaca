"""The torch.distributed backend, which turns each collective into calls of libreknit."""
