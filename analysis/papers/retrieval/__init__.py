"""Sparse retrieval (Abernethy et al. 2023)."""

from iclprobe.circuits.constructions.retrieval.named import CATALOGUE
from iclprobe.probes.theories.retrieval import retrieval_roles
from iclprobe.probes.theories.retrieval_programs import retrieval_programs
from iclprobe.probes.theories.retrieval_searches import search_quantities
from iclprobe.trained_models.tasks.retrieval.sparse import SparseRetrieval, VectorRetrieval
from iclprobe.trained_models.tasks.retrieval.text import TextRetrieval

from ...theory import Experiment, Theory

THEORY = Theory(
    "retrieval",
    citation=(
        "Abernethy et al. (2023), A Mechanism for Sample-Efficient In-Context Learning for Sparse "
        "Retrieval Tasks"
    ),
    tasks=(SparseRetrieval, VectorRetrieval, TextRetrieval),
    roles=retrieval_roles,
    programs=retrieval_programs,
    quantities=search_quantities,
    constructions=CATALOGUE,
    experiments={
        "retrieval-figures": Experiment(f"{__name__}.trained_attention"),
        "sample-complexity": Experiment(f"{__name__}.sample_complexity"),
        "label-noise": Experiment(f"{__name__}.label_noise"),
        "deflation": Experiment(f"{__name__}.deflation"),
        "formation": Experiment(f"{__name__}.formation", takes=("retrain",)),
        "universality": Experiment(f"{__name__}.universality", takes=("retrain",)),
        "differences": Experiment(f"{__name__}.differences.experiment", takes=("retrain",)),
    },
)
