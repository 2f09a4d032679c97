"""Two simpler rules, to show what the verdicts' tests are worth. Each names a role's heads."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from jaxtyping import Bool
from torch import Tensor

from iclprobe.probes.nulls import as_scored, as_shares
from iclprobe.probes.roles import Role
from iclprobe.trained_models.network.hooks import attention_patterns

from ...verdicts.causal import lacks_keys
from ...verdicts.edits import Heads, Whole, sites_of
from ...verdicts.evidence import Sample
from ...verdicts.rule import THRESHOLDS


def by_attention(sample: Sample, role: Role) -> Heads:
    """Every head with enough lift: what a heatmap shows."""
    return _where(sample, _has_lift(sample, role))


def by_whole_heads(
    choosing: Sample, testing: Sample, roles: Sequence[Role], alone: bool, alpha: float
) -> dict[Role, Heads]:
    """The rule of version 0.1, less its gate: a pattern, and an effect of patching whole heads.

    Its only rivals are attention to the query itself and, unless `alone`, the other roles.
    """
    shares = as_shares(choosing.model, attention_patterns(choosing.model, choosing.batch))
    groups = {}
    for role in roles:
        rivals = [r for r in roles if not (alone or r.follows or r.name == role.name)]
        is_beaten = not role.follows and _is_beaten(choosing, shares.flatten(1, 2), role, rivals)
        groups[role] = _where(choosing, _has_lift(choosing, role) & ~torch.as_tensor(is_beaten))
    choosing.prepare(
        (_patch(role, part),) for role, heads in groups.items() for part in _parts(heads)
    )
    groups = {r: _pruned(h, partial(_effect, choosing, r)) for r, h in groups.items()}
    patches = {role: _patch(role, heads) for role, heads in groups.items() if heads}
    testing.prepare((patch,) for patch in patches.values())
    return dict.fromkeys(roles, ()) | {
        role: groups[role]
        for role, patch in patches.items()
        if testing.effect(patch, alpha)["low"] > THRESHOLDS.supported
        and not lacks_keys(role, testing)
    }


def _is_beaten(
    sample: Sample, shares: Tensor, role: Role, rivals: Sequence[Role]
) -> Bool[Tensor, " head"]:
    rows, bar = role.keys(sample.batch).any(dim=-1), sample.scores[role].mean("overlap") + 1e-6
    seen = shares.transpose(0, 1)
    beaten = seen.diagonal(dim1=-2, dim2=-1)[:, rows].mean(dim=1) > bar
    beaten &= role.depends_on == "position" and not role.ignores_self
    for rival in rivals:
        if (predicted := rival.predicted(sample.batch)[rows]).any(dim=-1).all():
            overlap = torch.minimum(as_scored(rival, seen)[:, rows], predicted).sum(dim=-1)
            beaten |= (overlap.mean(dim=1) > bar) & _has_lift(sample, rival)
    return beaten


def _has_lift(sample: Sample, role: Role) -> Bool[Tensor, " head"]:
    return sample.scores[role].mean("lift") >= THRESHOLDS.lift


def _where(sample: Sample, chosen: Bool[Tensor, " head"]) -> Heads:
    return tuple(head for head, own in zip(sample.model.shape.heads, chosen, strict=True) if own)


def _pruned(heads: Heads, effect: Callable[[Heads], float]) -> Heads:
    """Less those that move the effect little either way, both alone and on top of the rest."""
    if len(heads) < 2 or not (whole := effect(heads)) >= THRESHOLDS.minor:
        return heads
    others = _parts(heads)[-len(heads) :]
    sizes = {
        head: max(abs(effect((head,))), abs(whole - effect(rest)))
        for head, rest in zip(heads, others, strict=True)
    }
    for head in sorted((h for h in heads if sizes[h] < THRESHOLDS.adds), key=sizes.__getitem__):
        rest = tuple(other for other in heads if other != head)
        heads = rest if rest and abs(whole - effect(rest)) < THRESHOLDS.adds else heads
    return heads


def _parts(heads: Heads) -> list[Heads]:
    """Those that pruning tries first."""
    others = [tuple(other for other in heads if other != head) for head in heads]
    return [heads, *zip(heads), *others] if len(heads) > 1 else []


def _patch(role: Role, heads: Heads) -> Whole:
    return Whole(sites_of(role.test, heads), role.test.counterfactual)


def _effect(sample: Sample, role: Role, heads: Heads) -> float:
    return float(sample.effect(_patch(role, heads), THRESHOLDS.alpha)["effect"])
