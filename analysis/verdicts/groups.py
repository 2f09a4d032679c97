"""Choosing the heads that are tested for a role. They are then tested on other prompts."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, groupby, zip_longest
from statistics import fmean

import torch
from torch import Tensor

from iclprobe.probes.roles import Role
from iclprobe.trained_models.network.sites import Head

from .appeals import appealed
from .edits import Edits, Heads, Imposed, Silenced, Whole, outputs_of, sites_of, throughs
from .evidence import Sample
from .rule import Thresholds
from .shortlist import Shortlist, joined, without

Carried = Callable[[Heads], float]


@dataclass(frozen=True)
class Group:
    role: Role
    with_pattern: Heads
    heads: Heads = ()
    opposing: Heads = ()
    """They have the pattern, and work against the answer."""
    dropped: Heads = ()
    """They have the pattern, and add nothing."""
    other_route: Heads = ()
    """They carry the answer too, and hide the group's part until they are ablated."""
    sharing: Heads = ()
    """Those dropped or opposing that divide the predicted keys with the group's own heads."""
    excused: Heads = ()
    """They attend much to other keys, from which nothing is read."""
    is_loose: bool = False
    """Whether some head, or even the best blend of them, follows the quantity only loosely."""
    needs_idle_heads: bool = False
    """Whether it has no heads because they show the pattern only with others that add nothing."""

    @property
    def given(self) -> Edits:
        return _ablating(self.other_route)

    @property
    def imposed(self) -> Edits:
        """With the other route ablated, or any pattern would do."""
        pattern = Imposed(self.role, joined(self.heads, self.sharing))
        return self.given if self.role.picks else (*self.given, pattern)

    @property
    def ablations(self) -> tuple[Edits, Edits]:
        """The group is spare if the model survives either: one alone may feed it nonsense.

        They take the opposing heads too, since a pair that cancels is as spare as an idle head.
        """
        return self._ablations_at(self.role.test.positions)

    @property
    def wide_ablations(self) -> tuple[Edits, Edits]:
        """On all of the role's rows, since those that are not patched may feed a second route."""
        return self._ablations_at(self.role.test.positions, self.role.queries)

    def _ablations_at(self, *token_sets: str) -> tuple[Edits, Edits]:
        own = sites_of(self.role.test, joined(self.heads, self.opposing))
        sites = tuple(site.at(tokens) for tokens in dict.fromkeys(token_sets) for site in own)
        return (Whole(sites),), (Silenced(sites),)


def choose(shortlists: Sequence[Shortlist], sample: Sample, full: bool) -> list[Group]:
    """A group from each, by patches on `sample`. Unless `full`, heads are only tried alone,
    and have no appeal.

    A path's group is always pruned, as a head that does not lead there has no part in it.
    """
    choices = [_Choice(own, sample, full) for own in shortlists]
    # In step, so that they share the unpatched runs.
    for runs in zip_longest(*(choice.steps() for choice in choices), fillvalue=()):
        sample.prepare(chain(*runs))
    return [choice.group for choice in choices]


class _Choice:
    def __init__(self, shortlist: Shortlist, sample: Sample, full: bool) -> None:
        self.shortlist, self.sample = shortlist, sample
        self.appeals, self.full = full, full or bool(shortlist.role.test.into)
        self.role, self.thresholds = shortlist.role, shortlist.thresholds

    def steps(self) -> Iterator[Iterable[Edits]]:
        """Makes and narrows `group`. Before each step, it yields the runs that the step needs."""
        if self.appeals:
            self.shortlist = yield from appealed(self.shortlist, self.sample)
        listed, offered = self.shortlist, self.shortlist.offered
        self.group = Group(self.role, listed.with_pattern, offered, excused=listed.excused)
        if not offered:
            return
        if self.full:
            yield [*self.group.ablations, *self._runs(offered)]
            yield from self._find_other_route()
        yield self._runs(offered)
        opposing = opposed(offered, self._carried, self.thresholds, self.full)
        if self.full and opposing and self._is_dormant():
            opposing = ()
        heads = without(offered, *opposing)
        if self.full:
            yield self._runs(heads)
            heads = tuple(h for h in heads if not self._is_one_sided(h, heads)) or heads[:1]
            yield self._runs(heads)
            partly = () if self.role.follows else self._partial(heads)
            heads = pruned(heads, self._carried, self.thresholds, partly)
            yield self._ablations((*heads, *opposing))
            heads = without(self._with_stand_ins((*heads, *opposing), offered), *opposing)
        others = without(offered, *heads)
        self.group = replace(
            self.group,
            heads=heads,
            opposing=opposing,
            dropped=without(others, *opposing),
            sharing=self.shortlist.completing(heads, self._partial(others)),
        )
        if self.role.follows:
            self.group = self._followers(self.group)
        elif self.shortlist.is_outdone(heads, in_every_row=True):
            whole = joined(heads, self.group.sharing)
            needs_idle = not self.shortlist.is_outdone(whole, in_every_row=True)
            self.group = Group(self.role, self.group.with_pattern, needs_idle_heads=needs_idle)

    def _followers(self, group: Group) -> Group:
        """Less the heads that fit loosely, if the rest carry the answer.

        Otherwise they stay: they give no support, but nor may they be said to carry nothing.
        """
        layers = groupby(self.shortlist.faint, key=lambda head: head[0])
        close = [head for _, own in layers for head in self._close_fitting(tuple(own))]
        if loose := without(group.heads, *close):
            heads = without(group.heads, *loose)
            if not (heads and self._carried(heads) > self.thresholds.supported):
                return replace(group, is_loose=True)
            group = replace(group, heads=heads, dropped=joined(group.dropped, loose))
        # A late step of a descent adds little, though its keys may be read by no other.
        whole = joined(group.heads, group.sharing)
        return replace(group, is_loose=self.shortlist.is_outdone(whole))

    def _close_fitting(self, layer: Heads) -> Heads:
        """Those of one layer's heads that fit, once what the others cancel of a misfit is forgiven.

        A misfit is seen in how the answer moves under the fitted pattern, so heads blend as the
        model blends them. Later layers do not count: any step of a descent corrects those before.
        """
        lifts, least = self.shortlist.lifts, self.thresholds.fit
        if not (loose := [head for head in layer if lifts[head] < least]):
            return layer
        runs = [(Imposed(self.role, heads),) for heads in (layer, *((head,) for head in loose))]
        self.sample.prepare(runs)
        together, *alone = map(self.sample.moved, runs)
        misfit_without = {}
        for head, misfit in zip(loose, alone, strict=True):
            uncancelled = (1 - lifts[head]) * (misfit @ together).abs() / (misfit @ misfit)
            if not lifts[head] / (lifts[head] + uncancelled) >= least:
                misfit_without[head] = float((together - misfit).norm())
        if not misfit_without:
            return layer
        # One at a time, since a misfit that nothing cancels is laid partly on the other heads.
        worst = min(misfit_without, key=misfit_without.__getitem__)
        return self._close_fitting(without(layer, worst))

    def _partial(self, heads: Heads) -> Heads:
        """Those that have only a part of the pattern."""
        return tuple(head for head in heads if self.shortlist.is_outdone((head,)))

    def _runs(self, heads: Heads) -> Iterator[Edits]:
        parts: list[Heads] = [(head,) for head in heads if len(heads) > 1]
        parts += [heads, *(without(heads, head) for head in heads)] if self.full else []
        for part in filter(None, parts):
            yield from ((*self.group.given, patch) for patch in throughs(self.role, part))

    def _carried(self, heads: Heads) -> float:
        """The transfer under the counterfactual on which it is the least in size."""
        patches = throughs(self.role, heads)
        return min((self.sample.transfer(patch, self.group.given) for patch in patches), key=abs)

    def _is_dormant(self) -> bool:
        """Whether the heads cancel exactly, so that to patch some would wake an unused path."""
        patch = throughs(self.role, self.group.heads)[0]
        pairs, moved = self.sample.pairs[patch.counterfactual], self.sample.moved((patch,))
        is_still = moved.norm() < self.thresholds.adds * pairs.change.norm()
        return bool(is_still) and not self.group.given and self._is_spare(*self.group.ablations)

    def _is_one_sided(self, head: Head, heads: Heads) -> bool:
        """Whether one counterfactual hardly moves the head's part, which is then not the answer."""

        def moved(part: Heads) -> Tensor:
            patches = throughs(self.role, part)
            return torch.stack([self.sample.moved((p,), self.group.given) for p in patches])

        on_top = moved(heads) - (moved(rest) if (rest := without(heads, head)) else 0)
        sizes = moved((head,)).norm(dim=1) + on_top.norm(dim=1)
        return bool(sizes.min() < self.thresholds.minor * sizes.max())

    def _is_spare(self, *ablations: Edits) -> bool:
        return self.sample.kept_at_best(ablations).value >= self.thresholds.kept

    def _ablations(self, heads: Heads) -> tuple[Edits, Edits]:
        return replace(self.group, heads=heads).ablations

    def _with_stand_ins(self, kept: Heads, offered: Heads) -> Heads:
        """A head that adds nothing is not idle if it takes over once the others are ablated."""

        def are_needed(heads: Heads) -> bool:
            return not self._is_spare(*self._ablations(heads))

        if are_needed(kept) or not are_needed(offered):
            return joined(kept, ())
        heads = offered
        for head in without(offered, *kept):
            heads = rest if are_needed(rest := without(heads, head)) else heads
        return heads

    def _find_other_route(self) -> Iterator[Iterable[Edits]]:
        """Heads without which the model still works, and does so through the offered ones.

        The candidates add to the group's own patch. A head before or after the group, on its own
        route, adds nothing.
        """
        sample, thresholds, plain = self.sample, self.thresholds, self.group
        if not self._is_spare(*plain.ablations) or self._carried(plain.heads) >= thresholds.gate:
            return
        own = throughs(self.role, plain.heads)[0]
        others = without(sample.model.shape.heads, *plain.heads)
        patches = {head: Whole(outputs_of([head]), own.counterfactual) for head in others}
        yield [(own, patch) for patch in patches.values()]
        effect = sample.pairs[own.counterfactual].effect
        adds = {h: float(effect(sample.moved((p,), (own,))[:, None])) for h, p in patches.items()}
        tried = sorted((h for h in others if adds[h] >= thresholds.adds), key=lambda h: -adds[h])
        yield [_ablating((head,)) for head in tried]
        route: Heads = ()
        for head in (head for head in tried if self._is_spare(_ablating((head,)))):
            yield [_ablating(wider := joined(route, (head,)))]
            route = wider if self._is_spare(_ablating(wider)) else route
        self.group = replace(plain, other_route=route)
        yield [(*self.group.given, patch) for patch in throughs(self.role, plain.heads)]
        if not self._carried(plain.heads) > thresholds.supported:
            self.group = plain


def opposed(heads: Heads, carried: Carried, thresholds: Thresholds, full: bool = True) -> Heads:
    """The heads that work against the answer, on average alone and on top of the rest.

    Each is measured against the strongest head, since a saturated output makes them all look small.
    They are set apart only if they matter together, and the rest then carry no less: where heads
    work only together, each alone can push the answer either way.
    """
    if len(heads) < 2:
        return ()
    each = {h: fmean(_adds((h,), heads, carried)) if full else carried((h,)) for h in heads}
    least = thresholds.adds * min(1, max(map(abs, each.values())))
    found = tuple(head for head in heads if each[head] < -least)
    if not 0 < len(found) < len(heads):
        return ()
    alone, on_top = _adds(found, heads, carried)
    return found if on_top <= 0 and fmean((alone, on_top)) <= -thresholds.adds else ()


def pruned(heads: Heads, carried: Carried, thresholds: Thresholds, partly: Heads = ()) -> Heads:
    """Where the group carries something, drop each head that adds little both alone and on top.

    One that only `partly` has the pattern is there to complete it, and must add on top. The weakest
    go first, and only while the group keeps what it carries: heads that each add little can add
    much together. Where many share a role, little is little beside the strongest.
    """
    if len(heads) < 2 or not carried(heads) >= thresholds.minor:
        return heads
    adds = {}
    for head in heads:
        alone, on_top = _adds((head,), heads, carried)
        adds[head] = on_top if head in partly or abs(alone) < thresholds.adds else abs(alone)
    # Heads that work only together add 0 each, and count for an even share.
    strongest = max(carried(heads) / len(heads), *adds.values())
    kept, little = heads, min(thresholds.adds, thresholds.minor * strongest)
    for head in sorted(heads, key=adds.__getitem__):
        if (adds[head] < little or head in partly) and (rest := without(kept, head)):
            # One that completes the pattern may have added only to others that have since gone.
            is_idle = adds[head] < little or carried(kept) - carried(rest) < little
            if is_idle and carried(heads) - carried(rest) < thresholds.adds:
                kept = rest
    return kept


def _adds(part: Heads, heads: Heads, carried: Carried) -> tuple[float, float]:
    return carried(part), carried(heads) - carried(without(heads, *part))


def _ablating(heads: Heads) -> Edits:
    return (Whole(outputs_of(heads)),) if heads else ()
