"""Whether w can be read from the residual stream, and whether the model uses what is read."""

import pandas as pd

from iclprobe.circuits.directions import moves, swap_changes
from iclprobe.circuits.interchange import Donors
from iclprobe.probes.linear import Readout
from iclprobe.trained_models.base.seeds import stream
from iclprobe.trained_models.network.sites import Site

from .readings import Readings, columns, r_squared, site_table
from .rules import RULES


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
    effects = donors.effects(moved, RULES.alpha / len(sites)).filter(regex="applied|copied")
    return pd.DataFrame(rows, columns=["layer", "positions", "patch"]).join(effects)
