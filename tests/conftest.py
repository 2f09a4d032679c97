import os
import shutil

import pytest
import shape_check
import torch

# Checks the shapes in signatures. It must come before the first import of the package.
shape_check.install()

from iclprobe.tasks import SparseRetrieval  # noqa: E402
from iclprobe.trained_models.network.architecture import Architecture  # noqa: E402
from iclprobe.trained_models.network.config import Config  # noqa: E402
from iclprobe.trained_models.network.model import Model  # noqa: E402

# The tests' tensors are tiny, so more threads only wait for each other.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)


def pytest_configure(config):
    """The other tests expect the CPU's rounding, which `--device auto` would not give them."""
    if config.getoption("markexpr") != "cuda":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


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


@pytest.fixture(scope="module")
def browser():
    path = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("google-chrome")
    if not path:
        assert not os.environ.get("CI"), "CI must have a browser"
        pytest.skip("needs chromium on PATH, or its path in $CHROMIUM")
    from playwright.sync_api import sync_playwright  # The 4.x environment has none.

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def tab(browser):
    """An offline tab on a small laptop, in which no script may fail."""
    with browser.new_context(offline=True, viewport={"width": 1366, "height": 768}) as context:
        page, errors = context.new_page(), []
        page.on("pageerror", lambda error: errors.append(error))
        yield page
    assert not errors


ROTARY = {"positional_embedding_type": "rotary", "d_head": 6}
SUMMING = {
    "ln": {},
    "ln-pre": {"n_layers": 1, "n_heads": 1, "normalization_type": "LNPre", "act_fn": "gelu_new"},
    "no-norm": {"n_layers": 3, "n_heads": 3, "normalization_type": None, "act_fn": "relu"},
    "rms": {"normalization_type": "RMS", "act_fn": "silu", "d_vocab_out": 2, "eps": 1e-3},
    "attention-only": {"normalization_type": "RMSPre", "attn_only": True, "act_fn": None},
    "bidirectional": {"attention_dir": "bidirectional", "d_mlp": None},
    "relu": {"attention": "relu", "d_head": 6},
    "relu-encoder": dict(attention="relu", attention_dir="bidirectional", normalization_type="RMS"),
    "pythia": ROTARY | {"rotary_dim": 4, "parallel_attn_mlp": True, "n_layers": 3},
    "llama": ROTARY | dict(n_heads=4, n_key_value_heads=2, gated_mlp=True, rotary_base=50.0),
    "linear": ROTARY | dict(attention="linear", rotary_adjacent_pairs=True, n_key_value_heads=1),
    "mlp-readout": {"d_readout": 7, "attn_scale": 1.0, "positional_embedding_type": "none"},
}
"""Architectures whose stream is a sum of what is written to it, and so has edges."""
NORMALISING = {
    "stream-before": {"norm_placement": "stream-before", "n_layers": 3},
    "stream-after": dict(
        norm_placement="stream-after", attention="relu", attention_dir="bidirectional"
    ),
    "stream-attention-only": dict(norm_placement="stream-after", attn_only=True, act_fn=None),
}


@pytest.fixture(params=(SUMMING | NORMALISING).values(), ids=list(SUMMING | NORMALISING))
def any_model(request, random_model):
    """A random model of each kind of architecture."""
    return random_model(**request.param)


@pytest.fixture(params=SUMMING.values(), ids=list(SUMMING))
def summing_model(request, random_model):
    return random_model(**request.param)
