"""Which estimator and which optimiser's step each layer resembles, and whether it uses w."""

from itertools import permutations
from math import nan

import pandas as pd
import torch

from iclprobe.circuits.directions import moves, swap_changes
from iclprobe.circuits.interchange import Donors
from iclprobe.probes.linear import Readout
from iclprobe.probes.theories.regression.optimisers import optimisers
from iclprobe.probes.theories.regression.resemblance import Match, beyond, fit_path, match
from iclprobe.trained_models.base.intervals import mean_interval
from iclprobe.trained_models.base.seeds import stream
from iclprobe.trained_models.network.sites import Site

from .readings import Readings, columns, linear_task, r_squared, site_table
from .rules import ALPHA, HOLDS

_STEPS = 32
_STEP_COLUMNS = [
    *("optimiser", "rate", "layer", "step", "first", "last", "beyond", "low", "high", "penalty"),
    *("rate_low", "rate_high", "pinned"),
]
_LEAD_COLUMNS = ["optimiser", "rival", "lead", "low", "high"]


def progress(readings: Readings) -> pd.DataFrame:
    """How much of the optimum's w . x each layer's estimate explains. The last is the output."""
    optimum, guesses = readings.optimum[:, None], readings.estimates.split(1, dim=1)
    r2 = r_squared(guesses, optimum[readings.half :], optimum[: readings.half].mean())
    sources = ["stream"] * (len(guesses) - 1) + ["output"]
    return pd.DataFrame({"layer": range(len(guesses)), "source": sources, **columns(r2, "r2")})


def with_output(readings: Readings, layers: list[int]) -> list[int]:
    """A descent that stops early has too small an output to hold an estimate, except up to scale.

    It is the one layer that needs no read-out, and so the one that tells most.
    """
    output = readings.estimates.shape[1] - 1
    both = torch.stack([readings.estimates[:, output], readings.optimum[readings.half :]])
    return sorted({*layers, output}) if layers and both.corrcoef()[0, 1] ** 2 > HOLDS else layers


def estimators(readings: Readings, layers: list[int]) -> pd.DataFrame:
    """The share of each layer's predictions that each estimator, rescaled, leaves unexplained."""
    known = linear_task(readings.model).estimators(readings.held_out)
    candidates = torch.stack([predictions[:, -1] for predictions in known.values()], dim=1)
    found = readings.objective.link(readings.estimates).clone()
    found[:, -1] = readings.outputs[readings.half :]
    tables = []
    for layer in layers:
        fit = match(found[:, layer], candidates)
        table = {"layer": layer, "estimator": list(known)}
        table |= columns(mean_interval(fit.errors), "unexplained") | {"nearest": fit.tied().numpy()}
        tables.append(pd.DataFrame(table))
    empty = pd.DataFrame(columns=["layer", "estimator", "unexplained", "low", "high", "nearest"])
    return pd.concat(tables, ignore_index=True) if tables else empty


def steps(readings: Readings, layers: list[int]) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Each layer's step under each optimiser, and by how much each optimiser leads each other."""
    x, y = (readings.held_out.hidden[name] for name in "xy")
    found, optimum = readings.estimates[:, layers], readings.optimum[readings.half :]
    ends = [match(layer, optimum[:, None]) for layer in found.T]
    rows, left = [], {}
    for optimiser in optimisers(readings.objective) if layers else ():
        count = max(_STEPS, readings.model.shape.n_layers)
        path = fit_path(optimiser, x, y, found, count)
        rate, *rates = path.rate
        others = path.penalty, *rates, path.is_pinned
        for layer, fit, end in zip(layers, path.layers, ends, strict=True):
            numbers = (index + 1 for index in (fit.best, *fit.span()))
            share = columns(beyond(fit, end), "beyond").values()
            rows.append((optimiser.name, rate, layer, *numbers, *share, *others))
        left[optimiser.name] = _left(path.layers, ends)
    leads = [
        (name, rival, *columns(mean_interval(left[rival] - left[name], ALPHA), "").values())
        for name, rival in permutations(left, 2)
    ]
    return pd.DataFrame(rows, columns=_STEP_COLUMNS), pd.DataFrame(leads, columns=_LEAD_COLUMNS)


def _left(fits: list[Match], ends: list[Match]) -> torch.Tensor:
    """By prompt: its mean is 1 - `beyond`, averaged over the layers."""
    shares = [fit.error / end.error.mean() for fit, end in zip(fits, ends, strict=True)]
    return torch.stack(shares).mean(dim=0)


def decodability(readings: Readings, shuffled: bool = False) -> pd.DataFrame:
    """The held-out R² of w at each site. `shuffled` fits to other prompts' w."""
    seen, truth = readings.weights.split(readings.half)
    guesses = []
    for site, resid in readings.streams.items():
        fitting, held_out = resid.split(readings.half)
        readout = Readout.fit(fitting, seen.roll(1, 0)) if shuffled else readings.readouts[site]
        guesses.append(readout(held_out))
    r2 = r_squared(guesses, truth, seen.mean(dim=0))
    return site_table(readings.streams).assign(**columns(r2, "r2"))


def use(readings: Readings, sites: list[Site], prompts: int, seed: int) -> pd.DataFrame:
    """Give each site the w that is read from an unrelated prompt, and see whose w is applied."""
    model, half = readings.model, readings.half
    generator = stream(seed, "studies", "weights", readings.condition)
    donors, rows, swaps = Donors.sample(model.task, readings.condition, prompts, generator), [], []
    for site in sites:
        resid, data = readings.streams[site][:half], readings.features(site)[:half]
        patches = moves(readings.readouts[site].weight, resid, data, prompts, generator)
        rows += [(site.layer, site.positions, patch) for patch in patches]
        swaps += [{site: move} for move in patches.values()]
    moved = swap_changes(model, donors.pairs.base, donors.donor, swaps)
    effects = donors.effects(moved, ALPHA / len(sites)).filter(regex="applied|copied")
    # A model that stops short of the ideal applies only a part, even of the donor's whole context.
    before, after = (model.predict(own)[:, -1:] for own in (donors.pairs.base, donors.pairs.other))
    whole = donors.effects(after - before).iloc[0]
    effects["attainable"] = whole["applied"] if whole["applied_low"] > 0 else nan
    return pd.DataFrame(rows, columns=["layer", "positions", "patch"]).join(effects)
