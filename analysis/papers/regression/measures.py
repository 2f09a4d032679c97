"""What the experiments on trained regression models measure and draw."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import pandas as pd
import torch
from jaxtyping import Float
from matplotlib.figure import Figure
from torch import Tensor

from iclprobe.trained_models.base.intervals import Estimate, highest, pooled_ratio
from iclprobe.trained_models.network.model import Model
from iclprobe.trained_models.tasks import Batch
from iclprobe.trained_models.tasks.regression.linear import LinearTask

from ...figures.curves import curves
from ...figures.style import plain_log_labels
from ...replicate.experiment import mean_by_example

MODEL, BAYES = "transformer", "Bayes"
NEAR = 1.1
"""As good as a reference means a loss of at most this multiple of its loss."""


def causal(task: LinearTask, examples: int | None = None) -> LinearTask:
    """The same task with a prediction at every example."""
    return task.model_copy(update={"layout": "interleaved", "examples": examples or task.examples})


def shortened(task: LinearTask, batch: Batch) -> Batch:
    """The first examples of each prompt, as many as `task` takes, in its layout."""
    x, noise = (batch.hidden[name][:, : task.examples] for name in ("x", "noise"))
    return task.batch(x, batch.hidden["w"], noise, batch.hidden["component"])


def predict(model: Model, task: LinearTask, batch: Batch) -> Float[Tensor, "batch _"]:
    """On prompts of `task`, which may not be the model's own. NaN where it has no prediction."""
    own = model.task
    assert isinstance(own, LinearTask)
    like = task.model_copy(update={"layout": own.layout, "examples": own.examples})
    found = torch.full_like(batch.targets, torch.nan)
    found[:, own.predicted] = model.predict(shortened(like, batch))
    return found


@dataclass
class Contest:
    """Several predictors on the same interleaved prompts. `seen` counts examples in context."""

    task: LinearTask
    batch: Batch
    predictions: dict[str, Float[Tensor, "batch example"]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.predictions.setdefault(BAYES, self.task.ideal(self.batch))

    @property
    def last(self) -> range:
        return self.task.predicted[-1:]

    def loss_ratio(self, name: str, reference: str, seen: range) -> Estimate:
        return pooled_ratio(*(self._loss(each)[:, seen] for each in (name, reference)))

    def worst_ratio(self, name: str, reference: str, seen: range) -> Estimate:
        return highest(self.loss_ratio(name, reference, range(n, n + 1)) for n in seen)

    def gain_ratio(self, name: str, reference: str, seen: range) -> Estimate:
        """How much of one predictor's gain over ignoring the context the other has.

        Noisy labels make all losses alike, so gains are taken from distances to Bayes.
        """
        ideal = self.predictions[BAYES]
        blind = (self.task.context_free(self.batch) - ideal) ** 2
        gains = (blind - (self.predictions[each] - ideal) ** 2 for each in (name, reference))
        return pooled_ratio(*(gain[:, seen] for gain in gains))

    def losses(self, panel: str) -> pd.DataFrame:
        return self._table(panel, {name: self._loss(name) for name in self.predictions})

    def error_rates(self, panel: str) -> pd.DataFrame:
        """The chance that the likelier class is wrong, averaged over the label's own draw."""
        x, w = self.batch.hidden["x"], self.batch.hidden["w"]
        chance = (x * w[:, None]).sum(dim=-1).sigmoid()
        wrong = {n: torch.where(p > 0.5, 1 - chance, chance) for n, p in self.predictions.items()}
        return self._table(panel, wrong)

    def _loss(self, name: str) -> Tensor:
        return self.task.loss(self.predictions[name], self.batch.targets)

    def _table(self, panel: str, errors: Mapping[str, Tensor]) -> pd.DataFrame:
        table = mean_by_example(errors, "error", panel=panel).rename(columns={"example": "seen"})
        predicts = torch.cat([own[0].isfinite() for own in self.predictions.values()])
        return table[predicts.numpy()]


def error_curves(table: pd.DataFrame, ylabel: str, logarithmic: bool = False) -> Figure:
    """The axes follow Bayes, since least squares has no finite mean error at d examples."""
    figure = curves(table, "seen", "error", "predictor", "panel", ylabel=ylabel, dashed=BAYES)
    for line in (line for ax in figure.axes for line in ax.lines):
        if len(line.get_xydata()) == 1:  # type: ignore[arg-type]  # An encoder's one prediction.
            line.set(markersize=9, zorder=4, linestyle="")
        elif line.get_label() == MODEL:
            line.set(zorder=2.5)
    bayes = table[table["predictor"] == BAYES].groupby("panel", sort=False)["error"]
    for ax, (_, errors) in zip(figure.axes, bayes, strict=True):
        least, most = errors.min(), errors.max()
        if logarithmic:
            ax.set(ylim=(0.8 * least, 1.5 * most), yscale="log")
            plain_log_labels(ax.yaxis)
        else:
            ax.set_ylim(max(0, least - 0.15 * (most - least)), most + 0.4 * (most - least))
    return figure
