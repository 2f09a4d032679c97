"""Sparse retrieval (Abernethy et al. 2023)."""

from iclprobe.circuits.constructions.retrieval.named import CATALOGUE
from iclprobe.probes.theories.retrieval import retrieval_roles
from iclprobe.trained_models.tasks.retrieval.sparse import SparseRetrieval, VectorRetrieval
from iclprobe.trained_models.tasks.retrieval.text import TextRetrieval

from ...theory import Experiment, Theory, deferred

THEORY = Theory(
    "retrieval",
    citation=(
        "Abernethy et al. (2023), A Mechanism for Sample-Efficient In-Context Learning for Sparse "
        "Retrieval Tasks"
    ),
    tasks=(SparseRetrieval, VectorRetrieval, TextRetrieval),
    roles=retrieval_roles,
    constructions=CATALOGUE,
    experiments={
        "retrieval-figures": Experiment(
            "Figures 3 to 8: loss, attention, and transfer between kinds of input.",
            deferred(f"{__name__}.trained_attention"),
        ),
        "sample-complexity": Experiment(
            "Theorems 4, 6 and 7, and Lemma 6: error against examples.",
            deferred(f"{__name__}.sample_complexity"),
        ),
        "label-noise": Experiment(
            "Section 3.2: whether cumulative weight withstands label noise.",
            deferred(f"{__name__}.label_noise"),
        ),
        "deflation": Experiment(
            "Appendix E: whether deflation returns a consistent set.",
            deferred(f"{__name__}.deflation"),
        ),
        "formation": Experiment(
            "When each role appears in training. Reads shipped tables, or --retrain.",
            deferred(f"{__name__}.formation"),
            takes=("retrain",),
        ),
        "universality": Experiment(
            "Verdicts across seeds and shapes. Reads shipped tables, or --retrain.",
            deferred(f"{__name__}.universality"),
            takes=("retrain",),
        ),
        "calibration": Experiment(
            "The verdict rule on models whose mechanism is known.",
            deferred(f"{__name__}.calibration"),
        ),
    },
)
