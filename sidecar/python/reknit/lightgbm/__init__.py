"""LightGBM across the job's ranks, each with its own rows."""

from .estimators import LGBMClassifier, LGBMRanker, LGBMRegressor
from .training import cv, train

__all__ = ["LGBMClassifier", "LGBMRanker", "LGBMRegressor", "cv", "train"]
