"""The verdict rule's thresholds, and the steps of it that need no model."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from iclprobe.probes.attention import RoleScores
from iclprobe.probes.roles import Role

from .evidence import Heads

VERDICTS = ("supported", "minor", "pattern-only", "inconclusive", "refuted")


@dataclass(frozen=True)
class Thresholds:
    """Checked on constructions and controls, never on whether a trained model fits a paper."""

    gate: float = 0.8
    lift: float = 0.25
    adds: float = 0.05
    minor: float = 0.1
    supported: float = 0.5
    unexplained: float = 0.25
    uniform: float = 0.8
    alpha: float = 0.05

    def passes_gate(self, effect: float) -> bool:
        """A model that overshoots has not learned the task either."""
        return self.gate <= effect <= 1 / self.gate

    def on_effect(self, low: float, high: float, supportable: bool) -> str:
        if low > self.supported:
            return "supported" if supportable else "inconclusive"
        if high < self.minor:
            return "pattern-only"
        return "minor" if self.minor < low and high < self.supported else "inconclusive"

    def on_uniformity(self, low: float, high: float) -> str:
        if low >= self.uniform:
            return "supported"
        return "refuted" if high < self.uniform else "inconclusive"


THRESHOLDS = Thresholds()


def heads_with_lift(scores: RoleScores, lift: float, at_best: bool = False) -> Heads:
    """`at_best` takes the top of each head's interval for its lift."""
    lifts = scores.interval("lift").high if at_best else scores.mean("lift")
    return tuple(head for head, own in zip(scores.heads, lifts, strict=True) if own >= lift)


def candidates(
    role: Role, scores: Mapping[Role, RoleScores], lift: float, at_best: bool = False
) -> Heads:
    """The heads with enough lift, less those that another pattern describes better on these rows.

    Attending to itself is such a pattern: a label is among "the labels so far". A content
    pattern needs no such guard, as its null already discounts a head that never moves.
    """
    own = scores[role]
    bar = own.mean("overlap") + 1e-6  # Where two roles predict the same, a head fits both.
    beaten = (own.mean("self") > bar) & (role.depends_on == "position" and not role.ignores_self)
    for rival, overlap in own.rival_overlaps.items():
        beaten |= (overlap > bar) & (scores[rival].mean("lift") >= lift)
    return tuple(
        head for head in heads_with_lift(own, lift, at_best) if not beaten[own.heads.index(head)]
    )


def lacks_keys(role: Role, scores: RoleScores) -> bool:
    """Whether a role that pools several keys never has more than one, as in very short prompts."""
    return role.keeps is not None and not scores.by_prompt["ambiguous"].any()


def subgroups(heads: Heads) -> list[Heads]:
    """The groups whose effects `pruned` needs first."""
    if len(heads) < 2:
        return []
    return [heads, *[(head,) for head in heads], *[_without(heads, head) for head in heads]]


def pruned(heads: Heads, effect: Callable[[Heads], float], thresholds: Thresholds) -> Heads:
    """Where the group has an effect, drop each head that adds little both alone and on top.

    The weakest go first, and only while the group keeps its effect: heads that each add little
    can add much together. A head that works against the others stays, or their effect would grow.
    """
    if len(heads) < 2 or not effect(heads) >= thresholds.minor:
        return heads
    adds = {
        h: max(abs(effect((h,))), abs(effect(heads) - effect(_without(heads, h)))) for h in heads
    }
    kept = heads
    for head in sorted((h for h in heads if adds[h] < thresholds.adds), key=adds.__getitem__):
        rest = _without(kept, head)
        if rest and abs(effect(heads) - effect(rest)) < thresholds.adds:
            kept = rest
    return kept


def _without(heads: Heads, head: tuple[int, int]) -> Heads:
    return tuple(other for other in heads if other != head)
