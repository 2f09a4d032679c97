"""A head may attend much to keys outside a role's, from which nothing is read.

A rival then describes its attention better, and its work worse. Cutting its attention shows that.
"""

from collections.abc import Generator, Iterable
from dataclasses import replace

from .edits import Cut, Edits
from .evidence import Sample
from .rule import Thresholds
from .shortlist import Shortlist


def appealed(shortlist: Shortlist, sample: Sample) -> Generator[Iterable[Edits], None, Shortlist]:
    """The shortlist, with such heads excused. It yields the runs that it needs first."""
    role, least = shortlist.role, shortlist.thresholds
    if role.follows:
        return shortlist
    cuts = [Cut(role, head, is_on_keys=True) for head in shortlist.faint if shortlist.strays(head)]
    yield [(cut,) for cut in cuts]
    excused = tuple(cut.head for cut in cuts if _needs_no_others(cut, sample, least))
    return Shortlist(shortlist.sample, role, least, excused) if excused else shortlist


def _needs_no_others(cut: Cut, sample: Sample, least: Thresholds) -> bool:
    """Whether the answer suffers without the role's keys, and hardly at all without the others."""
    harm = sample.moved((cut,)).norm()
    change = sample.pairs[cut.role.test.counterfactual].change.norm()
    if harm < least.minor * change:
        return False
    without_others = sample.moved((replace(cut, is_on_keys=False),)).norm()
    return bool(without_others < least.minor * harm.minimum(change))
