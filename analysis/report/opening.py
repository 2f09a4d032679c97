"""Whether a model has learned the task, and which claims it bears out, in sentences."""

from collections.abc import Iterable, Sequence

import pandas as pd

from iclprobe.probes.roles import Role
from iclprobe.trained_models.training.evaluation import (
    LEARNED,
    PLATEAU,
    at_last_example,
    share_learned,
)

from ..phrases import counted, interval, listed, number, on
from ..verdicts.findings import Measurements, gates_in_use, unlearned_conditions, verdicts_of
from ..verdicts.rule import THRESHOLDS
from .caveats import caveats


def opening(findings: Measurements) -> str:
    """Whether the model has learned the task, which claims it bears out, and any caveat."""
    failed = unlearned_conditions(findings)
    passed = [c for c in findings.model.task.conditions if c not in failed]
    held = tally(findings, passed) if passed else ""
    return " ".join(filter(None, [learning(findings), held, *caveats(findings)]))


def learning(findings: Measurements) -> str:
    """Whether the model has learned the task."""
    if findings.model.config.sees_answers:
        return (
            "This model is bidirectional and makes several predictions a prompt, so we assume that "
            "it can read the labels. It fails the gate, and no role can be supported."
        )
    gates, failed = findings.tables["gate"], unlearned_conditions(findings)
    if findings.model.reference == "model":
        return _against_itself(gates_in_use(findings))
    ranked = gates.assign(off=(gates["effect"] - 1).abs()).sort_values(
        ["condition", "passed", "off"], ascending=[True, True, False]
    )
    worst = ranked.drop_duplicates("condition")
    follows = listed(f"{_percent(row.effect)} {on([row.condition])}" for row in worst.itertuples())
    is_ideal, reference = findings.model.reference == "ideal", findings.model.reference_name
    changed = "the ideal prediction" if is_ideal else f"the prediction of {reference}"
    evidence = f"when the context changes {changed}, its own follows by {follows}"
    has_not = "has not learned the task" if is_ideal else f"does not follow {reference}"
    gate = f"the gate is {THRESHOLDS.gate:.0%} to {1 / THRESHOLDS.gate:.0%}"
    if len(failed) == len(worst):
        return (
            f"This model {has_not}: {evidence}, and {gate}. No role can be "
            "supported, however plausible its attention looks."
        )
    if failed:
        return (
            f"This model {has_not} {on(failed)}, so no role can be supported "
            f"there: {evidence}, and {gate}."
        )
    if not is_ideal:
        return f"This model follows {reference}, against which effects are measured: {evidence}."
    # The gate is a slope, and cannot see an error that does not depend on the context.
    shares = share_learned(findings.tables["behaviour"])
    for least, how in ((PLATEAU, "is far from"), (LEARNED, "falls short of")):
        if under := list(shares.index[shares < least]):
            where = f"{findings.model.task.ideal_name} {on(under)}"
            return f"This model uses its context, but its loss {how} {where}: {evidence}."
    return f"This model has learned the task: {evidence}."


def _percent(effect: float) -> str:
    """With a decimal where rounding would take it through the gate."""
    crosses = THRESHOLDS.passes_gate(round(effect, 2)) != THRESHOLDS.passes_gate(effect)
    return f"{effect:z.{int(crosses)}%}"


def _against_itself(gates: pd.DataFrame) -> str:
    worst = gates.loc[gates.groupby("condition", sort=False)["effect"].idxmin()]
    follows = listed(f"{row.effect:z.0%} {on([row.condition])}" for row in worst.itertuples())
    text = (
        "Effects are shares of this model's own change. "
        f"Of the ideal one, that is at least {follows}."
    )
    failed = gates[~gates["passed"]].groupby("condition", sort=False)["counterfactual"]
    where = [f"under {listed(names)} {on([condition])}" for condition, names in failed]
    if not where:
        return text
    return (
        f"{text} It is not shown to pass {THRESHOLDS.own_gate:.0%} {listed(where)}, so no role "
        "that is tested there can be supported, and no effect is mapped."
    )


def tally(findings: Measurements, conditions: Sequence[str]) -> str:
    def labels(verdict: str, roles: Iterable[Role]) -> list[str]:
        where = {
            role: [c for c, own in verdicts_of(findings, role).items() if own == verdict]
            for role in roles
        }
        return [
            role.label + f" {on(own)}" * (len(own) < len(findings.model.task.conditions))
            for role, own in where.items()
            if own
        ]

    steps = [role for role in findings.roles if not role.observed_only]
    observed = [role for role in findings.roles if role.observed_only]
    whose, noun = ("construction", "step") if observed else ("theory", "role")
    parts = []
    if supported := labels("supported", steps):
        of = f"Of the {whose}'s {counted(len(steps), noun)}"
        parts.append(f"{of}, the evidence supports {listed(supported)}.")
    elif not labels("redundant", steps):
        parts.append(f"None of the {whose}'s {noun}s is supported {on(conditions)}.")
    if seen := labels("supported", observed):
        parts.append(f"Of what the paper only observed, the evidence supports {listed(seen)}.")
    if redundant := labels("redundant", findings.roles):
        parts.append(f"The model plays {listed(redundant)}, but has another route that suffices.")
    return " ".join(parts)


def behaviour_sentence(findings: Measurements) -> str:
    table = findings.tables["behaviour"]
    last = at_last_example(table).set_index("condition")
    losses = {c: interval(row["loss"], row["low"], row["high"], 3) for c, row in last.iterrows()}
    ideal = findings.model.task.ideal_name
    parts = (
        f"{losses[condition]} {on([condition])} ({ideal} "
        f"{number(last.loc[condition, 'ideal_loss'], 3)}"
        + (")" if pd.isna(share) else f"; {share:z.0%} of the way there from ignoring the context)")
        for condition, share in share_learned(table).items()
    )
    prompts, loss = findings.budget.behaviour_prompts, findings.model.task.loss_name
    return f"At the last example, over {prompts:,} prompts, the {loss} is {listed(parts)}."
