from pathlib import Path

import pytest
import torch


@pytest.mark.lens
@pytest.mark.parametrize("fields", [{}, {"attn_only": True, "act_fn": None}])
def test_the_contenders_agree(random_model, monkeypatch, fields):
    monkeypatch.syspath_prepend(Path(__file__).parents[2])
    from benchmarks.edge_sweep import contenders
    from iclprobe.trained_models.network.lens import HAS_HOOKED_TRANSFORMER

    if not HAS_HOOKED_TRANSFORMER:
        pytest.skip("a native TransformerLens 4.x model has no split-input hooks")
    ours, theirs = (call() for call in contenders(random_model(**fields), 4).values())
    assert theirs.abs().max() > 1e-3
    torch.testing.assert_close(ours, theirs, atol=1e-6, rtol=0)
