"""The verdict rule's thresholds, and its last step: from a group's intervals to a verdict."""

from dataclasses import dataclass, replace

import pandas as pd

from iclprobe.trained_models.base.intervals import Estimate

VERDICTS = ("supported", "redundant", "minor", "pattern-only", "inconclusive", "refuted")
PLAYED = ("supported", "redundant")
"""The verdicts which say that the heads play the role."""

REASONS = {
    "carries": "the heads carry the answer through the predicted keys",
    "other-route": "the heads carry the answer, and another route suffices too",
    "small": "the heads carry a small part of the answer",
    "nothing": "the heads carry next to nothing through the predicted keys",
    "undecided": "an interval does not decide",
    "gate": "the model fails the gate, and so is not shown to do the task",
    "no-readers": "no later head is in the group into which the path leads",
    "few-prompts": "too few of the prompts have the role's rows or a changed answer",
    "same-pattern": "a counterfactual leaves the role's pattern alone, so its patch shows nothing",
    "stale-keys": "a counterfactual moves the attention and not the role's keys, so the patch "
    "misses it; check that the task brings hidden and masks up to date",
    "moved-tokens": "a counterfactual moves the tokens that are patched, so the patch misses some",
    "later-keys": "the role puts attention on later tokens, which a causal model cannot see",
    "one-key": "one key alone does as much, so nothing shows that the keys are pooled",
    "loose-fit": "the heads follow the quantity only loosely, and may follow a related one",
    "flat-suffices": "fixed weights do as well, so nothing shows that the pattern is used",
    "only-erases": "the counterfactual only erases the answer, as breaking the model would",
    "not-enough": "the model fails with the predicted shares put on the predicted keys",
    "idle-heads": "the heads that carry the answer show the pattern only together with others, "
    "which add nothing under this test",
    "rival": "a simple rival pattern describes the heads better",
    "no-lift": "no head shows the pattern",
    "near-lift": "a head is too near the least lift to say whether it shows the pattern",
    "unscored": "no patched row has room above the null to score the pattern",
}
"""What the `reason` of a verdict says."""


@dataclass(frozen=True)
class Thresholds:
    """Checked on constructions and controls, never on whether a trained model fits a paper."""

    gate: float = 0.8
    lift: float = 0.25
    rival: float = 0.15
    fit: float = 0.8
    adds: float = 0.05
    minor: float = 0.1
    supported: float = 0.5
    kept: float = 0.8
    unexplained: float = 0.25
    apart: float = 0.25
    uniform: float = 0.8
    faithful: float = 0.8
    alpha: float = 0.05
    own_gate: float = 0.25
    """Where effects are shares of the model's own change: the least share of the ideal one."""

    def passes_gate(self, effect: float) -> bool:
        """A model that overshoots has not learned the task either."""
        return self.gate <= effect <= 1 / self.gate

    def passed(self, gates: pd.DataFrame, is_own: bool) -> pd.Series:
        """Against its own change a model may be weak, but must clearly move the right way."""
        return gates["low"] > self.own_gate if is_own else gates["effect"].map(self.passes_gate)

    def on_group(self, transfer: Estimate, imposed: Estimate) -> tuple[str, str]:
        """A verdict and its reason, if no other route suffices."""
        if transfer.high < self.minor:
            return "pattern-only", "nothing"
        if imposed.high < self.kept:
            return "refuted", "not-enough"
        if self.minor < transfer.low and transfer.high < self.supported:
            return "minor", "small"
        if not (transfer.low > self.supported and imposed.low >= self.kept):
            return "inconclusive", "undecided"
        return "supported", "carries"

    def on_uniformity(self, low: float, high: float) -> str:
        if low >= self.uniform:
            return "supported"
        return "refuted" if high < self.uniform else "inconclusive"


THRESHOLDS = Thresholds()
_ALTERNATIVES = {
    "lift": (0.1, 0.4, 0.6),
    "rival": (0.05, 0.3),
    "fit": (0.7, 0.9),
    "adds": (0.02, 0.1),
    "supported": (0.3, 0.7, 0.9),
    "kept": (0.6, 0.9),
    "gate": (0.9, 0.95),
    "uniform": (0.6, 0.95),
}
MOVED = {
    (name, value): replace(THRESHOLDS, **{name: value})
    for name, values in _ALTERNATIVES.items()
    for value in values
}
"""The thresholds with one of them moved, to show how much a result rests on it."""
