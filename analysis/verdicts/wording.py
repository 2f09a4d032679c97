"""A head's description in words. Each phrase follows from a number."""

from itertools import groupby
from math import isnan

import torch.nn.functional as F

from iclprobe.probes.formula import Part, overlap
from iclprobe.trained_models.network.sites import name_heads

from ..phrases import listed, number
from .descriptions import Description
from .rule import THRESHOLDS

UNDESCRIBED = "no simple description"


def label(found: Description) -> str:
    """At most four words. It names content only by a term without which the check fails."""
    if not found.holds:
        return UNDESCRIBED
    if isnan(found.check.restored):
        return "mean output is enough"
    needed = found.needed.parts
    if needed and (term := needed[0].term).reads:
        words = term.label if needed[0].weight > 0 else term.opposite
        return f"softly {words}" if _is_soft(found) and len(words.split()) < 4 else words
    visible = found.rows.visible(found.formula.config.model.causal)
    sets = {p.term.label: p.term(found.rows) for p in found.formula.parts if not p.term.reads}
    shares = F.normalize(found.pattern.abs(), p=1, dim=-1)
    fits = {
        words: overlap(F.normalize((keys > 0) * visible.double(), p=1, dim=-1), shares)
        for words, keys in (sets | {"pools all tokens": visible}).items()
    }
    best = max(fits, key=fits.__getitem__)
    if fits[best] >= THRESHOLDS.fit:
        return best
    if not needed:
        return "even attention is enough"
    return "position is enough" if found.spare else "attends by position"


def sentence(found: Description) -> str:
    task = found.rows.task
    head = f"{name_heads([found.subject.head])} at the {found.subject.queries} tokens"
    effect = f"its effect is {number(found.effect.value)}"
    if found.serves:
        effect += f", largest where the hidden {task.group_name} is {listed(found.serves, 'or')}"
    if abs(found.effect.value) < THRESHOLDS.minor <= abs(found.lost.value):
        effect += f", though ablating it loses {number(found.lost.value)} of the answer"
    if not found.holds:
        return f"No simple description was found for {head} ({_failure(found)}); {effect}."
    return f"{head} {_habit(found)}; {effect}; {_tested(found)}."


def _tested(found: Description) -> str:
    if isnan(found.check.restored):
        return "its mean output gives the same prediction, so no check of the pattern could fail"
    restored = (
        f"put in its place, that pattern restores {number(found.check.restored)} of what it does"
    )
    count, spare, control = len(found.formula.parts), found.spare, number(found.control.restored)
    if spare == count:
        return restored + ", though an even pattern passes that check too" * bool(count)
    without = "with an even pattern" if spare + 1 == count else f"without {_first(spare + 1)}"
    needless = f", and the model can do without {_first(spare)}" if spare else ""
    return f"{restored}, against {control} {without}{needless}"


def _first(count: int) -> str:
    return listed([f"({index + 1})" for index in range(count)])


def _habit(found: Description) -> str:
    if not (parts := found.formula.parts):
        return "attends evenly to every token that it sees" if found.pattern.any() else "is silent"
    numbered = [
        (
            "favours" if part.weight > 0 else "avoids",
            f"({index}) " * (len(parts) > 1) + _keys(part),
        )
        for index, part in enumerate(parts, 1)
    ]
    habit = ", and ".join(
        f"{verb} {listed([keys for _, keys in own])}"
        for verb, own in groupby(numbered, lambda pair: pair[0])
    )
    return "softly " * _is_soft(found) + habit


def _keys(part: Part) -> str:
    """Twins among positions are one set under two names. Twins in content are rival stories."""
    twins = [twin.keys for twin in part.twins if twin.reads]
    if not twins:
        return part.term.keys
    return f"{part.term.keys} (on these prompts, the same as {listed(twins, 'or')})"


def _is_soft(found: Description) -> bool:
    """Whether much of a softmax goes to keys with under half of their row's largest weight."""
    pattern = found.pattern
    strong = pattern * (2 * pattern >= pattern.amax(dim=-1, keepdim=True))
    is_softmax = found.formula.config.attention == "softmax"
    return is_softmax and bool(strong.sum() < THRESHOLDS.fit * pattern.sum())


def _failure(found: Description) -> str:
    check, best = found.check, "the best formula"
    if not found.fit >= THRESHOLDS.fit:
        return f"{best} fits only {number(found.fit)} of its attention"
    if check.restored < THRESHOLDS.kept:
        return f"in its place, {best} restores only {number(check.restored)} of what it does"
    if isnan(check.kept.low):
        return f"the task's answer needs no context, so {best} cannot be checked"
    return f"with {best} in its place, the model may keep as little as {number(check.kept.low)}"
