"""Which heads attend as a role says, and no simple rival says better."""

from collections.abc import Sequence

from iclprobe.probes.roles import Role
from iclprobe.probes.weighed import Weighed
from iclprobe.trained_models.network.sites import Head

from .edits import Heads
from .evidence import Sample
from .rule import Thresholds

_ROUNDING = 1e-6
_TIE = 0.05
"""A head that overlaps two roles this much alike fits both."""


class Shortlist:
    """The heads whose attention fits a role, before any is patched.

    To the heads that an appeal has `excused`, every other key is a sink.
    """

    def __init__(
        self, sample: Sample, role: Role, thresholds: Thresholds, excused: Heads = ()
    ) -> None:
        self.sample, self.role, self.thresholds, self.excused = sample, role, thresholds, excused
        if not role.follows:
            self.weighed = sample.weighed[role].with_sinks(excused)
        self.lifts = dict(zip(sample.model.shape.heads, sample.lifts[role].value, strict=True))
        self.with_pattern = joined(self._lifted(thresholds.lift), excused)
        # Narrow heads each hold a few terms of a product, and only their sum has its lift.
        self.faint = self._lifted(min(thresholds.adds, thresholds.lift))
        if role.follows and self.is_outdone(self.with_pattern) and not self.is_outdone(self.faint):
            self.with_pattern = self.faint
        self.offered = self.with_pattern if role.follows else self._described(self.with_pattern)

    def _lifted(self, least: float) -> Heads:
        return tuple(head for head, lift in self.lifts.items() if lift >= least)

    def is_outdone(self, heads: Heads, in_every_row: bool = False) -> bool:
        """Whether a simple rival describes the heads' summed attention better than the role.

        A head may rest on most prompts, but a whole group must show the pattern `in_every_row`.
        """
        if self.role.follows:  # Its rivals cannot be listed, so it must leave them little room.
            return not heads or self.sample.fit_of(self.role, heads).together < self.thresholds.fit
        return self._has_rival(
            self.weighed.row_by_row(heads) if in_every_row else self.weighed, heads
        )

    def strays(self, head: Head) -> bool:
        """Whether it has the pattern in every prompt, beside much attention to other keys."""
        own = self.weighed.of(heads := (head,))
        if (least := own.mass(heads) + self.thresholds.rival) >= 1:
            return False
        own = own.with_sinks(heads).row_by_row(heads)
        return own.mass(heads) > least and not self._has_rival(own, heads)

    def completing(self, heads: Heads, others: Heads) -> Heads:
        """The `others`, less each without which all come as near to the predicted shares."""
        if self.role.follows:
            return others
        own, kept = self.weighed, others
        for head in others:
            rest = without(kept, head)
            if not own.overlap((*heads, *kept)) > own.overlap((*heads, *rest)) + _ROUNDING:
                kept = rest
        if kept != others:
            return self.completing(heads, kept)
        return kept if own.overlap((*heads, *kept)) > own.overlap(heads) + _ROUNDING else ()

    def _described(self, heads: Heads) -> Heads:
        """Less each head that a rival describes better, unless it completes the others' pattern."""
        own, kept = self.weighed, heads
        for head in sorted(heads, key=lambda head: own.overlap([head])):
            rest = without(kept, head)
            completes = rest and self._fit(own, kept) > self._fit(own, rest) + _ROUNDING
            if self._is_claimed(head) or (self.is_outdone((head,)) and not completes):
                kept = rest
        # A head may have completed only others that have since been left out.
        return kept if kept == heads else self._described(kept)

    def _has_rival(self, own: Weighed, heads: Heads) -> bool:
        return own.rival(heads) > self._fit(own, heads) + self.thresholds.rival

    def _fit(self, own: Weighed, heads: Heads) -> float:
        return own.mass(heads) if self.role.is_loose else own.overlap(heads)

    def _is_claimed(self, head: Head) -> bool:
        """Roles that pick their keys are too loose to keep out each other's heads."""
        weighed, index = self.sample.weighed, self.sample.model.shape.heads.index(head)
        return self.role.picks and any(
            role.picks
            and (role.queries, role.test.positions) == (self.role.queries, self.role.test.positions)
            and (head in self.excused or other.lift.value[index] >= self.thresholds.lift)
            and other.overlap([head]) > weighed[self.role].overlap([head]) + _TIE
            for role, other in weighed.items()
        )


def without(heads: Sequence[Head], *left_out: Head) -> Heads:
    return tuple(head for head in heads if head not in left_out)


def joined(heads: Heads, others: Heads) -> Heads:
    return tuple(sorted({*heads, *others}))
