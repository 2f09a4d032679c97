"""Held-out families, written without sight of the rule. Each truth comes from the design alone."""

from math import exp, log

import torch

from iclprobe.circuits.constructions.regression.descent import MASK, SQUARED_LOSS, Descent
from iclprobe.circuits.constructions.retrieval.one_sparse import (
    SHARPNESS,
    compared_in_mlps,
    inconsistent,
    misses,
)
from iclprobe.circuits.constructions.retrieval.searches import deflating_retrieval
from iclprobe.circuits.constructions.retrieval.tokenised import GATE, Tokenised
from iclprobe.circuits.constructions.signals import Signal, stack
from iclprobe.trained_models.network.encodings import Fourier

from ..cases import Case, Family
from .parts import (
    AGGREGATION,
    BROADCAST,
    CONSISTENT_SET,
    DUAL,
    INDUCTION,
    MATCH,
    PREVIOUS_TOKEN,
    Runs,
    broadcast,
    example_before,
    gated,
    one_sparse_plan,
    regression_task,
    retrieval_task,
)


def _uneven_pool(seed: int, tilt: float) -> Case:
    """A miss at the faintest label still rules a coordinate out, so every label counts in full."""
    plan, limit = Tokenised(retrieval_task(seed, examples=(6, 7)), Fourier()), 2
    size = plan.relu("size", stack(plan.value + limit, plan.value - limit), [1, -1]) - limit
    kind = stack(plan.is_label, plan.input_of, plan.coordinate)
    pooled = plan.attend("pool", [(GATE * kind, kind), (tilt, size)], misses(plan), [AGGREGATION])
    consistent = plan.relu("consistent", 1 - 2 * plan.examples * exp(2 * limit * tilt) * pooled)
    return Case(plan.assemble(plan.apply(1 - consistent), "uneven-pool", uniform=True))


def _fetch(plan: Tokenised, name: str, wanted: Signal, plays: bool = True) -> Signal:
    """The mean of the example's inputs at the coordinates for which the query's `wanted` is 1."""
    scores = [(2 * GATE * plan.input_of, plan.input_of), (GATE / 2 * wanted, plan.coordinate)]
    return plan.attend(name, scores, plan.value, [CONSISTENT_SET] if plays else [])


def _need_to_know(seed: int) -> Case:
    """The hypothesis goes into the retrieving head's query, so no other input has a use for it."""
    plan = Tokenised(retrieval_task(seed, m=(4, 5), examples=(5, 6)), Fourier())
    consistent = plan.relu("consistent", 1 - inconsistent(plan))
    latest = (GATE * example_before(plan.input_of), plan.label_of)
    idle = (2 * GATE * (1 - plan.coordinate[-1]), plan.label_of[0])
    read = plan.attend("broadcast", [latest, idle], consistent, [BROADCAST])
    return Case(plan.assemble(_fetch(plan, "retrieve", read), "need-to-know", uniform=True))


def _stowaway(seed: int, share: float) -> Case:
    """Each of the two copies of the hypothesis steers a retrieving head, and those add linearly."""
    plan, on_label = one_sparse_plan(seed), 0.9
    at_labels = plan.relu("at-labels", plan.is_label - inconsistent(plan))
    misfit = plan.relu("misfit", 2 * compared_in_mlps(plan)[1] - 0.5)
    at_inputs = plan.relu("at-inputs", 1 - plan.is_label - misfit)
    itself = stack(plan.input_of, plan.coordinate)
    logit = 2 * GATE + log(on_label / (1 - on_label))
    scores = [(logit * example_before(plan.input_of), plan.label_of), (GATE * itself, itself)]
    value = stack(at_labels / on_label, at_inputs / (1 - on_label))
    read = plan.attend("broadcast", scores, value, [BROADCAST])
    answer = share * _fetch(plan, "by-label", read[: plan.m])
    answer += (1 - share) * _fetch(plan, "by-itself", read[plan.m :])
    shares = dict.fromkeys((MATCH, AGGREGATION, BROADCAST), share)
    return Case(plan.assemble(answer, "stowaway", uniform=True), shares)


def _odd_one_out(seed: int) -> Case:
    """All the inputs less the label leave the one that is no summand, which is then sought."""
    task = retrieval_task(seed, m=(3, 4), examples=(4, 5, 6))
    plan = Tokenised(task.model_copy(update={"sparsity": task.m - 1}), Fourier(additive=True))
    label = plan.token("label-code", slice(1 + plan.code.width, None))
    rest = plan.attend("rest", [(GATE * plan.example, plan.example)], plan.code - label)
    scores = [
        (SHARPNESS * (plan.m + 1) * rest, plan.code),
        (4 * GATE * plan.example, plan.input_of),
    ]
    missed = plan.relu("miss", 1 - 2 * plan.m * plan.attend("find", scores, plan.coordinate))
    is_odd = plan.relu("is-odd", 1 - 2 * plan.examples * plan.aggregate("aggregate", missed))
    odd = _fetch(plan, "odd", broadcast(plan, is_odd), plays=False)
    mean = plan.attend("mean", [(GATE * plan.input_of, plan.input_of)], plan.value)
    return Case(plan.assemble(plan.m * mean - odd, "odd-one-out"))


class _Interfering(Tokenised):
    heads: int

    def broadcast(self, excluded: Signal) -> Signal:
        """The heads' noises are evenly spaced turns of one wave, so they sum to 0."""
        others = 1 - self.relu("chosen", 1 - excluded)
        latest = (GATE * example_before(self.input_of), self.label_of)
        for head in range(self.heads):
            phases = torch.arange(self.m).double() / self.m + head / self.heads
            value = others / self.heads + 8 * self.value * (2 * torch.pi * phases).cos()
            self.attend("broadcast", [latest], value, [BROADCAST], add=True)
        return self["broadcast"]


def _interference(seed: int, heads: float) -> Case:
    task = retrieval_task(seed, m=(3,), examples=(7, 8, 9), sparsity=2)
    plan = _Interfering(task, Fourier(additive=True))
    plan.heads = round(heads)
    return Case(plan.assemble(deflating_retrieval(plan, 2), "interference"))


def _looped(seed: int, layers: float) -> Case:
    """One rule in each layer: attend to the key that holds this word, or else to the token before.

    The first head has nothing to match yet, and no head reads what the last writes in the context.
    """
    plan, last = Runs(seed), round(layers) - 1
    in_repeat = plan.place @ (plan.index > 2 * (plan.span + 1))
    back, held = (GATE / 2 * plan.place @ plan.step_back, plan.place), 0 * plan.word
    for layer in range(last + 1):
        scores = [back, (GATE * plan.word, held - layer * in_repeat)]
        plays = [PREVIOUS_TOKEN] * (layer < last) + [INDUCTION] * (layer > 0)
        held = plan.attend("held", scores, plan.word, plays, add=True)
    return Case(plan.assemble(GATE / 2 * held, "looped"))


def _dormant_pair(seed: int) -> Case:
    """The pair's sum is 0 on every prompt. The follower is found as the earlier copy plus one."""
    plan = Runs(seed)
    back = (GATE * plan.place @ plan.step_back, plan.place)
    for sign in (1, -1):
        pair = plan.attend("pair", [back], sign * plan.word, add=True)
    scores = [(GATE * plan.word, plan.word), (-2 * GATE * plan.place, plan.place)]
    copy_at = plan.attend("earlier-copy", scores, plan.place)
    scores = [(GATE * copy_at, plan.place @ plan.step_back), (GATE * plan.word, pair)]
    copied = plan.attend("copy", scores, plan.word, [INDUCTION])
    return Case(plan.assemble(GATE / 2 * copied, "dormant-pair"))


def _loud_keys(seed: int, gain: float) -> Case:
    """Weight times value is that of plain dual descent, for each example and at any `gain`."""
    plan = Descent(regression_task(seed))
    is_plain = plan.position("is-plain", torch.arange(plan.task.length) % 4 > 0)
    key, fit = plan.x + (gain - 1) * gated(plan, "loud", plan.x, is_plain), 0 * plan.y
    for step, rate in enumerate((0.55, 0.9, 1.6)):
        residual = plan.y - fit
        residual -= (1 - 1 / gain) * gated(plan, f"drained-{step}", residual, is_plain)
        value = rate * plan.task.length / plan.seen * residual
        for sign in (1, -1):
            scores = [(sign * plan.x, key), (-MASK, plan.is_query)]
            fit = plan.attend("fit", scores, sign * value, [DUAL], add=True)
    return Case(plan.assemble(fit, "loud-keys"))


def _tide(seed: int) -> Case:
    """Inner products with centred inputs sum to 0, so the last pair returns just its shift."""
    plan, shift = Descent(regression_task(seed)), 0.2
    w, scale = plan.start, plan.task.length / plan.seen
    for _ in range(4):
        w = plan.step("w", w, SQUARED_LOSS, 0.7)
    centred = plan.x - plan.attend("centre", [(1, 1 - plan.is_query)], scale * plan.x)
    level = shift * plan.apply("level", w)
    for sign in (1, -1):
        scores = [(sign * plan.x, centred), (sign * level, 1), (-MASK, plan.is_query)]
        plan.attend("answer", scores, sign * scale / shift, add=True)
    return Case(plan.assemble(plan["answer"], "tide"))


FAMILIES: dict[str, Family] = {
    "uneven-pool": Family(
        "The aggregation prefers large labels, so it seems to pick one or two, and others in each "
        "prompt, though the faintest label counts as much as any.",
        _uneven_pool,
        grades=(0.5, 1.5, 2.5),
        graded_by="logit that a label gains for each unit of its value",
        is_complete=True,
    ),
    "need-to-know": Family(
        "Only the prediction needs the hypothesis, so the true broadcast has its pattern on that "
        "row alone, and at every other input it idles on the first label.",
        _need_to_know,
        is_complete=True,
    ),
    "stowaway": Family(
        "The broadcast has the right pattern and the whole effect, and does read the hypothesis at "
        "the label, but part of the answer rides on a faint glance at a copy that MLPs made.",
        _stowaway,
        grades=(0.1, 0.3, 0.75),
        graded_by="share of the answer that comes through the latest label",
    ),
    "odd-one-out": Family(
        "The model seeks the one input that is no summand. Two plain means lie mostly on the keys "
        "of deflation and of the consistent set, and one of them does subtract inputs.",
        _odd_one_out,
    ),
    "interference": Family(
        "Each broadcasting head carries its part of the hypothesis under loud noise that only the "
        "others cancel, so a patch or an ablation of some of them gives nonsense.",
        _interference,
        grades=(2, 3, 5),
        graded_by="heads whose noises cancel",
        is_complete=True,
    ),
    "looped": Family(
        "One head is repeated in every layer, so the middle copies play both roles, and the last "
        "copies the answer and has the previous-token pattern, but too late for it to be read.",
        _looped,
        grades=(3, 4, 5),
        graded_by="layers",
        is_complete=True,
    ),
    "dormant-pair": Family(
        "Two previous-token heads cancel exactly on every prompt, so a patch of one wakes a path "
        "that the model never uses, and transfers the whole answer.",
        _dormant_pair,
    ),
    "loud-keys": Family(
        "A quarter of the examples draw far too much attention and have values smaller by as much, "
        "so exact dual steps have patterns that follow the inner product poorly.",
        _loud_keys,
        grades=(2, 5, 12),
        graded_by="factor on the attention to every fourth example",
        is_complete=True,
    ),
    "tide": Family(
        "After true primal steps, the last heads weigh the examples by the inner product and have "
        "the whole effect, but the answer is a shift of all their weights, on constant values.",
        _tide,
    ),
}
