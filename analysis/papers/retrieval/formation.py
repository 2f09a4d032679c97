"""When each role appears along one training run, against the fall in loss."""

from collections.abc import Iterator
from math import inf, isinf, nan
from pathlib import Path

import pandas as pd

from iclprobe.probes.theories.retrieval import AGGREGATION_AT_PREDICTION
from iclprobe.trained_models.base.errors import InputError
from iclprobe.trained_models.base.intervals import Estimate
from iclprobe.trained_models.loading.checkpoint import read_checkpoint
from iclprobe.trained_models.training import run as training
from iclprobe.trained_models.training.evaluation import LEARNED, PLATEAU, share_learned
from iclprobe.trained_models.training.folder import snapshot_folder
from iclprobe.trained_models.training.recipe import read_recipe

from ...figures.style import prompts_title
from ...replicate import stored
from ...replicate.experiment import Claim, Exhibit, Setup, Writeup, judged
from ...report.training_page import training_figure
from ...verdicts.findings import CLAIM
from ...verdicts.measuring import assess
from ...verdicts.rule import THRESHOLDS
from ...verdicts.trial import as_judged
from .trained_attention import PEAKED

NAME, PROMPTS = "formation", 256
SHIPPED = Path(__file__).with_name("results") / NAME
TOGETHER = 1 / 8
"""Two events are together if they lie within this share of the run."""
_FIGURE_3 = ((AGGREGATION_AT_PREDICTION.name, "prediction"), ("consistent-set", "prediction"))


def remake(setup: Setup, folder: Path) -> stored.StoredTables:
    recipe = read_recipe(SHIPPED.with_suffix(".toml"))
    schedule = recipe.training

    def on_step(step: int, curve: list[training.Point]) -> None:
        if curve[-1]["step"] == step:
            setup.announce(f"Training {NAME}: step {step}/{schedule.steps}")

    final = training.train(recipe, folder, resume=True, device=setup.device, on_step=on_step)
    paths = {
        step: snapshot_folder(folder, step)
        for step in range(0, schedule.steps, schedule.snapshot_every)
    }
    if lost := [path for path in paths.values() if not path.is_dir()]:
        raise InputError(f"the snapshot {lost[0]} is missing; delete {folder} to train it again")
    models = {step: read_checkpoint(path) for step, path in paths.items()} | {schedule.steps: final}
    found = {}
    for step, model in models.items():
        setup.announce(f"Judging the snapshot at step {step}")
        found[step] = assess(model.to(setup.device), prompts=PROMPTS, seed=setup.seed).tables

    def joined(name: str) -> pd.DataFrame:
        tables = {step: own[name] for step, own in found.items()}
        return pd.concat(tables, names=["step"]).reset_index(level=0).reset_index(drop=True)

    attention = joined("attention").dropna(subset="lift")
    best = attention.loc[attention.groupby(["step", *CLAIM], sort=False)["lift"].idxmax()]
    kept = ("verdicts", "gate", "behaviour", "programs")
    tables = {name: joined(name) for name in kept} | {"best": best}
    named = {f"step-{step}": model for step, model in models.items()}
    return stored.results(tables, named, PROMPTS, setup.seed)


def onset(present: pd.Series) -> tuple[float, float]:
    """The two checkpoints between which `present`, indexed by step, became true for good."""
    absent = present.index[~present]
    if not len(absent):
        return present.index.min(), present.index.min()
    later = present.index[present.index > absent.max()]
    return absent.max(), later.min() if len(later) else inf


def delay(event: tuple[float, float], since: tuple[float, float]) -> Estimate:
    """Steps from one onset to another, with all that the spacing of checkpoints allows."""
    if isinf(since[1]):
        return Estimate(nan, nan, nan)
    return Estimate(event[1] - since[1], event[0] - since[1], event[1] - since[0])


def run(setup: Setup) -> Writeup:
    """When each role appears in training. Reads shipped tables, or --retrain."""
    found = stored.obtain(SHIPPED, setup, remake)
    learning = pd.concat(
        share_learned(rows).rename("learned").reset_index().assign(step=step)
        for step, rows in found.tables["behaviour"].groupby("step")
    )
    roles = _roles(found)
    steps = sorted(learning["step"].unique())
    return Writeup(
        title="Formation of the roles",
        method=(
            f"One model is trained for {steps[-1]:,} steps without a curriculum, and {len(steps)} "
            "of its checkpoints are judged as iclprobe probe would, on the same prompts. A role "
            "has a group once, from there on, some heads have its pattern and no simple rival "
            "describes them better. Its transfer has appeared once that "
            f"stays above {THRESHOLDS.supported}. The loss has fallen once the last example's "
            f"stays {PLATEAU:.0%} of the way to Bayes."
        ),
        remarks=[
            *stored.origin(NAME, setup, found),
            "The paper does not look along training, so these claims are ours. They describe one "
            "run. Their intervals come from the spacing of the checkpoints, not from sampling.",
            "A transfer is a share of the ideal answer, so it can hardly be large before the loss "
            "falls. A pattern can, which is why the claims are about groups.",
            f"The looser test of a weighed lift of {PEAKED} was added after seeing the results.",
        ],
        claims=list(timing(roles, learning)),
        exhibits={
            "roles": Exhibit(
                training_figure(found.tables),
                "The loss, each role's best weighed lift over the heads, the transfer of its heads "
                "where it has any, and each program's fidelity. The grey band runs from the last "
                "checkpoint under 10% of the way to Bayes to the first that stays over 90%, or to "
                "the end.",
            ),
            "onsets": Exhibit(
                _onsets(roles, learning),
                "The first checkpoint from which each stays so. A dash means that it never does.",
            ),
        },
        tables={**found.tables, "learning": learning},
    )


def _roles(found: stored.StoredTables) -> pd.DataFrame:
    roles = as_judged(found.tables["verdicts"]).query("measure == 'effect'")
    return roles.assign(has_group=roles["heads"].notna())


def timing(roles: pd.DataFrame, learning: pd.DataFrame) -> Iterator[Claim]:
    slack = TOGETHER * learning["step"].max()
    groups = roles.set_index([*CLAIM, "step"])["has_group"].sort_index()
    for condition, rows in learning.groupby("condition", sort=False):
        fall = onset(rows.set_index("step")["learned"] >= PLATEAU)
        for role, queries in _FIGURE_3:
            appears = onset(groups.loc[condition, role, queries])
            # A group that is absent at the end did not come with the fall, however late that was.
            yield judged(
                f"{role} ({queries}) gets a lasting group as the loss falls, on "
                f"{prompts_title(condition)}",
                "ours, after Fig. 3",
                "steps from the fall in loss to the group (inf if none lasts)",
                delay((inf, inf) if isinf(appears[1]) else appears, fall),
                least=-slack,
                most=slack,
            )


def _onsets(roles: pd.DataFrame, learning: pd.DataFrame) -> pd.DataFrame:
    events = {}
    for condition, rows in learning.groupby("condition", sort=False):
        learned = rows.set_index("step")["learned"]
        for share in (PLATEAU, LEARNED):
            events[f"loss is {share:.0%} of the way to Bayes", condition] = learned >= share
    for (condition, role, queries), rows in roles.set_index("step").groupby(CLAIM, sort=False):
        events[f"{role} ({queries}): lift of {PEAKED}", condition] = rows["lift"] >= PEAKED
        events[f"{role} ({queries}): group", condition] = rows["has_group"]
        events[f"{role} ({queries}): effect", condition] = rows["effect"] > THRESHOLDS.supported
        events[f"{role} ({queries}): transfer", condition] = rows["value"] > THRESHOLDS.supported
    steps = pd.Series({key: onset(present)[1] for key, present in events.items()})
    table = steps.replace(inf, nan).unstack(sort=False).rename(columns=prompts_title)
    return table.astype("Int64").rename_axis("event").reset_index()
