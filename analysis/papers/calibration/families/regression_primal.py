"""Linear regression by primal steps, which descend on the weights."""

import torch

from iclprobe.circuits.constructions.blueprint import Blueprint
from iclprobe.circuits.constructions.regression.descent import MASK, SQUARED_LOSS, Descent
from iclprobe.circuits.constructions.retrieval.tokenised import GATE
from iclprobe.circuits.constructions.signals import as_signal

from ..cases import Case, Family
from .parts import PRIMAL, gated, regression_task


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


def _crosstalk(seed: int) -> Case:
    """The answer is that of primal descent, whatever the size of the leak.

    The residual is a small part of any head's weights, so the primal role is left unmarked.
    """
    plan = Descent(regression_task(seed))
    w, leak, value = plan.start, 2 * plan.x, 0.7 * plan.task.length / plan.seen * plan.x
    for _ in range(4):
        for query, key, gain in ((leak - w, plan.y, 1), (leak, 0, -1)):
            for sign in (1, -1):
                scores = [(sign * query, plan.x), (1, sign * key - MASK * plan.is_query)]
                plan.attend("w", scores, gain * sign * value, add=True)
        w = plan["w"]
    return Case(plan.assemble(plan.apply("answer", w), "crosstalk"), unclear=frozenset({PRIMAL}))


FAMILIES: dict[str, Family] = {
    "register": Family(
        "The query weighs the examples by their residuals, in heads that the answer needs, but "
        "only the steps that those heads take at another token are read.",
        _register,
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
    "crosstalk": Family(
        "The query's input leaks into the logits of primal steps and other heads cancel it, so "
        "the heads with the whole effect look like a dual step, but have no label in their values.",
        _crosstalk,
    ),
}
