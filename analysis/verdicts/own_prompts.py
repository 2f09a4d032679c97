"""What is measured on a user's own prompts: behaviour, patching maps, and where heads look."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import pandas as pd
import torch

from iclprobe.circuits.pairs import Pairs
from iclprobe.circuits.patching import patch_effects
from iclprobe.trained_models.base.errors import InputError, require_count
from iclprobe.trained_models.base.intervals import MAX_PROMPTS, MIN_PROMPTS, mean_interval
from iclprobe.trained_models.base.seeds import stream
from iclprobe.trained_models.network.hooks import attention_patterns
from iclprobe.trained_models.network.model import Model
from iclprobe.trained_models.network.sites import Site
from iclprobe.trained_models.tasks import Batch
from iclprobe.trained_models.tasks.prompts.task import (
    PromptTask,
    answer_probability,
    logit_difference,
)

from ..theory import Roles, chosen_roles, named, theories_in
from .budget import MAP_WORK, USUAL_PROMPTS, Budget, work_per_prompt
from .evidence import joined_tables
from .findings import Measurements
from .measuring import beside_verdicts, study_tables
from .rule import THRESHOLDS
from .trial import VERDICT_COLUMNS, Trial, ends

PROMPT = "prompt"
"""The version of a row that is no counterfactual."""
TOP_HEADS, _ATTENTION_ROWS, _WORDS = 8, 64, 3


def measure_prompts(
    model: Model,
    roles: Roles,
    prompts: int | None,
    seed: int,
    full: bool = False,
    on_stage: Callable[[str], None] = lambda stage: None,
    is_brief: bool = False,
) -> Measurements:
    """If it `is_brief`, the map has only the heads at the last token."""
    task = task_of(model)
    if prompts is not None:
        require_count("prompts", prompts, min(MIN_PROMPTS, task.rows), MAX_PROMPTS)
    used = min(task.rows, prompts or (task.rows if full else USUAL_PROMPTS))
    batch, budget = task.sample(used, stream(seed, "rows")), Budget.of(model, prompts, full)
    trial = _trial(model, roles, budget, seed)

    on_stage(f"Running {used:,} rows of {task.file}")
    rows = each_row(model, batch)
    maps = []
    for count, sites in _map(model, batch, full, is_brief):
        for name in task.counterfactuals:
            on_stage(f"Patching {len(sites)} sites on {count} rows, from the {name} prompt")
            other = task.counterfactual(batch[:count], name, stream(seed))
            pairs = Pairs(task, task.conditions[0], name, batch[:count], other, model)
            address = pd.DataFrame(map(vars, sites)).astype({"head": "Int64"})
            maps.append(patch_effects(model, pairs, [[site] for site in sites]).join(address))
    tables = {
        "verdicts": pd.DataFrame(columns=VERDICT_COLUMNS),
        "behaviour": _behaviour(rows),
        "rows": rows,
        "changes": _changes(rows),
        "patching": joined_tables(maps),
    }
    on_stage("Reading the top heads' attention")
    tables["attended"] = _attended(model, batch[:_ATTENTION_ROWS], top_heads(tables["patching"]))
    if trial:
        on_stage("Scoring attention and testing each role")
        tables |= _judged(trial)
        trial.forget_runs()
    studies = {} if is_brief else named("studies", theories_in(roles), task)
    tables |= study_tables(model, studies, used, seed, on_stage)
    tested = trial.roles if trial else ()
    return Measurements(model, used, seed, tested, tables, map=budget.map, studies=studies)


def task_of(model: Model) -> PromptTask:
    assert isinstance(model.task, PromptTask)
    return model.task


def _trial(model: Model, roles: Roles, budget: Budget, seed: int) -> Trial | None:
    if not (own := chosen_roles(model.task, roles)):
        return None
    return Trial(model, own, max(MIN_PROMPTS, budget.prompts), seed, budget.is_full)


def _judged(trial: Trial) -> dict[str, pd.DataFrame]:
    (judgement,), ((condition, fresh),) = trial.judge([THRESHOLDS]), trial.testing.items()
    scores = joined_tables(own.table() for own in fresh.scores.values())
    scores.insert(0, "condition", condition)
    tables = {"verdicts": judgement.verdicts, "gate": judgement.gates, "attention": scores}
    return tables | beside_verdicts(trial, judgement, condition)


@torch.no_grad()
def each_row(model: Model, batch: Batch) -> pd.DataFrame:
    """A row for each of the batch's rows, in the file's order, and for each of its versions."""
    task, found = task_of(model), []
    grid, order = task.grid, batch.hidden["row"].sort().values
    for version, name in enumerate([PROMPT, *task.counterfactuals]):
        for chunk in task.batch(order, version).chunks(model.chunk_size):
            logits, answers = model.outputs(chunk), chunk.hidden["answers"]
            top = logits[:, 0].argmax(dim=-1).cpu()
            numbers = {
                "metric": model.read(logits, chunk),
                "logit_difference": logit_difference(logits, chunk),
                "probability": answer_probability(logits, chunk),
            }
            if not all(own.isfinite().all() for own in numbers.values()):
                raise InputError(f"{model.name} gives NaN or infinite logits; load it in float32")
            rows = [grid.prompts.rows[at] for at in chunk.hidden["row"]]
            signs = chunk.hidden["signs"]
            columns = {
                "row": [row.place for row in rows],
                "version": name,
                "text": [row.versions[version].text for row in rows],
                "answer": [*map(task.spelt, answers, signs > 0)],
                "counterfactual_answer": [*map(task.spelt, answers, signs < 0)],
                **{column: own[:, 0].cpu().double().numpy() for column, own in numbers.items()},
                "top_token": [*map(task.grid.spell, top.tolist())],
                "top_is_answer": ((answers == top[:, None]) & (signs > 0)).any(dim=-1).numpy(),
            }
            found.append(pd.DataFrame(columns))
    return pd.concat(found, ignore_index=True)


def _mean(name: str, values: Any) -> dict[str, float]:
    return ends(name, mean_interval(torch.tensor(values.to_numpy(dtype=float))).at())


def _behaviour(rows: pd.DataFrame) -> pd.DataFrame:
    return pd.DataFrame(
        {
            "version": version,
            "rows": len(own),
            **_mean("logit_difference", own["logit_difference"]),
            **_mean("probability", own["probability"]),
            "prefers_answer": (own["logit_difference"] > 0).mean(),
            "top_is_answer": own["top_is_answer"].mean(),
        }
        for version, own in rows.groupby("version", sort=False)
    )


def _changes(rows: pd.DataFrame) -> pd.DataFrame:
    """How each counterfactual moves the metric: what its effects are shares of."""
    metric = {version: own["metric"] for version, own in rows.groupby("version", sort=False)}
    before = metric.pop(PROMPT).to_numpy()
    return pd.DataFrame(
        {"counterfactual": name, **_mean("change", own - before)} for name, own in metric.items()
    )


def _map(model: Model, batch: Batch, full: bool, is_brief: bool) -> list[tuple[int, list[Site]]]:
    """Sites, and the number of rows for them. The last token is cheap, and gets all the rows."""
    shape, regions = model.shape, model.task.regions
    heads = [Site("z", *head) for head in shape.heads]
    stream_alone = [Site("resid", layer) for layer in range(shape.n_layers)]
    layers = stream_alone + [
        Site(part, layer)
        for part in ("z", "mlp")[: 2 - shape.attn_only]
        for layer in range(shape.n_layers)
    ]
    if is_brief:
        return [(len(batch), [site.at("last") for site in heads])]
    at_the_end = [site.at("last") for site in layers + heads]
    # A patch costs half the layers, at the tokens from its first on. Under hooks it costs them all.
    differs = batch.mask("changed").cumsum(dim=1) > 0
    starts = [(batch.mask(name) & differs).any(dim=0).cumsum(dim=0) > 0 for name in regions[:-1]]
    reach = sum(own.double().mean() for own in starts)
    share = float(reach) / 2 if model.is_fused else len(regions) - 1
    each = share * work_per_prompt(model) * len(model.task.counterfactuals)
    for nodes in (layers + heads, layers, stream_alone):
        count = len(batch) if full else int(MAP_WORK / max(1, each * len(nodes)))
        if count >= min(MIN_PROMPTS, len(batch)):
            break
    elsewhere = [site.at(region) for region in regions[:-1] for site in nodes]
    if (count := max(MIN_PROMPTS, count)) >= len(batch) or not elsewhere:
        return [(len(batch), elsewhere + at_the_end)]
    return [(count, elsewhere), (len(batch), at_the_end)]


def top_heads(patching: pd.DataFrame) -> pd.DataFrame:
    """Under the first counterfactual: the largest effects of single heads, of either sign."""
    own = patching[patching["counterfactual"] == patching["counterfactual"].iloc[0]]
    heads = own.dropna(subset=["head", "effect"]).sort_values("effect", key=abs, ascending=False)
    return heads.drop_duplicates(["layer", "head"]).head(TOP_HEADS)


def attention_from(model: Model, batch: Batch, sites: list[Site]) -> torch.Tensor:
    """[batch, site, key]: each site's head's attention, averaged over the site's tokens."""

    def averaged(rows: slice) -> torch.Tensor:
        chunk = batch[rows]
        patterns, queries = attention_patterns(model, chunk), [s.mask(chunk) for s in sites]
        each = [
            (patterns[:, site.layer, site.head] * own[..., None]).sum(dim=1) / own.sum(1)[:, None]
            for site, own in zip(sites, queries, strict=True)
        ]
        return torch.stack(each, dim=1).double()

    return model.in_chunks(len(batch), averaged)


def _attended(model: Model, batch: Batch, top: pd.DataFrame) -> pd.DataFrame:
    """A row for each top head and set of keys. The sets overlap: an answer may be in a span."""
    task, sites = task_of(model), [*map(Site.parse, top["site"])]
    tokens = task.grid.ids[batch.values[..., 0].long()]
    is_answer = tokens[..., None] == batch.hidden["answers"][:, None]
    signs = batch.hidden["signs"][:, None]
    sets = {
        **batch.masks,
        "the answer": (is_answer & (signs > 0)).any(dim=-1),
        "the other answer": (is_answer & (signs < 0)).any(dim=-1),
    }
    words = task.words(batch)

    def rows(site: Site, attention: torch.Tensor) -> Iterator[dict[str, Any]]:
        has_tokens = attention.isfinite().all(dim=-1)  # A span may be absent from some rows.
        totals: Any = Counter()
        for row in has_tokens.nonzero()[:, 0].tolist():
            for word, weight in zip(words[row][1:], attention[row, 1:].tolist(), strict=True):
                totals[word] += weight
        most = " ".join(repr(word) for word, _ in totals.most_common(_WORDS))
        for name, keys in sets.items() if has_tokens.any() else ():
            share = mean_interval((attention * keys).sum(dim=-1)[has_tokens]).at()
            yield {"site": str(site), "keys": name, **ends("attention", share), "words": most}

    seen = attention_from(model, batch, sites).unbind(dim=1) if sites else ()
    found = [row for site, own in zip(sites, seen, strict=True) for row in rows(site, own)]
    names = ["site", "keys", "attention", "attention_low", "attention_high", "words"]
    return pd.DataFrame(found, columns=names)
