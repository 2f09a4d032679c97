from pathlib import Path

import pytest
from byte_model import save_byte_model


@pytest.mark.slow
def test_the_contenders_agree(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2])
    from benchmarks import language_models, measure

    monkeypatch.setattr(measure, "_REPEATS", 1)
    rows = language_models.head_sweep("heads", str(save_byte_model(tmp_path, layers=2)), 4)
    assert [row["peer"] for row in rows] == ["transformer-lens", "tuned-hooks"]
    assert max(row["difference"] for row in rows) < 1e-4
