"""Transformers as statisticians (Bai et al. 2023)."""

from pathlib import Path

from iclprobe.circuits.constructions.regression.named import CATALOGUE
from iclprobe.probes.theories.regression.gradient import gradient_roles
from iclprobe.trained_models.tasks.regression import families

from ...theory import Experiment, Study, Theory, deferred
from .garg import IMPORTER

THEORY = Theory(
    "regression",
    citation="Bai et al. (2023), Transformers as Statisticians",
    tasks=(
        families.LinearRegression,
        families.SparseRegression,
        families.LogisticClassification,
        families.NoiseMixture,
        families.TaskMixture,
    ),
    roles=gradient_roles,
    constructions=CATALOGUE,
    studies={
        "algorithms": Study(
            "Which algorithm does it run?",
            deferred(f"{__name__}.studies.algorithms", "study_tables"),
            deferred(f"{__name__}.studies.section", "section"),
            Path(__file__).with_name("studies") / "section.html",
        )
    },
    experiments={
        "gradient-descent": Experiment(
            "Bai et al.: whether the constructions follow their optimisers.",
            deferred(f"{__name__}.gradient_descent"),
        ),
        "rates": Experiment(
            "Bai et al.: the d/N and s log d/N rates, on the constructions.",
            deferred(f"{__name__}.rates"),
        ),
        "regression-curves": Experiment(
            "Bai et al.: trained models' errors against their baselines.",
            deferred(f"{__name__}.curves"),
        ),
        "algorithm-selection": Experiment(
            "Bai et al.: one model for two noise levels, and for two tasks.",
            deferred(f"{__name__}.algorithm_selection"),
        ),
        "pretraining": Experiment(
            "Bai et al.: the generalisation gap. Reads shipped tables, or --retrain.",
            deferred(f"{__name__}.pretraining"),
            takes=("retrain",),
        ),
    },
    importers=(IMPORTER,),
)
