"""LightGBM across the job's ranks, each with its own rows."""

from .training import train

__all__ = ["train"]
