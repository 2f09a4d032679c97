"""The built-in papers. Importing this installs them, so every entry point does."""

from ..theory import install
from . import calibration, few_shot, induction, regression, retrieval, segmentation

install(
    retrieval.THEORY,
    regression.THEORY,
    segmentation.THEORY,
    induction.THEORY,
    few_shot.THEORY,
    calibration.THEORY,
)
