import os
import subprocess
import sys
from io import BytesIO

import numpy as np
import pandas as pd
import pytest
from matplotlib import rc_context

from iclprobe.analysis.figures import attention, saving
from iclprobe.analysis.figures.style import STYLE


@pytest.fixture
def figures(monkeypatch):
    monkeypatch.setattr(saving, "cpu_count", lambda: 2)
    draw, names = np.random.default_rng(0), ["x0.0", "x0.1", "y0"]
    maps = [pd.DataFrame(draw.random((3, 3)), names, names) for _ in range(4)]
    points = pd.DataFrame(draw.random((50, 3)), columns=["query", "key", "attention"])
    return [
        attention.against_values(maps[0], points),
        *(attention.side_by_side({"head": cells}) for cells in maps[1:]),
    ]


def plainly_saved(figure):
    with rc_context(STYLE):
        figure.savefig(file := BytesIO(), format="png", dpi=150)
    return file.getvalue()


@pytest.mark.parametrize("cores", [1, 2])
def test_the_files_are_what_matplotlib_saves_in_order(figures, cores):
    saved = saving.as_files(figures, STYLE, cores)
    assert [files["png"] for files in saved] == [plainly_saved(figure) for figure in figures]
    # Publishers refuse Type 3 fonts, which are matplotlib's default.
    assert all(b"/FontFile2" in files["pdf"] for files in saved)


class EndsAnotherProcess:
    def __reduce__(self):
        return exec, (f"import os; os.getpid() == {os.getpid()} or os._exit(1)",)


def test_no_figure_is_lost_when_a_worker_dies(figures, monkeypatch):
    here, drawn = [], saving._drawn
    monkeypatch.setattr(saving, "_drawn", lambda *args: here.append(1) or drawn(*args))
    saving.as_files(figures, STYLE, cores=2)
    assert not here
    figures[-1].trap = EndsAnotherProcess()
    saved = saving.as_files(figures, STYLE, cores=2)
    assert here and saved[-1]["png"] == plainly_saved(figures[-1])


def test_a_worker_imports_nothing_heavy():
    script = (
        "import sys, iclprobe.analysis.figures.saving;"
        "print({'torch', 'seaborn', 'pandas'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
