"""Which heads and prompts the figures of attention show."""

from collections.abc import Sequence
from functools import partial

import pandas as pd
from matplotlib.figure import Figure

from iclprobe.probes.fit import against_quantities
from iclprobe.probes.roles import Role
from iclprobe.probes.views import MeanPattern, attention_against_values, mean_patterns
from iclprobe.trained_models.base.seeds import stream
from iclprobe.trained_models.network.hooks import attention_patterns
from iclprobe.trained_models.network.sites import Head, Site, name_heads, parse_heads
from iclprobe.trained_models.tasks import Batch

from ..figures import attention
from ..figures.saving import Drawing
from ..figures.style import prompts_title
from ..verdicts.edits import Heads
from ..verdicts.findings import Measurements, rows_of
from .page import file_stems

_MAX_FOLLOWING_HEADS = 4
_SINGLE_PROMPTS, _MAX_STACKED_ROWS = 3, 16


def figure_names(roles: Sequence[Role]) -> dict[Role, str]:
    """Roles of one name and queries, as several models have, share a figure."""
    whole = {role: f"{role.name}\n{role.queries}" for role in roles}
    stems = file_stems(whole.values(), unfit=r"\W+")
    return {role: f"pattern-{stems[name]}" for role, name in whole.items()}


def role_patterns(findings: Measurements, condition: str, most: int) -> dict[Role, MeanPattern]:
    """Up to `most` of each role's heads, or failing those its nearest head.

    A mean over prompts would wash out a pattern that depends on content, so such a role gets
    single prompts, one under the other.
    """
    chosen: dict[str, dict[Role, dict[str, Head]]] = {"position": {}, "content": {}}
    for role in (role for role in findings.roles if not role.follows):
        nearest = _highest_lift(findings, condition, role)
        own = dict(list(_titled_members(findings, condition, role).items())[:most])
        chosen[role.depends_on][role] = own or {
            f"{name_heads(nearest)} (no group; highest lift)": nearest[0]
        }
    model, found = findings.model, {}
    if chosen["position"]:
        found = mean_patterns(model, findings.showcase(condition)[0], chosen["position"])
    if chosen["content"]:
        prompts = _single_prompts(findings, condition).chunks(1)
        singles = [mean_patterns(model, one, chosen["content"]) for one in prompts]
        found |= {role: _stacked([one[role] for one in singles]) for role in chosen["content"]}
    return {role: found[role] for role in findings.roles if role in found}


def _single_prompts(findings: Measurements, condition: str) -> Batch:
    """Unlike the showcase they share nothing, so a head that always looks one way is seen to."""
    generator = stream(findings.seed, "single prompts", condition)
    return findings.model.task.sample(_SINGLE_PROMPTS, generator, condition)


def _stacked(singles: list[MeanPattern]) -> MeanPattern:
    """As many prompts as keep the rows legible. A row is labelled by its prompt and its query."""
    tallest = max(1, *(len(one.predicted) for one in singles))
    scored = [one for one in singles if len(one.predicted)] or singles
    shown = scored[: max(1, _MAX_STACKED_ROWS // tallest)]
    return MeanPattern(
        pd.concat(dict(enumerate(one.predicted for one in shown))),
        {
            head: pd.concat(dict(enumerate(one.observed[head] for one in shown)))
            for head in shown[0].observed
        },
    )


def followed(findings: Measurements, role: Role) -> Figure:
    """The role's heads from the first to the last, or failing those the one with most lift."""
    points, most = {}, _MAX_FOLLOWING_HEADS
    for condition in findings.model.task.conditions:
        batch, _ = findings.showcase(condition)
        heads = findings.groups[condition, role] or _highest_lift(findings, condition, role)
        places = (round(i * (len(heads) - 1) / (most - 1)) for i in range(most))
        shown = tuple(dict.fromkeys(heads[place] for place in places))
        points[condition] = against_quantities(findings.model, batch, role, shown)
    return attention.against_quantities(points)


def outside_head(findings: Measurements, condition: str, site: Site) -> Drawing:
    """Where a head with no role looks from the site's tokens: on average, and by their content."""
    assert site.layer is not None and site.head is not None
    model, prompts = findings.model, findings.budget.showcase_prompts
    title = f"{name_heads([(site.layer, site.head)])}, {prompts_title(condition)}"
    mean, points = attention_against_values(model, site, condition, findings.seed, prompts)
    if len(points):
        return partial(attention.against_values, mean, points, title)
    pattern = attention_patterns(model, _single_prompts(findings, condition)[:1])
    single = pd.DataFrame(pattern[0, site.layer, site.head].numpy(), mean.columns, mean.columns)
    return partial(attention.mean_and_single, mean, single.loc[mean.index], title)


def _titled_members(findings: Measurements, condition: str, role: Role) -> dict[str, Head]:
    """The largest transfer first, of either sign, where each head's was measured."""
    each = findings.tables.get("heads")
    if each is None or (rows := rows_of(each, condition, role.name, role.queries)).empty:
        return {name_heads([head]): head for head in findings.groups[condition, role]}
    return {
        row.heads + " (opposing)" * (row.part == "opposing"): parse_heads(row.heads)[0]
        for row in rows.sort_values(
            "transfer", key=abs, ascending=False, kind="stable"
        ).itertuples()
    }


def _highest_lift(findings: Measurements, condition: str, role: Role) -> Heads:
    scores = rows_of(findings.tables["attention"], condition, role.name, role.queries)
    best = scores.loc[scores["lift"].fillna(scores["overlap"]).fillna(-1).idxmax()]
    return ((int(best["layer"]), int(best["head"])),)
