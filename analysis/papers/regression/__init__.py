"""Transformers as statisticians (Bai et al. 2023)."""

from pathlib import Path

from iclprobe.circuits.constructions.regression.named import CATALOGUE
from iclprobe.probes.theories.regression.gradient import descent_quantities, gradient_roles
from iclprobe.probes.theories.regression.programs import descent_programs
from iclprobe.trained_models.tasks.regression import families

from ...theory import Experiment, Study, Theory
from .run_folders import IMPORTER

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
    programs=descent_programs,
    quantities=descent_quantities,
    constructions=CATALOGUE,
    studies={
        "algorithms": Study(
            "Which algorithm does it run?",
            f"{__name__}.studies.algorithms:study_tables",
            f"{__name__}.studies.section:section",
            Path(__file__).with_name("studies") / "section.html",
        )
    },
    experiments={
        "gradient-descent": Experiment(f"{__name__}.gradient_descent"),
        "rates": Experiment(f"{__name__}.rates"),
        "regression-curves": Experiment(f"{__name__}.curves"),
        "algorithm-selection": Experiment(f"{__name__}.algorithm_selection"),
        "pretraining": Experiment(f"{__name__}.pretraining", takes=("retrain",)),
    },
    importers=(IMPORTER,),
)
