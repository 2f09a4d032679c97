"""Which families had a say in the verdict rule. Its error rate is quoted on those that had none.

If the rule is changed to suit a held-out family, move that family to `SETTLING`, and say in
docs/calibration.md what the rate was with it. Its round may follow once a new one is written.
"""

from collections.abc import Mapping

from ..cases import Family
from . import (
    first_others,
    first_retrieval,
    fourth,
    planted_models,
    second_others,
    second_retrieval,
    settling,
    third,
)

FIRST_ROUND = first_retrieval.FAMILIES | first_others.FAMILIES
SECOND_ROUND = second_retrieval.FAMILIES | second_others.FAMILIES
LATER_ROUNDS = third.FAMILIES | fourth.FAMILIES
_MENDED = {name: LATER_ROUNDS[name] for name in ("quorum", "mini-batches")}

SETTLING: Mapping[str, Family] = settling.FAMILIES | FIRST_ROUND | SECOND_ROUND | _MENDED
HELD_OUT: Mapping[str, Family] = {
    name: family
    for name, family in (LATER_ROUNDS | planted_models.FAMILIES).items()
    if name not in SETTLING
}
