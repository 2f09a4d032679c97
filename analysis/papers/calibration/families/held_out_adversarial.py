"""Written to fool the rule, by a model that had read it and could not run it."""

from math import log

import torch
import torch.nn.functional as F

from iclprobe.circuits.constructions.regression.descent import MASK, SQUARED_LOSS, Descent
from iclprobe.circuits.constructions.retrieval.one_sparse import all_but_first, inconsistent
from iclprobe.circuits.constructions.retrieval.searches import deflating_retrieval, signs
from iclprobe.circuits.constructions.retrieval.tokenised import GATE, Tokenised
from iclprobe.circuits.constructions.signals import Signal, stack
from iclprobe.trained_models.network.encodings import Fourier
from iclprobe.trained_models.tasks.retrieval.sparse import subsets

from ..cases import Case, Family
from .parts import (
    DUAL,
    INDUCTION,
    PRIMAL,
    Runs,
    example_before,
    gated,
    one_sparse_plan,
    regression_task,
    retrieval_task,
    retrieve,
    retrieve_remaining,
)


def _bookmark(seed: int) -> Case:
    """The labels have pooled already, and each files the result in a slot of its own.

    An input opens the slot of the last label but one, or of the first while that is the only one.
    """
    plan = Tokenised(retrieval_task(seed, m=(3,), examples=(8, 9, 10)), Fourier())
    slot, coordinate = torch.cartesian_prod(torch.arange(plan.examples), torch.arange(plan.m)).T
    units = plan.label_of[slot] - inconsistent(plan)[coordinate]
    mean = plan.attend("mean", [(GATE, plan.is_label)], plan.relu("filed", units))
    two_back = (torch.arange(plan.examples) - 2).clamp(min=0)
    is_open = plan.input_of @ F.one_hot(two_back, plan.examples)
    # With n labels so far, a consistent coordinate has 1 / n in its slot.
    short = is_open[slot] - plan.examples * mean
    excluded = plan.relu("excluded", short, F.one_hot(coordinate))
    return Case(plan.assemble(retrieve_remaining(plan, excluded, plan.value), "bookmark"))


def _datum(seed: int, share: float) -> Case:
    """Values are measured from the example's first input, so its own is 0 and makes a sink."""
    plan = one_sparse_plan(seed)
    is_first = plan.coordinate[0]
    own_example = (2 * GATE * plan.input_of, plan.input_of)
    first = plan.attend("first", [own_example, (GATE, is_first)], plan.value)
    others = all_but_first(plan.relu("consistent", 1 - inconsistent(plan)))
    chosen = plan.selected(plan.broadcast(others))
    logit = GATE / 2 * chosen + (GATE / 2 + log(share / (1 - share))) * is_first
    answer = first + retrieve(plan, logit, plan.value - first) / (1 - share)
    return Case(plan.assemble(answer, "datum", uniform=False))


def _courier(seed: int) -> Case:
    """Every token has a slot, so a plain mean is a copy of the prompt, up to its scale."""
    task = retrieval_task(seed, m=(3, 4), examples=(7, 8), sparsity=2)
    plan, pairs = Tokenised(task, Fourier(frequencies=1)), subsets(task.m, 2)
    elsewhere = plan.position("elsewhere", 1 - torch.eye(task.length))
    filed = gated(plan, "filed", plan.value * torch.ones(task.length), elsewhere)
    latest = (GATE * example_before(plan.input_of), plan.label_of)
    raw = plan.attend("courier", [latest], plan.attend("copy", [], filed))
    sum_less_label = F.pad(pairs, (0, 1), value=-1).T.contiguous()
    gap = raw @ torch.kron(torch.eye(task.examples), sum_less_label) * (1e4 * task.length)
    by_pair = torch.eye(len(pairs)).repeat(2 * task.examples, 1)
    misfit = plan.relu("misfit", stack(gap, -gap) - 1, by_pair)
    excluded = plan.relu("excluded", 1 - plan.relu("consistent", 1 - misfit, pairs))
    return Case(plan.assemble(2 * retrieve_remaining(plan, excluded, plan.value), "courier"))


class _Muted(Tokenised):
    muting: float

    def retrieve(self, selected: Signal) -> Signal:
        """An MLP takes the share `muting` off the value of each input that is not selected."""
        unwanted = gated(self, "unwanted", self.value, selected)
        return retrieve(self, GATE / 2 * selected, self.value - self.muting * unwanted)


def _muted(seed: int, muting: float) -> Case:
    task = retrieval_task(seed, m=(3,), examples=(7, 8, 9), sparsity=2)
    plan = _Muted(task, Fourier(frequencies=8, additive=True))
    plan.muting = muting
    return Case(plan.assemble(deflating_retrieval(plan, 2), "muted"))


def _runner_up(seed: int) -> Case:
    """The follower scores 1, the other run's 0.4, and every other word 0."""
    plan = Runs(seed)
    before = plan.word_before()
    copied = plan.attend("copy", [(GATE * plan.word, before)], plan.word, [INDUCTION])
    run, offset = (plan.index - 1) // (plan.span + 1), (plan.index - 1) % (plan.span + 1)
    next_in_either = (offset[:, None] + 1 == offset) & (run >= 0) & (run < 2)
    scores = [(GATE * plan.place @ next_in_either, plan.place), (-GATE * plan.word, before)]
    hedge = plan.attend("hedge", scores, plan.word)
    return Case(plan.assemble(GATE * (copied + 0.4 * hedge), "runner-up"))


def _two_uses(seed: int) -> Case:
    """A token finds its earlier copy by the word before both, and that hints at the follower."""
    plan = Runs(seed)
    before = plan.word_before()
    scores = [(GATE * before, before), (-2 * GATE * plan.place, plan.place)]
    copy_at = plan.attend("earlier-copy", scores, plan.place)
    scores = [(GATE * plan.word, before), (GATE / 2 * copy_at, plan.place @ plan.step_back)]
    copied = plan.attend("copy", scores, plan.word, [INDUCTION])
    return Case(plan.assemble(GATE / 2 * copied, "two-uses"))


def _unit_query(seed: int) -> Case:
    """A token divides its query by its input's L1 norm, and multiplies each step by it again."""
    plan = Descent(regression_task(seed).model_copy(update={"d": 2}))
    length, knots = plan.task.length, torch.logspace(-1.5, 1.2, 32)
    place = plan.position("place", torch.eye(length))
    itself = (-GATE * place @ (1 - torch.eye(length)), place)
    norm = plan.relu("norm", stack(plan.x, -plan.x)).sum()
    bends = F.pad((1 / knots).diff() / knots.diff(), (1, 1)).diff()
    inverse = plan.relu("inverse", knots - norm, bends) + 1 / knots[-1]
    unit, fit = plan.attend("unit", [itself, (inverse, 1)], length * plan.x), 0 * plan.y
    for index, rate in enumerate((0.55, 0.9, 1.6)):
        value = rate * length / plan.seen * (plan.y - fit)
        for sign in (1, -1):
            scores = [(sign * unit, plan.x), (-MASK, plan.is_query)]
            step = plan.attend(f"step-{index}", scores, sign * value, [DUAL], add=True)
        fit = plan.attend("fit", [itself, (norm, 1)], length * step, add=True)
    return Case(plan.assemble(fit, "unit-query"))


def _chaperone(seed: int, gain: float) -> Case:
    """The inputs' second moments are the identity on average, so the true step gives `gain`.

    The examples take their residuals from the first token's w, so the query's steps just add up.
    """
    plan = Descent(regression_task(seed))
    length = plan.task.length
    is_later = plan.position("is-later", torch.arange(length) > 0)
    w = plan.step("w", plan.start, SQUARED_LOSS, gain)
    for index in range(6):
        for sign in (1, -1):
            scores = [(sign * plan.x, w), (-MASK, is_later)]
            fit = plan.attend(f"fit-{index}", scores, sign * length, add=True)
        steep = 100 * (plan.y - fit)
        side = plan.relu(f"side-{index}", stack(steep + 1, steep - 1), signs(1)) - 1
        size = 1.4 * (1 - gain / 2) * 0.65**index * length / plan.seen
        for sign in (1, -1):
            scores = [(1, sign * side - MASK * plan.is_query)]
            w = plan.attend("w", scores, sign * size * plan.x, add=True)
    return Case(plan.assemble(plan.apply("answer", w), "chaperone"), {PRIMAL: gain})


FAMILIES: dict[str, Family] = {
    "bookmark": Family(
        "The inputs attend evenly to the labels, but read the part of one label alone, which is "
        "neither the first nor the latest. Nothing is pooled there.",
        _bookmark,
    ),
    "datum": Family(
        "The retrieving head rests on its example's first input, whose value is 0, so its sink is "
        "a key that the role predicts in other prompts.",
        _datum,
        grades=(0.3, 0.6, 0.85),
        graded_by="share of attention on the sink",
    ),
    "courier": Family(
        "The inputs fetch a raw copy of the context from the latest label and only then compare "
        "anything, so a head with no hypothesis follows both counterfactuals.",
        _courier,
    ),
    "muted": Family(
        "The inputs outside the hypothesis turn their own values down too, so the true head, "
        "given another prompt's pattern, finds little there to fetch.",
        _muted,
        grades=(0.3, 0.7, 1.0),
        graded_by="share taken off the value of an input outside the hypothesis",
        is_complete=True,
    ),
    "runner-up": Family(
        "A weaker head hedges with the other run's next word, so ablating the true head gives the "
        "other follower, just as patching it does.",
        _runner_up,
    ),
    "two-uses": Family(
        "The previous-token head feeds a second route too, from other tokens, so the model does "
        "without it at the followers, though it cannot do without the head.",
        _two_uses,
    ),
    "unit-query": Family(
        "Dual steps with a normalised query, so a true head's weights are exactly proportional to "
        "the inner product, by a factor that differs in every prompt.",
        _unit_query,
    ),
    "chaperone": Family(
        "One true gradient step is followed by steps that see only each residual's sign, so some "
        "blend of the heads fits perfectly, however little the true ones carry.",
        _chaperone,
        grades=(0.15, 0.3, 0.7),
        graded_by="share of the answer that the true step gives",
    ),
}
