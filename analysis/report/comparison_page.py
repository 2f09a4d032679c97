"""The page of `iclprobe compare` and of a sweep."""

import textwrap
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import pandas as pd
import torch

from iclprobe.probes.roles import Role
from iclprobe.trained_models.base.seeds import stream
from iclprobe.trained_models.tasks import Task
from iclprobe.trained_models.training.evaluation import share_learned

from ..figures import attention, curves
from ..figures.style import name_prompts
from ..phrases import listed, on, spoken
from ..verdicts.findings import CLAIM, NOT_JUDGED, Lineup, Measurements, unlearned_conditions
from ..verdicts.programs import BEST
from ..verdicts.trial import as_judged
from .caveats import on_model, preview, warnings_in_origin
from .claims import result
from .page import Page, provenance
from .patterns import figure_names, role_patterns
from .probe_page import describe
from .programs import MEANINGS, fidelities, program_sentence

_MAX_NAMED = 3
_MAX_DRAWN, _MAX_HEADS = 8, 2
_LABEL_WIDTH = 26


def comparison_page(comparison: Lineup, command: str = "compare") -> Page:
    """Figures show the first few models, and tables all."""
    every = comparison.findings
    drawn = {_wrapped(name): found for name, found in list(every.items())[:_MAX_DRAWN]}
    first = next(iter(every.values()))
    same_task = len({_problem(found.model.task) for found in drawn.values()}) == 1
    losses = {name: found.tables["behaviour"] for name, found in drawn.items()}
    ideal = first.model.task.ideal_name
    loss = first.model.task.loss_name if same_task else "loss"
    figures = {"behaviour": curves.loss_by_example(losses, same_task, ideal, loss)}

    conditions = list(dict.fromkeys(c for f in drawn.values() for c in f.model.task.conditions))
    for condition in conditions:
        scores = {
            name: found.tables["attention"].query("condition == @condition")
            for name, found in drawn.items()
            if condition in found.model.task.conditions
        }
        figures[f"heads-by-roles-{condition}"] = lifts = attention.heads_by_roles(scores)
        name_prompts(lifts, [condition])

    maps: dict[str, dict[str, dict[str, pd.DataFrame]]] = defaultdict(lambda: defaultdict(dict))
    roles: dict[str, Role] = {}
    figure_of = figure_names([role for found in drawn.values() for role in found.roles])
    for name, found in drawn.items():
        for condition in found.model.task.conditions:
            for role, pattern in role_patterns(found, condition, _MAX_HEADS).items():
                if pattern.predicted.empty:
                    continue
                own, roles[figure_of[role]] = maps[figure_of[role]][condition], role
                if not any(pattern.predicted.equals(other) for other in own.values()):
                    own[f"predicted for\n{name}" if own or not same_task else "predicted"] = (
                        pattern.predicted
                    )
                own |= {f"{name}\n{head}": cells for head, cells in pattern.observed.items()}
    figures |= {name: attention.side_by_side(own) for name, own in maps.items()}

    names = ("verdicts", "gate", "programs", "behaviour", "attention")
    tables = {name: comparison.table(name) for name in names if name in first.tables}
    context = {
        "title": " · ".join(every) if len(every) <= 3 else f"{len(every)} models",
        "opening": opening(comparison),
        "models": [_summary(name, found) for name, found in every.items()],
        "claims": _claims(comparison),
        "programs": _programs(comparison),
        "described": {(p.name, p.claim): p for f in every.values() for p in f.programs}.values(),
        "meanings": MEANINGS,
        "drawn": len(drawn),
        "heads_drawn": _MAX_HEADS,
        "same_task": same_task,
        "conditions": conditions,
        "roles": roles,
    }
    arguments = {"models": list(every), "prompts": first.prompts, "seed": first.seed}
    run = provenance(command, arguments, *(found.model for found in every.values()))
    return Page("comparison.html", run, tables, figures, context)


def opening(comparison: Lineup) -> str:
    differs = comparison.differs()
    names = dict.fromkeys(f"{role} ({queries})" for _, role, queries in differs.index[differs])
    if names:
        text = (
            f"The verdicts differ on {int(differs.sum())} of {len(differs)} claims, which concern "
            f"{listed(names)}."
        )
    elif (comparison.verdicts != NOT_JUDGED).sum(axis=1).max() > 1:
        text = "Wherever a claim was judged on several models, they got the same verdict."
    else:
        text = "No claim was judged on more than one model."
    text += _leading_programs(comparison)
    for name, found in comparison.findings.items():
        if failed := unlearned_conditions(found):
            is_ideal = found.model.reference == "ideal"
            fails = "has not learned the task" if is_ideal else "fails the gate"
            text += f" {name} {fails} {on(failed)}."
        if found.model.reference != "ideal":
            text += f" {name}'s effects are measured against {found.model.reference_name}."
        if warned := warnings_in_origin(found.model):
            text += " " + warned.replace("WARNING:", f"WARNING for {name}:")
    fewest = min(found.prompts for found in comparison.findings.values())
    return f"{text} {preview(fewest)}".strip()


def _leading_programs(comparison: Lineup) -> str:
    """A sweep has too many models to name."""
    models = defaultdict(list)
    for name, found in comparison.findings.items():
        for row in (row for row in fidelities(found) if row["verdict"] in BEST):
            models[row["condition"], row["program"], row["verdict"]].append(name)
    return "".join(
        f" On {spoken(condition)} prompts, {program} is "
        f"{'run by' if verdict == 'runs' else 'the closest program for'} "
        f"{listed(names) if len(names) <= _MAX_NAMED else f'{len(names)} models'}."
        for (condition, program, verdict), names in models.items()
    )


def _wrapped(name: str) -> str:
    """A long name would run into its neighbours in a figure, so it breaks after a hyphen."""
    return textwrap.fill(name.replace("-", "- "), _LABEL_WIDTH).replace("- ", "-")


def _problem(task: Task) -> tuple[object, ...]:
    """What is asked of a model, whatever it was trained on."""
    batches = (task.sample(4, stream(0), condition) for condition in task.conditions)
    answers = torch.cat([part for own in batches for part in (task.ideal(own), own.targets)])
    return task.conditions, task.length, *answers.flatten().tolist()


def _summary(name: str, found: Measurements) -> dict[str, Any]:
    failed = unlearned_conditions(found)
    shares = share_learned(found.tables["behaviour"])
    return {
        "name": name,
        "description": describe(found.model),
        "program": program_sentence(found),
        "origin": found.model.origin,
        "caveat": on_model(found.model),
        "is_pruned": found.budget.is_full,
        "learning": [(c, f"{share:z.0%}", c not in failed) for c, share in shares.items()],
    }


def _programs(comparison: Lineup) -> list[Mapping[str, Any]]:
    """For each condition and program, every model's row of fidelity, or None where it has none."""
    every = comparison.findings
    known = {program.name: program for found in every.values() for program in found.programs}
    rows: dict[tuple[str, str], dict[str, Any]] = defaultdict(dict)
    for name, found in every.items():
        for row in fidelities(found):
            rows[row["condition"], row["program"]][name] = row
    return [
        {"condition": condition, "program": known[program], "results": [*map(own.get, every)]}
        for (condition, program), own in rows.items()
    ]


def _claims(comparison: Lineup) -> list[Mapping[str, Any]]:
    """For each claim, its row of every model's verdicts, or None where it was not judged."""
    rows = {
        (*(row[key] for key in CLAIM), name): row | {"sentence": result(found, row)}
        for name, found in comparison.findings.items()
        for row in as_judged(found.verdicts).to_dict("records")
    }
    return [
        dict(zip(CLAIM, claim, strict=True))
        | {"differs": differs, "results": [rows.get((*claim, m)) for m in comparison.findings]}
        for claim, differs in comparison.differs().items()
    ]
