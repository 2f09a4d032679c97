"""The built-in tasks."""

from .trained_models.tasks.induction import Induction
from .trained_models.tasks.regression.families import (
    LinearRegression,
    LogisticClassification,
    NoiseMixture,
    SparseRegression,
    TaskMixture,
)
from .trained_models.tasks.retrieval import SparseRetrieval, VectorRetrieval
from .trained_models.tasks.segmentation.task import SegmentationTask
from .trained_models.tasks.text import TextRetrieval

__all__ = [
    "Induction",
    "LinearRegression",
    "LogisticClassification",
    "NoiseMixture",
    "SegmentationTask",
    "SparseRegression",
    "SparseRetrieval",
    "TaskMixture",
    "TextRetrieval",
    "VectorRetrieval",
]
