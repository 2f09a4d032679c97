"""A head may depart from a role's pattern in a way that makes no difference to what it carries.

A rival then describes its attention better, and its work worse. Patches tell the two apart.
"""

from collections.abc import Generator, Iterable
from dataclasses import replace

from .evidence import Edits, Imposed, Sample, Through, Whole, path_of, sites_of, throughs
from .rule import Thresholds
from .shortlist import Shortlist


def appealed(shortlist: Shortlist, sample: Sample) -> Generator[Iterable[Edits], None, Shortlist]:
    """The shortlist, with such heads excused. It yields the runs that it needs first."""
    role, least = shortlist.role, shortlist.thresholds
    if role.follows:
        return shortlist
    straying = {h: throughs(role, (h,)) for h in shortlist.faint if shortlist.strays(h)}
    uneven = {h: throughs(role, (h,)) for h in shortlist.with_pattern if shortlist.is_uneven(h)}
    yield [(patches[0],) for patches in (*straying.values(), *uneven.values())]
    unread = [h for h, own in straying.items() if all(_is_all(p, sample, least) for p in own)]
    read = [h for h, own in uneven.items() if _needs_faint_keys(own[0], sample, least)]
    return Shortlist(shortlist.sample, role, least, tuple(unread), tuple(read))


def _is_all(patch: Through, sample: Sample, least: Thresholds) -> bool:
    """Whether the role's keys matter, and the head's others neither add to them nor stand in."""
    test, moved = patch.role.test, sample.moved((patch,))
    whole = Whole(sites_of(test, patch.heads), patch.counterfactual, path_of(test))
    little = least.minor * sample.pairs[patch.counterfactual].change.norm()
    return bool(
        moved.norm() >= little
        and (sample.moved((whole,)) - moved).norm() < least.minor * moved.norm()
        and sample.moved((Imposed(patch.role, patch.heads, is_absent=True),)).norm() >= little
    )


def _needs_faint_keys(patch: Through, sample: Sample, least: Thresholds) -> bool:
    """Whether the keys with most of the head's attention give under half of its transfer."""
    if (transfer := sample.transfer(patch)) < least.minor:
        return False
    return sample.transfer(replace(patch, only="strongest")) < least.supported * transfer
