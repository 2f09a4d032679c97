"""Finding the examples in a prompt (Abernethy et al. 2023, Section 4)."""

from pathlib import Path

from iclprobe.circuits.constructions.segmentation.likelihood import CATALOGUE
from iclprobe.probes.theories.segmentation import segmentation_roles
from iclprobe.trained_models.tasks.segmentation.task import SegmentationTask

from ...theory import Experiment, Theory

FACTS = Path(__file__).with_name("facts")

THEORY = Theory(
    "segmentation",
    citation=(
        "Abernethy et al. (2023), A Mechanism for Sample-Efficient In-Context Learning for Sparse "
        "Retrieval Tasks"
    ),
    tasks=(SegmentationTask,),
    roles=segmentation_roles,
    constructions=CATALOGUE,
    experiments={
        "segmentation": Experiment(f"{__name__}.success_rate", takes=("retrain", "lm")),
        "delimiters": Experiment(
            f"{__name__}.delimiters", takes=("retrain", "lm", "pairs", "lsep", "esep")
        ),
    },
)
