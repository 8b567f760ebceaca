"""Reads a DataLoader so that a restarted rank can go on in the middle of an epoch."""
