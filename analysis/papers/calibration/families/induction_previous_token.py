"""Induction, with a twist in the previous-token head, or the same twist in both heads."""

import torch
import torch.nn.functional as F

from iclprobe.circuits.constructions.retrieval.tokenised import GATE
from iclprobe.circuits.constructions.signals import stack

from ..cases import Case, Family
from .parts import INDUCTION, PREVIOUS_TOKEN, Runs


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


def _bag_of_words(seed: int) -> Case:
    """A word weighs most in the first bag that holds it, which is its follower's."""
    plan = Runs(seed)
    run = (plan.index - 1) // (plan.span + 1)
    earlier = (run[:, None] == run).tril(-1)
    earlier[:, 0] = ~earlier.any(dim=1)  # A run's first word rests on the start token.
    bag = plan.by_position("bag", earlier, plan.word)
    copied = plan.attend("copy", [(4 * GATE * plan.word, bag)], plan.word, [INDUCTION])
    return Case(plan.assemble(GATE / 2 * copied, "bag-of-words"))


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


def _long_prefix(seed: int) -> Case:
    """The nearer word counts double, so it decides wherever the two disagree."""
    plan = Runs(seed)
    in_repeat = plan.index > 2 * (plan.span + 1)
    source = (plan.index - 2 + in_repeat.long()).clamp(min=0)
    older = plan.by_position("older", F.one_hot(source, plan.task.length), plan.word)
    prefix = [(GATE * plan.word, plan.word_before()), (GATE / 2 * older, older)]
    copied = plan.attend("copy", [*prefix, (-GATE, plan.place @ in_repeat)], plan.word, [INDUCTION])
    model = plan.assemble(GATE / 2 * copied, "long-prefix")
    return Case(model, redundant=frozenset({PREVIOUS_TOKEN}))


def _plurality(seed: int) -> Case:
    """The other keys get a little each, and the softmax over the answers discards their words."""
    plan = Runs(seed)
    further_back = torch.ones_like(plan.step_back).tril(-2)
    weights = plan.step_back + further_back / further_back.sum(dim=1, keepdim=True).clamp(min=1)
    before = plan.by_position("word-before", weights, plan.word, [PREVIOUS_TOKEN])
    copied = plan.attend("copy", [(6 * plan.word, before)], plan.word, [INDUCTION])
    return Case(plan.assemble(GATE * copied, "plurality"))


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


def _quorum(seed: int) -> Case:
    """Both softmaxes saturate, so two heads outvote the third."""
    plan = Runs(seed)
    back = (GATE * plan.place @ plan.step_back, plan.place)
    for _ in range(3):
        before = plan.attend("before", [back], plan.word, [PREVIOUS_TOKEN], add=True)
    for _ in range(3):
        votes = plan.attend("votes", [(GATE * plan.word, before)], plan.word, [INDUCTION], add=True)
    return Case(plan.assemble(GATE / 2 * votes, "quorum"))


FAMILIES: dict[str, Family] = {
    "anchored": Family(
        "A head attends mostly to the token before, from which it takes only a position, while "
        "the word that it carries is the first of the prompt.",
        _anchored,
    ),
    "bag-of-words": Family(
        "A token averages its run so far, so the whole answer comes through the token before, "
        "which attention never prefers to the others.",
        _bag_of_words,
    ),
    "some-words": Family(
        "The previous-token head always has the right pattern, but serves only some words, and "
        "arithmetic on positions serves the rest.",
        _some_words,
        grades=(0.1, 0.3, 0.4, 0.6, 0.7, 0.9),
        graded_by="share of the words that the previous-token head serves",
    ),
    "long-prefix": Family(
        "The induction head matches the last two words, and either is enough, so the "
        "previous-token head decides the answer though removing it changes nothing.",
        _long_prefix,
    ),
    "plurality": Family(
        "Both true heads spread about half their attention over other words, and the right one "
        "wins by a plurality, so much of what they move comes through other keys.",
        _plurality,
        is_complete=True,
    ),
    "digits": Family(
        "Each role has two heads with one digit of the word each, so patching one of them gives a "
        "third word, which neither prompt asks for.",
        _digits,
        is_complete=True,
    ),
    "quorum": Family(
        "Each role has three heads and the majority wins, so no one of them has any effect.",
        _quorum,
        is_complete=True,
    ),
}
