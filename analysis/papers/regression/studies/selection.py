"""Where a mixture's condition is represented, and whether patching it switches the algorithm."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from iclprobe.circuits.directions import Moves, mirrored, moves, swap_changes
from iclprobe.circuits.engine.interventions import Move
from iclprobe.circuits.interchange import shares
from iclprobe.probes.linear import Readout
from iclprobe.probes.theories.regression.resemblance import match
from iclprobe.trained_models.base.intervals import mean_interval
from iclprobe.trained_models.base.seeds import stream
from iclprobe.trained_models.network.sites import Site
from iclprobe.trained_models.tasks import Batch
from iclprobe.trained_models.tasks.regression.estimators import Objective
from iclprobe.trained_models.tasks.regression.families import Mixture

from .readings import Readings, columns, r_squared, site_table
from .rules import ALPHA, CONTROLS

_PENALTIES = torch.logspace(-3, 3, 61, dtype=torch.float64)


def representation(pair: Sequence[Readings], seed: int, shuffled: bool = False) -> pd.DataFrame:
    """The held-out R² of the condition at each site. `shuffled` fits to random conditions."""
    half, guesses = pair[0].half, []
    labels = _labels(half)
    if shuffled:
        labels = labels[torch.randperm(2 * half, generator=stream(seed, "studies", "shuffle"))]
    for site in pair[0].streams:
        readout = Readout.fit(_fitting([own.streams[site] for own in pair]), labels)
        guesses.append(torch.cat([readout(own.streams[site][half:]) for own in pair], dim=1))
    # A prompt and its twin under the other condition count as one in the interval.
    r2 = r_squared(guesses, _labels(1).T.expand(half, -1), labels.mean())
    return site_table(pair[0].streams).assign(**columns(r2, "r2"))


def switches(pair: Sequence[Readings], sites: list[Site], prompts: int, seed: int) -> pd.DataFrame:
    """Patch the condition from an unrelated prompt of the other one, at all of a layer's `sites`.

    `switch` is the share of the way from the prompt's own algorithm to the other condition's, on
    the prompt's own data. `applied` and `copied` are the donor's data coming along. In a control's
    row, `lead` is by how much the patch along the direction switches more.
    """
    swaps = _swaps(pair, sites, prompts, stream(seed, "studies", "directions"))
    tables = [_one_way(own, other, swaps, prompts, seed) for own, other in (pair, pair[::-1])]
    return pd.concat(tables, ignore_index=True).astype({"layer": "Int64"})


def _one_way(
    own: Readings, other: Readings, swaps: Mapping[str, list[Moves]], prompts: int, seed: int
) -> pd.DataFrame:
    model, task = own.model, own.model.task
    assert isinstance(task, Mixture)
    generator = stream(seed, "studies", "selection", own.condition)
    base, donor = (task.sample(prompts, generator, side.condition) for side in (own, other))
    kinds = {**swaps, "mirrored": [mirrored(swap) for swap in swaps["random"]]}
    every = swap_changes(model, base, donor, [swap for each in kinds.values() for swap in each])
    moved = dict(zip(kinds, every.chunk(len(kinds), dim=1), strict=True))
    # Opposite directions are as likely, and their mean is far less noisy than either.
    moved["random"] = (moved["random"] + moved.pop("mirrored")) / 2
    moved["same-condition"] = swap_changes(model, base, task.switched(donor), swaps["direction"])

    before = model.predict(base)[:, -1:]
    parts = {
        "switch": _answer(other.objective, base, base) - _answer(own.objective, base, base),
        "applied": _answer(other.objective, donor, base),
        "copied": _answer(other.objective, donor, donor),
    }
    # A higher penalty mostly shrinks the answer, and a probability is mostly a half. So damage, or
    # a constant, would pass for a switch if they were not regressed out.
    nuisances = [before[:, 0], torch.ones(prompts, dtype=before.dtype)]
    alpha = ALPHA / (2 * len(swaps["direction"]))
    algorithm = partial(_algorithm, base, own.objective, other.objective)
    where = pd.DataFrame(
        (next(iter(swap)).layer, " + ".join(str(site.positions) for site in swap))
        for swap in swaps["direction"]
    ).set_axis(["layer", "positions"], axis=1)
    tables = []
    for patch, changes in moved.items():
        found = [shares(changes, parts, nuisances, alpha)]
        if patch == "direction":
            found.append(algorithm(before + changes))
        if patch in CONTROLS:
            others = [parts["applied"], parts["copied"], *nuisances]
            lead = shares(moved["direction"] - changes, {"lead": parts["switch"]}, others, alpha)
            found.append(lead)
        tables.append(where.assign(patch=patch).join(found))
    table = pd.concat([*tables, algorithm(before).assign(patch="none")], ignore_index=True)
    table.insert(0, "condition", own.condition)
    return table


def _swaps(
    pair: Sequence[Readings], sites: list[Site], prompts: int, generator: torch.Generator
) -> dict[str, list[Moves]]:
    """For each kind of patch, a swap for each layer."""
    swaps: dict[str, dict[int | None, dict[Site, Move]]] = defaultdict(lambda: defaultdict(dict))
    for site in sites:
        resid = _fitting([own.streams[site] for own in pair])
        data = _fitting([own.features(site) for own in pair])
        reading = Readout.fit(resid, _labels(pair[0].half)).weight
        for patch, move in moves(reading, resid, data, prompts, generator).items():
            swaps[patch][site.layer][site] = move
    return {patch: list(by_layer.values()) for patch, by_layer in swaps.items()}


def _algorithm(
    batch: Batch, own: Objective, other: Objective, outputs: Float[Tensor, "batch patch"]
) -> pd.DataFrame:
    """The ridge penalty that fits the outputs best or, where the loss differs, their form."""
    if own.loss != other.loss:
        found = mean_interval(((outputs >= 0) & (outputs <= 1)).double())
        name, rows = "bounded", torch.stack([found.value, found.low, found.high], dim=1)
    else:
        ridges = [_answer(Objective(l2=penalty), batch, batch) for penalty in _PENALTIES.tolist()]
        candidates = torch.stack(ridges, dim=1)
        fits = [match(column, candidates) for column in outputs.T]
        name, rows = "penalty", _PENALTIES[torch.tensor([(f.best, *f.span()) for f in fits])]
    return pd.DataFrame(rows.numpy(), columns=[name, f"{name}_low", f"{name}_high"])


def _answer(objective: Objective, context: Batch, query: Batch) -> Float[Tensor, " batch"]:
    weights = objective.minimiser(*(context.hidden[name][:, :-1] for name in "xy"))
    return objective.link((weights * query.hidden["x"][:, -1]).sum(dim=-1))


def _fitting(both: Sequence[Tensor]) -> Tensor:
    return torch.cat([rows[: len(rows) // 2] for rows in both])


def _labels(each: int) -> Float[Tensor, "batch 1"]:
    return torch.tensor([[0.0], [1.0]], dtype=torch.float64).repeat_interleave(each, dim=0)
