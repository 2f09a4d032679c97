"""A calibration family's model on some prompts, patched with no verdict code."""

from functools import cache

import torch

from iclprobe.analysis.papers.calibration.families import planted_models, sets, settling
from iclprobe.probes.theories.induction import induction_roles
from iclprobe.probes.theories.regression.gradient import gradient_roles
from iclprobe.probes.theories.retrieval import retrieval_roles
from iclprobe.trained_models.base.seeds import stream

FAMILIES = {
    name: family
    for name, family in (sets.SETTLING | sets.HELD_OUT).items()
    if name not in settling.FAMILIES | planted_models.FAMILIES
}
"""Those of either set, apart from the two modules that have test files of their own."""
SEEDS = (0, 100, 101)
ROLES = {
    "sparse-retrieval": retrieval_roles,
    "induction": induction_roles,
    "linear-regression": gradient_roles,
}
ERASED_FROM = {"long-prefix": 1}
"""Its other route is read in layer 1."""
FROM_BAYES = {
    "faint": 0.06,
    "overshooting-dual": 0.06,
    "register": 0.06,
    "whitened-query": 0.3,
    "preconditioned": 0.06,
    "size-apart": 0.3,
    "mini-batches": 0.1,
    "crosstalk": 0.06,
    "narrow-heads": 0.1,
    "exponential": 0.06,
    "instruments": 0.06,
    "warm-start": 0.06,
    "loud-keys": 0.06,
    "tide": 0.06,
    "unit-query": 0.06,
    "chaperone": 0.06,
    "axis-by-axis": 0.06,
    "recency": 0.06,
    "half-spaces": 0.06,
    "neighbourly": 0.06,
    "introvert": 0.06,
    "second-opinion": 0.06,
    "own-residual": 0.06,
    "pedestal": 0.15,
    "grainy": 0.1,
}
"""A few steps of descent do not converge, and `grainy` is noisy. The rest are exact on their first
condition."""
PROMPTS = {
    "size-apart": 256,
    "pipelined": 96,
    "by-rank": 96,
    "interference": 256,
    "odd-one-out": 256,
    "warm-start": 256,
    "muted": 96,
    "chaperone": 256,
    "pedestal": 4096,
}
"""A few prompts measure a mean over w badly, and so too a greedy search's rare errors."""
LEAST_CORRELATION = dict.fromkeys(
    ("mini-batches", "narrow-heads", "loud-keys", "axis-by-axis", "recency"), 0.3
)
"""A head favours some of the examples, or of the coordinates. Each has a test of its own."""
LEAST_MASS = {"cargo": 0.1, "datum": 0.1, "moored": 0.1}
"""The rest is on the sink."""
PATCHED_UNDER = {"common-mode": "move"}
"""It keeps the raw labels, and so their leak. The other counterfactual has a test of its own."""
PATCHED_AT = {("muted", "consistent-set"): "z", ("double-check", "label-match"): "z"}
"""The values must go with the pattern. The pattern alone has a test of its own."""


class Run:
    """A family's model on some prompts, with edits of its raw activations."""

    def __init__(self, name, seed=1, grade=None, condition=None):
        self.name, self.case = name, built(name, seed, grade)
        self.model = self.case.model
        self.task, self.circuit = self.model.task, self.model.config.circuit
        self.roles = {(role.name, role.queries): role for role in ROLES[self.task.name](self.task)}
        self.batch = self.task.sample(PROMPTS.get(name, 32), stream(seed, "prompts"), condition)
        self.features = self.model.encode(self.batch)
        self.seen, self.others = self.read(self.batch), {}
        self.clean = self.answer()

    def read(self, batch):
        layers = range(self.model.shape.n_layers)
        keys = [(layer, name) for layer in layers for name in ("pattern", "v", "z")]
        return self.model.network.read(self.model.encode(batch), keys)

    def other(self, name):
        """A counterfactual's prompts, activations and answers."""
        if name not in self.others:
            batch = self.task.counterfactual(self.batch, name, stream(0, "other"))
            self.others[name] = batch, self.read(batch), self.model.predict(batch)[:, -1]
        return self.others[name]

    def answer(self, edits=None):
        network = self.model.network
        resid = network.run(network.embed(self.features), edits or {})
        return self.task.readout(network.unembed(resid[:, self.task.readout_positions[-1]]))

    def change(self, edits):
        """The mean squared change of the answer, whose own mean square is about 1 or 2."""
        return (self.answer(edits) - self.clean).square().mean()

    def heads(self, subspace=None):
        """Those that write anything, or that write `subspace`."""
        columns = self.circuit.columns(subspace) if subspace else slice(None)
        return [
            (layer, head)
            for layer in range(self.model.shape.n_layers)
            for head, out in enumerate(self.model.weights[f"blocks.{layer}.attn.W_O"])
            if out[:, columns].any()
        ]

    def pattern(self, head):
        return self.seen[head[0], "pattern"][:, head[1]].double()

    def edits(self, heads, component, replacement, rows=None):
        """Give these heads `replacement(activation, layer)` at the token set `rows`, or at all."""
        at_rows = self.batch.mask(rows)[:, None, :, None] if rows else True

        def edit(activation, at):
            chosen = torch.tensor([(at.index, head) in heads for head in range(len(activation[0]))])
            return replacement(activation, at).where(chosen[:, None, None] & at_rows, activation)

        return {(layer, component): edit for layer, _ in heads}

    def silenced(self, heads, rows=None):
        return self.edits(heads, "z", lambda z, at: 0 * z, rows)

    def confined(self, heads, keys):
        return self.edits(heads, "pattern", lambda pattern, at: pattern * keys[..., None, :, :])

    def erased(self, subspaces):
        """From layer 2 on, by when the redundant roles' heads have read what they need."""
        kept = torch.ones(self.model.shape.d_model)
        for space in self.circuit.subspaces:
            kept[space.start : space.stop] = space.name not in subspaces
        layers = range(ERASED_FROM.get(self.name, 2), self.model.shape.n_layers + 1)
        return {(layer, "resid"): lambda resid, at: resid * kept for layer in layers}

    def carried(self, role, heads, beside=None, keys=None, component=None):
        """The share of a counterfactual's answer that comes through the predicted keys alone."""
        other, theirs, answer = self.other(PATCHED_UNDER.get(self.name, role.test.counterfactual))
        old, new = (
            (role.predicted(batch) > 0 if keys is None else keys)[..., None, :, :]
            for batch in (self.batch, other)
        )

        component = component or PATCHED_AT.get((self.name, role.name), role.test.component)

        def replacement(activation, at):
            pattern = theirs[at.index, "pattern"]
            if component == "pattern":
                return pattern.where(old | new, activation)
            return (at["pattern"] * ~old) @ at["v"] + (pattern * new) @ theirs[at.index, "v"]

        edits = self.edits(heads, component, replacement, role.test.positions)
        moved = self.answer(edits | (beside or {})) - self.clean
        wanted = answer - self.clean
        return float((moved * wanted).sum() / wanted.square().sum())

    def shares(self, role, head):
        """The head's attention and the predicted one, at the scored rows."""
        pattern, predicted = self.pattern(head), role.predicted(self.batch)
        if role.ignores_self:
            pattern = pattern * (1 - torch.eye(self.task.length))
        return pattern / pattern.sum(dim=-1, keepdim=True).clamp(min=1e-30), predicted

    def correlation(self, role, head):
        """Of the query's weights on the examples with the nearest of the predicted quantities."""
        rows = [self.pattern(head), *role.quantities(self.batch).values()]
        rows = torch.stack([row[:, -1, :-1] for row in rows])
        centred = (rows - rows.mean(dim=-1, keepdim=True)).flatten(1)
        return float(centred.corrcoef()[0, 1:].nan_to_num().abs().max())

    def attends(self, role, head):
        """Whether it has a good part of its attention on the predicted keys."""
        if role.follows:
            return self.correlation(role, head) > LEAST_CORRELATION.get(self.name, 0.6)
        pattern, predicted = self.shares(role, head)
        mass = (pattern * (predicted > 0)).sum(dim=-1)[predicted.any(dim=-1)].mean()
        return mass > LEAST_MASS.get(self.name, 0.35)

    def resembles(self, role, head):
        """Whether it also spreads as predicted, where the role is patched and has the most keys."""
        if role.follows:
            return self.correlation(role, head) > 0.3
        pattern, predicted = self.shares(role, head)
        rows = predicted.any(dim=-1) & self.batch.mask(role.test.positions)
        rows &= self.batch.example_of == self.batch.example_of[rows].max()
        return pattern.minimum(predicted).sum(dim=-1)[rows].mean() > 0.45


@cache
def built(name, seed, grade=None):
    family = FAMILIES[name]
    return family.build(seed, *(family.grades[-1:] if grade is None else [grade]))


def at_each_seed(name):
    return [Run(name, seed) for seed in SEEDS]
