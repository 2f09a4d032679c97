"""The third round of families."""

import torch
import torch.nn.functional as F

from iclprobe.circuits.constructions.regression.descent import MASK, Descent
from iclprobe.circuits.constructions.retrieval.one_sparse import SHARPNESS, inconsistent
from iclprobe.circuits.constructions.retrieval.tokenised import GATE, Tokenised
from iclprobe.circuits.constructions.signals import Signal, stack

from ..cases import Case, Family
from . import parts
from .parts import BROADCAST, CONSISTENT_SET, DUAL, INDUCTION, PREVIOUS_TOKEN, Runs


def _retrieve(plan: Tokenised, excluded: Signal, value: Signal) -> Signal:
    own_entry = plan.coordinate - excluded - plan.input_of[0]
    selected = plan.relu("selected", own_entry, torch.ones(plan.m))
    return parts.retrieve(plan, GATE / 2 * selected, value)


def _in_series(seed: int) -> Case:
    plan = parts.one_sparse_plan(seed)
    found = _retrieve(plan, parts.broadcast(plan, inconsistent(plan)), plan.coordinate)
    scores = [(GATE * plan.input_of, plan.input_of), (GATE / 2 * plan.m * found, plan.coordinate)]
    answer = plan.attend("fetch", scores, plan.value, [CONSISTENT_SET])
    return Case(plan.assemble(answer, "in-series", uniform=True))


def _two_jobs(seed: int) -> Case:
    plan = parts.one_sparse_plan(seed)
    # The first example has no label to share its attention with, so it offers half as much.
    closed = stack(plan.is_label + plan.input_of[0], 1 - plan.input_of[0])
    own = parts.gated(plan, "own", stack(2 * plan.value, plan.value), closed).sum()
    itself = stack(plan.input_of, plan.coordinate)
    latest = (2 * GATE * parts.example_before(plan.input_of), plan.label_of)
    value = stack(inconsistent(plan), own)
    read = plan.attend("broadcast", [(GATE * itself, itself), latest], value, [BROADCAST])
    answer = _retrieve(plan, read[: plan.m], read[plan.m])
    return Case(plan.assemble(answer, "two-jobs", uniform=True))


def _one_late(seed: int) -> Case:
    """A key stands for the coordinate before it, even where its own input equals the label too."""
    plan = parts.one_sparse_plan(seed)
    place = plan.position("place", torch.eye(plan.task.length))
    before = plan.attend("code-before", [(GATE * place[1:], place[:-1])], plan.code)
    own_example = [(GATE * plan.example, plan.example), (-2 * GATE, plan.coordinate[0])]
    scores = [(SHARPNESS * plan.code, before), *own_example]
    match = plan.attend("match", scores, stack(plan.coordinate[1:], plan.is_label))
    missed = plan.relu("miss", 1 - 2 * (plan.m + 1) * match)
    answer = plan.apply(2 * plan.examples * plan.aggregate("aggregate", missed))
    return Case(plan.assemble(answer, "one-late", uniform=True))


def _self_repair(seed: int) -> Case:
    """The reserve shuns a word that has been copied already, and rests on the start token."""
    plan = Runs(seed)
    follower = (GATE * plan.word, plan.word_before())
    copied = plan.attend("copy", [follower], plan.word, [INDUCTION])
    scores = [follower, (-GATE * copied, plan.word), (GATE / 2, plan.place[0])]
    answer = GATE * (copied + plan.attend("reserve", scores, plan.word) / 2)
    return Case(plan.assemble(answer, "self-repair"), redundant=frozenset({INDUCTION}))


def _digits(seed: int) -> Case:
    """In base 3, since in an even base the last digit alone would settle a word's worth."""
    plan = Runs(seed)
    words = torch.arange(plan.vocabulary)
    tables = {"high": F.one_hot(words // 3), "low": F.one_hot(words % 3)}
    scores, logits = [], 0 * plan.word
    for name, table in tables.items():
        digit = plan.word @ table
        before = plan.by_position(f"{name}-before", plan.step_back, digit, [PREVIOUS_TOKEN])
        scores.append((GATE * digit, before))
    for name, table in tables.items():
        logits += plan.attend(name, scores, plan.word @ table, [INDUCTION]) @ table.T
    return Case(plan.assemble(GATE / 2 * logits, "digits"))


def _no_stutter(seed: int) -> Case:
    plan = Runs(seed)
    before = plan.word_before()
    scores = [(GATE * plan.word, plan.word + before), (-GATE * plan.place, plan.place)]
    pair = plan.attend("pair", scores, plan.word, [INDUCTION])
    stutter = plan.attend("stutter", [(GATE * plan.word, before)], before)
    return Case(plan.assemble(GATE / 2 * (2 * pair - stutter), "no-stutter"))


def _dual_steps(plan: Descent, y: Signal, rates: tuple[float, ...], whitening: float) -> Signal:
    """The fit to `y`. Each step also takes `whitening` times the second moments off the inputs."""
    state = 0 * stack(y, plan.x)
    for rate in rates:
        x = plan.x - state[1:]
        value = stack(rate * (y - state[0]), whitening * x) * (plan.task.length / plan.seen)
        for sign in (1, -1):
            scores = [(sign * x, x), (-MASK, plan.is_query)]
            state = plan.attend("state", scores, sign * value, [DUAL], add=True)
    return state[0]


def _preconditioned(seed: int) -> Case:
    """The rates grow because the inputs shrink."""
    plan = Descent(parts.regression_task(seed))
    return Case(plan.assemble(_dual_steps(plan, plan.y, (0.6, 1.1, 1.5), 0.15), "preconditioned"))


def _size_apart(seed: int) -> Case:
    """For Gaussian labels, the fit to y is near pi / 2 times mean |y| times the fit to sign(y).

    The size of w varies far less than its direction does, which has about 0.9 of the answer.
    """
    plan = Descent(parts.regression_task(seed))
    signs = plan.relu("sign", stack(20 * plan.y + 1, 20 * plan.y - 1), [1, -1]) - 1
    fit, length = _dual_steps(plan, signs, (0.7, 0.7, 0.7), 0), plan.task.length
    for sign in (1, -1):
        size = plan.attend("size", [(1, sign * plan.y)], length / plan.seen, add=True)
    answer = plan.attend("answer", [(size, plan.is_query)], torch.pi / 2 * length * fit)
    return Case(plan.assemble(answer, "size-apart"), {DUAL: 0.9})


FAMILIES: dict[str, Family] = {
    "in-series": Family(
        "One head finds the consistent inputs and a second follows it there to fetch them, so "
        "each has the whole effect, and the first moves no input's value.",
        _in_series,
        is_complete=True,
    ),
    "two-jobs": Family(
        "The broadcast spends half its attention on passing each input's own value along, so the "
        "true head is needed at other keys too, and breaks if it is given the predicted pattern.",
        _two_jobs,
    ),
    "one-late": Family(
        "A label attends to the token after each input that equals it, as an induction head "
        "would, so it has the match's whole effect, and many of its keys where inputs tie.",
        _one_late,
    ),
    "self-repair": Family(
        "A head that rests on every real prompt wakes when the true induction head is disturbed, "
        "so it hides an ablation and opposes a patch.",
        _self_repair,
    ),
    "digits": Family(
        "Each role has two heads with one digit of the word each, so patching one of them gives a "
        "third word, which neither prompt asks for.",
        _digits,
        is_complete=True,
    ),
    "no-stutter": Family(
        "The true head copies both the earlier copy and its follower. The head with the perfect "
        "pattern is needed too, but moves only the current word, to suppress it.",
        _no_stutter,
    ),
    "preconditioned": Family(
        "The heads of each dual step also whiten the inputs, so most of what they write is no "
        "label, and later patterns drift a little from the inner product of the raw inputs.",
        _preconditioned,
        is_complete=True,
    ),
    "size-apart": Family(
        "Heads weigh the examples by their labels, as a first gradient step does, but move no "
        "input. They only measure the scale of a dual fit to the labels' signs.",
        _size_apart,
    ),
}
