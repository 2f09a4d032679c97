"""What each rule says of a known answer, beside the truth."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from iclprobe.probes.roles import Role
from iclprobe.trained_models.base.intervals import RELIABLE_PROMPTS
from iclprobe.trained_models.base.seeds import stream
from iclprobe.trained_models.network.sites import name_heads, parse_heads

from ...theory import roles_for
from ...verdicts.edits import Heads
from ...verdicts.findings import CLAIM
from ...verdicts.rule import PLAYED, THRESHOLDS, Thresholds
from ...verdicts.trial import Trial
from . import baselines
from .cases import Case
from .wrong_roles import likenesses, near_roles

VERDICTS, WHOLE_HEADS, ATTENTION = METHODS = ("verdicts", "old rule", "attention alone")
WRONG_UP_TO = 0.8
"""A generated role is wrong if it is no more like the truth than this."""
MODEL = ["family", "seed", "grade"]
"""The columns that name a judged model."""
AS_SHIPPED = "as shipped"
SHIPPED: Mapping[str, Thresholds] = {AS_SHIPPED: THRESHOLDS}


def marked(case: Case, seed: int, variants: Mapping[str, Thresholds] = SHIPPED) -> pd.DataFrame:
    """A row for each method, condition and claim of the model's own theory, and for the verdicts
    under each of the `variants` of their `thresholds`.

    A role is `true` if its heads carry more than half of the answer. It is `found` if it is
    accepted with none but its own heads, and by the verdicts only if they say rightly whether it is
    redundant. Whatever else is accepted is `false`.
    """
    circuit, rows = case.model.config.circuit, []
    assert circuit is not None
    for row in _answers(case, roles_for(case.model.task), seed, variants, alone=False):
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
    table = pd.DataFrame(_answers(case, near, seed, SHIPPED, alone=True))
    found = {
        (condition, role.name, role.queries): likeness
        for condition in model.task.conditions
        for batch in [model.task.sample(RELIABLE_PROMPTS, stream(seed, "likeness"), condition)]
        for role, likeness in likenesses(model, batch, near, true).items()
    }
    table = table[table["measure"] == "effect"]
    return table.assign(likeness=table.set_index(CLAIM).index.map(found))


def _answers(
    case: Case, roles: Sequence[Role], seed: int, variants: Mapping[str, Thresholds], alone: bool
) -> Iterator[dict[str, Any]]:
    """With `alone`, as if each role were the only one asked, with no other to correct for."""
    trial = Trial(case.model, roles, RELIABLE_PROMPTS, seed)
    if alone:
        single = THRESHOLDS.alpha / len(trial.testing)
        alpha = single * THRESHOLDS.alpha / trial.corrected_alpha(THRESHOLDS)
        variants = {name: replace(own, alpha=alpha) for name, own in variants.items()}
    judgements = dict(zip(variants, trial.judge(list(variants.values())), strict=True))
    learned = judgements[AS_SHIPPED].gates.groupby("condition")["passed"].all()
    for name, judgement in judgements.items():
        for row in judgement.verdicts.to_dict("records"):
            yield row | {
                "thresholds": name,
                "method": VERDICTS,
                "accepted": row["verdict"] in PLAYED,
                "learned": learned[row["condition"]],
            }
    for condition, sample in trial.choosing.items():
        alpha = trial.corrected_alpha(variants[AS_SHIPPED])
        old = baselines.by_whole_heads(sample, trial.testing[condition], roles, alone, alpha)
        for role in roles:
            named: dict[str, Heads] = {
                WHOLE_HEADS: old[role] if learned[condition] else (),
                ATTENTION: baselines.by_attention(sample, role),
            }
            for method, heads in named.items():
                yield {
                    **dict(zip(CLAIM, (condition, role.name, role.queries), strict=True)),
                    **{"measure": "effect", "verdict": "", "opposing": ""},
                    "heads": name_heads(heads),
                    "thresholds": AS_SHIPPED,
                    "method": method,
                    "accepted": bool(heads),
                    "learned": learned[condition],
                }


def side_by_side(claims: pd.DataFrame) -> pd.DataFrame:
    """A row for each claim: its verdict, with the other methods' marks in columns of their own."""
    keys, table = [*MODEL, *CLAIM], claims[claims["method"] == VERDICTS].drop(columns="method")
    for prefix, method in (("old_rule_", WHOLE_HEADS), ("attention_", ATTENTION)):
        own = claims[claims["method"] == method].set_index(keys)[["heads", "found", "false"]]
        table = table.merge(own.add_prefix(prefix).reset_index(), how="left", on=keys)
    # They are not asked about uniformity, so they can neither miss nor err there.
    marks = {c: c.endswith("found") for c in table if c.endswith(("_found", "_false"))}
    return table.astype(dict.fromkeys(marks, "boolean")).fillna(marks)
