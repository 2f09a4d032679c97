"""What limits a probe's results, in sentences."""

import re

from iclprobe.trained_models.base.intervals import RELIABLE_PROMPTS
from iclprobe.trained_models.network.model import Model

from ..verdicts.budget import USUAL_PROMPTS
from ..verdicts.checks import ideal_peeks, ignores_labels
from ..verdicts.findings import Measurements, unlearned_conditions


def caveats(findings: Measurements) -> list[str]:
    coarse = "For its size it got a coarser probe, in which groups are not pruned."
    found = preview(findings.prompts), coarse * (not findings.budget.is_full)
    return [text for text in (*found, on_model(findings.model), _on_ideal(findings)) if text]


def preview(prompts: int) -> str:
    """The warning that a small sample needs, or nothing."""
    return (
        f"With under {RELIABLE_PROMPTS} prompts the intervals can be too narrow and the gate is "
        "noisy, so take this as a preview."
    ) * (prompts < RELIABLE_PROMPTS)


def on_model(model: Model) -> str:
    """What a reader must know of the model itself, or nothing."""
    return " ".join(filter(None, [warnings_in_origin(model), _leak(model)]))


def warnings_in_origin(model: Model) -> str:
    return " ".join(re.findall(r"WARNING: .*?\.(?= |$)", model.origin))


def _leak(model: Model) -> str:
    """The warning that an encoding needs if it reads the hidden hypothesis, or nothing."""
    if not getattr(model.config.encoding, "additive", False):
        return ""
    return (
        "This model reads the hidden hypothesis through its encoding, which gives each label the "
        "sum of its summands' codes. That is an easier task than the prompts alone set."
    ) + " It ignores the values of its label tokens." * ignores_labels(model)


def _on_ideal(findings: Measurements) -> str:
    return (
        "WARNING: at the first example there is no context, yet the task's ideal and "
        "context_free differ. Check that ideal reads only what the prompt has shown."
    ) * any(ideal_peeks(findings.model.task, c) for c in unlearned_conditions(findings))


def economies(findings: Measurements) -> list[str]:
    """What the model's size made the probe leave out."""
    budget, region = findings.budget, findings.model.task.regions[-1]
    if budget.is_full:
        return []
    mapped = {
        "coarse": "The patching map has only the residual stream, and single heads' outputs at "
        f"“{region}”. A head that matters elsewhere, or through its pattern alone, is not found.",
        "none": "There is no patching map or interchange, so heads that matter but fit no role "
        "are not looked for.",
    }
    return [
        f"Each sample has {budget.prompts} prompts, where a small model gets {USUAL_PROMPTS:,}."
        * (budget.prompts < USUAL_PROMPTS),
        "Groups are not pruned: the heads with a pattern are patched together, less those that "
        "oppose the answer, and some of them may add nothing. No second route is looked for, so a "
        "role that a stronger route hides is not found. Nor is a head excused for attention that "
        "nothing reads.",
        mapped[budget.map],
        "The table of ablations has resampling only, and the thresholds that choose the groups are "
        "not moved.",
    ]
