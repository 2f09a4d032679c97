"""The figure for a role whose attention follows a quantity, which a mean map would wash out."""

from matplotlib.figure import Figure

from iclprobe.probes.fit import against_quantities
from iclprobe.probes.roles import Role

from ..figures import attention
from ..verdicts.evidence import Heads
from ..verdicts.findings import Findings

_MAX_HEADS = 4


def followed_figure(findings: Findings, role: Role) -> Figure:
    points = {}
    for condition in findings.model.task.conditions:
        batch, _ = findings.showcase(condition)
        heads = _shown(findings, condition, role)
        points[condition] = against_quantities(findings.model, batch, role, heads)
    return attention.against_quantities(points)


def _shown(findings: Findings, condition: str, role: Role) -> Heads:
    """The role's heads from the first to the last, or failing those the one with most lift."""
    if heads := findings.groups[condition, role]:
        places = (round(i * (len(heads) - 1) / (_MAX_HEADS - 1)) for i in range(_MAX_HEADS))
        return tuple(dict.fromkeys(heads[place] for place in places))
    scores = findings.tables["attention"].query(
        "condition == @condition and role == @role.name and queries == @role.queries"
    )
    best = scores.loc[scores["lift"].fillna(-1).idxmax()]
    return ((int(best["layer"]), int(best["head"])),)
