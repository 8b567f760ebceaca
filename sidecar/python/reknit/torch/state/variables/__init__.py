"""Keeps the variables that a loop carries from one iteration to the next."""
