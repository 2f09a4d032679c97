"""Figures 3 to 8: the loss and attention of trained models, and transfer between inputs."""

from collections.abc import Iterator, Mapping
from functools import cached_property, partial

import pandas as pd
import torch

from iclprobe.trained_models.base.intervals import Estimate, lowest
from iclprobe.trained_models.network.model import Model
from iclprobe.trained_models.training.evaluation import LEARNED

from ...figures.curves import curves
from ...figures.style import prompts_title
from ...loading import load
from ...replicate.experiment import Claim, Exhibit, Setup, Writeup, judged
from ...verdicts.rule import THRESHOLDS
from . import figures as draw
from . import measures
from .measures import AGGREGATION, RETRIEVAL, Measures

MIXED = ("retrieval-paper", "retrieval-mixed", "retrieval-paper-block")
SINGLE = {"gaussian": "retrieval-gaussian", "rademacher": "retrieval-rademacher"}
PAPER_LAYERS = {RETRIEVAL: 8, AGGREGATION: 6}
PROMPTS = 2048
# What the paper's "loss of 0", "peaked at" and "put on" are taken to mean.
ZERO, PEAKED, PUT_ON = 0.05, 0.5, 0.8

_KEYS = {RETRIEVAL: "the consistent inputs", AGGREGATION: "the earlier labels"}


class Subject:
    """A model on both kinds of prompt, with the layers at which its attention is read."""

    def __init__(self, model: Model, seed: int) -> None:
        self.model, self.name, self.seed = model, model.name, seed
        self.on = {c: Measures(model, c, PROMPTS, seed) for c in model.task.conditions}

    @cached_property
    def best(self) -> dict[str, int]:
        """For each role, the layer with the most lift, on other prompts than those reported."""
        samples = [Measures(self.model, c, PROMPTS // 8, self.seed, "choose") for c in self.on]
        lifts = {r: torch.stack([s.scores[r].mean("lift") for s in samples]) for r in PAPER_LAYERS}
        return {role: int(lift.mean(dim=0).argmax()) + 1 for role, lift in lifts.items()}

    def layers(self, role: str) -> dict[int, str]:
        """The paper's layer and the best one, each with the words that name it."""
        paper, best = PAPER_LAYERS[role], self.best[role]
        if paper == best:
            return {paper: f"layer {paper} (the paper's, and the best match)"}
        return {paper: f"layer {paper} (the paper's)", best: f"layer {best} (the best match)"}

    @cached_property
    def settling(self) -> pd.DataFrame:
        return self.on["rademacher"].settling(list(self.layers(RETRIEVAL)))

    @cached_property
    def figure_8(self) -> dict[int, torch.Tensor]:
        attention = measures.figure_8(self.model)
        return {layer: attention[:, layer - 1] for layer in self.layers(RETRIEVAL)}


def run(setup: Setup) -> Writeup:
    """Figures 3 to 8: loss, attention, and transfer between kinds of input."""
    mixed = [Subject(load(name, setup.device), setup.seed) for name in MIXED]
    single = {c: Subject(load(name, setup.device), setup.seed) for c, name in SINGLE.items()}
    subjects, claims = [*mixed, *single.values()], list[Claim]()
    for subject in mixed:
        setup.announce(f"Figures 3 and 8 on {subject.name}")
        claims += [*_figure_3(subject), *_figure_8(subject)]
    setup.announce("Figures 4 to 7")
    claims += _transfer(single["gaussian"], single["rademacher"])
    settling = pd.concat(s.settling.assign(model=s.name) for s in mixed)
    losses = [
        on.losses().assign(model=s.name, condition=c) for s in subjects for c, on in s.on.items()
    ]
    return Writeup(
        title="Loss and attention of trained models (Figures 3 to 8)",
        method=(
            f"Each model is run on {PROMPTS:,} prompts of each kind, with intervals over "
            "prompts. Layers count from 1 in this section, as in the paper. A layer's number need "
            "not carry over between runs, so beside the paper's layer goes the one that matches "
            "best on separate prompts. Lift is 1 when all of the attention is on the predicted "
            "keys, and 0 at chance. These claims are about where attention goes; whether it causes "
            "the prediction is for iclprobe probe."
        ),
        remarks=[_training(subject.model) for subject in subjects],
        claims=claims,
        exhibits=_exhibits(mixed, single, settling),
        tables={"losses": pd.concat(losses), "lifts": _lifts(subjects), "settling": settling},
        models=[subject.model for subject in subjects],
    )


def _peaked(subject: Subject, role: str, source: str, *conditions: str) -> Iterator[Claim]:
    kinds = conditions or tuple(subject.on)
    where = prompts_title(kinds[0]) if len(kinds) == 1 else "the worse kind of prompt"
    for layer, words in subject.layers(role).items():
        yield judged(
            f"{subject.name}: {words} attends to {_KEYS[role]}",
            source,
            f"lift at the predictions, on {where}",
            lowest(subject.on[kind].score(role, layer) for kind in kinds),
            least=PEAKED,
        )


def _figure_3(subject: Subject) -> Iterator[Claim]:
    when = {
        "gaussian": ("after one Gaussian example", "Fig. 3a"),
        "rademacher": ("once Rademacher examples identify the answer", "Fig. 3d"),
    }
    for condition, (words, source) in when.items():
        yield judged(
            f"{subject.name}: the loss is zero {words}",
            source,
            "loss at that example, as a share of the loss without context",
            subject.on[condition].loss_once_identified(),
            most=ZERO,
        )
    yield from _peaked(subject, RETRIEVAL, "Fig. 3b, 3e")
    yield from _peaked(subject, AGGREGATION, "Fig. 3c, 3f")


def _figure_8(subject: Subject) -> Iterator[Claim]:
    at_first = subject.settling.query("lag == 0").set_index("of")[["attention", "low", "high"]]
    for layer, words in subject.layers(RETRIEVAL).items():
        yield judged(
            f"{subject.name}: {words} settles on the answer as soon as it is identifiable",
            "App. G.1",
            "attention on the true coordinate at that example, on Rademacher prompts",
            Estimate(*at_first.loc[f"layer {layer}"]),
            least=PUT_ON,
        )
        yield judged(
            f"{subject.name}: {words} spreads evenly over the consistent inputs",
            "Sec. 6",
            "overlap with an even spread, on Rademacher prompts that leave several",
            subject.on["rademacher"].score(RETRIEVAL, layer, "uniformity"),
            least=THRESHOLDS.uniform,
        )
        attention = subject.figure_8[layer]
        yield judged(
            f"{subject.name}: {words} spreads evenly on the paper's own prompt",
            "Fig. 8",
            f"overlap with an even spread: mean and full range over the {len(attention)} possible "
            "second examples",
            measures.figure_8_overlap(attention),
            least=THRESHOLDS.uniform,
        )


def _transfer(gaussian: Subject, rademacher: Subject) -> Iterator[Claim]:
    way = "share of the way from ignoring the context to Bayes"
    later = f"{way}, after one example or more"
    yield judged(
        "Gaussian-trained learns from a single Gaussian example",
        "Fig. 4",
        f"{way}, after one example",
        gaussian.on["gaussian"].way_to_bayes(slice(1, 2)),
        least=LEARNED,
    )
    yield judged(
        "Gaussian-trained fails on Rademacher",
        "Fig. 5",
        later,
        gaussian.on["rademacher"].way_to_bayes(),
        most=LEARNED,
    )
    for condition, source in (("gaussian", "Fig. 6"), ("rademacher", "Fig. 7")):
        claim = f"Rademacher-trained succeeds on {condition.capitalize()}"
        yield judged(claim, source, later, rademacher.on[condition].way_to_bayes(), least=LEARNED)
    yield from _peaked(gaussian, RETRIEVAL, "Fig. 4b, 5b")
    yield from _peaked(rademacher, RETRIEVAL, "Fig. 7b", "rademacher")
    yield from _peaked(rademacher, AGGREGATION, "Fig. 7c", "rademacher")


def _training(model: Model) -> str:
    text = f"{model.name} has {model.shape.n_layers} layers of width {model.shape.d_model}"
    if not (record := model.config.training):
        return f"{text}."
    schedule = record["recipe"]["training"]
    return (
        f"{text}, and was trained for {record['step']:,} steps, "
        f"{'with' if schedule['curriculum_steps'] else 'without'} a curriculum."
    )


def _lifts(subjects: list[Subject]) -> pd.DataFrame:
    table = pd.concat(
        scores.table().assign(model=subject.name, condition=condition)
        for subject in subjects
        for condition, on in subject.on.items()
        for scores in on.scores.values()
    )
    return table.assign(layer=table["layer"] + 1).rename(columns={"layer": "layer_from_1"})


def _panels(subject: Subject) -> list[draw.Row]:
    rows = []
    for condition, on in subject.on.items():
        attention, answer = on.drawn()
        starts = range(0, on.task.length, on.task.period)
        marked = {RETRIEVAL: answer, AGGREGATION: on.task.m}
        layers = [
            draw.Profile(words, attention[layer - 1], [start + marked[role] for start in starts])
            for role in PAPER_LAYERS
            for layer, words in subject.layers(role).items()
        ]
        rows.append(draw.Row(prompts_title(condition), on.losses(), layers))
    return rows


def _exhibits(
    mixed: list[Subject], single: Mapping[str, Subject], settling: pd.DataFrame
) -> dict[str, Exhibit]:
    figures = dict.fromkeys(mixed, "Figure 3") | {
        single["gaussian"]: "Figures 4 and 5",
        single["rademacher"]: "Figures 6 and 7",
    }
    exhibits = {
        subject.name: Exhibit(
            draw.loss_and_attention(_panels(subject)),
            f"{name} on {subject.name}. Each coloured line is the mean attention of one "
            "prediction, over prompts that share their answer. Grey bands mark the answer's "
            "tokens, or the labels.",
        )
        for subject, name in figures.items()
    }
    matrix = [
        (subject.name, condition, *on.way_to_bayes())
        for subject in figures
        for condition, on in subject.on.items()
    ]
    exhibits["transfer"] = Exhibit(
        pd.DataFrame(matrix, columns=["model", "tested_on", "way_to_Bayes", "low", "high"]),
        "The train by test matrix, after one example or more: 0 is no context, 1 is Bayes.",
    )
    lines = partial(curves, x="lag", y="attention", hue="of", panel="model")
    exhibits["settling"] = Exhibit(
        lines(settling, xlabel="examples since the answer became identifiable", dashed="theory"),
        "Attention on the true coordinate, on the Rademacher prompts that come to identify it.",
    )
    spreads = {f"{s.name}, layer {n}": rows for s in mixed for n, rows in s.figure_8.items()}
    exhibits["figure-8"] = Exhibit(
        draw.spread(spreads, measures.figure_8_predicted()),
        "Figure 8: attention of token 10 after the example (1, 1, -1, -1, -1) with label -1. Bars "
        "are means, dots are the possible second examples, and black marks are the theory.",
    )
    readings = {"1": measures.FIGURE_8, "2, as printed": measures.FIGURE_8_AS_PRINTED}
    overlaps = [
        (s.name, layer, reading, *measures.figure_8_overlap(attention[:, layer - 1]))
        for s in mixed
        for reading, first in readings.items()
        for attention in [measures.figure_8(s.model, first)]
        for layer in s.layers(RETRIEVAL)
    ]
    columns = ["model", "layer", "second_input", "mean_overlap", "least", "greatest"]
    exhibits["misprint"] = Exhibit(
        pd.DataFrame(overlaps, columns=columns),
        "The paper prints a 2 among Figure 8's Rademacher inputs. We read it as 1, the only "
        "sign that leaves the three consistent coordinates that the paper names.",
    )
    return exhibits
