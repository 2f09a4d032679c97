"""What a reader should know beside the verdicts, in sentences."""

from collections.abc import Iterator

from ..phrases import counted, interval, listed, named, on
from ..verdicts.checks import loss_of_a_wrong_answer
from ..verdicts.findings import Measurements
from ..verdicts.rule import PLAYED, THRESHOLDS

_SLIGHT = 0.005


def remarks(findings: Measurements) -> list[str]:
    found = on_groups(findings)
    for head, rows in findings.tables["unexplained"].groupby("heads", sort=False):
        row = rows.loc[rows["effect"].abs().idxmax()]
        found.append(
            f"{head} matters but fits no role {on(rows['condition'])}: patching "
            f"{row['site']} under {row['counterfactual']} has an effect of "
            f"{interval(row['effect'], row['low'], row['high'])} {on([row['condition']])}."
            + _left_out(findings, head, row["condition"])
        )
    knockout = findings.tables["knockout"]
    for (condition, name), rows in knockout.groupby(["condition", "role"], sort=False):
        row = rows.iloc[-1]  # Of all the role's groups together.
        roles = (r for r in findings.roles if r.name == name and r.queries in set(rows["queries"]))
        keeps = listed(dict.fromkeys(role.keeps_name for role in roles))
        slight = _SLIGHT * loss_of_a_wrong_answer(findings.model.task, condition)
        reading = (
            "so the model relies on more than that"
            if row["low"] > slight
            else f"which may be under {slight:.2g}, so no more is shown to be needed"
        )
        found.append(
            f"Confined to {keeps}, the {name} heads change the loss {on([condition])} by "
            f"{interval(row['rise'], row['low'], row['high'], 3)}, {reading}."
        )
    return found


def _left_out(findings: Measurements, head: str, condition: str) -> str:
    played = findings.verdicts.query(f"condition == @condition and verdict in {PLAYED}")
    roles = [row.role for row in played.itertuples() if head in row.with_pattern.split()]
    return f" It has the pattern of {roles[0]}, but is not in its group." if roles else ""


def on_groups(findings: Measurements) -> list[str]:
    return [*_outside(findings), *_disagreements(findings)]


def _outside(findings: Measurements) -> Iterator[str]:
    played = set(findings.verdicts.query(f"verdict in {PLAYED}")["condition"])
    for condition, rows in findings.tables["outside"].groupby("condition", sort=False):
        row = rows.loc[rows["effect"].abs().idxmax()]
        if abs(row["effect"]) >= THRESHOLDS.unexplained and condition in played:
            yield (
                f"The supported roles leave something out {on([condition])}: patching the "
                f"{counted(len(row['heads'].split()), 'head')} outside them, all together, has an "
                f"effect of {interval(row['effect'], row['low'], row['high'])} under "
                f"{row['counterfactual']}."
            )


def _disagreements(findings: Measurements) -> Iterator[str]:
    heads = findings.tables["heads"]
    for (role, queries), rows in heads[heads["disagree"]].groupby(["role", "queries"], sort=False):
        yield (
            f"Patching and ablation disagree about {named(list(rows['heads'].unique()))} in "
            f"{role} ({queries}), {on(rows['condition'].unique())}; see the heads one by one."
        )
