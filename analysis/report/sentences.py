"""A probe's results in plain sentences, generated from its tables."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd
import torch

from iclprobe.probes.roles import Role
from iclprobe.probes.weighed import LEAST_ROOM
from iclprobe.trained_models.base.intervals import RELIABLE_PROMPTS
from iclprobe.trained_models.base.seeds import stream
from iclprobe.trained_models.network.model import Model
from iclprobe.trained_models.network.sites import name_heads, parse_heads
from iclprobe.trained_models.tasks import Task
from iclprobe.trained_models.training.evaluation import LEARNED, PLATEAU, share_learned

from ..verdicts.budget import USUAL_PROMPTS
from ..verdicts.findings import CLAIM, Measurements, rows_of
from ..verdicts.rule import PLAYED, REASONS, THRESHOLDS
from ..verdicts.trial import with_ends
from .page import interval, number, spoken

Row = dict[str, Any]
_MAX_NAMED, _SLIGHT = 12, 0.005
_PLAIN_LIFT = "which also counts rows that are not patched, and keys that carry nothing."


def listed(words: Iterable[str]) -> str:
    *most, last = words
    return f"{', '.join(most)} and {last}" if most else last


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def on(conditions: Iterable[str]) -> str:
    return f"on {listed(map(spoken, conditions))} prompts"


def unlearned_conditions(findings: Measurements) -> list[str]:
    gates = findings.tables["gate"]
    if findings.model.reference == "model":  # Each role needs only its own counterfactuals.
        passed = _in_use(findings).groupby("condition", sort=False)["passed"].any()
        return list(passed.index[~passed])
    return list(gates.loc[~gates["passed"], "condition"].unique())


def _in_use(findings: Measurements) -> pd.DataFrame:
    used = {name for role in findings.roles for name in role.test.counterfactuals}
    return findings.tables["gate"][findings.tables["gate"]["counterfactual"].isin(used)]


def verdicts_of(findings: Measurements, role: Role) -> dict[str, str]:
    """The role's verdict under each condition."""
    rows = findings.verdicts
    own = rows[(rows["role"] == role.name) & (rows["queries"] == role.queries)]
    return dict(zip(own["condition"], own["verdict"], strict=True))


def opening(findings: Measurements) -> str:
    """Whether the model has learned the task, which claims it bears out, and any caveat."""
    failed = unlearned_conditions(findings)
    passed = [c for c in findings.model.task.conditions if c not in failed]
    held = tally(findings, passed) if passed else ""
    return " ".join(filter(None, [learning(findings), held, *caveats(findings)]))


def caveats(findings: Measurements) -> list[str]:
    coarse = "For its size it got a coarser probe, in which groups are not pruned."
    found = preview(findings.prompts), coarse * (not findings.budget.is_full)
    return [text for text in (*found, on_model(findings.model), _doubtful_ideal(findings)) if text]


def _doubtful_ideal(findings: Measurements) -> str:
    """A good model fails the gate if `ideal` reads what the prompt does not show."""
    task, read = findings.model.task, findings.model.task.readout_positions
    opens_with_context = read[0] * len(read) >= task.length  # As where a run is shown, then asked.
    for condition in () if opens_with_context else unlearned_conditions(findings):
        batch = task.sample(RELIABLE_PROMPTS, stream(0), condition)
        ideal, blind = task.ideal(batch), task.context_free(batch)
        differs = (ideal - blind)[:, 0].norm() > THRESHOLDS.minor * ideal[:, -1].norm()
        if differs and not batch.example_of[:, read[0]].any():
            return (
                "WARNING: at the first example there is no context, yet the task's ideal and "
                "context_free differ. Check that ideal reads only what the prompt has shown."
            )
    return ""


def on_model(model: Model) -> str:
    """What a reader must know of the model itself, or nothing."""
    return " ".join(filter(None, [warnings_in_origin(model), _leak(model)]))


def warnings_in_origin(model: Model) -> str:
    return " ".join(re.findall(r"WARNING: .*?\.(?= |$)", model.origin))


def preview(prompts: int) -> str:
    """The warning that a small sample needs, or nothing."""
    return (
        f"With under {RELIABLE_PROMPTS} prompts the intervals can be too narrow and the gate is "
        "noisy, so take this as a preview."
    ) * (prompts < RELIABLE_PROMPTS)


def _leak(model: Model) -> str:
    """The warning that an encoding needs if it reads the hidden hypothesis, or nothing."""
    if not getattr(model.config.encoding, "additive", False):
        return ""
    text = (
        "This model reads the hidden hypothesis through its encoding, which gives each label the "
        "sum of its summands' codes. That is an easier task than the prompts alone set."
    )
    batch = model.task.sample(8, stream(0), model.task.conditions[0])
    if (labels := batch.masks.get("labels")) is None:
        return text
    spoiled = replace(batch, values=batch.values + labels[..., None])
    is_deaf = torch.allclose(model.predict(spoiled), model.predict(batch), atol=1e-4)
    return text + " It ignores the values of its label tokens." * is_deaf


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
        "role that a stronger route hides is not found.",
        mapped[budget.map],
        "The table of ablations has resampling only, and the thresholds that choose the groups are "
        "not moved.",
    ]


def learning(findings: Measurements) -> str:
    """Whether the model has learned the task."""
    if findings.model.config.sees_answers:
        return (
            "This model is bidirectional and makes several predictions a prompt, so we assume that "
            "it can read the labels. It fails the gate, and no role can be supported."
        )
    gates, failed = findings.tables["gate"], unlearned_conditions(findings)
    if findings.model.reference == "model":
        return _against_itself(_in_use(findings))
    worst = gates.loc[(gates["effect"] - 1).abs().groupby(gates["condition"]).idxmax()]
    follows = listed(f"{row.effect:z.0%} {on([row.condition])}" for row in worst.itertuples())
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


def claims(findings: Measurements) -> list[Row]:
    """For each claim: its `title`, `claim` and `source`, and a sentence for each condition."""
    found = []
    for role in findings.roles:
        rows = findings.verdicts[findings.verdicts["queries"] == role.queries]
        wordings = {
            role.name: (role.label, role.claim),
            f"{role.name}-uniformity": (None, "each such head gives its keys their shares"),
            f"{role.name}-output-uniformity": (None, "the output weighs them by those shares"),
        }
        for name, (title, claim) in wordings.items():
            if own := rows[rows["role"] == name].to_dict("records"):
                results = [row | {"sentence": result(findings, row)} for row in own]
                source = role.source + "; only observed" * role.observed_only
                words = {"title": title or name, "claim": claim, "source": source}
                found.append(words | {"results": results})
    return found


def result(findings: Measurements, row: Row) -> str:
    """The evidence for one row of the verdicts, to follow "On such prompts,"."""
    if row["measure"] != "effect":
        heads, who = row["heads"].split(), row["heads"] or "the output"
        if len(heads) > 1:
            who = f"the {'less' if len(heads) == 2 else 'least'} even of {_named(heads)}"
        return (
            f"{who} overlaps the predicted "
            f"shares by {interval(row['effect'], row['low'], row['high'])}, where "
            f"{THRESHOLDS.uniform} is needed."
        )
    scores = rows_of(findings.tables["attention"], *(row[key] for key in CLAIM))
    if not row["heads"]:
        return _no_group(row, scores)
    placed = " ".join(row[name] for name in ("heads", "opposing", "dropped")).split()
    asides = {
        "With the pattern but against the answer": row["opposing"].split(),
        "With the pattern but adding next to nothing": row["dropped"].split(),
        "Left out, as another pattern fits better": [
            head for head in row["with_pattern"].split() if head not in placed
        ],
    }
    notes = (f"{text}: {_named(heads)}." for text, heads in asides.items() if heads)
    return " ".join([_tested(row), *notes, *_low_lift(row, scores)])


def _low_lift(row: Row, scores: pd.DataFrame) -> Iterator[str]:
    """A verdict rests on the patched rows alone, and the role may be false of the others."""
    lift = scores.set_index(["layer", "head"]).loc[list(parse_heads(row["heads"])), "lift"].max()
    if row["verdict"] in PLAYED and lift < THRESHOLDS.supported:
        yield f"The plain lift is only {number(lift)}, {_PLAIN_LIFT}"


def _tested(row: Row) -> str:
    transfer, imposed, ablated = (
        interval(*(row[column] for column in with_ends(name)))
        for name in ("transfer", "imposed", "ablated")
    )
    s = "s" * (len(row["heads"].split()) == 1)
    shown = f"{_named(row['heads'].split())} show{s} the pattern"
    carried = f"transfer{s} {transfer} of the new answer under {row['weakest']}"
    kept = f"with the predicted shares put in, the model keeps {imposed} of what it can do"
    if row["into"]:
        carried += f", along the path into {_named(row['into'].split(' + '))} alone"
    if row["other_route"]:
        carried += f", with the other route ({_named(row['other_route'].split())}) ablated"
    match row["reason"]:
        case "other-route" if not row["other_route"]:
            return f"{shown} and {carried}, but when ablated, the model still keeps {ablated}."
        case "nothing" if row["transfer_high"] < -THRESHOLDS.minor:
            return f"{shown}, but work{s} against the answer: {transfer} under {row['weakest']}."
        case "nothing" | "small":
            return f"{shown}, but through the predicted keys {carried.replace(' ', ' only ', 1)}."
        case "not-enough":
            return f"{shown} and {carried}, but that pattern is not enough: {kept}."
        case "undecided" if row["transfer_low"] > THRESHOLDS.supported:
            return f"{shown} and {carried}; but {kept}, which does not decide."
        case "undecided" if row["transfer_high"] < THRESHOLDS.supported:
            return f"{shown} and {carried}: too little for support, and perhaps next to nothing."
        case "undecided":
            return f"{shown} and {carried}, which does not decide."
        case reason if row["verdict"] == "inconclusive":
            return f"{shown} and {carried}, but {REASONS[reason]}."
    return f"{shown} and {carried}."


def _no_group(row: Row, scores: pd.DataFrame) -> str:
    if row["reason"] == "rival":
        heads = row["with_pattern"].split()
        has = "has a weighed lift of" if len(heads) == 1 else "have weighed lifts of up to"
        text = f"{_named(heads)} {has} {number(row['lift'])}, but another pattern fits better."
        counts_keys = float(scores["null"].min()) <= 1 - LEAST_ROOM
        return text + counts_keys * " Lift counts attention on these keys, however it is shared."
    if row["reason"] != "no-lift":
        return f"{REASONS[row['reason']]}."
    text = f"no head shows the pattern; the highest weighed lift is {number(row['lift'])}."
    for best in scores[scores["lift"] >= THRESHOLDS.lift].nlargest(1, "lift").itertuples():
        head = name_heads([(best.layer, best.head)])
        text += f" {head} has a plain lift of {number(best.lift)}, {_PLAIN_LIFT}"
    return text


def _named(heads: Sequence[str]) -> str:
    if len(heads) <= _MAX_NAMED:
        return listed(heads)
    return f"{len(heads)} heads from {heads[0]} to {heads[-1]}"


def remarks(findings: Measurements) -> list[str]:
    """What a reader should know beside the verdicts."""
    found = on_groups(findings)
    for head, rows in findings.tables["unexplained"].groupby("heads", sort=False):
        row = rows.loc[rows["effect"].abs().idxmax()]
        found.append(
            f"{head} matters but fits no role {on(rows['condition'])}: patching "
            f"{row['site']} under {row['counterfactual']} has an effect of "
            f"{interval(row['effect'], row['low'], row['high'])} {on([row['condition']])}."
        )
    knockout = findings.tables["knockout"]
    for condition, rows in knockout.groupby("condition", sort=False):
        row = rows.iloc[-1]
        keeps = next(
            role.keeps_name for role in findings.roles if role.keeps and role.name == row["role"]
        )
        slight = _SLIGHT * _loss_of_a_wrong_answer(findings.model.task, condition)
        reading = (
            "so the model relies on more than that"
            if row["low"] > slight
            else f"which may be under {slight:.2g}, so no more is shown to be needed"
        )
        found.append(
            f"Confined to {keeps}, the {row['role']} heads change the loss {on([condition])} by "
            f"{interval(row['rise'], row['low'], row['high'], 3)}, {reading}."
        )
    return found


def _loss_of_a_wrong_answer(task: Task, condition: str) -> float:
    """What another prompt's answer adds to the loss: the task's own unit for it."""
    batch = task.sample(RELIABLE_PROMPTS, stream(0), condition)
    ideal = task.ideal(batch)
    rise = task.loss(ideal.roll(1, dims=0), batch.targets) - task.loss(ideal, batch.targets)
    return float(rise[:, -1].mean())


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
            f"Patching and ablation disagree about {_named(list(rows['heads'].unique()))} in "
            f"{role} ({queries}), {on(rows['condition'].unique())}; see the heads one by one."
        )


def behaviour_sentence(findings: Measurements) -> str:
    table = findings.tables["behaviour"]
    last = table[table["example"] == table["example"].max()].set_index("condition")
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
