"""The diagram of tokens by layers: the theory's mechanism, and what is shown of the model's."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from iclprobe.circuits.constructions.construction import PREFIX
from iclprobe.probes.roles import Role
from iclprobe.trained_models.base.seeds import stream
from iclprobe.trained_models.network.model import Model
from iclprobe.trained_models.network.sites import Head, Site, name_heads
from iclprobe.trained_models.tasks import Task

from ..phrases import counted, listed, spoken
from ..verdicts.findings import Measurements, verdicts_of
from ..verdicts.programs import BEST
from ..verdicts.rule import PLAYED
from ..verdicts.swaps import in_query
from .programs import fidelities

KINDS = {
    "played": "role shown",
    "minor": "small part",
    "claimed": "not shown",
    "other": "other head",
    "program": "program",
}
"""Each kind of mark, with its words in the key."""
_MAX_MARKS, _MAX_NAMED_HEADS, _MAX_RUNS, _PROMPTS = 9, 2, 3, 16
_MIN_SHARE = 0.15


@dataclass(frozen=True)
class Mark:
    """Some heads' work: the tokens of column `target` read those of `sources`, if any are known."""

    layers: tuple[int, ...]
    label: str
    kind: str
    target: int
    sources: tuple[int, ...] = ()
    note: str = ""
    claim: str = ""

    @property
    def span(self) -> tuple[int, int]:
        """Its first and last column."""
        return min((self.target, *self.sources)), max((self.target, *self.sources))

    @property
    def where(self) -> str:
        """Its layers, with each unbroken run as a range."""
        steps = groupby(enumerate(self.layers), lambda pair: pair[1] - pair[0])
        runs = [[layer for _, layer in run] for _, run in steps]
        if len(runs) > _MAX_RUNS:
            return f"{self.layers[0]}…{self.layers[-1]}"
        return ", ".join(f"{run[0]}–{run[-1]}" if run[1:] else str(run[0]) for run in runs)


@dataclass(frozen=True)
class Diagram:
    columns: Sequence[str]
    theory: Sequence[Mark]
    """From the first layer to the last, as is `model`."""
    model: Sequence[Mark]
    construction: str
    """The one that gives the theory's layers, if any does."""
    left_out: int
    """The model's marks for which there is no room."""

    @property
    def key(self) -> dict[str, str]:
        used = {mark.kind for mark in (*self.theory, *self.model)}
        return {kind: words for kind, words in KINDS.items() if kind in used}


def diagram(findings: Measurements, construction: Model | None) -> Diagram:
    columns = _Columns(findings.model.task)
    theory = _declared(findings, construction, columns)
    listed_roles = (role for role in findings.roles if not role.observed_only)
    # The most telling come first, and so are the last to be left out.
    marks = [*_read(findings, columns), *_played(findings, columns), *_others(findings, columns)]
    return Diagram(
        findings.model.task.regions,
        _by_layer(theory) or [_claimed(findings, role, (), columns) for role in listed_roles],
        _by_layer(marks[:_MAX_MARKS]),
        construction.name.removeprefix(PREFIX).partition(",")[0] if construction and theory else "",
        len(marks[_MAX_MARKS:]),
    )


class _Columns:
    """Finds the task's region that best stands for some tokens."""

    def __init__(self, task: Task) -> None:
        self.batch = task.sample(_PROMPTS, stream(0), task.conditions[0])
        self.regions = torch.stack([self.batch.mask(name) for name in task.regions]).double()

    def of(self, weights: Float[Tensor, "batch pos"]) -> int:
        """The region with most of the weight and, where regions overlap, the smallest such."""
        held = (self.regions * weights).sum(dim=(1, 2))
        sizes = self.regions.sum(dim=(1, 2))
        return int(sizes.where(held >= 0.999 * held.max(), torch.inf).argmin())

    def covering(self, weights: Float[Tensor, "batch pos"]) -> tuple[int, ...]:
        """Regions, the heaviest first, until no other would add much of the weight."""
        found, least = [], _MIN_SHARE * weights.sum()
        while (self.regions * weights).sum(dim=(1, 2)).max() > least:
            found.append(self.of(weights))
            weights = weights * (1 - self.regions[found[-1]])
        return tuple(found)

    def named(self, tokens: str) -> int:
        return self.of(self.batch.mask(tokens).double())

    def ends(self, role: Role) -> tuple[int, tuple[int, ...]]:
        """Of the queries that are patched, and of their keys."""
        predicted = role.as_patched.predicted(self.batch)
        return self.of(predicted.sum(dim=2)), self.covering(predicted.sum(dim=1))


def _by_layer(marks: Iterable[Mark]) -> list[Mark]:
    return sorted(marks, key=lambda mark: (mark.layers[0], mark.layers[-1]))


def _layers(heads: Iterable[Head]) -> tuple[int, ...]:
    return tuple(sorted({layer for layer, _ in heads}))


def _who(heads: Sequence[Head]) -> str:
    return name_heads(heads) if len(heads) <= _MAX_NAMED_HEADS else counted(len(heads), "head")


def _only(findings: Measurements, conditions: Sequence[str]) -> str:
    """Names the conditions, unless they are all that there are."""
    is_all = len(conditions) == len(findings.model.task.conditions)
    return "" if is_all else f"on {listed(map(spoken, conditions))}"


def _note(*parts: str) -> str:
    return ", ".join(filter(None, parts))


def _declared(findings: Measurements, construction: Model | None, columns: _Columns) -> list[Mark]:
    circuit = construction.config.circuit if construction else None
    return [
        _claimed(findings, role, _layers(heads), columns)
        for role in findings.roles
        if circuit and (heads := circuit.heads(role.name, role.queries))
    ]


def _claimed(
    findings: Measurements, role: Role, layers: tuple[int, ...], columns: _Columns
) -> Mark:
    played = [c for c, verdict in verdicts_of(findings, role).items() if verdict in PLAYED]
    note = f"shown only {only}" if played and (only := _only(findings, played)) else ""
    kind = "played" if played else "claimed"
    return Mark(layers, role.name, kind, *columns.ends(role), note, role.claim)


def _played(findings: Measurements, columns: _Columns) -> Iterator[Mark]:
    """A head is drawn once for a role: where it plays it or, failing that, has a small part."""
    drawn: set[tuple[Role, Head]] = set()
    for kind, verdicts in (("played", PLAYED), ("minor", ("minor",))):
        for role in findings.roles:
            shown = [c for c, own in verdicts_of(findings, role).items() if own in verdicts]
            alike = defaultdict(list)
            for head in sorted({head for c in shown for head in findings.groups[c, role]}):
                if (role, head) not in drawn:
                    alike[tuple(c for c in shown if head in findings.groups[c, role])].append(head)
                    drawn.add((role, head))
            for conditions, heads in alike.items():
                note = _note(_who(heads), _only(findings, conditions))
                yield Mark(_layers(heads), role.name, kind, *columns.ends(role), note)


def _read(findings: Measurements, columns: _Columns) -> Iterator[Mark]:
    """Where the query reads the variables of the program that the model runs, or is closest to."""
    programs, alike = {own.name: own for own in findings.programs}, defaultdict(list)
    for row in fidelities(findings):
        if row["verdict"] in BEST and row["layers"]:
            said = (row[column] for column in ("program", "verdict", "layers", "untested"))
            alike[tuple(said)].append(row["condition"])
    batch = columns.batch
    is_query = in_query(batch)
    for (name, verdict, layers, untested), conditions in alike.items():
        first, _, last = layers.partition("-")
        held_at = {
            v: at for v, at in programs[name].held_at.items() if v not in untested.split(", ")
        }
        holders = torch.stack([batch.mask(own) for own in held_at.values()])
        yield Mark(
            tuple(range(int(first), int(last or first) + 1)),
            f"reads {listed(held_at)}",
            "program",
            columns.of(is_query.double()),
            columns.covering((holders.any(dim=0) & ~is_query).double()),
            _note(
                f"as {name}" if verdict == "runs" else f"closest to {name}",
                _only(findings, conditions),
            ),
        )


def _others(findings: Measurements, columns: _Columns) -> Iterator[Mark]:
    """The heads that matter and play no role, the strongest first."""
    rows = findings.tables.get("descriptions", pd.DataFrame()).to_dict("records")
    described = {(row["condition"], row["layer"], row["head"]) for row in rows}
    for row in findings.tables["unexplained"].to_dict("records"):
        site = Site.parse(row["site"])
        if (row["condition"], site.layer, site.head) not in described:
            place = {"layer": site.layer, "head": site.head, "queries": site.positions}
            rows.append(row | place | {"label": "matters", "keys": ""})
    seen: dict[tuple[Head, str, str, str], set[str]] = defaultdict(set)
    for row in sorted(rows, key=lambda row: -abs(row["effect"])):
        seen[(row["layer"], row["head"]), row["label"], row["queries"], row["keys"]].add(
            row["condition"]
        )
    alike = defaultdict(list)
    for (head, label, queries, keys), own in seen.items():
        conditions = [c for c in findings.model.task.conditions if c in own]
        ends = columns.named(queries), (columns.named(keys),) if keys else ()
        alike[label, ends, _only(findings, conditions)].append(head)
    for (label, ends, only), heads in alike.items():
        yield Mark(_layers(heads), label, "other", *ends, _note(_who(sorted(heads)), only))
