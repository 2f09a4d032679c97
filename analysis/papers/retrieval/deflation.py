"""Appendix E: whether iterative deflation always returns a set that fits its context."""

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from iclprobe.trained_models.base.errors import InputError
from iclprobe.trained_models.base.intervals import Estimate, proportion
from iclprobe.trained_models.base.seeds import stream
from iclprobe.trained_models.network.model import Model
from iclprobe.trained_models.tasks import Batch
from iclprobe.trained_models.tasks.retrieval.sparse import SparseRetrieval

from ...figures.curves import curves
from ...figures.style import prompts_title
from ...loading import load
from ...replicate.experiment import Exhibit, Setup, Writeup, judged

PROMPTS, EXAMPLES = 512, 4
CASES = (
    ("rademacher", 5, 1),
    ("rademacher", 5, 2),
    ("rademacher", 10, 3),
    ("gaussian", 5, 2),
)
"""Inputs, m and s. With s = 1 nothing is deflated, and Gaussian inputs never repeat a value."""
NEVER = 0.01


def run(setup: Setup) -> Writeup:
    """Appendix E: whether deflation returns a consistent set."""
    tables, claims = [], []
    for condition, m, sparsity in CASES:
        setting = f"{prompts_title(condition)}, m = {m}, s = {sparsity}"
        setup.announce(f"Deflation on {setting}")
        name = f"construction:s-sparse,m={m},sparsity={sparsity},examples={EXAMPLES + 1}"
        table = inconsistency(load(name, setup.device), condition, PROMPTS, setup.seed)
        tables.append(table.assign(setting=setting))
        claims.append(
            judged(
                f"Deflation returns a consistent set on {setting}",
                "Sec. 5, Lemma 10",
                f"share of prompts whose set, after {EXAMPLES} examples, contradicts one of them",
                Estimate(*table.iloc[-1][["rate", "low", "high"]]),
                most=NEVER,
            )
        )
    rates = pd.concat(tables)
    return Writeup(
        title="Deflation (Appendix E)",
        method=(
            "construction:s-sparse takes the coordinate with the most votes, subtracts it from the "
            "labels, and repeats. We read the set that it applies from its last head, and check "
            f"that set against the earlier examples, on {PROMPTS} prompts with exact intervals."
        ),
        remarks=[
            "Rademacher coordinates often hold the same value, so a coordinate can match some "
            "summand in every example without belonging to any consistent set. The cases with "
            "s = 1 and with Gaussian inputs are controls, in which that cannot happen.",
            "As Lemma 2 assumes, a label is embedded as the sum of its summands' embeddings.",
        ],
        claims=claims,
        exhibits={
            "rates": Exhibit(
                curves(rates, "example", "rate", "setting", ylabel="share inconsistent"),
                "Share of prompts in which the set contradicts an earlier example, with 95% bands.",
            )
        },
        tables={"rates": rates},
    )


TOLERANCE = 1e-3
"""How far the applied hypothesis may be from a label that it explains."""


@torch.no_grad()
def applied_hypothesis(model: Model, batch: Batch) -> Float[Tensor, "batch example coordinate"]:
    """The weight that each prediction gives each of its inputs, from the retrieving head."""
    task, circuit = model.task, model.config.circuit
    heads = circuit.heads("consistent-set", "prediction") if circuit else ()
    if not isinstance(task, SparseRetrieval) or len(heads) != 1:
        raise InputError(f"{model.name} must declare one consistent-set head; use a construction")
    (layer, head), chunks = heads[0], []
    for chunk in batch.chunks(model.chunk_size):
        (pattern,) = model.network.read(model.encode(chunk), [(layer, "pattern")]).values()
        rows = pattern[:, head, list(task.readout_positions)].unflatten(-1, (task.examples, -1))
        chunks.append(rows.diagonal(dim1=1, dim2=2).mT[..., : task.m])
    return task.sparsity * torch.cat(chunks).cpu().double()


def inconsistency(
    model: Model, condition: str = "rademacher", prompts: int = 1024, seed: int = 0
) -> pd.DataFrame:
    """By `example`: the prompts whose applied hypothesis contradicts an earlier example.

    The columns are `failures`, `prompts`, their `rate`, and its exact 95% bounds `low` and `high`.
    """
    batch = model.task.sample(prompts, stream(seed, "inconsistency", condition), condition)
    explained = applied_hypothesis(model, batch) @ batch.hidden["x"].mT
    wrong = (explained - batch.targets[:, None]).abs() > TOLERANCE
    counts = wrong.tril(-1).any(dim=-1).sum(dim=0).tolist()
    rows = [
        (example, count, prompts, *proportion(count, prompts))
        for example, count in enumerate(counts)
    ]
    return pd.DataFrame(rows[1:], columns=["example", "failures", "prompts", "rate", "low", "high"])
