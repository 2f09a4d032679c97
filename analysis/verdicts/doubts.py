"""Why a group's numbers may not mean what they seem to. Its verdict is then `inconclusive`."""

import pandas as pd

from iclprobe.probes.roles import Role
from iclprobe.trained_models.base.intervals import Estimate

from .edits import Heads, Imposed, Through, throughs
from .evidence import Sample
from .groups import Group
from .rule import PLAYED, Thresholds

_SINGLE_KEYS = 16
"""How many are tried from each end of a row."""
_FEWEST = 10
"""With under so many pairs or prompts, an interval can miss in over half of the samples."""


def doubt(
    verdict: str,
    transfer: Estimate[float],
    group: Group,
    sample: Sample,
    gates: pd.DataFrame,
    thresholds: Thresholds,
) -> str:
    """The first reason, if there is one, why the verdict cannot stand."""
    test, is_little = group.role.test, verdict in ("pattern-only", "minor")
    # Past a failed gate, a small share of the ideal change may be most of the model's own.
    is_most = is_little and transfer.low > gates["effect"].abs().min() / 2
    rests_on_gate = verdict in PLAYED or is_most or sample.model.reference == "model"
    if rests_on_gate and not gates["passed"].all():
        return "gate"
    first = min(layer for layer, _ in group.heads)
    if test.into and all((site.layer or 0) <= first for site in sample.readers(test)):
        return "no-readers"
    tested = (sample.pairs[name] for name in test.counterfactuals)
    counted = sample.most_keys(group.role), *(pairs.gap * pairs.telling for pairs in tested)
    if min(int(own.count_nonzero()) for own in counted) < min(_FEWEST, len(sample.batch) // 3):
        return "few-prompts"
    if verdict in PLAYED:
        return _obstacle(group, sample, thresholds, is_spare=verdict == "redundant")
    return "" if verdict == "refuted" else _flaw_in_test(group.role, group.heads, sample)


def _flaw_in_test(role: Role, heads: Heads, sample: Sample) -> str:
    """The reason, if there is one, why even a true role would transfer little."""
    for name in role.test.counterfactuals:
        if role.depends_on == "content" and sample.looks_elsewhere(role, heads, name):
            return "stale-keys"
        if role.test.component == "pattern" and sample.pattern_stays(role, name):
            return "same-pattern"
        base, other = sample.batch, sample.pairs[name].other
        missed = other.mask(role.test.positions) & ~base.mask(role.test.positions)
        if (missed if base.padding is None else missed & ~base.padding).any():
            return "moved-tokens"
    return ""


def _obstacle(group: Group, sample: Sample, thresholds: Thresholds, is_spare: bool) -> str:
    """The reason, if there is one, why even a full transfer does not show the role."""
    role, heads, given = group.role, group.heads, group.given
    if all(sample.pairs[name].only_erases for name in role.test.counterfactuals):
        return "only-erases"
    # The tests see only the visible keys, and so would pass a role that is mostly about others.
    scored = sample.most_keys(role).nonzero()[: sample.model.chunk_size, 0]
    predicted = role.as_patched.predicted(sample.batch[scored])
    if sample.model.shape.causal and predicted.tril().sum() < thresholds.kept * predicted.sum():
        return "later-keys"
    if group.is_loose:
        return "loose-fit"
    # A head can have the pattern, and yet only the level of its weights, or one key, be read.
    if role.follows and (given or not is_spare):
        flat = sample.kept((*given, Imposed(role, heads, is_flat=True)))
        return "flat-suffices" * (flat.value >= thresholds.kept)
    if role.keeps:
        most = min(_SINGLE_KEYS, int(sample.most_keys(role).max()) + role.ignores_self)
        patches = [Through(role, heads, role.test.counterfactual, k) for k in range(-most, most)]
        sample.prepare((*given, patch) for patch in patches)
        whole = sample.transfer(throughs(role, heads)[0], given)
        alone = max(sample.transfer(patch, given) for patch in patches)
        return "one-key" * (alone >= thresholds.kept * whole)
    return ""
