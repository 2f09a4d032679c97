"""One sample of prompts, and what has been measured on it."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache, cached_property, partial
from itertools import chain
from math import isclose

import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from iclprobe.circuits.engine import Remembering, ablated, changes_under
from iclprobe.circuits.engine.interventions import (
    Along,
    Confine,
    FromKeys,
    Impose,
    Patch,
    Together,
)
from iclprobe.circuits.engine.native import accelerated
from iclprobe.circuits.engine.run import Intervention, Source, Values
from iclprobe.circuits.pairs import Pairs, unexplained
from iclprobe.probes.attention import RoleScores, output_uniformity, score_heads
from iclprobe.probes.fit import Fit, rescaled
from iclprobe.probes.nulls import scored_keys
from iclprobe.probes.roles import CausalTest, Role
from iclprobe.probes.weighed import Weighed, as_predicted, weigh
from iclprobe.trained_models.base.intervals import (
    Estimate,
    highest,
    lowest,
    mean_interval,
    ratio_interval,
)
from iclprobe.trained_models.base.seeds import stream
from iclprobe.trained_models.network.model import Model
from iclprobe.trained_models.network.sites import Site, parse_heads
from iclprobe.trained_models.tasks import Batch

from .edits import (
    Cut,
    Edit,
    Edits,
    Heads,
    Imposed,
    Silenced,
    Sites,
    Through,
    Whole,
    path_of,
    sites_of,
    throughs,
)

_FEW_PROMPTS, _LOST_LIFT = 64, 0.05
_PLAIN_BIAS = 1e-4
"""How seldom a sound `context_free` is taken for a biased one."""


class Sample:
    """Prompts drawn for one `purpose`, independent of those for any other."""

    def __init__(
        self,
        model: Model,
        roles: Sequence[Role],
        condition: str,
        prompts: int,
        seed: int,
        purpose: str,
    ) -> None:
        self.model, self.roles, self.condition = model, roles, condition
        task, generator = model.task.kept_apart(purpose == "test"), stream(seed, purpose, condition)
        self.batch = task.sample(prompts, generator, condition)
        others = {c: task.counterfactual(self.batch, c, generator) for c in task.counterfactuals}
        self.engine = Remembering(model, self.batch, list(others.values()), len(task.conditions))
        self.pairs = {
            name: Pairs(task, condition, name, self.batch, other, model, self.engine.predict)
            for name, other in others.items()
        }
        self.players: dict[str, Heads] = {}
        """By a role's name, its group: what a path may lead into."""
        self._changes: dict[Edits, Tensor] = {(): torch.zeros(len(self.batch), dtype=torch.float64)}
        # Judging under other thresholds asks for the same intervals again.
        self.effect, self.transfers = cache(self._effect), cache(self._transfers)
        self.kept, self.head_uniformity = cache(self._kept), cache(self._head_uniformity)
        self.output_uniformity = cache(partial(output_uniformity, accelerated(model), self.batch))
        self.pattern_stays, self.change_kept = cache(self._pattern_stays), cache(self._change_kept)
        self.looks_elsewhere, self.most_keys = cache(self._looks_elsewhere), cache(self._most_keys)

    @cached_property
    def scores(self) -> dict[Role, RoleScores]:
        return score_heads(self.model, self.batch, self.roles)

    @cached_property
    def weighed(self) -> dict[Role, Weighed]:
        """For the roles that pick out keys."""
        roles = {role.as_patched: role for role in self.roles if not role.follows}
        partners = {name: pairs.other for name, pairs in self.pairs.items()}
        found = weigh(self.model, self.batch, partners, list(roles), self._activations)
        return {role: found[patched] for patched, role in roles.items()}

    def _activations(self, batch: Batch, prompts: slice) -> Values:
        return self.engine(self.model, batch, prompts).activation

    @cached_property
    def fitted(self) -> dict[Role, RoleScores]:
        """For the roles that follow a quantity: as it is or rescaled, whichever fits best."""
        forms = {r: (r.as_patched, rescaled(r.as_patched)) for r in self.roles if r.follows}
        every = [*chain(*forms.values())]
        found = score_heads(self.model, self.batch, every, allows_bias=True) if every else {}
        return {
            role: max(map(found.__getitem__, own), key=lambda s: s.mean("lift").nan_to_num().max())
            for role, own in forms.items()
        }

    def fit_of(self, role: Role, heads: Heads) -> Fit:
        fit = self.fitted[role].fit
        assert fit is not None
        return fit.of([self.model.shape.heads.index(head) for head in heads])

    @cached_property
    def lifts(self) -> dict[Role, Estimate]:
        """Of every head, on the rows that are patched."""
        return {
            role: self.fitted[role].interval("lift") if role.follows else self.weighed[role].lift
            for role in self.roles
        }

    @cached_property
    def intact(self) -> Float[Tensor, "batch 1"]:
        """The last prediction, with nothing patched."""
        return self.engine.predict(self.batch)[:, None]

    def prepare(self, runs: Iterable[Edits]) -> None:
        """Make many runs at once, which shares the unpatched ones among them."""
        if new := [edits for edits in dict.fromkeys(runs) if edits not in self._changes]:
            interventions = [Together([*map(self._intervention, edits)]) for edits in new]
            moved = changes_under(self.model, self.batch, interventions, self.engine)
            self._changes |= zip(new, moved.unbind(dim=1), strict=True)

    def forget_runs(self) -> None:
        """Frees their memory. What has been measured stays."""
        self.engine.runs.clear()

    def moved(self, edits: Edits, given: Edits = ()) -> Float[Tensor, " batch"]:
        """How `edits` move the last prediction, in a model that already has those `given`."""
        self.prepare([(*given, *edits), given])
        return self._changes[*given, *edits] - self._changes[given]

    def _effect(self, patch: Whole, alpha: float) -> pd.Series:
        """With its interval, as a row of `Pairs.effects`."""
        assert patch.counterfactual is not None
        return (
            self.pairs[patch.counterfactual].effects(self.moved((patch,))[:, None], alpha).iloc[0]
        )

    def transfer_runs(self, role: Role, heads: Heads, given: Edits = ()) -> Iterator[Edits]:
        """Those that `transfers` needs."""
        yield given
        for patch in throughs(role, heads):
            yield from ((*given, patch), (*given, *self._erasing(patch)))

    def transfer(self, patch: Through, given: Edits = ()) -> float:
        return self.pairs[patch.counterfactual].transfer(self.moved((patch,), given))

    def _transfers(
        self, role: Role, heads: Heads, given: Edits, alpha: float
    ) -> dict[str, Estimate[float]]:
        """Under each counterfactual. An ablation counts only in the prompts that are patched."""
        is_patched = self.most_keys(role) > 0
        return {
            patch.counterfactual: self.pairs[patch.counterfactual].transfer_interval(
                self.moved((patch,), given),
                is_patched * self.moved(self._erasing(patch), given),
                alpha,
            )
            for patch in throughs(role, heads)
        }

    def _erasing(self, patch: Through) -> Edits:
        has_news = self.pairs[patch.counterfactual].news is not None
        test = patch.role.test
        return () if has_news else (Whole(sites_of(test, patch.heads), None, path_of(test)),)

    @cached_property
    def answers(self) -> tuple[Tensor, Tensor, Tensor]:
        """The last prediction that is wanted, and the reference's, each less the one that ignores
        the context; and the model's error against the reference.
        """
        wanted = self.model.wanted(self.batch)[:, -1]
        reached = self.intact[:, 0] if self.model.reference == "model" else wanted
        blind = self.model.task.context_free(self.batch)[:, -1]
        if self.model.has_estimator:  # An estimator may shrink that part too.
            blind = wanted - unexplained(wanted, blind[:, None])
        bias = mean_interval(wanted - blind, _PLAIN_BIAS).at()
        varies = self.model.task.ideal_has_a_size and not isclose(bias.low, bias.high)
        if varies and bias.low * bias.high > 0:
            blind = blind + bias.value  # Or a mean ablation would seem to keep some of the answer.
        shown = reached - blind
        if not self.model.task.ideal_has_a_size:  # Ignorance is midway between the two answers.
            shown = -next(iter(self.pairs.values())).change / 2
        return wanted - blind, shown, self.intact[:, 0] - reached

    def _kept(self, edits: Edits, alpha: float = 0.05) -> Estimate[float]:
        """1, less the larger of two harms: the share of the answer lost, and the error added.

        The second is squared, in units of the error of the predictor that ignores the context.
        """
        (_, learned, error, moved), lost = self._at_stake(edits), self.lost(edits, alpha)
        added = (error + moved) ** 2 - error**2
        by_error = ratio_interval(learned**2 - added, learned**2, alpha).at()
        return lowest([by_error, Estimate(1 - lost.value, 1 - lost.high, 1 - lost.low)])

    def _change_kept(self, edits: Edits, counterfactual: str) -> float:
        """The share of its change that the counterfactual still makes, in a model with `edits`."""
        pairs, made = self.pairs[counterfactual], Together([*map(self._intervention, edits)])
        there = changes_under(self.model, pairs.other, [made], self.engine)
        return 1 + float(pairs.effect(there - self.moved(edits)[:, None]))

    def kept_at_best(self, ways: Sequence[Edits], alpha: float = 0.05) -> Estimate[float]:
        return highest(self.kept(edits, alpha / len(ways)) for edits in ways)

    def lost(self, edits: Edits, alpha: float = 0.05) -> Estimate[float]:
        """The share of the answer that `edits` take away: a slope, on the scale of a transfer."""
        wanted, reached, _, moved = self._at_stake(edits)
        return ratio_interval(-moved * wanted, reached * wanted, alpha).at()

    def _at_stake(self, edits: Edits) -> list[Tensor]:
        """`answers`, and how `edits` move the model's.

        They are 0 in a prompt on which no pattern is imposed, which would only thin out the harm.
        """
        found = [*self.answers, self.moved(edits)]
        for edit in (edit for edit in edits if isinstance(edit, Imposed)):
            found = [own * (self.most_keys(edit.role) > 0) for own in found]
        return found

    def _most_keys(self, role: Role) -> Int[Tensor, " batch"]:
        """In any of each prompt's patched rows."""
        chunks = self.batch.chunks(self.model.chunk_size)
        counts = (scored_keys(role.as_patched, own).sum(dim=-1) for own in chunks)
        return torch.cat([own.amax(dim=1) for own in counts])

    def _head_uniformity(self, role: Role, alpha: float) -> Estimate:
        return self.scores[role].interval("uniformity", alpha)

    def whole_prompt_effects(self) -> pd.DataFrame:
        """The effect of running each counterfactual prompt itself."""
        return pd.concat(pairs.whole_effect(self.intact) for pairs in self.pairs.values())

    @cached_property
    def means(self) -> Source:
        unrelated = self.model.task.for_ablation(self.batch, self.batch)
        return ablated(self.model, unrelated, "mean", self.engine)

    def readers(self, test: CausalTest) -> Sites:
        return tuple(
            Site(part, *head)
            for name, part in test.readers
            for head in self.players.get(name, parse_heads(name))
        )

    def _intervention(self, edit: Edit) -> Intervention:
        test = edit.role.test if isinstance(edit, Through) else getattr(edit, "test", None)
        whole = self._seen_by_all(edit)
        return Along(whole, self.readers(test)) if test and test.into else whole

    def _seen_by_all(self, edit: Edit) -> Intervention:
        match edit:
            case Patch() | Confine():
                return edit
            case Whole(sites, None):
                return Patch(sites, self.means)
            case Whole(sites, str(name)):
                return Patch(sites, self.pairs[name].other)
            case Silenced(sites):
                return Patch(sites, ablated(self.model, self.batch, "zero"))
            case Cut(role, head):
                return Impose([Site("pattern", *head, role.test.positions)], edit.rewrite)
            case Through(role, heads, name):
                sites = tuple(Site("z", *head, role.test.positions) for head in heads)
                resting = self.means if self.model.config.attention == "softmax" else None
                components = self._components(role, name)
                # The role's own are found once for all of its patches.
                keys = role.keys if edit.only is None else edit.keys
                return FromKeys(sites, keys, self.pairs[name].other, components, resting)
        assert isinstance(edit, Imposed)
        role, sites = (
            edit.role,
            tuple(Site("pattern", *h, edit.role.test.positions) for h in edit.heads),
        )
        if not role.follows:
            return Impose(sites, partial(as_predicted, self.model, role.as_patched))
        fit = self.fit_of(role, edit.heads)
        return Impose(sites, (replace(fit, own=0 * fit.own) if edit.is_flat else fit).imposed)

    def _components(self, role: Role, counterfactual: str) -> tuple[str, ...]:
        """Where the theory's pattern stays as it is, the answer must be in the values."""
        if role.test.component == "pattern":
            return ("pattern",)
        stays = not role.follows and self.pattern_stays(role, counterfactual)
        return ("v",) if stays else ("pattern", "v")

    def _pattern_stays(self, role: Role, counterfactual: str) -> bool:
        chunks = (
            b.chunks(self.model.chunk_size) for b in (self.batch, self.pairs[counterfactual].other)
        )
        return not role.picks and all(map(role.as_patched.is_same, *chunks))

    def _looks_elsewhere(self, role: Role, heads: Heads, counterfactual: str) -> bool:
        """Whether the heads lose a pattern that, by the role, the counterfactual leaves alone."""
        if not self.pattern_stays(role, counterfactual):
            return False
        patched, members = role.as_patched, [*map(self.model.shape.heads.index, heads)]

        def lift(batch: Batch) -> Estimate[float]:
            scores = score_heads(self.model, batch[:_FEW_PROMPTS], [patched])[patched]
            return Estimate(*(float(own[members].max()) for own in scores.interval("lift")))

        before, after = lift(self.batch), lift(self.pairs[counterfactual].other)
        return before.low - after.high > _LOST_LIFT


def joined_tables(
    tables: Iterable[pd.DataFrame], columns_if_none: Sequence[str] = ()
) -> pd.DataFrame:
    """Empty tables are left out, as they would change the columns' types."""
    every = list(tables) or [pd.DataFrame(columns=["condition", *columns_if_none])]
    return pd.concat([table for table in every if len(table)] or every[:1], ignore_index=True)
