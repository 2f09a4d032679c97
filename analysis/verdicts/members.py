"""The heads of each group, one by one. A group's figures can hide that its members differ."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pandas as pd

from iclprobe.probes.roles import Role
from iclprobe.trained_models.base.intervals import Estimate
from iclprobe.trained_models.network.sites import Head, name_heads

from .edits import Edits, Whole, sites_of
from .evidence import Sample
from .groups import Group
from .trial import ends, with_ends

_COLUMNS = (
    *("condition", "role", "queries", "heads", "part", "lift"),
    *(column for name in ("transfer", "lost", "uniformity") for column in with_ends(name)),
    "disagree",
)


def each_head(
    sample: Sample, groups: Sequence[Group], lifts: Mapping[Role, Estimate], apart: float
) -> pd.DataFrame:
    """What a head transfers when it is patched alone, and what is lost when it is ablated alone.

    The two `disagree` if their 95% intervals are more than `apart` from each other.
    """
    rows = [_row(sample, group, head, lifts[group.role], apart) for group, head in _of(groups)]
    return pd.DataFrame(rows, columns=_COLUMNS).astype({"disagree": bool})


def runs(sample: Sample, groups: Sequence[Group]) -> Iterator[Edits]:
    """Those that `each_head` needs."""
    for group, head in _of(groups):
        yield from (_ablating(group, head), *sample.transfer_runs(group.role, (head,)))


def _of(groups: Sequence[Group]) -> list[tuple[Group, Head]]:
    return [(group, head) for group in groups for head in (*group.heads, *group.opposing)]


def _row(sample: Sample, group: Group, head: Head, lifts: Estimate, apart: float) -> dict[str, Any]:
    role, index = group.role, sample.model.shape.heads.index(head)
    transfers = sample.transfers(role, (head,), (), 0.05).values()
    transfer = min(transfers, key=lambda found: abs(found.value))
    lost = sample.lost(_ablating(group, head))
    row = {
        "condition": sample.condition,
        "role": role.name,
        "queries": role.queries,
        "heads": name_heads([head]),
        "part": "member" if head in group.heads else "opposing",
        "lift": float(lifts.value[index]),
        "disagree": max(transfer.low - lost.high, lost.low - transfer.high) > apart,
    }
    if role.claims_uniformity and not sample.model.config.is_signed:
        row |= ends("uniformity", sample.head_uniformity(role, 0.05).at(index))
    return row | ends("transfer", transfer) | ends("lost", lost)


def _ablating(group: Group, head: Head) -> Edits:
    return (Whole(sites_of(group.role.test, (head,))),)
