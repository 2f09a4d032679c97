"""Trains an ordinary transformer to keep a circuit that was chosen for it.

The method follows strict interchange intervention training (Gupta et al. 2024, InterpBench). A
step sums three losses: the task's; one that holds each planted head on its role's pattern; and one
that asks a head patched from a counterfactual to bring that prompt's answer. All the while, every
output that is not in the circuit comes from another prompt, so the model cannot rely on it. That
covers the idle heads, the decoys, and a planted head away from its role's queries.

To remake a shipped model: `python -m iclprobe.analysis.papers.calibration.families.planting NAME
SEED FOLDER`, with a new folder. Rounding differs between processors, so the weights may too.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
import typer
from jaxtyping import Bool, Float
from torch import Tensor

from iclprobe.probes.roles import Role
from iclprobe.probes.theories.induction import induction_roles
from iclprobe.probes.theories.regression.gradient import gradient_roles
from iclprobe.probes.theories.retrieval import retrieval_roles
from iclprobe.trained_models.base.errors import require_known
from iclprobe.trained_models.base.seeds import stream
from iclprobe.trained_models.loading.checkpoint import save
from iclprobe.trained_models.network.architecture import Attention
from iclprobe.trained_models.network.declared import Circuit, DeclaredRole
from iclprobe.trained_models.network.encodings import Raw
from iclprobe.trained_models.network.forward import Key, Layer, Network, keys_of
from iclprobe.trained_models.network.model import Model
from iclprobe.trained_models.network.sites import Head
from iclprobe.trained_models.tasks import Batch, Task
from iclprobe.trained_models.tasks.induction import Induction
from iclprobe.trained_models.tasks.regression.families import LinearRegression
from iclprobe.trained_models.tasks.retrieval.sparse import SparseRetrieval
from iclprobe.trained_models.training.learner import Learner
from iclprobe.trained_models.training.recipe import Recipe

BLIND = {("previous-token", "relabel")}
"""Roles, each with a counterfactual that changes nothing which it carries."""

BOUNDS = {
    "slope": (0.9, 1.1),  # Of the model's change on the ideal change, for each counterfactual.
    "error": (0.0, 0.1),  # Squared, from the ideal, as a share of its variance.
    "error on the exact patterns": (0.0, 0.1),
    "overlap": (0.8, 1.001),  # Of each planted head and decoy with what it was trained to show.
    "moved by the rest": (0.0, 0.05),  # Share of the variance, with all but the circuit resampled.
    "effect": (0.8, 1.2),  # Of patching each planted head, from each counterfactual.
    "effect of a decoy": (-0.05, 0.05),
    "effect where blind": (-0.05, 0.05),
}
"""A model is accepted if each figure is within its bounds under every condition of the task.

`tests/analysis/test_planted.py` measures them with no verdict code. If a model fails, train it for
longer and leave the bounds as they are.
"""

Swap = tuple[Key, Tensor, Tensor]
"""An activation, a mask of the part to replace, and what replaces it."""


@dataclass(frozen=True)
class Design:
    """Each layer has two heads. One is in the circuit, and the other is a decoy or is idle."""

    task: Task
    circuit: Sequence[tuple[int, Role]]
    """Each true role, after its layer."""
    steps: int
    decoys: Sequence[tuple[int, Role]] = ()
    sink: float = 0.0
    """The share of each planted row that rests on the first token."""
    attention: Attention = "softmax"

    def recipe(self, seed: int, steps: int | None = None) -> Recipe:
        layers = 1 + max(layer for layer, _ in self.circuit)
        model = {"n_layers": layers, "n_heads": 2, "d_model": 24, "d_mlp": 48}
        training = {"steps": steps or self.steps, "batch_size": 48, "learning_rate": 1e-2}
        training |= {"warmup_steps": 20, "decay_fraction": 0.6, "curriculum_steps": 0}
        settings = {"seed": seed, "task": self.task, "model": model, "training": training}
        return Recipe.parse(settings | {"attention": self.attention}, "design")

    def placed(self, seed: int, decoys: bool = False) -> list[tuple[Head, Role]]:
        """The head of each true role, or of each decoy. The seed says which head is which."""
        return [
            ((layer, (seed + layer + decoys) % 2), role)
            for layer, role in (self.decoys if decoys else self.circuit)
        ]

    def pattern(self, role: Role, batch: Batch) -> Float[Tensor, "batch query key"]:
        """What a head is trained to show. It is free on the rows that are all 0."""
        predicted = role.predicted(batch).float()
        if role.follows:
            return predicted * next(iter(role.quantities(batch).values())).float()
        resting = F.pad(predicted.sum(dim=-1, keepdim=True), (0, self.task.length - 1))
        return predicted.lerp(resting, self.sink)


def designs() -> Mapping[str, Design]:
    retrieval = SparseRetrieval(m=3, examples=4)
    repeats = Induction(span=3, vocabulary=16, reads="parity")
    match, at_labels, at_inputs, at_prediction, broadcast, retrieve = retrieval_roles(retrieval)
    direct = [(0, match), (1, at_inputs), (1, at_prediction), (2, retrieve)]
    induction = list(enumerate(induction_roles(repeats)))
    # With so many examples, one gradient step comes close to the ideal.
    regression = LinearRegression(d=2, examples=49, noise=0.25, layout="encoder")
    primal, dual = ([(0, role)] for role in gradient_roles(regression))
    return {
        "four-step": Design(
            retrieval, list(enumerate([match, at_labels, broadcast, retrieve])), steps=1500
        ),
        "direct": Design(retrieval, direct, steps=1500, decoys=[(1, at_labels), (2, broadcast)]),
        "twin-heads": Design(repeats, induction, steps=500, decoys=induction),
        "resting-heads": Design(repeats, induction, steps=1500, sink=0.6),
        "primal-step": Design(regression, primal, steps=1500, decoys=dual, attention="linear"),
        "dual-step": Design(regression, dual, steps=1500, decoys=primal, attention="linear"),
    }


def _at(head: Head, rows: Bool[Tensor, "batch pos"]) -> Bool[Tensor, "batch head pos 1"]:
    return (rows[:, None] & (torch.arange(2) == head[1])[:, None])[..., None]


def _run_strictly(
    network: Network, design: Design, seed: int, batch: Batch, swaps: Sequence[Swap]
) -> tuple[Tensor, dict[Key, Tensor]]:
    """The predictions with all but the circuit resampled, and the activations before any edit."""
    seen: dict[Key, Tensor] = {}
    live = {head[0]: torch.tensor(False) for head, _ in design.placed(seed)}
    for head, role in design.placed(seed):
        live[head[0]] = live[head[0]] | _at(head, batch.mask(role.queries))

    def edit(key: Key, own: Tensor, at: Layer) -> Tensor:
        seen[key] = own
        own = own.where(live[at.index], own.roll(1, dims=0)) if key[1] == "z" else own
        for swapped, mask, new in swaps:
            own = new.where(mask, own) if swapped == key else own
        return own

    edits = {key: partial(edit, key) for key in keys_of(network.shape, ("pattern", "z"))}
    resid = network.run(network.embed(Raw().encode(design.task, batch).float()), edits)
    outputs = network.unembed(resid[:, list(design.task.readout_positions)])
    return design.task.readout(outputs), seen


def _straying(own: Tensor, pattern: Tensor, attention: Attention) -> Tensor:
    if attention == "softmax":
        return F.kl_div((own + 1e-12).log(), pattern, reduction="sum") / pattern.sum()
    return (own - pattern)[pattern.any(dim=-1)].square().sum() / pattern.square().sum()


def loss(network: Network, design: Design, seed: int, step: int, prompts: int) -> Tensor:
    """One step's loss. The counterfactuals take turns by step, and the patched roles by prompt."""
    task, generator = design.task, stream(seed, "batch", step)
    change = list(task.counterfactuals)[step % len(task.counterfactuals)]
    base = task.sample(prompts, generator)
    source = task.counterfactual(base, change, generator)
    circuit, turn = design.placed(seed), torch.arange(prompts)[:, None]
    shown = [
        (head, design.pattern(role, source))
        for head, role in circuit + design.placed(seed, decoys=True)
    ]

    # Half of the prompts run on the exact patterns, so the other keys cannot be what matters.
    exact: list[Swap] = [
        ((head[0], "pattern"), _at(head, pattern.any(-1) & (turn < prompts // 2)), pattern[:, None])
        for head, pattern in shown
    ]
    predictions, seen = _run_strictly(network, design, seed, source, exact)
    answers = task.ideal(source).float()
    total = task.loss(predictions, answers).mean()
    for (layer, index), pattern in shown:
        total = total + _straying(seen[layer, "pattern"][:, index], pattern, design.attention)

    patches: list[Swap] = []
    wanted = answers[:, -1]
    for number, (head, role) in enumerate(circuit):
        key, chosen = (head[0], role.test.component), turn % len(circuit) == number
        patches.append((key, _at(head, base.mask(role.test.positions) & chosen), seen[key]))
        if (role.name, change) in BLIND:
            wanted = task.ideal(base)[:, -1].float().where(chosen[:, 0], wanted)
    patched, _ = _run_strictly(network, design, seed, base, patches)
    return total + task.loss(patched[:, -1], wanted).mean()


def plant(name: str, seed: int, steps: int | None = None) -> Model:
    """Train the design `name` from `seed`, for its own number of steps unless `steps` is given.

    `plant("direct", 0).config.circuit` names the heads that were planted.
    """
    require_known("design", name, designs())
    design = designs()[name]
    recipe = design.recipe(seed, steps)
    learner, schedule = Learner(recipe, torch.device("cpu")), recipe.training
    for step in range(schedule.steps):
        learner.advance(loss(learner.network(), design, seed, step, schedule.batch_size))

    roles = tuple(
        DeclaredRole(role=role.name, queries=role.queries, heads=(head,))
        for head, role in design.placed(seed)
    )
    uniform = any(role.claims_uniformity for _, role in design.circuit) or None
    record = {"design": name, "seed": seed, "steps": schedule.steps, "torch": torch.__version__}
    record["origin"] = "It was trained to keep a planted circuit."
    circuit = Circuit(roles=roles, uniform=uniform)
    config = recipe.config(record).model_copy(update={"circuit": circuit})
    weights = {key: weight.detach() for key, weight in learner.weights().items()}
    return Model(config, weights, f"{name}-{seed}")


def main(name: str, seed: int, folder: Path) -> None:
    """Train the design NAME from SEED, and write its checkpoint to FOLDER."""
    torch.set_num_threads(1)
    save(plant(name, seed), folder)


if __name__ == "__main__":
    typer.run(main)
