"""How the studies' tables become answers. Fixed on the constructions, never on a trained model."""

import pandas as pd

CONTROLS = ("random", "same-condition")

# Where a number has an interval, all of it must pass the bound.
HOLDS = 0.5
"""The R² from which a stream holds an estimate, or w."""
RESEMBLES = 0.5
"""The share of a layer's departure from the optimum that a step must explain."""
STEPS = 3
"""Different steps, in order, that an optimiser must show. Any optimiser can match two."""
READABLE = 0.1
"""The R² from which a direction is patched."""
EFFECT = 0.1
"""The least that a patch must bring about, and the most of a donor's data that it may bring."""
USED = 0.5
FINISHED = 1.5
"""A fit is finished once its error is within this factor of the least in any layer."""
ALPHA = 0.05


def holding(probes: pd.DataFrame) -> pd.DataFrame:
    return probes[(probes["control"] == "none") & (probes["low"] > HOLDS)]


def resembling(steps: pd.DataFrame) -> pd.DataFrame:
    return steps[steps["low"] > RESEMBLES]


def which_optimiser(steps: pd.DataFrame, leads: pd.DataFrame) -> str:
    """One condition's optimiser: it shows enough steps, and fits better than every rival."""
    shown = [
        name
        for name, rows in resembling(steps).groupby("optimiser", sort=False)
        if rows["step"].is_monotonic_increasing and rows["step"].nunique() >= STEPS
    ]
    if not shown:
        return "none"
    clear = [name for name in shown if (leads.loc[leads["optimiser"] == name, "low"] > 0).all()]
    return str(clear[0]) if clear else "undecided"


def use_of_weights(probes: pd.DataFrame, swaps: pd.DataFrame) -> str:
    """For one condition."""
    if probes.loc[probes["control"] == "none", "high"].max() < HOLDS:
        return "not-decodable"
    if holding(probes).empty or swaps.empty:
        return "undecided"
    along = swaps[swaps["patch"] == "direction"]
    attainable = along["attainable"].fillna(1).iloc[0]
    least = beyond_random(swaps)["margin"].max()
    most = along[["applied_low", "applied_high"]].abs().max(axis=None)
    if most < EFFECT * attainable:
        return "unused"
    if least > USED * attainable:
        return "used"
    is_partial = least > EFFECT * attainable and most < USED * attainable
    return "partly-used" if is_partial else "undecided"


def beyond_random(swaps: pd.DataFrame) -> pd.DataFrame:
    """The swaps of w, with the `margin` by which `applied` surely passes the random control's."""
    keys = ["condition", "layer", "positions"]
    random = swaps[swaps["patch"] == "random"].set_index(keys)["applied"].rename("random")
    along = swaps[swaps["patch"] == "direction"].join(random, on=keys)
    return along.assign(margin=along["applied_low"] - along["random"].abs())


def switching(swaps: pd.DataFrame) -> pd.DataFrame:
    """The patches that switch the algorithm, more than each control, and bring no donor's data."""
    keys, controls = ["condition", "layer"], swaps[swaps["patch"].isin(CONTROLS)]
    leads = controls.assign(leads=controls["lead_low"] > 0).groupby(keys)["leads"].all()
    along = swaps[swaps["patch"] == "direction"].join(leads, on=keys)
    clean = (along[["applied", "copied"]].abs() < EFFECT).all(axis=1)
    return along[(along["switch_low"] > EFFECT) & along["leads"] & clean]


def finished_from(layers: pd.DataFrame) -> int | None:
    """The first layer at which the fit is finished under every condition."""
    own = layers[layers["control"] == "none"]
    error = 1 - own["r2"]
    least = error.groupby(own["condition"]).transform("min")
    done = (error <= FINISHED * least) & (own["low"] > HOLDS)
    everywhere = done.groupby(own["layer"]).all()
    return int(everywhere.idxmax()) if everywhere.any() else None


def which_mechanism(layers: pd.DataFrame, swaps: pd.DataFrame) -> str:
    """By where the choice can first be switched: before any fit, or only after the finished one."""
    if swaps.empty or (switches := switching(swaps)).empty:
        return "undecided"
    first, finished = switches["layer"].min(), finished_from(layers)
    so_far = layers[(layers["control"] == "none") & (layers["layer"] <= first)]
    if (so_far["high"] < HOLDS).all():
        return "testing-before"
    return "validating-after" if finished is not None and first >= finished else "undecided"
