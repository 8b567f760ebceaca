"""The data sets and loaders that a loop uses, among its variables or not."""
