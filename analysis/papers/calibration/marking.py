"""What each rule says of a known answer, beside the truth."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import nan
from typing import Any

import pandas as pd

from iclprobe.probes.roles import Role
from iclprobe.trained_models.base.intervals import RELIABLE_PROMPTS
from iclprobe.trained_models.base.seeds import stream
from iclprobe.trained_models.network.sites import name_heads, parse_heads

from ...theory import roles_for
from ...verdicts.evidence import Heads
from ...verdicts.findings import CLAIM
from ...verdicts.rule import PLAYED, THRESHOLDS, Thresholds
from ...verdicts.trial import Trial
from . import baselines
from .cases import Case
from .wrong_roles import likenesses, near_roles

VERDICTS, WHOLE_HEADS, ATTENTION = METHODS = ("verdicts", "old rule", "attention alone")
WRONG_UP_TO = 0.8
"""A generated role is wrong if it is no more like the truth than this."""
_KEPT = (*CLAIM, "measure", "heads", "opposing", "verdict", "reason", "transfer")


def marked(case: Case, seed: int, thresholds: Thresholds = THRESHOLDS) -> pd.DataFrame:
    """A row for each method, condition and claim of the model's own theory.

    A role is `true` if its heads carry more than half of the answer. It is `found` if it is
    accepted with none but its own heads, and by the verdicts only if they say rightly whether it is
    redundant. Whatever else is accepted is `false`.
    """
    circuit, rows = case.model.config.circuit, []
    assert circuit is not None
    for row in _answers(case, roles_for(case.model.task), seed, thresholds, alone=False):
        claim = row["role"], row["queries"]
        if claim in case.unclear:
            continue
        truth, heads = set(circuit.heads(*claim)), set(parse_heads(row["heads"]))
        share = case.shares.get(claim, 1.0) if truth else 0.0
        is_true, is_right = share > THRESHOLDS.supported, heads <= truth
        if row["measure"] != "effect":
            if circuit.uniform is None:
                continue
            is_true, is_right = circuit.uniform, True
        names_it = (row["verdict"] == "redundant") == (claim in case.redundant)
        is_found = row["accepted"] and is_true and is_right
        rows.append(
            row
            | {
                "share": share,
                "true": is_true,
                "found": is_found and (names_it or row["method"] != VERDICTS),
                "whole": is_found and truth <= heads | set(parse_heads(row["opposing"])),
                "false": row["accepted"] and not is_found,
            }
        )
    return pd.DataFrame(rows)


def marked_near_roles(case: Case, seed: int) -> pd.DataFrame:
    """A row for each method, condition and generated role, with its `likeness` to the truth."""
    model, circuit = case.model, case.model.config.circuit
    assert circuit is not None
    true = [role for role in roles_for(model.task) if circuit.heads(role.name, role.queries)]
    near = list(near_roles(model, true))
    table = pd.DataFrame(_answers(case, near, seed, THRESHOLDS, alone=True))
    found = {
        (condition, role.name, role.queries): likeness
        for condition in model.task.conditions
        for batch in [model.task.sample(RELIABLE_PROMPTS, stream(seed, "likeness"), condition)]
        for role, likeness in likenesses(model, batch, near, true).items()
    }
    table = table[table["measure"] == "effect"]
    return table.assign(likeness=table.set_index(CLAIM).index.map(found))


def _answers(
    case: Case, roles: Sequence[Role], seed: int, thresholds: Thresholds, alone: bool
) -> Iterator[dict[str, Any]]:
    """With `alone`, as if each role were the only one asked, with no other to correct for."""
    trial = Trial(case.model, roles, RELIABLE_PROMPTS, seed)
    if alone:
        single = thresholds.alpha / len(trial.testing)
        thresholds = replace(
            thresholds, alpha=single * thresholds.alpha / trial.corrected_alpha(thresholds)
        )
    (judgement,) = trial.judge([thresholds])
    learned = judgement.gates.groupby("condition")["passed"].all()
    for row in judgement.verdicts.to_dict("records"):
        own = {"method": VERDICTS, "accepted": row["verdict"] in PLAYED}
        yield {name: row[name] for name in _KEPT} | own | {"learned": learned[row["condition"]]}
    for condition, sample in trial.choosing.items():
        alpha = trial.corrected_alpha(thresholds)
        old = baselines.by_whole_heads(sample, trial.testing[condition], roles, alone, alpha)
        for role in roles:
            named: dict[str, Heads] = {
                WHOLE_HEADS: old[role] if learned[condition] else (),
                ATTENTION: baselines.by_attention(sample, role),
            }
            for method, heads in named.items():
                yield dict.fromkeys(_KEPT, "") | {
                    **dict(zip(CLAIM, (condition, role.name, role.queries), strict=True)),
                    "measure": "effect",
                    "heads": name_heads(heads),
                    "transfer": nan,
                    "method": method,
                    "accepted": bool(heads),
                    "learned": learned[condition],
                }
