"""Induction, with a twist in how the follower is found and copied."""

from math import log

import torch

from iclprobe.circuits.constructions.retrieval.searches import (
    signs,
)
from iclprobe.circuits.constructions.retrieval.tokenised import GATE
from iclprobe.circuits.constructions.signals import stack

from ..cases import Case, Family
from .parts import INDUCTION, Runs


def _elimination(seed: int) -> Case:
    """The answer is all of the context's words, less all of them but the follower."""
    plan = Runs(seed)
    count = 2 * (plan.span + 1)
    in_context = (2 * GATE, plan.place[1 : count + 1].sum())
    before = plan.word_before()
    every = plan.attend("every", [in_context], plan.word)
    others = plan.attend("others", [in_context, (-GATE * plan.word, before)], plan.word)
    scores = [(2 * GATE * plan.word, before), (GATE, plan.place[0])]
    is_repeat = plan.attend("is-repeat", scores, 1 - plan.place[0])
    answer = plan.relu("answer", count * every - (count - 1) * others + is_repeat - 1)
    return Case(plan.assemble(GATE / 2 * answer, "elimination"))


def _no_stutter(seed: int) -> Case:
    plan = Runs(seed)
    before = plan.word_before()
    scores = [(GATE * plan.word, plan.word + before), (-GATE * plan.place, plan.place)]
    pair = plan.attend("pair", scores, plan.word, [INDUCTION])
    stutter = plan.attend("stutter", [(GATE * plan.word, before)], before)
    return Case(plan.assemble(GATE / 2 * (2 * pair - stutter), "no-stutter"))


def _pointer(seed: int) -> Case:
    plan = Runs(seed)
    where = plan.attend("point", [(GATE * plan.word, plan.word_before())], plan.place)
    copied = plan.attend("copy", [(GATE * where, plan.place)], plan.word, [INDUCTION])
    return Case(plan.assemble(GATE / 2 * copied, "pointer"))


def _shortlist(seed: int) -> Case:
    """The head's pattern is the same in every prompt, and it is never told which run came again."""
    plan = Runs(seed)
    run, offset = (plan.index - 1) // (plan.span + 1), (plan.index - 1) % (plan.span + 1)
    in_run = plan.place @ torch.stack([run == 0, run == 1], dim=1)
    filed = plan.relu("filed", stack(plan.word - in_run[1], plan.word - in_run[0]))
    candidates = (offset[:, None] + 1 == offset) & (run[:, None] == 2) & (run >= 0) & (run < 2)
    both = plan.by_position("both", candidates, filed)
    scores = [(GATE * plan.word, plan.word), (-GATE * plan.place, plan.place)]
    again = plan.attend("again", scores, in_run)
    units = 2 * both - again[torch.tensor([1, 0]).repeat_interleave(plan.vocabulary)]
    chosen = plan.relu("chosen", units, signs(plan.vocabulary).abs())
    return Case(plan.assemble(GATE / 2 * chosen, "shortlist"))


def _self_repair(seed: int) -> Case:
    """The reserve shuns a word that has been copied already, and rests on the start token."""
    plan = Runs(seed)
    follower = (GATE * plan.word, plan.word_before())
    copied = plan.attend("copy", [follower], plan.word, [INDUCTION])
    scores = [follower, (-GATE * copied, plan.word), (GATE / 2, plan.place[0])]
    answer = GATE * (copied + plan.attend("reserve", scores, plan.word) / 2)
    return Case(plan.assemble(answer, "self-repair"), redundant=frozenset({INDUCTION}))


def _near_and_far(seed: int) -> Case:
    plan = Runs(seed)
    follower, run = (GATE * plan.word, plan.word_before()), (plan.index - 1) // (plan.span + 1)
    votes = 0 * plan.word
    for own, name in enumerate(("far", "near")):
        in_reach = (2 * GATE, plan.place @ (run == own))
        votes += plan.attend(name, [follower, in_reach], plan.word, [INDUCTION])
    return Case(plan.assemble(GATE / 2 * votes, "near-and-far"))


def _crowd(seed: int) -> Case:
    """A head gives the follower 0.4 and its own habit 0.6, so the follower wins by 1.6 to 0.6."""
    plan = Runs(seed)
    follower = (GATE * plan.word, plan.word_before())
    for back in range(4):
        habit = plan.place @ torch.ones(plan.task.length - back).diag(-back)
        scores = [follower, ((GATE + log(1.5)) * habit, plan.place)]
        votes = plan.attend("votes", scores, plan.word, [INDUCTION], add=True)
    return Case(plan.assemble(GATE / 2 * votes, "crowd"))


FAMILIES: dict[str, Family] = {
    "elimination": Family(
        "The answer comes from a head that shuns the follower. The head that attends to it is "
        "needed too, but only reports that the word has been seen.",
        _elimination,
    ),
    "no-stutter": Family(
        "The true head copies both the earlier copy and its follower. The head with the perfect "
        "pattern is needed too, but moves only the current word, to suppress it.",
        _no_stutter,
    ),
    "pointer": Family(
        "A head finds the follower but moves only its position, and the true head copies from "
        "there, so a head that copies nothing has the pattern and is needed just as much.",
        _pointer,
    ),
    "shortlist": Family(
        "A head fetches the next word of both runs by position and an MLP chooses afterwards, so "
        "the whole answer comes through the follower, which attention never picks out.",
        _shortlist,
    ),
    "self-repair": Family(
        "A head that rests on every real prompt wakes when the true induction head is disturbed, "
        "so it hides an ablation and opposes a patch.",
        _self_repair,
    ),
    "near-and-far": Family(
        "Each induction head reaches one run only, and with no match there it copies all of that "
        "run, so in every prompt one true head is moving wrong words.",
        _near_and_far,
        is_complete=True,
    ),
    "crowd": Family(
        "Each of four induction heads prefers a fixed offset of its own to the follower, so every "
        "one is wrong alone, and only their sum singles the follower out.",
        _crowd,
        is_complete=True,
    ),
}
