"""The built-in papers. Importing this installs them, so every entry point does."""

from ..theory import install
from . import calibration, induction, regression, retrieval, segmentation

install(
    retrieval.THEORY, regression.THEORY, segmentation.THEORY, induction.THEORY, calibration.THEORY
)
