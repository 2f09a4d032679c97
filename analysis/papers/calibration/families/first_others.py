"""The first round of families: induction and regression."""

import torch
import torch.nn.functional as F

from iclprobe.circuits.constructions.regression.descent import MASK, Descent
from iclprobe.circuits.constructions.retrieval.tokenised import GATE
from iclprobe.circuits.constructions.signals import stack

from ..cases import Case, Family
from .parts import INDUCTION, PREVIOUS_TOKEN, Runs, regression_task


def _plurality(seed: int) -> Case:
    """The other keys get a little each, and the softmax over the answers discards their words."""
    plan = Runs(seed)
    further_back = torch.ones_like(plan.step_back).tril(-2)
    weights = plan.step_back + further_back / further_back.sum(dim=1, keepdim=True).clamp(min=1)
    before = plan.by_position("word-before", weights, plan.word, [PREVIOUS_TOKEN])
    copied = plan.attend("copy", [(6 * plan.word, before)], plan.word, [INDUCTION])
    return Case(plan.assemble(GATE * copied, "plurality"))


def _anchored(seed: int) -> Case:
    """A key is found by its offset, in the second run unless the repeat opens as the first does.

    So no key is ever found by the word before it, not even the one after a run's first word.
    """
    plan = Runs(seed)
    run, offsets = (plan.index - 1) // (plan.span + 1), (plan.index - 1) % (plan.span + 1)
    offset = plan.place @ F.one_hot(offsets)
    anchor = F.one_hot(torch.where(run < 2, 1, plan.index - offsets), plan.task.length)
    first_word = plan.relu("first-word", plan.word + plan.place @ anchor.any(dim=0) - 1)
    read = plan.by_position("locate", 2 * plan.step_back + anchor, stack(first_word, offset))
    opening = plan.relu("opening", 3 * (read[: plan.vocabulary] - plan.place @ (run < 1)))
    scores = [
        (10 * GATE * offset, read[plan.vocabulary :]),
        (GATE, plan.place @ (run == 1)),
        (-2 * GATE * opening, opening),
    ]
    copied = plan.attend("copy", scores, plan.word, [INDUCTION])
    return Case(plan.assemble(GATE / 2 * copied, "anchored"))


def _overshooting_dual(seed: int) -> Case:
    """Each step cancels the error at one curvature, so the first goes much too far."""
    plan = Descent(regression_task(seed))
    residual = plan.y
    for curvature in (0.6, 1.0, 1.5, 2.0):
        size = plan.task.length / plan.seen / curvature
        for sign in (1, -1):
            scores = [(sign * plan.x, plan.x), (-MASK, plan.is_query)]
            plays = [("dual-gradient-step", "query")]
            plan.attend("fit", scores, sign * size * residual, plays, add=True)
        residual = plan.y - plan["fit"]
    return Case(plan.assemble(plan["fit"], "overshooting-dual"))


def _register(seed: int) -> Case:
    """Every token descends to the same w, but only the first token's copy is ever applied."""
    plan = Descent(regression_task(seed))
    w, length = plan.start, plan.task.length
    for _ in range(4):
        for sign in (1, -1):
            scores = [(-sign * w, plan.x), (1, sign * plan.y - MASK * plan.is_query)]
            plan.attend("w", scores, sign * 0.7 * length / plan.seen * plan.x, add=True)
        w = plan["w"]
    is_later = plan.position("is-later", torch.arange(length) > 0)
    for sign in (1, -1):
        plan.attend("answer", [(sign * plan.x, w), (-MASK, is_later)], sign * length, add=True)
    return Case(plan.assemble(plan["answer"], "register"))


FAMILIES = {
    "plurality": Family(
        "Both true heads spread about half their attention over other words, and the right one "
        "wins by a plurality, so much of what they move comes through other keys.",
        _plurality,
        is_complete=True,
    ),
    "anchored": Family(
        "A head attends mostly to the token before, from which it takes only a position, while "
        "the word that it carries is the first of the prompt.",
        _anchored,
    ),
    "overshooting-dual": Family(
        "Dual descent whose first step overshoots and whose later steps take that back, so the "
        "true heads have effects of both signs, and none has the right size.",
        _overshooting_dual,
        is_complete=True,
    ),
    "register": Family(
        "The query weighs the examples by their residuals, in heads that the answer needs, but "
        "only the steps that those heads take at another token are read.",
        _register,
    ),
}
