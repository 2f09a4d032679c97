"""The gap between test and training loss, against the number of prompts that a model trained on."""

from pathlib import Path

import numpy as np
import pandas as pd

from iclprobe.trained_models.base.intervals import Estimate, student_interval
from iclprobe.trained_models.base.seeds import stream
from iclprobe.trained_models.network.model import Model
from iclprobe.trained_models.training.recipe import Recipe, read_recipe
from iclprobe.trained_models.training.run import train

from ...figures.curves import curves
from ...replicate import stored
from ...replicate.experiment import Exhibit, Setup, Writeup, judged

NAME, PROMPTS = "pretraining", 16_384
SHIPPED = Path(__file__).with_name("results") / NAME
SIZES, SEEDS = (256, 1024, 4096, 16_384), (0, 1, 2, 3)
BOUND = -0.5
_SOURCE = "Bai et al., generalisation bound"
_LINES = {"gap": "generalisation gap", "regret": "test loss above Bayes"}


def recipes() -> dict[str, Recipe]:
    base = read_recipe(SHIPPED.with_suffix(".toml"))
    return {
        f"prompts-{size}-seed-{seed}": base.model_copy(
            update={"seed": seed, "training": base.training.model_copy(update={"prompts": size})}
        )
        for size in SIZES
        for seed in SEEDS
    }


def losses(model: Model, recipe: Recipe, seed: int) -> dict[str, float]:
    """The model's and Bayes's mean loss, on the model's training set and on fresh prompts."""
    task, seen, found = model.task, recipe.training_set(), {}
    assert seen is not None
    for name, batch in (("training", seen), ("test", task.sample(PROMPTS, stream(seed, NAME)))):
        found[f"{name}_loss"] = float(task.loss(model.predict(batch), batch.targets).mean())
        found[f"{name}_bayes"] = float(task.loss(task.ideal(batch), batch.targets).mean())
    return found


def remake(setup: Setup, folder: Path) -> stored.StoredTables:
    models, rows = {}, []
    for index, (name, recipe) in enumerate((runs := recipes()).items(), start=1):
        setup.announce(f"Training {NAME}: run {index}/{len(runs)}")
        models[name] = train(recipe, folder / name, resume=True, device=setup.device)
        found = losses(models[name].to(setup.device), recipe, setup.seed)
        rows.append({"prompts": recipe.training.prompts, "seed": recipe.seed, **found})
    return stored.results({"runs": pd.DataFrame(rows)}, models, PROMPTS, setup.seed)


def with_gaps(runs: pd.DataFrame) -> pd.DataFrame:
    """Bayes never saw the training set, so its own gap is luck, with mean 0. It is taken off."""
    regret = runs["test_loss"] - runs["test_bayes"]
    return runs.assign(regret=regret, gap=regret - (runs["training_loss"] - runs["training_bayes"]))


def exponent(runs: pd.DataFrame, column: str) -> Estimate:
    """Each seed's slope on logarithmic axes. A value of 0 or less leaves it undecided."""
    values = runs.pivot(index="seed", columns="prompts", values=column)
    x = np.log(values.columns.to_numpy(dtype=float))
    x -= x.mean()
    return student_interval(np.log(values.where(values > 0)) @ x / (x @ x))


def run(setup: Setup) -> Writeup:
    """Bai et al.: the generalisation gap. Reads shipped tables, or --retrain."""
    found = stored.obtain(SHIPPED, setup, remake)
    runs = with_gaps(found.tables["runs"])
    recipe = Recipe.parse(found.provenance["models"][0]["training"]["recipe"], NAME)
    lines = pd.DataFrame(
        [
            (name, float(size), values.mean(), values.min(), values.max())
            for column, name in _LINES.items()
            for size, values in runs.groupby("prompts")[column]
        ],
        columns=["line", "prompts", "loss", "low", "high"],
    )
    gap, rate = lines[lines["line"] == _LINES["gap"]], "n^-1/2"
    bound = gap["loss"].iloc[0] * (gap["prompts"] / gap["prompts"].iloc[0]) ** BOUND
    lines = pd.concat([lines, gap.assign(line=rate, loss=bound)])
    return Writeup(
        title="Generalisation of pre-training",
        method=(
            f"A {recipe.model.n_layers}-layer ReLU encoder of width {recipe.model.d_model} is "
            f"trained for {recipe.training.steps:,} steps on a fixed set of n regression prompts, "
            f"with {runs['seed'].nunique()} seeds for each n. The gap is its loss on fresh prompts "
            "less that on its own, each net of Bayes's loss on the same prompts. An exponent is "
            "the mean of the seeds' slopes on logarithmic axes, with Student's interval."
        ),
        remarks=[
            *stored.origin(NAME, setup, found),
            "The theorem bounds the worst gap over a class of models, up to a constant. We see one "
            "optimiser's gap, so only the rate is compared, and a faster fall agrees with it.",
            "The gap is no power law: it levels off where a model can memorise its whole set. An "
            "exponent is an average over this range of n, and another range would give another.",
            "The number of steps is fixed, so a larger set is also passed over fewer times.",
        ],
        claims=[
            judged(
                "The generalisation gap falls at least as fast as n^-1/2",
                _SOURCE,
                "exponent of the gap in the number of training prompts",
                exponent(runs, "gap"),
                most=BOUND,
            ),
            judged(
                "More training prompts bring the model closer to Bayes",
                f"ours, after {_SOURCE}",
                "exponent of the test loss above Bayes",
                exponent(runs, "regret"),
                most=0,
            ),
        ],
        exhibits={
            "gap": Exhibit(
                curves(
                    lines,
                    "prompts",
                    "loss",
                    "line",
                    xlabel="training prompts, n",
                    dashed=rate,
                    logarithmic=True,
                ),
                "Means over the seeds, in a band from the least to the greatest. The dashed line "
                "starts at the first gap.",
            )
        },
        tables={"runs": runs},
    )
