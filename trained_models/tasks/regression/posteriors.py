"""Bayes predictors for a Gaussian prior on w. One pass gives the prediction at every example."""

from collections.abc import Callable, Iterator
from functools import cache
from itertools import combinations

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

Inputs = Float[Tensor, "batch example coordinate"]
Labels = Float[Tensor, "batch example"]

# Noise 0 is taken as this share of the prior's variance, so that every evidence is finite.
_LEAST_NOISE = 1e-12
_NODES = 40
# Sites that are all refitted at once overshoot together, so each moves only a part of the way.
_DAMPING = 0.7
_NUMBERS_AT_ONCE = 2**19
_COVARIANCES_AT_ONCE = 2**23


def gaussian(x: Inputs, y: Labels, variance: float, noise: float) -> tuple[Labels, Labels]:
    """Ridge's prediction at each example, and the log evidence of the examples before it."""
    floor = max(noise**2, _LEAST_NOISE * variance)

    def observe(mean: Tensor, spread: Tensor, label: Tensor) -> tuple[Tensor, Tensor]:
        return (label - mean) / (spread + floor), 1 / (spread + floor)

    parts = (_filter(*own, variance, observe) for own in in_parts(x, y))
    mean, spread = map(torch.cat, zip(*parts, strict=True))
    each = -((spread + floor).log() + (y - mean) ** 2 / (spread + floor)) / 2
    return mean, torch.cat([torch.zeros_like(each[:, :1]), each[:, :-1].cumsum(dim=1)], dim=1)


def averaged(
    predictions: Float[Tensor, "hypothesis batch example"],
    log_evidence: Float[Tensor, "hypothesis batch example"],
) -> Labels:
    """The Bayes prediction among hypotheses that are equally likely beforehand."""
    return (log_evidence.softmax(dim=0) * predictions).sum(dim=0)


def sparse(x: Inputs, y: Labels, variance: float, noise: float, sparsity: int) -> Labels:
    """Ridge on every support, each weighed by its evidence."""
    supports = torch.tensor(list(combinations(range(x.shape[-1]), sparsity)))
    size, parts = max(1, _NUMBERS_AT_ONCE // (supports.numel() * x.shape[1])), []
    for inputs, labels in zip(x.split(size), y.split(size), strict=True):
        restricted = inputs[..., supports].movedim(2, 0).flatten(0, 1)
        fits = gaussian(restricted, labels.repeat(len(supports), 1), variance, noise)
        parts.append(averaged(*(fit.unflatten(0, (len(supports), -1)) for fit in fits)))
    return torch.cat(parts)


def bernoulli(x: Inputs, y: Labels, variance: float) -> Labels:
    """The probability of label 1 under the logistic model, by assumed-density filtering.

    Not exact: after each example the posterior is replaced by the Gaussian with its mean and
    covariance. Against importance sampling, on 32 prompts with up to 40 examples, the error's root
    mean square is 0.0015 (largest 0.008) at d = 5 with the default prior, and 0.028 (0.21) with the
    widest prior allowed, 25 / d.
    """
    nodes, weights = (own.to(x.device) for own in _quadrature())
    probabilities = []

    def observe(mean: Tensor, spread: Tensor, label: Tensor) -> tuple[Tensor, Tensor]:
        scale = spread.sqrt().clamp(min=1e-6)
        p = torch.addr(mean[:, None], scale, nodes).sigmoid()
        probabilities.append(p @ weights)
        likelihood = torch.where(label[:, None] > 0.5, p, 1 - p) * weights
        posterior = likelihood / likelihood.sum(dim=1, keepdim=True)
        shift = posterior @ nodes
        return shift / scale, (1 - posterior @ nodes**2 + shift**2) / scale**2

    parts = []
    for own in in_parts(x, y):
        _filter(*own, variance, observe)
        parts.append(torch.stack(probabilities, dim=1))
        probabilities.clear()
    return torch.cat(parts)


def halfspace(x: Inputs, y: Labels) -> Labels:
    """The mean of the label sign(w . x), by expectation propagation. The scale of w is immaterial.

    Not exact: each example's constraint is replaced by a Gaussian *site* in w . x. Filtering would
    fit each site once, which is too coarse for labels without noise, so every new example refits
    them all. Labels other than -1 and 1, which a mixture has, are ignored.

    Measured as for `bernoulli`, the error in the probability has a root mean square of 0.029
    (largest 0.57) at d = 2, and 0.024 (0.30) at d = 5. At d = 20 it is 0.010 (0.028) against
    elliptical slice sampling, which is within that sampling's own error.
    """
    size = max(1, _NUMBERS_AT_ONCE // (x.shape[-1] * max(x.shape[1:])))
    return torch.cat([*map(_propagated, x.split(size), y.split(size))])


def _propagated(x: Inputs, y: Labels) -> Labels:
    precisions, pulls, predictions = (torch.zeros_like(y) for _ in range(3))
    prior = torch.eye(x.shape[-1], dtype=x.dtype)
    for n in range(x.shape[1]):
        points, sign, precision, pull = (part[:, : n + 1] for part in (x, y, precisions, pulls))
        root = torch.linalg.cholesky(prior + (points.mT * precision[:, None]) @ points)
        white = torch.linalg.solve_triangular(root, points.mT, upper=False)
        mean = ((white @ pull[..., None]).mT @ white)[:, 0]
        spread = white.square().sum(dim=1).clamp(min=_LEAST_NOISE)
        predictions[:, n] = torch.erf(mean[:, n] / (2 * spread[:, n]).sqrt())
        # Take each site out, cut what is left at w . x = 0, and match the moments of the result.
        spread, mean = (part / (1 - precision * spread) for part in (spread, mean - pull * spread))
        margin = sign * mean / spread.sqrt()
        hazard = (2 / torch.pi) ** 0.5 / torch.special.erfcx(-margin / 2**0.5)
        kept = (1 - hazard * (hazard + margin)).clamp(min=1e-6)
        step = torch.where(torch.arange(n + 1) < n, _DAMPING, 1.0).to(x) * (sign.abs() == 1)
        precision.lerp_((1 / kept - 1) / spread, step)
        pull.lerp_(((mean + sign * hazard * spread.sqrt()) / kept - mean) / spread, step)
    return predictions


def in_parts(x: Inputs, y: Labels) -> Iterator[tuple[Inputs, Labels]]:
    """For work that holds a matrix of coordinates by coordinates for each prompt."""
    size = max(1, _COVARIANCES_AT_ONCE // x.shape[-1] ** 2)
    return zip(x.split(size), y.split(size), strict=True)


def _filter(
    x: Inputs,
    y: Labels,
    variance: float,
    observe: Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]],
) -> tuple[Labels, Labels]:
    """A Kalman filter: the mean and variance of w . x at each example, given the earlier ones.

    `observe` gives the slope of a label's log evidence in that mean, and minus its curvature.
    """
    # The batch axis goes last, so that each update runs over contiguous memory.
    inputs, labels = x.permute(1, 2, 0).contiguous(), y.T.contiguous()
    w = torch.zeros_like(inputs[0])
    covariance = variance * torch.eye(len(w), dtype=x.dtype)[..., None].repeat(1, 1, len(x))
    means, spreads = [], []
    for point, label in zip(inputs, labels, strict=True):
        direction = (covariance * point).sum(dim=1)
        means.append((w * point).sum(dim=0))
        spreads.append((direction * point).sum(dim=0).clamp(min=0))
        slope, curvature = observe(means[-1], spreads[-1], label)
        w.addcmul_(direction, slope)
        covariance.addcmul_(direction[:, None] * direction, -curvature)
    return torch.stack(means, dim=1), torch.stack(spreads, dim=1)


@cache
def _quadrature() -> tuple[Tensor, Tensor]:
    """Nodes and weights for a mean under the standard normal."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(_NODES)
    return torch.from_numpy(nodes), torch.from_numpy(weights / weights.sum())
