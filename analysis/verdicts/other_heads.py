"""Which heads matter though they play no role, and the tables that describe them."""

from collections.abc import Iterable, Sequence
from itertools import product
from typing import Any

import pandas as pd

from iclprobe.probes.roles import Quantities, Role
from iclprobe.trained_models.base.intervals import MIN_PROMPTS
from iclprobe.trained_models.network.model import Model
from iclprobe.trained_models.network.sites import Head, Site, name_heads, parse_heads

from .budget import Budget
from .descriptions import Description, Subject, describe
from .edits import Whole
from .evidence import Sample
from .rule import PLAYED, THRESHOLDS
from .trial import ends, with_ends
from .wording import label, sentence

MAX_HEADS = 8
"""In each condition, a probe describes the strongest this many."""

_ADDRESS = ("condition", "layer", "head", "queries", "counterfactual")
_SIZES = (*with_ends("effect"), *with_ends("lost"))
COLUMNS = {
    "descriptions": (
        *(*_ADDRESS, "keys", "label", "sentence", "described", *_SIZES, "fit", *with_ends("kept")),
        *("restored", "control", "control_restored", "formula", "spare_terms"),
        *("together_heads", *with_ends("together")),
    ),
    "effect_by_value": (*_ADDRESS, "value", *_SIZES),
}
_SCAN = ("layer", "head", "positions", "counterfactual", "effect", "low", "high")


def other_heads(
    model: Model,
    roles: Sequence[Role],
    quantities: Quantities,
    verdicts: pd.DataFrame,
    patching: pd.DataFrame,
    budget: Budget,
    seed: int,
) -> dict[str, pd.DataFrame]:
    """The heads that matter and play no role, from the tables of one condition.

    A model too large for a full map has none.
    """
    if not budget.is_full:
        return _tables("", ())
    effects = patching.query("component == 'z'").dropna(subset="head")
    if model.reference == "model" and effects["effect"].isna().all():
        return _tables("", ())  # It fails the gate, so no share of its own change means anything.
    (condition,) = patching["condition"].unique()
    played = verdicts[verdicts["verdict"].isin(PLAYED)]
    heads = sorted({*model.shape.heads} - {*parse_heads(" ".join(played["heads"]))})
    sample = Sample(model, roles, condition, budget.map_prompts, seed, "map")
    mattering = [subject for subject, matters in _strongest(sample, heads, effects) if matters]
    subjects = sorted(mattering[:MAX_HEADS], key=lambda subject: subject.head)
    prompts = max(MIN_PROMPTS, budget.prompts // 2)
    return _tables(condition, describe(sample, subjects, quantities, prompts, seed))


def _scan(
    sample: Sample, heads: Sequence[Head], counterfactuals: Sequence[str | None]
) -> pd.DataFrame:
    """Each head's effect in each region. With no counterfactual, the share lost without it."""
    cases = list(product(heads, sample.model.task.regions, counterfactuals))
    patches = [Whole((Site("z", *head, region),), name) for head, region, name in cases]
    sample.prepare((patch,) for patch in patches)
    sizes = (
        sample.effect(patch, 0.05)[list(_SCAN[-3:])]
        if patch.counterfactual
        else sample.lost((patch,))
        for patch in patches
    )
    rows = [(*head, *rest, *size) for (head, *rest), size in zip(cases, sizes, strict=True)]
    return pd.DataFrame(rows, columns=_SCAN)


def _mattering(scan: pd.DataFrame) -> pd.DataFrame:
    return scan[(scan["effect"].abs() >= THRESHOLDS.minor) & (scan["low"] * scan["high"] > 0)]


def _of(scan: pd.DataFrame, head: Head) -> pd.DataFrame:
    return scan[(scan["layer"] == head[0]) & (scan["head"] == head[1])]


def _strongest(
    sample: Sample, heads: Sequence[Head], effects: pd.DataFrame
) -> list[tuple[Subject, bool]]:
    """Each head's subject, and whether it matters. The strongest come first.

    A head with no effect is ablated too, since it may carry what no counterfactual changes.
    """
    by_effect = _mattering(effects)
    by_loss = _mattering(_scan(sample, [h for h in heads if _of(by_effect, h).empty], [None]))
    tokens = {name: int(sample.batch.mask(name).sum()) for name in sample.model.task.regions}
    found = []
    for head in heads:
        strong = [own for scan in (by_effect, by_loss) if len(own := _of(scan, head))]
        own = (strong or [_of(effects, head)])[0]
        sizes = own["effect"].abs().fillna(0)
        # Regions may overlap. The smallest that does nearly as much is the more exact address.
        near = own["positions"][sizes >= THRESHOLDS.kept * sizes.max()]
        queries = min(near, key=lambda name: (not tokens[name], tokens[name]))
        there = _of(effects, head).query("positions == @queries")
        name = there["counterfactual"].iloc[there["effect"].abs().fillna(0).argmax()]
        found.append((sizes.max(), Subject(head, queries, name), bool(strong)))
    return [(subject, matters) for _, subject, matters in sorted(found, key=lambda own: -own[0])]


def _tables(condition: str, descriptions: Iterable[Description]) -> dict[str, pd.DataFrame]:
    rows: dict[str, list[dict[str, Any]]] = {name: [] for name in COLUMNS}
    for found in descriptions:
        subject = found.subject
        place = (condition, *subject.head, subject.queries, subject.counterfactual)
        address = dict(zip(_ADDRESS, place, strict=True))
        rows["descriptions"].append(address | _row(found))
        rows["effect_by_value"] += [
            address | {"value": value} | ends("effect", effect) | ends("lost", lost)
            for value, (effect, lost) in found.by_value.items()
        ]
    return {name: pd.DataFrame(own, columns=COLUMNS[name]) for name, own in rows.items()}


def _row(found: Description) -> dict[str, Any]:
    terms = [f"{part.weight:+.3g} [{part.term.keys}]" for part in found.formula.parts]
    if found.formula.config.attention != "softmax":
        terms.insert(0, f"{found.formula.constant:.3g}")
    return {
        "keys": found.keys,
        "label": label(found),
        "sentence": sentence(found),
        "described": found.holds,
        **ends("effect", found.effect),
        **ends("lost", found.lost),
        "fit": found.fit,
        **ends("kept", found.check.kept),
        "restored": found.check.restored,
        "control": found.control.kept.value,
        "control_restored": found.control.restored,
        "formula": " ".join(terms) or "0",
        "spare_terms": found.spare,
        "together_heads": name_heads(found.neighbours),
        **ends("together", found.together),
    }
