"""What a user passes to a causal test, checked and put in one form."""

from collections.abc import Iterable, Iterator, Sequence

from iclprobe.trained_models.base.errors import InputError, require_count
from iclprobe.trained_models.base.seeds import stream
from iclprobe.trained_models.network.model import Model
from iclprobe.trained_models.network.sites import Site
from iclprobe.trained_models.tasks import Batch

from .pairs import Pairs

Group = Sequence[Site]
"""Sites that are patched together."""
Sites = Site | str | Iterable[Site | str | Iterable[Site | str]]
"""A site, or a list of them. An inner list, or `"L0.mlp + L1.mlp"`, is patched together."""


def as_groups(sites: Sites) -> list[Group]:
    groups: list[Group] = [_as_group(entry) for entry in as_list(sites)]
    if not groups or not all(groups):
        raise InputError("a list of sites is empty; give at least one, like L2H0.z@labels")
    return groups


def chosen_pairs(
    model: Model, counterfactual: str | None, condition: str | None, prompts: int, seed: int
) -> Iterator[Pairs]:
    """The same prompts for nodes and for edges, so that they can be compared row by row."""
    require_count("prompts", prompts, 2)
    task = model.task
    for name in task.chosen_conditions(condition):
        for change in task.counterfactuals if counterfactual is None else [counterfactual]:
            yield Pairs.sample(task, name, change, prompts, stream(seed, "patch", name, change))


def ablation_prompts(
    model: Model, condition: str | None, prompts: int, seed: int
) -> Iterator[tuple[str, Batch, Batch]]:
    """Each condition, its prompts and as many unrelated ones: the same for nodes and for edges."""
    require_count("prompts", prompts, 2)
    for name in model.task.chosen_conditions(condition):
        generator = stream(seed, "ablate", name)
        batch, reference = (model.task.sample(prompts, generator, name) for _ in range(2))
        yield name, batch, reference


def _as_group(entry: object) -> list[Site]:
    group = []
    for site in as_list(entry):
        if isinstance(site, str):
            group += [Site.parse(text.strip()) for text in site.split(" + ")]
        elif isinstance(site, Site):
            group.append(site)
        else:
            raise InputError(f"{site!r:.60} is not a site; give a Site, or text like L2H0.z@labels")
    return group


def as_list(value: object) -> list[object]:
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
