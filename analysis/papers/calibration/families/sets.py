"""Which families had a say in the verdict rule. Its error rate is quoted on those that had none.

A held-out family is written against the rule as it stands, with its truths fixed before it is
judged. If the rule is changed to suit a held-out family, move that family to `SETTLING`, and say in
docs/findings/calibration.md what the rate was with it.
"""

from collections.abc import Mapping

from ..cases import Family
from . import (
    held_out_adversarial,
    held_out_blind,
    held_out_graded,
    held_out_misleading,
    held_out_plausible,
    induction_copy,
    induction_previous_token,
    one_sparse_aggregation,
    one_sparse_broadcast,
    one_sparse_consistent_set,
    one_sparse_match,
    planted_models,
    regression_dual,
    regression_primal,
    s_sparse,
    settling,
)

_WRITTEN_APART = {
    **held_out_blind.FAMILIES,
    **held_out_adversarial.FAMILIES,
    **held_out_plausible.FAMILIES,
    **held_out_graded.FAMILIES,
    **held_out_misleading.FAMILIES,
}
_LED_TO_A_CHANGE = (
    *("bookmark", "dormant-pair", "tide", "chaperone", "loud-keys", "runner-up", "recency"),
    *("looped", "datum", "aliased", "two-uses", "unit-query", "need-to-know"),
)

SETTLING: Mapping[str, Family] = {
    **settling.FAMILIES,
    **one_sparse_match.FAMILIES,
    **one_sparse_aggregation.FAMILIES,
    **one_sparse_broadcast.FAMILIES,
    **one_sparse_consistent_set.FAMILIES,
    **s_sparse.FAMILIES,
    **induction_previous_token.FAMILIES,
    **induction_copy.FAMILIES,
    **regression_primal.FAMILIES,
    **regression_dual.FAMILIES,
    **{name: _WRITTEN_APART[name] for name in _LED_TO_A_CHANGE},
}
HELD_OUT: Mapping[str, Family] = {
    **planted_models.FAMILIES,
    **{name: own for name, own in _WRITTEN_APART.items() if name not in SETTLING},
}
