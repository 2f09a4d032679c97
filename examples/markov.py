"""Statistical induction heads on Markov chains (Edelman et al. 2024): when do they form?

    python examples/markov.py runs/markov

Each prompt is a chain with a transition matrix of its own, so the best prediction counts what has
followed the present state. The script trains two attention-only layers, judges the last model, and
judges snapshots of the run.
"""

import sys
from pathlib import Path
from typing import ClassVar

import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor

import iclprobe
from iclprobe import Batch, CausalTest, Role, Task
from iclprobe.tasks import DistributionTask


class Markov(DistributionTask):
    """A chain of three states. Each row of its transition matrix is uniform on the simplex."""

    name: str = "markov"
    steps: int = 100

    conditions: ClassVar = ("markov",)
    counterfactuals: ClassVar = {
        "relabel": "swaps the two states that are not the last one",
        "move": "makes other tokens follow the last state, and leaves those tokens as they are",
    }
    regions: ClassVar = ("context", "query")

    @property
    def words(self) -> tuple[str, ...]:
        return (" a", " b", " c")

    @property
    def length(self) -> int:
        return self.steps

    @property
    def readout_positions(self) -> tuple[int, ...]:
        return tuple(range(self.steps))

    def token_names(self) -> list[str]:
        return [f"x{step}" for step in range(self.steps)]

    def draw(self, prompts: int, generator: torch.Generator, condition: str | None) -> Batch:
        # Two sorted uniform draws cut [0, 1] into a row of the matrix.
        cuts = torch.rand(prompts, 1, 3, 2, generator=generator)
        draws = torch.rand(prompts, self.steps, 1, 1, generator=generator)
        chain = [torch.randint(3, (prompts, 1), generator=generator)]
        for successor in (draws > cuts).sum(dim=-1).unbind(dim=1):
            chain.append(successor.gather(1, chain[-1]))
        return self._batch(torch.cat(chain, dim=1))

    def alter(self, batch: Batch, name: str, generator: torch.Generator) -> Batch:
        chain = batch.hidden["chain"]
        last = chain[:, -2:-1]
        if name == "relabel":
            return self._batch((2 * last - chain) % 3)
        # The last state trades places with another, except just after itself. So the new counts
        # can be had from the old tokens and the new predecessors, which tests the first head.
        partner = (last + torch.randint(1, 3, last.shape, generator=generator)) % 3
        moved = (last + partner - chain) % 3
        for step in range(1, self.steps - 1):
            moved[:, step] = chain[:, step].where(moved[:, step - 1] == last[:, 0], moved[:, step])
        moved[:, -2:] = chain[:, -2:]
        return self._batch(moved)

    def ideal_distribution(self, batch: Batch) -> Tensor:
        """Add-one counts of what has followed the present state."""
        states = F.one_hot(batch.hidden["chain"][:, :-1], 3).double()
        before = F.pad(states[:, :-1], (0, 0, 1, 0))
        bigrams = (before[..., None] * states[:, :, None]).cumsum(dim=1)
        return F.normalize(1 + (states[..., None] * bigrams).sum(dim=2), p=1, dim=-1)

    def _batch(self, chain: Tensor) -> Batch:
        """`chain` has one state more than a prompt: the last target."""
        position = torch.arange(self.steps).expand(len(chain), -1)
        query = position == self.steps - 1
        return Batch(
            values=chain[:, :-1, None].double(),
            targets=chain[:, 1:].double(),
            example_of=position,
            masks={"context": ~query, "query": query, "tokens": position >= 0},
            hidden={"chain": chain},
        )


def previous_token(batch: Batch) -> Tensor:
    return torch.ones(batch.values.shape[1] - 1).diag(-1).expand(len(batch), -1, -1)


def followers(batch: Batch) -> Tensor:
    return (batch.values == batch.values.mT).tril(-1).roll(1, dims=-1)


def roles(task: Task) -> list[Role]:
    previous = Role(
        name="previous-token",
        queries="tokens",
        claim="a token attends to the one before it",
        source="Edelman et al. 2024",
        weights=previous_token,
        test=CausalTest("move", "z", "tokens"),
        depends_on="position",
    )
    induction = Role(
        name="statistical-induction",
        queries="query",
        claim="the last token attends evenly to all that have followed its state",
        source="Edelman et al. 2024",
        weights=followers,
        test=CausalTest("relabel", "z", "query", also=("move",)),
        depends_on="content",
    )
    return [previous, induction] if isinstance(task, Markov) else []


RECIPE = {
    "task": Markov(),
    "model": {
        "n_layers": 2,
        "d_model": 16,
        "attn_only": True,
        "positional_embedding_type": "rotary",
    },
    "training": {"curriculum_steps": 0, "snapshot_every": 20},
}
JUDGED = (0, 20, 40, 60, 80, 100, 140, 200, 300, 500, 1000)


def divergences(model: iclprobe.Model) -> dict[str, float]:
    """The KL at the last token from each of the three predictors that the paper passes through."""
    task = Markov()
    batch = task.sample(1024, torch.Generator().manual_seed(0))
    counts = F.one_hot(batch.values[..., 0].long(), 3).double().sum(dim=1)
    predictors = {
        "uniform": task.context_free_distribution(batch)[:, -1],
        "unigram": F.normalize(1 + counts, p=1, dim=-1),
        "bigram": task.ideal_distribution(batch)[:, -1],
    }
    own = model.logits(batch)[:, -1].double().log_softmax(dim=-1)
    return {name: float(F.kl_div(own, p, reduction="batchmean")) for name, p in predictors.items()}


def main(
    out: Path, steps: int = 2000, judged: tuple[int, ...] = JUDGED, prompts: int = 1024
) -> tuple[iclprobe.Findings, iclprobe.Comparison]:
    recipe = RECIPE | {"training": RECIPE["training"] | {"steps": steps}}
    model = iclprobe.train(recipe, out / "model", resume=True, on_stage=print)
    findings = iclprobe.probe(model, roles, prompts=prompts)
    print(findings.verdicts[["role", "heads", "lift", "transfer", "verdict"]].round(2))
    print(findings.write(out / "probe", overwrite=True))

    snapshots = {
        step: iclprobe.load(out / "model" / "snapshots" / f"step-{step:06d}", tasks=[Markov])
        for step in judged
    } | {steps: model}
    print("KL at the last token, by step, from each predictor to the model")
    print(pd.DataFrame({step: divergences(one) for step, one in snapshots.items()}).T.round(3))
    run = iclprobe.compare(list(snapshots.values()), roles, prompts=256)
    print(run.write(out / "over-training", overwrite=True))
    return findings, run


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "runs/markov"))
