"""Which verdicts hold across seeds and shapes, where the paper shows one run."""

from pathlib import Path

import pandas as pd

from iclprobe.trained_models.base.errors import InputError
from iclprobe.trained_models.base.intervals import Estimate, proportion
from iclprobe.trained_models.training.evaluation import LEARNED

from ...figures.style import prompts_title
from ...phrases import counted, listed
from ...replicate import stored
from ...replicate.experiment import Exhibit, Setup, Writeup, judged
from ...sweep.running import run_sweep
from ...verdicts.findings import CLAIM
from ...verdicts.programs import BEST
from ...verdicts.rule import PLAYED
from ...verdicts.trial import as_judged
from .figures import verdicts_by_run

NAME, MOST = "universality", 0.5
SHIPPED = Path(__file__).with_name("results") / NAME


def remake(setup: Setup, folder: Path) -> stored.StoredTables:
    grid = SHIPPED.with_suffix(".toml")
    sweep = run_sweep(
        grid, folder, device=setup.device, probe_seed=setup.seed, on_stage=setup.announce
    )
    # Leaving out the runs that failed could bias the shares.
    for name, error in sweep.errors.items():
        raise InputError(f"the run {name} failed ({error}); run the same command again")
    kept = ("verdicts", "gate", "behaviour", "programs")
    tables = {name: sweep.comparison.table(name) for name in kept}
    models = {name: found.model for name, found in sweep.comparison.findings.items()}
    first = sweep.grid[0]
    return stored.results(tables | {"runs": sweep.runs}, models, first.prompts, first.probe_seed)


def shares(verdicts: pd.DataFrame, runs: pd.DataFrame) -> pd.DataFrame:
    """For each claim, the runs that support it among those in which it was judged."""
    usual = runs.loc[runs["shape"] == runs["shape"].iloc[0], "model"]
    rows = []
    for claim, own in verdicts.groupby(CLAIM, sort=False):
        supported, seeds = own["verdict"].isin(PLAYED), own["model"].isin(usual)
        counts = [f"{supported[part].sum()} of {part.sum()}" for part in (seeds, ~seeds)]
        rows.append((*claim, *counts, len(own), *proportion(int(supported.sum()), len(own))))
    columns = [*CLAIM, "default_shape", "other_shapes", "judged", "share", "low", "high"]
    return pd.DataFrame(rows, columns=columns).sort_values("condition", kind="stable")


def by_program(programs: pd.DataFrame) -> pd.DataFrame:
    told = programs.dropna(subset="fidelity").set_index(["model", "condition"])
    best = told[told["verdict"].isin(BEST)]
    named = (best["program"] + " (" + best["verdict"] + ")").groupby(level=[0, 1]).agg(", ".join)
    wide = told.pivot_table("fidelity", ["model", "condition"], "program", sort=False)
    return wide.assign(best=named).fillna({"best": "none"}).reset_index().rename_axis(columns=None)


def run(setup: Setup) -> Writeup:
    """Verdicts across seeds and shapes. Reads shipped tables, or --retrain."""
    found = stored.obtain(SHIPPED, setup, remake)
    verdicts, runs = found.tables["verdicts"], found.tables["runs"]
    table, shapes = shares(verdicts, runs), runs.groupby("shape", sort=False).size()
    trained = listed(f"{counted(seeds, 'seed')} of {shape}" for shape, seeds in shapes.items())
    remarks = [
        *stored.origin(NAME, setup, found),
        "The intervals treat the runs as independent draws, which seeds are and chosen shapes are "
        "not. So few runs decide a claim only when nearly all of them agree.",
    ]
    if len(stalled := runs.loc[runs["fails_gate"].notna(), "model"]):
        remarks.append(
            f"These fail the gate on some prompts, and support nothing there: {listed(stalled)}. "
            "Such runs still count."
        )
    return Writeup(
        title="Universality across seeds and shapes",
        method=(
            f"{counted(len(runs), 'model')}, each judged as iclprobe probe "
            f"would: {trained}. "
            "A share is of the runs in which the claim was judged, with an exact interval, and a "
            "redundant role counts as supported; "
            "uniformity is judged only where consistent-set is supported."
        ),
        remarks=remarks,
        claims=[
            judged(
                f"{row.role} ({row.queries}) is supported in most runs, on "
                f"{prompts_title(row.condition)}",
                "ours, after Sec. 6",
                f"share of {counted(row.judged, 'run')}",
                Estimate(row.share, row.low, row.high),
                least=MOST,
            )
            for row in table.itertuples()
        ],
        exhibits={
            "runs-by-claims": Exhibit(
                verdicts_by_run(as_judged(verdicts)),
                "Each run's verdicts, with the transfer or, for uniformity, the overlap. L, H and "
                "D in a name are layers, heads and width. Blank cells were not judged.",
            ),
            "shares": Exhibit(table.drop(columns="judged"), "The runs that support each claim."),
            "programs-by-run": Exhibit(
                by_program(found.tables["programs"]),
                "Each program's fidelity in each run, on the prompts that can tell them apart, and "
                "the program that the run is shown to follow best.",
            ),
            "learning": Exhibit(
                runs[["model", "excess", "learned"]],
                "How well each run learned: its mean squared distance to Bayes, and its share of "
                f"the way there at the last example. From {LEARNED} on, it counts as learned.",
            ),
        },
        tables=found.tables,
    )
