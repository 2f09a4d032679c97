"""The interventions at nodes. Each is a frozen value that gives its changes to any run."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor

from iclprobe.trained_models.base.errors import InputError
from iclprobe.trained_models.network.forward import Edit, Key, Layer
from iclprobe.trained_models.network.hooks import HOOKS
from iclprobe.trained_models.network.model import Model
from iclprobe.trained_models.network.sites import HEAD_COMPONENTS, Site
from iclprobe.trained_models.tasks import Batch

from .run import Change, Intervention, Run, Source, positions_of

Keys = Callable[[Batch], Bool[Tensor, "batch query key"]]
"""For each query, some keys."""


@dataclass(frozen=True, eq=False)
class Patch:
    """The activations at `sites` are taken from `source`."""

    sites: Sequence[Site]
    source: Source

    def __call__(self, run: Run) -> Iterator[Change]:
        for key, where in _masks(self.sites, run).items():
            values = run.value(self.source, key)
            differs = run.once((run.values(self.source), key), partial(_differs, values, run, key))
            values = run.folded(values) if key[1] == "pattern" else values
            edit = partial(self._edit, key[1], where[..., None], values)
            yield Change(key, edit, positions_of(where & differs), where)

    @staticmethod
    def _edit(name: str, where: Tensor, values: Tensor, activation: Tensor, at: Layer) -> Tensor:
        return torch.where(at.cut(where, name), at.cut(values, name), activation)


@dataclass(frozen=True)
class Move:
    """The stream gains (donor - own) @ reading @ writing. Each prompt has its own `writing`."""

    reading: Float[Tensor, "model size"]
    writing: Float[Tensor, "batch size model"]


@dataclass(frozen=True, eq=False)
class Swap:
    """At each residual site, the stream moves towards the donor's in a few directions alone."""

    moves: Mapping[Site, Move]
    donor: Batch

    def __call__(self, run: Run) -> Iterator[Change]:
        for site, move in self.moves.items():
            ((key, where),) = _masks([site], run).items()
            writing = move.writing[run.prompts]
            # A matrix that all prompts share is not copied for each.
            own = Move(move.reading, writing[:1] if writing.stride(0) == 0 else writing)
            edit = partial(self._edit, own, where[..., None], run.value(self.donor, key))
            yield Change(key, edit, positions_of(where), where)

    @staticmethod
    def _edit(move: Move, where: Tensor, donor: Tensor, resid: Tensor, at: Layer) -> Tensor:
        read = (at.cut(donor, "resid") - resid) @ move.reading.to(resid)
        return resid + at.cut(where, "resid") * (read @ move.writing.to(resid).squeeze(0))


@dataclass(frozen=True, eq=False)
class Confine:
    """A knockout: the patterns at `sites` move all their mass on the keys `among` to `keeps`.

    Attention elsewhere is left as it was, so only the choice among those keys is taken away.
    """

    sites: Sequence[Site]
    among: Keys
    keeps: Keys

    def __call__(self, run: Run) -> Iterator[Change]:
        if run.model.config.is_signed:
            raise InputError(
                f"{run.model.name}'s attention is linear, so its weights are signed and have no "
                "mass to move; patch or ablate the heads"
            )
        among, kept = (_pairs(keys, run) for keys in (self.among, self.keeps))
        for (layer, _), where in _masks(self.sites, run).items():
            where = where & kept.any(dim=-1)
            edit = partial(self._edit, where[..., None], among, kept)
            yield Change((layer, "pattern"), edit, positions_of(where), where)

    @staticmethod
    def _edit(where: Tensor, among: Tensor, kept: Tensor, pattern: Tensor, at: Layer) -> Tensor:
        where, among, kept = (at.cut(mask, "pattern") for mask in (where, among, kept))
        mass = (pattern * among).sum(dim=-1, keepdim=True)
        moved = pattern * ~among + mass * kept / kept.sum(dim=-1, keepdim=True).clamp(min=1)
        return torch.where(where, moved, pattern)


@dataclass(frozen=True, eq=False)
class SeenFrom:
    """The queries at each head site see `source`'s keys and values, at the positions `keys`.

    Other queries see the run's own, so the tokens that are read keep their states.
    """

    sites: Sequence[Site]
    keys: Keys
    source: Source

    def __call__(self, run: Run) -> Iterator[Change]:
        for (layer, _), where in _masks(self.sites, run).items():
            pairs = where[..., None] & _pairs(self.keys, run)
            queries = positions_of(pairs.any(dim=-1))
            edit = partial(self._keys, run, pairs, run.value(self.source, (layer, "k")))
            yield Change((layer, "pattern"), edit, queries, where, ("q", "k"))
            edit = partial(self._values, pairs, run.value(self.source, (layer, "v")))
            yield Change((layer, "z"), edit, queries, where, ("pattern", "v"))

    @staticmethod
    def _keys(run: Run, pairs: Tensor, k: Tensor, pattern: Tensor, at: Layer) -> Tensor:
        heads = run.network.blocks[at.index].heads
        mask = at.mask(heads)
        theirs, own = (heads.scores(at["q"], keys, mask) for keys in (at.cut(k, "k"), at["k"]))
        pairs = at.cut(pairs, "pattern")
        seen = heads.pattern(torch.where(pairs, theirs, own), mask)
        return torch.where(pairs.any(dim=-1, keepdim=True), seen, pattern)

    @staticmethod
    def _values(pairs: Tensor, v: Tensor, z: Tensor, at: Layer) -> Tensor:
        return z + (at["pattern"] * at.cut(pairs, "pattern")) @ (at.cut(v, "v") - at["v"])


@dataclass(frozen=True, eq=False)
class FromKeys:
    """At each head site, the part of the output that comes from `keys` is the donor's.

    The keys are those of either prompt. `components` says what the donor gives there: its
    `pattern`, its values `v`, or both. With `resting`, attention that the keys gain or lose is
    made up at the other keys, by their shares in that pattern. A row then keeps its sum, so that a
    constant in all of a softmax head's values changes nothing.
    """

    sites: Sequence[Site]
    keys: Keys
    donor: Batch
    components: Sequence[str] = ("pattern", "v")
    resting: Source | None = None

    def __call__(self, run: Run) -> Iterator[Change]:
        keys, rows = run.once((self.keys, id(self.donor)), partial(self._either, run))
        for (layer, _), where in _masks(self.sites, run).items():
            where = where & rows
            given = {name: run.value(self.donor, (layer, name)) for name in self.components}
            if self.resting is not None and "pattern" in given:
                given["resting"] = run.folded(run.value(self.resting, (layer, "pattern")))
            if "v" not in given:
                given["pattern"] = run.folded(given["pattern"])
            edit = partial(self._edit, where[..., None], keys, given)
            yield Change((layer, "z"), edit, positions_of(where), where, ("pattern", "v"))

    def _either(self, run: Run) -> tuple[Tensor, Tensor]:
        """With the rows that have any."""
        keys = _pairs(lambda batch: self.keys(batch) | self.keys(self.donor[run.prompts]), run)
        return keys, keys.any(dim=-1)

    @staticmethod
    def _edit(
        where: Tensor, keys: Tensor, given: Mapping[str, Tensor], z: Tensor, at: Layer
    ) -> Tensor:
        pattern, v = (at.cut(given[n], n) if n in given else at[n] for n in ("pattern", "v"))
        keys = at.cut(keys, "pattern")
        theirs, own = pattern * keys, at["pattern"] * keys
        if "resting" in given:
            rest = F.normalize(at.cut(given["resting"], "pattern") * ~keys, p=1, dim=-1, eps=1e-30)
            own = own + (theirs - own).sum(dim=-1, keepdim=True) * rest
        return z + at.cut(where, "z") * (theirs @ v - own @ at["v"])


@dataclass(frozen=True, eq=False)
class Impose:
    """Each site's head attends as `rewrite` says, which sees them all as they are unedited."""

    sites: Sequence[Site]
    rewrite: Callable[[Batch, Float[Tensor, "batch site query key"]], Tensor]

    def __call__(self, run: Run) -> Iterator[Change]:
        seen = [run.activation(require_node(s, run.model))[:, s.head] for s in self.sites]
        patterns = self.rewrite(run.batch, torch.stack(seen, dim=1).cpu()).to(seen[0])
        for site, own in zip(self.sites, patterns.split(1, dim=1), strict=True):
            yield from Patch([site], partial(lambda own, key: own, own))(run)


@dataclass(frozen=True, eq=False)
class Along:
    """A path: only the `readers` see what `sent` does to some heads' outputs.

    A reader is a head's `q`, `k` or `v`. Everything else sees the heads as they were.
    """

    sent: Intervention
    readers: Sequence[Site]

    def __call__(self, run: Run) -> Iterator[Change]:
        gaps: dict[int, Tensor] = {}
        for change in self.sent(run):
            yield replace(change, edit=partial(self._note, run, gaps, change.edit))
        heads: dict[Key, list[int]] = defaultdict(list)
        for site in dict.fromkeys(self.readers):
            assert site.layer is not None and site.head is not None
            heads[site.layer, site.component].append(site.head)
        for key, own in heads.items():
            nowhere = torch.zeros((), dtype=torch.bool)  # No other intervention edits an input.
            yield Change(key, partial(self._read, run, gaps, key[1], own), (), nowhere)

    @staticmethod
    def _note(run: Run, gaps: dict[int, Tensor], edit: Edit, z: Tensor, at: Layer) -> Tensor:
        written = run.network.blocks[at.index].heads.W_O
        gaps[at.index] = torch.zeros_like(run.activation((0, "resid")))
        gaps[at.index][:, at.rows] = torch.einsum("bhpk,hkd->bpd", edit(z, at) - z, written)
        return z

    @staticmethod
    def _read(
        run: Run, gaps: dict[int, Tensor], name: str, heads: list[int], own: Tensor, at: Layer
    ) -> Tensor:
        block, resid = run.network.blocks[at.index], at["resid"]
        resid = resid + sum(gap[:, at.span] for layer, gap in gaps.items() if layer < at.index)
        resid, rows = (at.at_rows(resid), at.rows) if name == "q" else (resid, at.span)
        inputs = block.norms["attn"](resid).expand(len(heads), -1, -1, -1)
        own = own.clone()
        own[:, heads, -resid.shape[1] :] = block.heads.each(inputs, name, heads, rows)
        return own


@dataclass(frozen=True, eq=False)
class Together:
    """Several interventions at nodes in one run. No two may edit the same place.

    An edit assumes that its activation follows from the earlier ones, which a second would not.
    """

    interventions: Sequence[Intervention]

    def __call__(self, run: Run) -> Iterator[Change]:
        taken: dict[Key, Tensor] = {}
        for intervention in self.interventions:
            for change in intervention(run):
                if change.where is None:
                    raise InputError("edges combine only with each other; give them as one set")
                before = taken.get(change.key, torch.zeros_like(change.where))
                if (change.where & before).any():
                    raise InputError(
                        f"two interventions edit the same place in layer {change.key[0]}'s "
                        f"{change.key[1]}; give each its own heads or positions"
                    )
                taken[change.key] = change.where | before
                yield change


def require_node(site: Site, model: Model) -> Key:
    if site.layer is None or site.component not in HOOKS:
        raise InputError(f"{site} is an end of an edge; patch one of {', '.join(HOOKS)}")
    site.check(model.shape)
    return site.layer, site.component


def _masks(sites: Sequence[Site], run: Run) -> dict[Key, Bool[Tensor, "batch *head pos"]]:
    """Where the sites lie, by activation."""
    masks: dict[Key, Tensor] = {}
    for site in sites:
        key = require_node(site, run.model)
        where = run.once(site.positions, partial(site.mask, run.batch)).to(run.model.device)
        if site.component in HEAD_COMPONENTS:
            heads = [site.head in (None, head) for head in range(run.model.shape.n_heads)]
            where = where[:, None] & where.new_tensor(heads)[:, None]
        masks[key] = masks[key] | where if key in masks else where
    return masks


def _pairs(keys: Keys, run: Run) -> Bool[Tensor, "batch 1 query key"]:
    """Less the keys that a query cannot see."""
    pairs = keys(run.batch)[:, None].to(run.model.device)
    return pairs.tril() if run.model.shape.causal else pairs


def _differs(values: Tensor, run: Run, key: Key) -> Tensor:
    return (values - run.activation(key)).abs_().sum(dim=-1) != 0  # Quicker than `any`.
