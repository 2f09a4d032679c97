"""One layer of linear attention as one step of gradient descent (von Oswald et al. 2023).

    python examples/gradient_step.py runs/gradient-step

One layer cannot reach Bayes, so it is judged against the best single step. The script trains the
layer, judges it, and compares its QK and OV products with those of the paper's construction.
"""

import sys
from pathlib import Path

import pandas as pd
import torch
from matplotlib.figure import Figure
from torch import Tensor

import iclprobe
from iclprobe import Batch, Model
from iclprobe.tasks import LinearRegression
from iclprobe.weights import Blueprint

D, N = 10, 10
"""The size of an input, and the number of examples before the query."""
RATE = N / (N + D + 1)
"""The best step size on the mean squared loss, for Gaussian inputs and no noise."""
TASK = LinearRegression(d=D, examples=N + 1, noise=0, layout="encoder")

RECIPE = {
    "task": TASK,
    "attention": "linear",
    "model": {
        "n_layers": 1,
        "d_model": D + 1,
        "attn_only": True,
        "normalization_type": None,
        "positional_embedding_type": "none",
    },
    "training": {"steps": 4000, "batch_size": 256, "curriculum_steps": 0},
}


def one_step(batch: Batch) -> Tensor:
    """The prediction after one gradient step from w = 0."""
    x, y = batch.values[..., :D], batch.values[..., D:]
    w = RATE * (y * x)[:, :N].mean(dim=1)
    return (w * x[:, N]).sum(dim=-1, keepdim=True)


def construction() -> Model:
    """The query weighs each label by the inner product of their inputs."""
    plan = Blueprint(TASK, attention="linear")
    x, y = plan.token("x", slice(D)), plan.token("y", slice(D, None))
    # Linear attention divides by the number of keys, and the query is one of them.
    step = plan.attend("step", [(x, x)], RATE * (N + 1) / N * y, [("dual-gradient-step", "query")])
    return plan.assemble(step, "one-step")


def products(model: Model) -> tuple[Tensor, Tensor]:
    """QK and OV as they act on a token [x, y, 1]; the 1 stands for the biases.

    QK times c with OV over c is the same model, so the mean of QK's diagonal on x is made 1.
    """
    weights = {name.rpartition(".")[2]: weight.double() for name, weight in model.weights.items()}
    q, k, v = (
        torch.cat([weights["W_E"] @ weights[f"W_{part}"][0], weights[f"b_{part}"]])
        for part in "QKV"
    )
    qk = q @ k.T / (model.shape.attn_scale or model.shape.d_head**0.5)
    scale = qk.diagonal()[:D].mean()
    return qk / scale, scale * (v @ weights["W_O"][0] @ weights["W_U"])[:, 0]


def distances(model: Model) -> dict[str, float]:
    """From the construction, as shares of its size, and the step size that OV holds."""
    (qk, ov), (exact_qk, exact_ov) = products(model), products(construction())
    batch = TASK.sample(4096, torch.Generator().manual_seed(0))
    # The query's y is always 0, so training never sees that row of QK.
    used = torch.arange(D + 2) != D
    pairs = {
        "prediction": (model.predict(batch), one_step(batch)),
        "QK": (qk[used], exact_qk[used]),
        "OV": (ov, exact_ov),
    }
    found = {
        name: float((own - exact).norm() / exact.norm()) for name, (own, exact) in pairs.items()
    }
    return found | {"step size": float(ov[D]) * N / (N + 1)}


def draw(model: Model) -> Figure:
    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots(1, 4, width_ratios=[D + 2, 1, D + 2, 1], sharey=True)
    names = [*(f"x{index}" for index in range(D)), "y", "1"]
    for (left, right), title, one in zip(
        axes.reshape(2, 2), ("trained", "construction"), (model, construction()), strict=True
    ):
        qk, ov = products(one)
        for ax, values in ((left, qk), (right, ov[:, None])):
            image = ax.imshow(values.numpy(), cmap="RdBu_r", vmin=-1, vmax=1, aspect="auto")
        left.set(title=f"QK, {title}", xlabel="key")
        left.set_xticks(range(D + 2), names, fontsize="small")
        right.set(title="OV", xticks=[])
    axes[0].set(ylabel="query (QK), or value (OV)", yticks=range(D + 2), yticklabels=names)
    figure.supxlabel("The query's y is always 0, so that row of QK has no effect.", size="medium")
    figure.colorbar(image, ax=axes)
    return figure


def main(out: Path) -> tuple[iclprobe.Findings, dict[str, float]]:
    model = iclprobe.train(RECIPE, out / "model", resume=True, on_stage=print)
    findings = iclprobe.probe(model.against(one_step))
    print(findings.verdicts[["role", "heads", "lift", "transfer", "verdict", "reason"]].round(2))
    print(findings.write(out / "probe", overwrite=True))

    found = distances(model)
    print(pd.Series(found).round(3).to_string(), f"(the best step size is {RATE:.3f})")
    draw(model).savefig(out / "products.png", dpi=150)
    return findings, found


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "runs/gradient-step"))
