"""Activation patching and ablation at nodes: the residual stream, heads, patterns and MLPs."""

from collections.abc import Sequence

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from iclprobe.trained_models.base.devices import usual_modes
from iclprobe.trained_models.base.errors import require_known
from iclprobe.trained_models.base.intervals import mean_interval
from iclprobe.trained_models.network.model import Model
from iclprobe.trained_models.network.sites import name_sites
from iclprobe.trained_models.tasks import Batch

from .arguments import Group, Sites, ablation_prompts, as_groups, chosen_pairs
from .engine import ENGINES, Ablation, Engine, ablated, changes_under, fastest
from .engine.interventions import Patch
from .engine.run import Source
from .pairs import Pairs


@usual_modes()
def patch(
    model: Model,
    sites: Sites,
    *,
    counterfactual: str | None = None,
    condition: str | None = None,
    prompts: int = 512,
    seed: int = 0,
    engine: str = "auto",
) -> pd.DataFrame:
    """Take each site's activation from a counterfactual prompt, and measure the last prediction.

    There is a row for each condition, counterfactual and entry of `sites`; None means all of the
    task's. `effect` is the share of the ideal change that the patch brings about, `low` and
    `high` are its 95% interval, and `pairs` counts the prompts whose ideal prediction changes.
    `Model.against` chooses another change than the ideal one.
    """
    groups = as_groups(sites)
    require_known("engine", engine, ENGINES)
    tables = [
        patch_effects(model, pairs, groups, engine=ENGINES[engine])
        for pairs in chosen_pairs(model, counterfactual, condition, prompts, seed)
    ]
    return pd.concat(tables, ignore_index=True)


@usual_modes()
def ablate(
    model: Model,
    sites: Sites,
    *,
    ablation: Ablation = "resample",
    condition: str | None = None,
    prompts: int = 512,
    seed: int = 0,
    engine: str = "auto",
) -> pd.DataFrame:
    """Replace each site's activation, and measure the loss of the last prediction.

    `resample` takes the activation from an unrelated prompt of the same condition, `mean` is the
    average over such prompts at each position, and `zero` is 0. There is a row for each condition
    and entry of `sites`. `low` and `high` are the 95% interval of `rise`, the change in loss.
    """
    groups, tables = as_groups(sites), []
    require_known("engine", engine, ENGINES)
    borrowing = [] if ablation == "zero" else [site for group in groups for site in group]
    for name, batch, reference in ablation_prompts(model, condition, prompts, seed, borrowing):
        table = ablation_losses(model, batch, reference, groups, ablation, ENGINES[engine])
        table.insert(0, "condition", name)
        tables.append(table)
    return pd.concat(tables, ignore_index=True)


def changes(
    model: Model,
    batch: Batch,
    groups: Sequence[Group],
    source: Source,
    engine: Engine = fastest,
) -> Float[Tensor, "batch group"]:
    """How the last prediction moves when each group's activations are taken from `source`."""
    return changes_under(model, batch, [Patch(group, source) for group in groups], engine)


def patch_effects(
    model: Model,
    pairs: Pairs,
    groups: Sequence[Group],
    engine: Engine = fastest,
) -> pd.DataFrame:
    """A row for each group: its effect when patched from the counterfactual prompt."""
    patches = [Patch(group, pairs.other) for group in groups]
    moved = changes_under(model, pairs.base, patches, engine, beside=pairs.other)
    table = pairs.effects(moved[:, :-1], own=moved[:, -1] if pairs.is_own else None)
    table.insert(2, "site", [name_sites(group) for group in groups])
    return table


def ablation_losses(
    model: Model,
    batch: Batch,
    reference: Batch,
    groups: Sequence[Group],
    ablation: Ablation,
    engine: Engine = fastest,
) -> pd.DataFrame:
    """A row for each group: the last prediction's loss without it, and the rise in that loss.

    `reference` holds as many unrelated prompts. `resample` takes activations from them, and
    `mean` takes their average at each position.
    """
    source = ablated(model, reference, ablation, engine)
    intact = model.predict(batch)[:, -1:]
    table = loss_rises(model, batch, intact + changes(model, batch, groups, source, engine), intact)
    table.insert(0, "site", [name_sites(group) for group in groups])
    table.insert(0, "ablation", ablation)
    return table


def loss_rises(
    model: Model,
    batch: Batch,
    predictions: Float[Tensor, "batch group"],
    intact: Float[Tensor, "batch 1"],
) -> pd.DataFrame:
    """The loss of altered last predictions, and its `rise` over the intact model's."""

    def last_loss(last: Float[Tensor, " batch"]) -> Float[Tensor, " batch"]:
        """In its place among the examples, which a task's own loss may weigh."""
        every = torch.cat([batch.targets[:, :-1], last[:, None]], dim=1)
        return model.task.loss(every, batch.targets)[:, -1].clone()

    before, after = (torch.stack([*map(last_loss, own.T)], dim=1) for own in (intact, predictions))
    rise = mean_interval(after - before)
    return pd.DataFrame(
        {
            "intact_loss": float(before.mean()),
            "loss": after.mean(dim=0).numpy(),
            "rise": rise.value.numpy(),
            "low": rise.low.numpy(),
            "high": rise.high.numpy(),
        }
    )
