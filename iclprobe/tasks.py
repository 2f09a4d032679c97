"""The built-in tasks, and a base for those whose predictions are distributions."""

from .analysis import papers as _papers  # noqa: F401 - Installs the built-in theories.
from .trained_models.tasks.distribution import DistributionTask
from .trained_models.tasks.induction import Induction
from .trained_models.tasks.regression.families import (
    LinearRegression,
    LogisticClassification,
    NoiseMixture,
    SparseRegression,
    TaskMixture,
)
from .trained_models.tasks.retrieval.sparse import SparseRetrieval, VectorRetrieval
from .trained_models.tasks.retrieval.text import TextRetrieval
from .trained_models.tasks.segmentation.task import SegmentationTask

__all__ = [
    "DistributionTask",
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
