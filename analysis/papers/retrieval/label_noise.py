"""Section 3.2: choosing the coordinate with the most cumulative weight withstands label noise."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from iclprobe.trained_models.base.intervals import pooled_ratio
from iclprobe.trained_models.base.seeds import stream, uniform
from iclprobe.trained_models.network.encodings import Fourier
from iclprobe.trained_models.network.model import Model
from iclprobe.trained_models.tasks import Batch, Task
from iclprobe.trained_models.tasks.retrieval.sparse import SparseRetrieval

from ...figures.curves import curves
from ...figures.style import prompts_title
from ...loading import load
from ...phrases import interval
from ...replicate.experiment import Exhibit, Setup, Writeup, judged, mean_by_example
from . import estimators

TRAINED = ("retrieval-paper", "retrieval-mixed")
PROMPTS, M, EXAMPLES = 1024, 5, 9
RATES, JUDGED_RATE = (0.0, 0.2, 0.4), 0.2
ROBUST = 0.9
"""More robust than equation 3 means an error of at most this multiple of its error."""
EQ_3, CUMULATIVE, FIRST = "equation 3", "cumulative weight", "first example alone"
VOTING, STRICT = "construction:s-sparse at s = 1", "construction:one-sparse"
_EPSILON = 1e-5


class _CodedLabels(Fourier):
    """Codes a label by its value. Additive codes would read the true input, and miss the noise."""

    def encode(self, task: Task, batch: Batch) -> Float[Tensor, "batch pos feature"]:
        codes = self.code(batch.values).flatten(2)
        parts = (codes * batch.mask(name)[..., None] for name in ("inputs", "labels"))
        return torch.cat([batch.values, *parts], dim=-1)


def constructions(device: str = "cpu") -> dict[str, Model]:
    """One adds up votes as the paper does, and one drops a coordinate at its first miss."""
    size = f"m={M},examples={EXAMPLES}"
    voting = load(f"construction:s-sparse,sparsity=1,{size}", device)
    encoding = _CodedLabels(**voting.config.encoding.model_dump())
    return {
        VOTING: replace(voting, config=voting.config.model_copy(update={"encoding": encoding})),
        STRICT: load(f"construction:one-sparse,{size}", device),
    }


def errors(
    models: Mapping[str, Model], condition: str, rate: float, seed: int
) -> dict[str, Float[Tensor, "batch _"]]:
    """Each predictor's absolute error against the clean labels. All see the same noisy prompts."""
    generator = stream(seed, "label-noise", condition)
    x = estimators.draw(condition, _EPSILON, generator, PROMPTS, EXAMPLES, M)
    hypothesis = estimators.draw_hypotheses(PROMPTS, M, 1, generator)
    clean = (x * hypothesis[:, None]).sum(dim=-1)
    other = estimators.draw(condition, _EPSILON, generator, PROMPTS, EXAMPLES)
    noisy = other.where(uniform(generator, *clean.shape) < rate, clean)
    weights = {
        EQ_3: estimators.consistent(x, noisy, 1, _EPSILON),
        CUMULATIVE: estimators.cumulative_weight(x, noisy, _EPSILON),
    }
    weights[FIRST] = weights[EQ_3][:, torch.arange(EXAMPLES).clamp(max=1)]
    found = {name: ((w * x).sum(dim=-1) - clean).abs() for name, w in weights.items()}
    for name, model in models.items():
        task = model.task
        assert isinstance(task, SparseRetrieval)
        inputs, labels = x[:, : task.examples], noisy[:, : task.examples]
        batch = replace(task.batch(inputs, hypothesis), values=task.tokens(inputs, labels))
        found[name] = (model.predict(batch) - batch.targets).abs()
    return found


def run(setup: Setup) -> Writeup:
    """Section 3.2: whether cumulative weight withstands label noise."""
    trained = {name: load(name, setup.device) for name in TRAINED}
    models, tables, claims = constructions(setup.device) | trained, [], []
    shared, compared = min(len(own.task.readout_positions) for own in models.values()) - 1, {}
    for condition in SparseRetrieval.conditions:
        setup.announce(f"Label noise on {condition} prompts")
        by_rate = {rate: errors(models, condition, rate, setup.seed) for rate in RATES}
        tables += [
            mean_by_example(found, "error", prompts=prompts_title(condition), rate=rate)
            for rate, found in by_rate.items()
        ]
        found = by_rate[JUDGED_RATE]
        compared[prompts_title(condition)] = {
            name: interval(*pooled_ratio(own[:, shared], found[EQ_3][:, shared]))
            for name, own in found.items()
            if name != EQ_3
        }
        for name in (CUMULATIVE, VOTING, *trained):
            last = found[name].shape[1] - 1
            claims.append(
                judged(
                    f"{name}: more robust to label noise than equation 3, on "
                    f"{prompts_title(condition)}",
                    "ours, after Sec. 3.2" if name in trained else "Sec. 3.2",
                    f"absolute error after {last} examples with {JUDGED_RATE:.0%} of labels "
                    "redrawn, as a multiple of equation 3's",
                    pooled_ratio(found[name][:, last], found[EQ_3][:, last]),
                    most=ROBUST,
                )
            )
    table = pd.concat(tables)
    by_example, by_noise = table[table["rate"] == JUDGED_RATE], table[table["example"] == shared]
    lines = partial(curves, y="error", hue="predictor", panel="prompts", dashed=EQ_3)
    return Writeup(
        title="Label noise (Section 3.2)",
        method=(
            "With some probability, each label is replaced by a fresh draw of an input; on "
            "Rademacher prompts that flips it half of the time. The error is against the clean "
            f"label, on {PROMPTS:,} prompts. Equation 3 and cumulative weight predict the mean of "
            "the coordinates that they leave tied, and equation 3 that of all when it leaves none."
        ),
        remarks=[
            "The paper names no kind of noise and no amount, so these are our choices.",
            f"{VOTING} adds up votes as the paper does. {STRICT} drops a coordinate at its first "
            "miss, as equation 3 does, and is drawn as a control.",
            "The trained models never saw a noisy label, and their prompts are shorter.",
            "On Gaussian prompts equation 3 is easy to beat: one noisy label leaves it no "
            f"coordinate. The control “{FIRST}” ignores every later label, and was added after "
            "seeing the results.",
        ],
        claims=claims,
        exhibits={
            "by-example": Exhibit(
                lines(by_example, "example"),
                f"Mean absolute error with {JUDGED_RATE:.0%} of labels redrawn, with 95% bands.",
            ),
            "by-rate": Exhibit(
                lines(by_noise, "rate", xlabel="share of labels redrawn"),
                f"The same after {shared} examples, against the amount of noise.",
            ),
            "at-one-length": Exhibit(
                pd.DataFrame(compared).rename_axis("predictor").reset_index(),
                f"Error as a multiple of equation 3's, after {shared} examples for all, with "
                f"{JUDGED_RATE:.0%} of labels redrawn.",
            ),
        },
        tables={"errors": table},
        models=list(trained.values()),
    )
