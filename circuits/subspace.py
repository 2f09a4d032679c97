"""Interchange in a learned low-rank subspace of the residual stream."""

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from iclprobe.trained_models.base.devices import usual_modes
from iclprobe.trained_models.base.errors import InputError, require_count
from iclprobe.trained_models.base.intervals import MIN_PROMPTS
from iclprobe.trained_models.base.memory import require_memory
from iclprobe.trained_models.base.seeds import stream
from iclprobe.trained_models.network.model import Model
from iclprobe.trained_models.network.sites import Site
from iclprobe.trained_models.tasks import Batch, require_patching

from .arguments import as_groups, warn_if_moved
from .directions import swap_changes
from .engine.interventions import Move
from .interchange import Donors, with_sites

_BATCH = 64
_FIRST_BATCHES = 8
_LEARNING_RATE = 0.05


@usual_modes()
def subspace_interchange(
    model: Model,
    site: Site | str,
    *,
    rank: int = 4,
    steps: int = 200,
    condition: str | None = None,
    prompts: int = 512,
    seed: int = 0,
) -> pd.DataFrame:
    """`interchange` in `rank` directions of a residual site, learned so as to carry the hypothesis.

    Each condition has three rows, measured on prompts that training never saw: `subspace` is
    `learned`, `random` (of the same rank) or `whole` (the whole site).
    """
    model.require_fused()
    site, width = _residual_site(model, site), model.shape.d_model
    require_patching(model.task, prompts, MIN_PROMPTS)
    require_count("steps", steps, 1)
    require_count("rank", rank, 1, width)
    _require_gradients(model, site)
    tables = []
    for name in model.task.chosen_conditions(condition):
        training = stream(seed, "subspace", "training", name)
        bases = {
            "learned": learn_subspace(model, site, rank, steps, name, training),
            "random": _random_basis(model, rank, stream(seed, "subspace", "random", name)),
            "whole": torch.eye(width, dtype=model.dtype, device=model.device),
        }
        donors = Donors.sample(model.task, name, prompts, stream(seed, "interchange", name))
        warn_if_moved([site], donors.pairs.base, donors.donor)
        swaps = [{site: Move(basis, basis.T.expand(prompts, -1, -1))} for basis in bases.values()]
        moved = swap_changes(model, donors.pairs.base, donors.donor, swaps)
        table = with_sites(donors.effects(moved), [[site]] * len(bases))
        table.insert(4, "subspace", list(bases))
        table.insert(5, "rank", [basis.shape[1] for basis in bases.values()])
        tables.append(table)
    return pd.concat(tables, ignore_index=True)


@torch.enable_grad()
def learn_subspace(
    model: Model, site: Site, rank: int, steps: int, condition: str, generator: torch.Generator
) -> Float[Tensor, "model rank"]:
    """An orthonormal basis whose swap best makes the model apply the donor's hypothesis."""
    directions = _first_guess(model, site, rank, condition, generator).requires_grad_()
    optimizer = torch.optim.Adam([directions])
    # The clip and Adam's epsilon have fixed sizes, so the loss must have no unit.
    usual = model.task.ideal(model.task.sample(_FIRST_BATCHES * _BATCH, stream(0), condition))
    variance = usual[:, -1].var().clamp(min=torch.finfo(torch.float32).tiny)
    for step in range(steps):
        donors = Donors.sample(model.task, condition, _BATCH, generator)
        basis = torch.linalg.qr(directions).Q
        predictions = _swapped(model, site, basis, donors.pairs.base, donors.donor)
        loss = (predictions - model.task.ideal(donors.pairs.other)[:, -1]).square().mean()
        (directions.grad,) = torch.autograd.grad(loss / variance, directions)
        # Near-hard attention gives rare huge gradients, which would stall Adam.
        torch.nn.utils.clip_grad_norm_(directions, 1.0)
        optimizer.param_groups[0]["lr"] = _LEARNING_RATE * (1 - step / steps)
        optimizer.step()
    return torch.linalg.qr(directions.detach()).Q


def _first_guess(
    model: Model, site: Site, rank: int, condition: str, generator: torch.Generator
) -> Float[Tensor, "model rank"]:
    """The directions that covary most with the task's hidden variables, if it names any.

    From a random start, descent misses subspaces that are read through sharp thresholds.
    """
    task, moments = model.task, torch.zeros(())
    for _ in range(_FIRST_BATCHES):
        batch = task.sample(_BATCH, generator, condition)
        if not (variables := task.variables(batch)):
            return _random_basis(model, rank, generator)
        resid, hidden = _entering(model, site, batch), torch.cat(list(variables.values()), dim=-1)
        hidden = (hidden - hidden.mean(dim=0)) * site.mask(batch)[..., None]
        moments = moments + torch.einsum("bpm,bps->mps", resid - resid.mean(0), hidden.to(resid))
    covariance = moments.flatten(1)
    return torch.linalg.eigh(covariance @ covariance.T).eigenvectors[:, -rank:].contiguous()


def _residual_site(model: Model, given: Site | str) -> Site:
    sites = [site for group in as_groups(given) for site in group]
    if len(sites) > 1 or sites[0].component != "resid":
        raise InputError(f"{given} is not one residual site; write one like L4.resid@labels")
    sites[0].check(model.shape)
    return sites[0]


def _require_gradients(model: Model, site: Site) -> None:
    shape, length = model.shape, model.task.length
    each = shape.activations(length, for_gradients=True) * (1 - (site.layer or 0) / shape.n_layers)
    if model.device.type == "cpu":
        what = f"the gradients of {_BATCH} prompts of {length:,} tokens"
        require_memory(_BATCH * each * model.dtype.itemsize, what, "use shorter prompts")


def _random_basis(model: Model, rank: int, generator: torch.Generator) -> Tensor:
    directions = torch.randn(model.shape.d_model, rank, generator=generator, dtype=model.dtype)
    return torch.linalg.qr(directions).Q.contiguous().to(model.device)


def _swapped(
    model: Model, site: Site, basis: Float[Tensor, "model rank"], base: Batch, donor: Batch
) -> Float[Tensor, " batch"]:
    """The last prediction, with the donor's coordinates along `basis`. Differentiable."""
    own, other = _entering(model, site, base), _entering(model, site, donor)
    where = site.mask(base)[..., None].to(model.device)
    resid = own + where * ((other - own) @ basis @ basis.T)
    layers = range(site.layer or 0, model.shape.n_layers)
    final = model.network.run(resid, layers=layers, rows=[model.task.readout_positions[-1]])
    return model.reader(base)(final)[:, 0]


@torch.no_grad()
def _entering(model: Model, site: Site, batch: Batch) -> Float[Tensor, "batch pos model"]:
    key = site.layer or 0, "resid"
    return model.network.read(model.encode(batch), [key])[key]
