"""A head may depart from a role's pattern in a way that makes no difference to what it carries.

A rival then describes its attention better, and its work worse. Edits of the head show that.
"""

from collections.abc import Generator, Iterable
from dataclasses import replace

from .evidence import Cut, Edits, Sample, Through, throughs
from .rule import Thresholds
from .shortlist import Shortlist


def appealed(shortlist: Shortlist, sample: Sample) -> Generator[Iterable[Edits], None, Shortlist]:
    """The shortlist, with such heads excused. It yields the runs that it needs first."""
    role, least = shortlist.role, shortlist.thresholds
    if role.follows:
        return shortlist
    straying = [Cut(role, h, is_on_keys=True) for h in shortlist.faint if shortlist.strays(h)]
    uneven = [throughs(role, (h,))[0] for h in shortlist.with_pattern if shortlist.is_uneven(h)]
    yield [*zip(straying), *zip(uneven)]
    unread = tuple(cut.head for cut in straying if _needs_no_others(cut, sample, least))
    read = tuple(patch.heads[0] for patch in uneven if _needs_faint_keys(patch, sample, least))
    return Shortlist(shortlist.sample, role, least, unread, read)


def _needs_no_others(cut: Cut, sample: Sample, least: Thresholds) -> bool:
    """Whether the answer suffers without the role's keys, and hardly at all without the others."""
    harm = sample.moved((cut,)).norm()
    if harm < least.minor * sample.pairs[cut.role.test.counterfactual].change.norm():
        return False
    return bool(sample.moved((replace(cut, is_on_keys=False),)).norm() < least.minor * harm)


def _needs_faint_keys(patch: Through, sample: Sample, least: Thresholds) -> bool:
    """Whether the keys with most of the head's attention give under half of its transfer."""
    if (transfer := sample.transfer(patch)) < least.minor:
        return False
    return sample.transfer(replace(patch, only="strongest")) < least.supported * transfer
