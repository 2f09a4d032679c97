"""Which families had a say in the verdict rule. Its error rate is quoted on those that had none.

Families come in rounds. Each round is written against the rule as it stands, with its truths fixed
before it is judged. If the rule is changed to suit a held-out family, move that family to
`SETTLING`, and say in docs/calibration.md what the rate was with it.
"""

from collections.abc import Mapping

from ..cases import Family
from . import (
    fifth,
    first_others,
    first_retrieval,
    fourth,
    planted_models,
    second_others,
    second_retrieval,
    settling,
    third,
)

EARLIER_ROUNDS = (
    first_retrieval.FAMILIES
    | first_others.FAMILIES
    | second_retrieval.FAMILIES
    | second_others.FAMILIES
    | third.FAMILIES
    | fourth.FAMILIES
)

SETTLING: Mapping[str, Family] = settling.FAMILIES | EARLIER_ROUNDS
HELD_OUT: Mapping[str, Family] = fifth.FAMILIES | planted_models.FAMILIES
