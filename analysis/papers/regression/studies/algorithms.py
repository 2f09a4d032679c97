"""Which algorithm a model runs on a regression or classification task, as tidy tables."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial

import pandas as pd

from iclprobe.analysis.verdicts.evidence import joined_tables
from iclprobe.probes.linear import untrained_twin
from iclprobe.trained_models.base.intervals import RELIABLE_PROMPTS
from iclprobe.trained_models.network.model import Model
from iclprobe.trained_models.network.sites import Site
from iclprobe.trained_models.tasks.regression.families import Mixture

from . import layers, rules, selection
from .readings import Readings, linear_task, shortened, signs_of, worth_patching

PREFIX = "algorithm_"
_MAX_PROMPTS = 4096


def study_tables(
    model: Model, prompts: int, seed: int, on_stage: Callable[[str], None]
) -> dict[str, pd.DataFrame]:
    tables = study_algorithm(model, prompts=prompts, seed=seed, on_stage=on_stage)
    return {PREFIX + name: table for name, table in tables.items()}


def study_algorithm(
    model: Model,
    *,
    prompts: int = 1024,
    seed: int = 0,
    on_stage: Callable[[str], None] = lambda stage: None,
) -> dict[str, pd.DataFrame]:
    """What each layer computes, whether w is used and, in a mixture, how an algorithm is chosen.

    The `answers` table has the conclusions, and the others the evidence. Read-outs are fitted on
    `prompts` prompts (at least 256, at most 4,096), and scored on as many others.
    """
    # Read-outs need more prompts than the stream is wide, and all of them are held in memory.
    model, prompts = shortened(model), min(max(prompts, RELIABLE_PROMPTS), _MAX_PROMPTS)
    subjects = {"none": model}
    if model.is_fused:
        subjects["untrained-model"] = untrained_twin(model, seed)
    taken: dict[str, list[Readings]] = defaultdict(list)
    parts: dict[str, list[pd.DataFrame]] = defaultdict(list)
    for condition in model.task.conditions:
        on_stage(f"Reading each layer's estimate on {condition} prompts")
        readings = {
            name: Readings.take(m, condition, prompts, seed) for name, m in subjects.items()
        }
        for name, own in readings.items():
            taken[name].append(own)
        for name, table in _one_condition(readings, seed).items():
            parts[name].append(table.assign(condition=condition)[["condition", *table.columns]])
    tables = {name: joined_tables(part) for name, part in parts.items()}
    # Where each condition reads the output in its own way, a switched model would be misread.
    if isinstance(model.task, Mixture) and not signs_of(model.task):
        on_stage("Switching the algorithm between prompts")
        tables |= _selection(taken, seed)
        mechanism = rules.which_mechanism(tables["layers"], tables["choice_swaps"])
        tables["answers"].loc[len(tables["answers"])] = ["both", "selection", mechanism]
    seen = linear_task(model).examples - 1
    return tables | {"answers": tables["answers"].assign(examples=seen, prompts=prompts)}


def _one_condition(readings: Mapping[str, Readings], seed: int) -> dict[str, pd.DataFrame]:
    """`readings` are by control, as are the tables of probes."""
    own = readings["none"]
    progress = _by_control({name: layers.progress(each) for name, each in readings.items()})
    holding = layers.with_output(own, rules.holding(progress)["layer"].tolist())
    steps, leads = layers.steps(own, holding)
    probes, sites = _probes(layers.decodability, readings)
    swaps = layers.use(own, sites, own.half // 4, seed) if sites else _no_swaps()
    answers = {
        "optimiser": rules.which_optimiser(steps, leads),
        "w": rules.use_of_weights(probes, swaps.assign(condition=own.condition)),
    }
    return {
        "answers": pd.DataFrame(answers.items(), columns=["question", "answer"]),
        "layers": progress,
        "estimators": layers.estimators(own, holding),
        "steps": steps,
        "leads": leads,
        "w_probes": probes,
        "w_swaps": swaps,
    }


def _selection(pairs: Mapping[str, list[Readings]], seed: int) -> dict[str, pd.DataFrame]:
    pair = pairs["none"]
    probes, sites = _probes(partial(selection.representation, seed=seed), pairs)
    swaps = selection.switches(pair, sites, pair[0].half, seed) if sites else _no_swaps()
    return {"choice_probes": probes, "choice_swaps": swaps}


def _probes(
    probe: Callable[..., pd.DataFrame], subjects: Mapping[str, object]
) -> tuple[pd.DataFrame, list[Site]]:
    """A read-out beside its controls, and the sites at which it is worth patching."""
    tables = {name: probe(each) for name, each in subjects.items()}
    probes = _by_control(tables | {"shuffled-labels": probe(subjects["none"], shuffled=True)})
    return probes, worth_patching(probes, rules.READABLE)


def _by_control(tables: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
    for name, table in tables.items():
        table.insert(2, "control", name)
    return pd.concat(tables.values(), ignore_index=True)


def _no_swaps() -> pd.DataFrame:
    return pd.DataFrame(columns=["layer", "positions", "patch"])
