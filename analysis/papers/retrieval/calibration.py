"""How often the verdicts are right, on models whose truth is known."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import pandas as pd
import torch

from iclprobe.circuits.constructions.retrieval.controls import CONTROLS
from iclprobe.trained_models.base.intervals import RELIABLE_PROMPTS, Estimate, proportion
from iclprobe.trained_models.network.declared import Circuit
from iclprobe.trained_models.network.model import Model
from iclprobe.trained_models.network.sites import parse_heads
from iclprobe.trained_models.training.evaluation import PLATEAU, behaviour, share_learned
from iclprobe.trained_models.training.learner import Learner
from iclprobe.trained_models.training.recipe import Recipe

from ...processes import mapped
from ...replicate.experiment import Claim, Exhibit, Setup, Writeup, judged
from ...verdicts.rule import THRESHOLDS, Thresholds
from ...verdicts.trial import RoleVerdicts, Trial
from .figures import rates_by_family

POWER, FALSE_RATE = 0.95, 0.05
REPORTED_SEEDS = 20
# The thresholds and the rule were settled on these seeds, so the reported ones never include them.
SETTLING_SEEDS = range(2)
_FIRST_REPORTED_SEED = 100
_ALTERNATIVES = {
    "lift": (0.1, 0.6),
    "adds": (0.0, 0.4),
    "supported": (0.1, 0.9),
    "uniform": (0.4, 0.95),
}
_SHIPPED = {"as shipped": THRESHOLDS}
_MAX_WORKERS = 8  # Each takes about 1 GB.
_METHODS = {"": "verdicts", "attention_": "attention alone"}
_CRITERIA = {
    "power": ("every true claim is found, with all its heads", {"least": POWER}),
    "false": ("any false claim or wrong head is accepted", {"most": FALSE_RATE}),
}


def run(setup: Setup) -> Writeup:
    """The verdict rule on models whose mechanism is known."""
    first = _FIRST_REPORTED_SEED + abs(setup.seed) * REPORTED_SEEDS
    claims = judge_cases(range(first, first + REPORTED_SEEDS), _SHIPPED, setup, plateau=True)
    models = by_model(claims)
    families = pd.concat(
        rates(rows).assign(family=family) for family, rows in models.groupby("family", sort=False)
    )
    overall = rates(models).set_index(["method", "rate"])
    setup.announce("Calibration: moving the thresholds on the settling cases")
    settling = _settle(setup)

    def claim(text: str, method: str, rate: str) -> Claim:
        count, *found = overall.loc[(method, rate), ["models", "value", "low", "high"]]
        event, bound = _CRITERIA[rate]
        measure = f"share of {count:.0f} models in which {event}"
        return judged(text, "iclprobe", measure, Estimate(*found), **bound)

    return Writeup(
        title="Calibration of the verdicts",
        method=(
            f"The whole verdict pipeline runs on {len(models)} models whose circuit is known by "
            f"design, on {RELIABLE_PROMPTS} prompts a sample. The unit is the model, since claims "
            "about one model are not independent: a single miss or a single false claim counts "
            "against it. Intervals are exact (Clopper-Pearson). Attention alone accepts every "
            f"head whose lift is {THRESHOLDS.lift} or more, and is not asked about uniformity. "
            "The rule was settled on other seeds than these. All the models are for tokenised "
            "1-sparse retrieval."
        ),
        claims=[
            claim("The verdicts find the true roles", "verdicts", "power"),
            claim("The verdicts support nothing false", "verdicts", "false"),
            claim("Attention alone finds the true roles", "attention alone", "power"),
            claim("Attention alone accepts nothing false", "attention alone", "false"),
        ],
        exhibits={
            "families": Exhibit(
                rates_by_family(families),
                "Power and false claims for each family of models, with 95% intervals. Families "
                "that play no role have no power to measure.",
            ),
            "settling": Exhibit(
                settling, "The settling cases, with one threshold moved at a time."
            ),
        },
        tables={"verdicts": claims, "families": families},
    )


def judge_cases(
    seeds: range, variants: Mapping[str, Thresholds], setup: Setup, plateau: bool = False
) -> pd.DataFrame:
    """Every claim about every case, marked. With `plateau`, one stalled model goes with them."""
    stalling = seeds[0] if plateau else None
    judge = partial(_judge_seed, variants=variants, device=setup.device, stalling=stalling)
    tables = []
    for table in mapped(judge, seeds, _MAX_WORKERS if setup.device == "cpu" else 1):
        tables.append(table)
        setup.announce(f"Calibration: {len(tables)} of {len(seeds)} seeds judged")
    return pd.concat(tables, ignore_index=True)


def _judge_seed(
    seed: int, variants: Mapping[str, Thresholds], device: str, stalling: int | None
) -> pd.DataFrame:
    models = [*cases(seed), *([("plateau", stalled(seed))] if seed == stalling else [])]
    return pd.concat(
        table.assign(family=family, seed=seed, thresholds=name)
        for family, model in models
        for name, table in zip(
            variants, marked(model.to(device), seed, list(variants.values())), strict=True
        )
    )


def by_model(claims: pd.DataFrame) -> pd.DataFrame:
    """A row for each model: has it a true claim, were all of those found, was any false one?"""
    columns = {"true": claims["true"]}
    for method in _METHODS:
        columns[f"{method}missed"] = claims["true"] & ~claims[f"{method}found"]
        columns[f"{method}false"] = claims[f"{method}false"]
    keys = [claims["family"], claims["seed"]]
    return pd.DataFrame(columns).groupby(keys, sort=False).any().reset_index()


def rates(models: pd.DataFrame) -> pd.DataFrame:
    rows = [
        (name, rate, len(hits), *proportion(int(hits.sum()), len(hits)))
        for method, name in _METHODS.items()
        for rate, hits in (
            ("power", ~models.loc[models["true"], f"{method}missed"]),
            ("false", models[f"{method}false"]),
        )
        if len(hits)
    ]
    return pd.DataFrame(rows, columns=["method", "rate", "models", "value", "low", "high"])


def _settle(setup: Setup) -> pd.DataFrame:
    variants = _SHIPPED | {
        f"{name} = {value}": replace(THRESHOLDS, **{name: value})
        for name, values in _ALTERNATIVES.items()
        for value in values
    }
    claims = judge_cases(SETTLING_SEEDS, variants, setup)
    rows = []
    for name, own in claims.groupby("thresholds", sort=False):
        found = rates(by_model(own)).query("method == 'verdicts'").set_index("rate")
        rows.append((name, found.loc["false", "models"], *found.loc[["power", "false"], "value"]))
    return pd.DataFrame(rows, columns=["thresholds", "models", "power", "false"])


_PLATEAU_STEPS = 400


def _briefly_trained(seed: int, steps: int, layers: int, heads: int) -> Model:
    """A model under plain Adam, which plays no role: it does not use its context."""
    recipe = {
        "seed": seed,
        "task": {"name": "sparse-retrieval"},
        "model": {"n_layers": layers, "n_heads": heads, "d_model": 32},
        "training": {"optimizer": "adam", "learning_rate": 1e-3, "curriculum_steps": 0},
    }
    learner = Learner(Recipe.parse(recipe, "calibration"), torch.device("cpu"))
    for _ in range(steps):
        learner.advance()
    weights = {name: weight.detach() for name, weight in learner.weights().items()}
    return Model(learner.recipe.config().model_copy(update={"circuit": Circuit()}), weights)


def stalled(seed: int) -> Model:
    model = _briefly_trained(seed, _PLATEAU_STEPS, layers=4, heads=1)
    if share_learned(behaviour(model, 1024)).max() >= PLATEAU:
        raise RuntimeError(f"the control for the plateau has left it (seed {seed})")
    return replace(model, name="plateau")


def cases(seed: int) -> Iterator[tuple[str, Model]]:
    """One model of each family."""
    for family, build in CONTROLS.items():
        yield family, build(seed)
    yield "untrained", _briefly_trained(seed, 0, layers=2 + seed % 3, heads=1 + seed % 2)


def marked(model: Model, seed: int, variants: Sequence[Thresholds]) -> list[pd.DataFrame]:
    """Under each set of thresholds, every claim about `model` beside the truth."""
    trial = Trial(model, prompts=RELIABLE_PROMPTS, seed=seed)
    return [_mark(model, judgement) for judgement in trial.judge(variants)]


def _mark(model: Model, judgement: RoleVerdicts) -> pd.DataFrame:
    """Adds `true`, and what each method gets: `found`, and `false` (a wrong claim or head).

    The method `attention` takes every head with enough lift to play the role.
    """
    circuit, rows = model.config.circuit, []
    assert circuit is not None
    for row in judgement.verdicts.to_dict("records"):
        supported = row["verdict"] == "supported"
        if row["measure"] == "effect":
            truth = set(circuit.heads(row["role"], row["queries"]))
            named = {
                "": set(parse_heads(row["heads"])) if supported else set(),
                "attention_": set(parse_heads(row["with_pattern"])),
            }
            row["true"] = bool(truth)
            for method, heads in named.items():
                row[f"{method}found"] = bool(truth) and truth <= heads
                row[f"{method}false"] = bool(heads - truth)
        elif circuit.uniform is not None:
            row["true"] = circuit.uniform
            row["found"] = supported and circuit.uniform
            row["false"] = supported and not circuit.uniform
            # Attention alone is not asked about uniformity, so it can neither miss nor err here.
            row["attention_found"], row["attention_false"] = True, False
        else:
            continue
        rows.append(row)
    return pd.DataFrame(rows)
