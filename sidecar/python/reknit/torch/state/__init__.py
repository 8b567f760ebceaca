"""`reknit.torch.State`: what a restarted rank needs, and how it is saved and restored."""
