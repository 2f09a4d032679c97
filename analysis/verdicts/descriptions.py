"""One head's description: a formula for its attention, checked in its place on fresh prompts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile
from math import nan

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from iclprobe.circuits.engine.interventions import Impose
from iclprobe.circuits.engine.run import Intervention
from iclprobe.probes.formula import Formula, fit_formula, overlap
from iclprobe.probes.roles import Quantities
from iclprobe.probes.vocabulary import Rows, Term, rare_terms, vocabulary
from iclprobe.trained_models.base.intervals import RELIABLE_PROMPTS, Estimate, ratio_interval
from iclprobe.trained_models.base.seeds import stream
from iclprobe.trained_models.network.hooks import read_hooked
from iclprobe.trained_models.network.model import Model
from iclprobe.trained_models.network.sites import Head, Site
from iclprobe.trained_models.tasks import Batch

from .edits import Edit, Whole
from .evidence import Sample
from .rule import THRESHOLDS

_ENTRIES, _LEAST_ROWS = 2**13, 64
"""A fit sees about this many weights, and at least this many rows of them."""
_ROUNDING = 1e-5
"""A change under this share of the prediction is none."""
_RARE_GAIN, _LEAST_RARE_GAIN = 0.05, 0.02
"""The overlap that rare terms must add. Less will do if it is half of what is missing."""

_View = tuple[Rows, Tensor]
"""Some of a head's rows, and its attention in them."""


@dataclass(frozen=True)
class Subject:
    """A head at one token set, and the counterfactual under which its effect is measured."""

    head: Head
    queries: str
    counterfactual: str

    def at(self, component: str) -> tuple[Site]:
        return (Site(component, *self.head, self.queries),)

    @property
    def patched(self) -> Whole:
        return Whole(self.at("z"), self.counterfactual)

    @property
    def ablated(self) -> Whole:
        return Whole(self.at("z"))

    def patched_with(self, others: Sequence["Subject"]) -> Whole:
        """All of `others` that are at its tokens, at once."""
        alike = (own for own in others if own.queries == self.queries)
        return Whole(tuple(site for own in alike for site in own.at("z")), self.counterfactual)


@dataclass(frozen=True)
class Check:
    """What the model does with something in the head's place."""

    kept: Estimate[float]
    restored: float
    """1, less the squared change in the prediction over that under the head's mean ablation."""

    @property
    def passes(self) -> bool:
        """`kept` alone would pass any story about a head whose loss the model hardly feels."""
        return self.kept.low >= THRESHOLDS.kept and not self.restored < THRESHOLDS.kept


@dataclass(frozen=True)
class Description:
    subject: Subject
    formula: Formula
    rows: Rows
    pattern: Float[Tensor, "row key"]
    """The head's own attention in those `rows`, which the fit did not see."""
    check: Check
    needed: Formula
    """Fitted again without as many of its first terms as can go, with the check still passing."""
    control: Check
    """With one more left out. If it has no more, or fits poorly, with the head's mean output."""
    effect: Estimate[float]
    lost: Estimate[float]
    by_value: dict[str, tuple[Estimate[float], Estimate[float]]]
    """The effect and the share lost, in the prompts with each hidden value."""
    serves: tuple[str, ...]
    """The hidden values at which the effect is clearly larger than at the rest."""
    neighbours: Sequence[Head]
    """The heads that are described at the same tokens, if there are any beside this one."""
    together: Estimate[float]
    """Their effect, patched at once."""

    @property
    def spare(self) -> int:
        return len(self.formula.parts) - len(self.needed.parts)

    @property
    def keys(self) -> str:
        """The smallest region that gets over half of the attention, if any does."""
        regions = {n: self.rows.at_keys(self.rows.batch.mask(n)) for n in self.rows.task.regions}
        weights = self.pattern.abs()
        most = [name for name, own in regions.items() if 2 * weights[own].sum() > weights.sum()]
        return min(most, key=lambda name: int(regions[name].sum()), default="")

    @property
    def fit(self) -> float:
        return overlap(self.formula.pattern(self.rows), self.pattern)

    @property
    def holds(self) -> bool:
        return self.fit >= THRESHOLDS.fit and self.check.passes


@dataclass(frozen=True, kw_only=True)
class _Replaced(Whole):
    """A formula's pattern stands at the site."""

    formula: Formula


class _Fresh(Sample):
    def _intervention(self, edit: Edit) -> Intervention:
        if isinstance(edit, _Replaced):
            return Impose(edit.sites, partial(edit.formula.rewrite, str(edit.sites[0].positions)))
        return super()._intervention(edit)


def describe(
    fitting: Sample, subjects: Sequence[Subject], quantities: Quantities, prompts: int, seed: int
) -> Iterator[Description]:
    """Formulas are fitted on `fitting`, and all else is measured on `prompts` fresh prompts."""
    if not subjects:
        return
    model, terms = fitting.model, vocabulary(fitting.model.task, fitting.batch)
    rare = rare_terms(model.task, fitting.batch, fitting.roles, quantities)
    fresh = _Fresh(model, (), fitting.condition, prompts, seed, "describe")
    fresh.means = fitting.means
    seen, unseen = (_attention(model, own.batch, subjects, seed) for own in (fitting, fresh))
    ladders = {
        subject: _ladder(model, _best(model, terms, rare, old), subject, old, new)
        for subject, old, new in zip(subjects, seen, unseen, strict=True)
    }
    fresh.prepare(
        (edit,)
        for own, ladder in ladders.items()
        for edit in (*ladder, own.ablated, own.patched, own.patched_with(subjects))
    )
    groups = model.task.groups(fresh.batch)
    for (subject, ladder), (rows, pattern) in zip(ladders.items(), unseen, strict=True):
        check, *fewer = (_check(fresh, subject, edit) for edit in (*ladder, subject.ablated))
        spare = len([*takewhile(lambda own: own.passes, fewer[:-1])])
        effect = _effect(fresh, subject.patched)
        lost = Share(-fresh.moved((subject.ablated,)), *fresh.answers[:2])
        alike = [own.head for own in subjects if own.queries == subject.queries]
        yield Description(
            *(subject, ladder[0].formula, rows, pattern, check, ladder[spare].formula),
            control=fewer[spare],
            effect=effect.interval(),
            lost=lost.interval(),
            by_value={v: (effect.interval(own), lost.interval(own)) for v, own in groups.items()},
            serves=served(effect, groups),
            neighbours=alike if alike[1:] else [],
            together=_effect(fresh, subject.patched_with(subjects)).interval()
            if alike[1:]
            else Estimate(nan, nan, nan),
        )


def _best(model: Model, terms: list[Term], rare: list[Term], seen: _View) -> Formula:
    plain = fit_formula(model.config, terms, *seen)
    fit = overlap(plain.pattern(seen[0]), seen[1])
    needed = fit + max(_LEAST_RARE_GAIN, min(_RARE_GAIN, (1 - fit) / 2))
    if needed > 1:
        return plain
    wider = fit_formula(model.config, terms + rare, *seen)
    return wider if overlap(wider.pattern(seen[0]), seen[1]) >= needed else plain


def _ladder(
    model: Model, formula: Formula, subject: Subject, seen: _View, unseen: _View
) -> list[_Replaced]:
    """The formula and, if it fits, its refits without the first term, the first two, and so on."""
    ladder = [formula]
    if overlap(formula.pattern(unseen[0]), unseen[1]) >= THRESHOLDS.fit:
        own = [part.term for part in formula.parts]
        fewer = (own[count + 1 :] for count in range(len(own)))
        ladder += [fit_formula(model.config, rest, *seen, choose=False) for rest in fewer]
    return [_Replaced(subject.at("pattern"), formula=rung) for rung in ladder]


def _attention(model: Model, batch: Batch, subjects: Sequence[Subject], seed: int) -> list[_View]:
    """For each subject, some of its rows, drawn at random."""
    batch = batch[:RELIABLE_PROMPTS]
    count, chosen = max(_LEAST_ROWS, _ENTRIES // model.task.length), []
    for subject in subjects:
        every = batch.mask(subject.queries).nonzero()
        order = torch.randperm(len(every), generator=stream(seed, "rows"))
        chosen.append(Rows(model.task, batch, *every[order[:count].sort().values].T))
    found: list[list[Tensor]] = [[] for _ in subjects]
    keys, size = [(subject.head[0], "pattern") for subject in subjects], model.chunk_size
    for index, chunk in enumerate(batch.chunks(size)):
        patterns = read_hooked(model, chunk, keys)
        for subject, key, rows, own in zip(subjects, keys, chosen, found, strict=True):
            here = rows.prompt // size == index
            own.append(patterns[key][rows.prompt[here] % size, subject.head[1], rows.query[here]])
    return [(rows, torch.cat(own).cpu().double()) for rows, own in zip(chosen, found, strict=True)]


def _check(fresh: Sample, subject: Subject, edit: Whole) -> Check:
    harm, whole = (fresh.moved((own,)).square().sum() for own in (edit, subject.ablated))
    rounding = _ROUNDING**2 * fresh.intact[:, -1].square().sum()
    return Check(fresh.kept((edit,)), float(1 - harm / whole.where(whole > rounding, torch.nan)))


@dataclass(frozen=True)
class Share:
    """How much of the `reached` change is `moved`, in the direction that is `wanted`."""

    moved: Float[Tensor, " batch"]
    wanted: Float[Tensor, " batch"]
    reached: Float[Tensor, " batch"] | None = None
    """By default, all that is wanted."""

    def interval(
        self, among: Bool[Tensor, " batch"] | None = None, alpha: float = 0.05
    ) -> Estimate[float]:
        wanted = self.wanted if among is None else self.wanted * among
        reached = wanted if self.reached is None else self.reached
        return ratio_interval(self.moved * wanted, reached * wanted, alpha).at()


def _effect(fresh: Sample, patch: Whole) -> Share:
    """As in `Sample.effect`."""
    pairs = fresh.pairs[str(patch.counterfactual)]
    return Share(fresh.moved((patch,)), pairs.gap, pairs.change)


def served(effect: Share, groups: dict[str, Bool[Tensor, " batch"]]) -> tuple[str, ...]:
    """The values above the widest gap in effect, if each one's interval clears that of the rest."""
    sign = -1 if effect.interval().value < 0 else 1
    effect = replace(effect, moved=sign * effect.moved)
    alpha = THRESHOLDS.alpha / (len(groups) or 1)
    found = {value: effect.interval(own, alpha) for value, own in groups.items()}
    sizes = torch.tensor([own.value for own in found.values()])
    if len(found) < 2 or sizes.isnan().any():
        return ()
    ordered = sizes.sort().values
    is_above = (sizes > ordered[ordered.diff().argmax()]).tolist()
    above = tuple(value for value, own in zip(found, is_above, strict=True) if own)
    if not above:
        return ()
    rest = effect.interval(~torch.stack([groups[value] for value in above]).any(dim=0), alpha)
    return above if all(found[value].low > rest.high for value in above) else ()
