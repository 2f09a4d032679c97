"""The families that had no say in the verdict rule, on which its error rate is quoted.

`FIRST` is opened once the rule is frozen. `SECOND` is the reserve, in case the rule must change
after that. Each half has files of its own, so that one can be read without seeing the other.
"""

from collections.abc import Mapping

from ..cases import Family
from . import first_others, first_retrieval, second_others, second_retrieval

FIRST: Mapping[str, Family] = first_retrieval.FAMILIES | first_others.FAMILIES
SECOND: Mapping[str, Family] = second_retrieval.FAMILIES | second_others.FAMILIES
