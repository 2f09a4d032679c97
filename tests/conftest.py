import os

import pytest
import torch
from jaxtyping import install_import_hook

# Checks the shapes in signatures. It must come before the first import of the package.
install_import_hook("iclprobe", "shape_check.checker")

from iclprobe.tasks import SparseRetrieval  # noqa: E402
from iclprobe.trained_models.network.architecture import Architecture  # noqa: E402
from iclprobe.trained_models.network.config import Config  # noqa: E402
from iclprobe.trained_models.network.model import Model  # noqa: E402

# The tests' tensors are tiny, so more threads only wait for each other.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)


@pytest.fixture(scope="session")
def random_model():
    """Builds a small float64 model whose every weight, bias and norm scale is random."""

    def build(seed=0, task=None, dtype=torch.float64, attention="softmax", **fields):
        task = task or SparseRetrieval(m=3, examples=3)
        defaults = dict(n_layers=2, d_model=12, n_heads=2, d_head=5, d_mlp=16, act_fn="gelu")
        defaults |= dict(n_ctx=task.length + 1, d_vocab=task.channels, d_vocab_out=1)
        shape = Architecture(**defaults | fields)
        generator = torch.Generator().manual_seed(seed)
        weights = {
            name: (name.endswith(".w") + 0.4 * torch.randn(size, generator=generator)).to(dtype)
            for name, size in shape.shapes().items()
        }
        return Model(
            Config(format=1, task=task, model=shape, attention=attention), weights, "random"
        )

    return build


@pytest.fixture(
    params=[
        {},
        {"n_layers": 1, "n_heads": 1, "normalization_type": "LNPre", "act_fn": "gelu_new"},
        {"n_layers": 3, "n_heads": 3, "normalization_type": None, "act_fn": "relu"},
        {"normalization_type": "RMS", "act_fn": "silu", "d_vocab_out": 2, "eps": 1e-3},
        {"normalization_type": "RMSPre", "attn_only": True, "act_fn": None},
        {"attention_dir": "bidirectional", "d_mlp": None},
        {"attention": "relu", "d_head": 6},
        {"attention": "relu", "attention_dir": "bidirectional", "normalization_type": "RMS"},
    ],
    ids=[
        "ln",
        "ln-pre",
        "no-norm",
        "rms",
        "attention-only",
        "bidirectional",
        "relu",
        "relu-encoder",
    ],
)
def any_model(request, random_model):
    """A random model of each kind of architecture."""
    return random_model(**request.param)
