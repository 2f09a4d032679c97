"""The second round of families: induction and regression."""

import torch

from iclprobe.circuits.constructions.blueprint import Blueprint
from iclprobe.circuits.constructions.regression.descent import MASK, SQUARED_LOSS, Descent
from iclprobe.circuits.constructions.retrieval.tokenised import GATE
from iclprobe.circuits.constructions.signals import as_signal

from ..cases import Case, Family
from .parts import INDUCTION, PREVIOUS_TOKEN, Runs, gated, regression_task


def _some_words(seed: int, share: float) -> Case:
    """The query's word is uniform and picks the route, so k of n words carry k / n of the answer.

    For the other words, a head finds the earlier copy, and its position plus one is looked up.
    """
    plan = Runs(seed)
    served = round(share * plan.vocabulary)
    is_served = torch.arange(plan.vocabulary) < served
    scores = [
        (2 * GATE * plan.word * ~is_served, plan.word),
        (-2 * GATE * plan.place, plan.place),
        (GATE, plan.place[0]),
    ]
    copy_at = plan.attend("earlier-copy", scores, plan.place * (plan.index > 0))
    scores = [
        (GATE * plan.word * is_served, plan.word_before()),
        (GATE * copy_at, plan.place @ plan.step_back),
    ]
    copied = plan.attend("copy", scores, plan.word, [INDUCTION])
    model = plan.assemble(GATE / 2 * copied, "some-words")
    return Case(model, {PREVIOUS_TOKEN: served / plan.vocabulary})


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


def _faint(seed: int) -> Case:
    """A softmax is linear in small logits, and the even parts of two opposite heads cancel."""
    task, slope = regression_task(seed), 0.1
    plan, position = Blueprint(task, causal=False), torch.arange(task.length)
    x, y = plan.token("x", slice(task.d)), plan.token("y", slice(task.d, None))
    is_query = plan.position("is-query", position == task.length - 1)
    w = as_signal(torch.zeros(task.d))
    for _ in range(4):
        for sign in (1, -1):
            scores = [(-sign * slope * w, x), (1, sign * slope * y - GATE * is_query)]
            value = sign * 0.7 / (2 * slope) * x
            plan.attend("w", scores, value, [("gradient-step", "query")], add=True)
        w = plan["w"]
    # Against one other key with no logit, the query's weight on itself is 1/2 + logit / 4.
    either = is_query + plan.position("is-first", position == 0)
    scores = [(slope * w, gated(plan, "query-x", x, 1 - is_query)), (GATE, either)]
    answer = (plan.attend("product", scores, is_query) - 0.5) * 4 / slope
    return Case(plan.assemble(answer, "faint"))


def _whitened_query(seed: int) -> Case:
    """With S the inputs' second moments, 2 - S stands in for the inverse that one step lacks."""
    task = regression_task(seed)
    plan = Descent(task)
    w = plan.step("w", plan.start, SQUARED_LOSS, 1.0)
    for sign in (1, -1):
        scores = [(sign * plan.x, plan.x), (-MASK, plan.is_query)]
        plan.attend("stretched", scores, sign * task.length / plan.seen * plan.x, add=True)
    whitened = 2 * plan.x - plan["stretched"]
    for sign in (1, -1):
        scores = [(sign * whitened, w), (-MASK, 1 - plan.is_query)]
        plan.attend("answer", scores, sign * task.length, add=True)
    return Case(plan.assemble(plan["answer"], "whitened-query"))


FAMILIES = {
    "some-words": Family(
        "The previous-token head always has the right pattern, but serves only some words, and "
        "arithmetic on positions serves the rest.",
        _some_words,
        grades=(0.1, 0.3, 0.4, 0.6, 0.7, 0.9),
        graded_by="share of the words that the previous-token head serves",
    ),
    "elimination": Family(
        "The answer comes from a head that shuns the follower. The head that attends to it is "
        "needed too, but only reports that the word has been seen.",
        _elimination,
    ),
    "faint": Family(
        "Softmax heads take true gradient steps by tilting an almost even pattern, so nearly all "
        "that each one moves is a mean that its twin cancels.",
        _faint,
    ),
    "whitened-query": Family(
        "Heads weigh the examples by their inner product with the query, as a dual step does, but "
        "only whiten the query's input for one primal step, and carry no label.",
        _whitened_query,
    ),
}
