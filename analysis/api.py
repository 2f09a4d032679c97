"""`probe` and `compare`: measurements joined with their reports, which they know nothing of.

The reports are imported when they are asked for, as they load matplotlib.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from iclprobe.trained_models.base.devices import usual_modes
from iclprobe.trained_models.base.errors import InputError
from iclprobe.trained_models.base.files import expanded
from iclprobe.trained_models.base.seeds import plain
from iclprobe.trained_models.network.model import Model
from iclprobe.trained_models.tasks.prompts.task import PromptTask

from .theory import Roles, Theories, theories_in
from .verdicts.budget import Budget
from .verdicts.findings import CLAIM, Lineup, Measurements
from .verdicts.measuring import assess, measure
from .verdicts.own_prompts import measure_prompts, top_heads
from .verdicts.trial import as_judged

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from .report.page import Page


class _Reported(ABC):
    @abstractmethod
    def _page(self) -> "Page": ...

    @abstractmethod
    def _summary(self) -> tuple[str, pd.DataFrame]:
        """The report's opening sentences, and its first table."""

    @abstractmethod
    def _require_same_weights(self) -> None:
        """Figures run the model again, and would show another one than the verdicts do."""

    @cached_property
    @usual_modes()
    def figures(self) -> Mapping[str, "Figure"]:
        """The report's figures, by the names of their files."""
        from .figures.saving import as_figure

        self._require_same_weights()
        return {name: as_figure(drawing) for name, drawing in self._page().figures.items()}

    @usual_modes()
    def write(self, folder: str | Path, *, overwrite: bool = False) -> Path:
        """Write the report, its tables and its figures. Returns the page's path."""
        from .report.folder import REPORT, report_folder

        self._require_same_weights()
        with report_folder(folder, overwrite) as stage:
            self._page().write(stage)
        return expanded(folder) / REPORT

    def _repr_html_(self) -> str:
        opening, table = self._summary()
        cells = table.to_html(index=False, na_rep="", float_format="{:z.2f}".format)
        return f"<p>{escape(opening)}</p>{cells}"


@dataclass(frozen=True)
class Findings(Measurements, _Reported):
    """What `probe` found: `verdicts`, every table in `tables`, and the report."""

    theories: Theories = field(default=(), repr=False, kw_only=True)
    """The user's own, which the report cites."""
    fingerprint: str = field(default="", repr=False, kw_only=True)
    """Of the weights that were measured."""

    def _require_same_weights(self) -> None:
        if self.fingerprint and self.fingerprint != self.model.fingerprint():
            raise InputError(
                f"the weights of {self.model.name} have changed since it was probed; put them "
                "back, or probe it again"
            )

    def _page(self) -> "Page":
        from .report.probe_page import probe_page
        from .report.prompts_page import prompts_page

        if is_own(self.model):
            return prompts_page({self.model.name: self})
        if "patching" not in self.tables:
            raise InputError("a comparison makes no report for one model; call probe on it")
        return probe_page(self, self.theories)

    def _summary(self) -> tuple[str, pd.DataFrame]:
        from .report import opening, prompts_page

        text = (prompts_page if is_own(self.model) else opening).opening(self)
        if not self.roles:
            return text, top_heads(self.tables["patching"])[["site", "effect", "low", "high"]]
        shown = [*CLAIM, "heads", "value", "low", "high", "verdict", "reason"]
        table = as_judged(self.verdicts)[shown]
        return text, table.rename(columns={"value": "transfer or overlap"})


class Comparison(Lineup, _Reported):
    """What `compare` found: `verdicts` side by side, each model's `findings`, and the report."""

    @property
    def is_on_own_prompts(self) -> bool:
        return any(is_own(found.model) for found in self.findings.values())

    def _require_same_weights(self) -> None:
        for found in self.findings.values():
            if isinstance(found, Findings):
                found._require_same_weights()

    def _page(self) -> "Page":
        from .report.comparison_page import comparison_page
        from .report.prompts_page import prompts_page
        from .report.training_page import training_page

        if self.is_on_own_prompts:
            return prompts_page(self.findings)
        return training_page(self) if self.steps else comparison_page(self)

    def _summary(self) -> tuple[str, pd.DataFrame]:
        from .report import comparison_page, prompts_page, training_page

        if self.is_on_own_prompts:
            each = (f"{name}: {prompts_page.opening(own)}" for name, own in self.findings.items())
            return " ".join(each), self.table("behaviour")
        if self.steps:
            return training_page.opening(self), training_page.onsets(self)
        return comparison_page.opening(self), self.verdicts.reset_index().rename_axis(columns=None)


def is_own(model: Model) -> bool:
    """Whether its task is a user's own prompts."""
    return isinstance(model.task, PromptTask)


def _require_model(model: object) -> None:
    if not isinstance(model, Model):
        remedy = "load" if isinstance(model, str | Path) else "wrap"
        raise InputError(
            f"a {type(model).__name__} is no Model; give it to iclprobe.{remedy} first"
        )


@usual_modes()
def probe(
    model: Model,
    roles: Roles = None,
    *,
    prompts: int | None = None,
    seed: int = 0,
    fit: bool = False,
    full: bool = False,
    on_stage: Callable[[str], None] = lambda stage: None,
) -> Findings:
    """Test `model` against `roles`: a list, or a function of the task. By default, its paper's.

    A `Theory` in their place adds its roles and studies to the paper's, as a plugin does.
    A large model gets fewer than the usual 1,024 `prompts`, and a coarser probe unless `full` is
    set. `fit` adds what needs training: linear probes, and interchange in a learned subspace.

    On your own prompts no roles are needed: it gives behaviour, maps and the top heads' attention.
    """
    _require_model(model)
    prompts, seed = plain(prompts), plain(seed)
    if not is_own(model):
        measured = measure(model, roles, prompts, seed, fit, full, on_stage)
    elif fit:
        raise InputError("a file of prompts names no hidden variables to fit; leave out fit")
    else:
        measured = measure_prompts(model, roles, prompts, seed, full, on_stage)
    return Findings(**vars(measured), theories=theories_in(roles), fingerprint=model.fingerprint())


@usual_modes()
def compare(
    models: Sequence[Model],
    roles: Roles = None,
    *,
    prompts: int | None = None,
    seed: int = 0,
    on_stage: Callable[[str], None] = lambda stage: None,
) -> Comparison:
    """Judge each model as `probe` does. Models of one task see the same prompts.

    If they are snapshots of one training run, the report draws them against the step.
    """
    if len(models) < 2:
        raise InputError("a comparison needs two or more models; for one, use probe")
    for model in models:
        _require_model(model)
    prompts, seed = plain(prompts), plain(seed)
    files = [m.task.grid.prompts if isinstance(m.task, PromptTask) else None for m in models]
    if any(own != files[0] for own in files):
        raise InputError("the models differ in their prompts or metric; give all the same task")
    if len({tuple(m.task.grid.spelt_ids) for m in models if isinstance(m.task, PromptTask)}) > 1:
        raise InputError("the models spell the answers' token ids differently; give them as text")
    if prompts is None and not is_own(models[0]):
        prompts = min(Budget.of(model).prompts for model in models)
    findings, seen = {}, Counter[str]()
    for model in models:
        on_stage(f"Judging {model.name}")
        name = model.name
        while name in findings:
            seen[model.name] += 1
            name = f"{model.name} ({seen[model.name] + 1})"
        if is_own(model):
            measured = measure_prompts(model, roles, prompts, seed, is_brief=True)
        else:
            measured = assess(model, roles, prompts, seed)
        findings[name] = Findings(**vars(measured), fingerprint=model.fingerprint())
    return Comparison(findings)
