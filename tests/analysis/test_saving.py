import re
import subprocess
import sys
from io import BytesIO

import numpy as np
import pandas as pd
import pytest
from fontTools.ttLib import TTFont
from matplotlib import rc_context
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.textpath import text_to_path

from iclprobe.analysis import processes
from iclprobe.analysis.figures import attention, saving
from iclprobe.analysis.figures.style import STYLE, heatmap, panels, styled
from iclprobe.analysis.figures.ticks import label_cells


@pytest.fixture(autouse=True)
def two_cores(monkeypatch):
    monkeypatch.setattr(processes, "cpu_count", lambda: 2)


def drawn():
    draw, names = np.random.default_rng(0), ["x0.0", "x0.1", "y0"]
    maps = [pd.DataFrame(draw.random((3, 3)), names, names) for _ in range(4)]
    points = pd.DataFrame(draw.random((50, 3)), columns=["query", "key", "attention"])
    return [
        attention.against_values(maps[0], points, "L0H0"),
        *(attention.side_by_side({"gaussian": {"head": cells}}) for cells in maps[1:]),
    ]


def plainly_saved(figure):
    with rc_context(STYLE):
        figure.savefig(file := BytesIO(), format="png", dpi=150)
    return file.getvalue()


@pytest.mark.slow
@pytest.mark.parametrize("cores", [1, 2])
def test_the_files_are_what_matplotlib_saves_in_order(cores):
    figures = drawn()
    saved = saving.as_files(figures, STYLE, cores)
    assert [files["png"] for files in saved] == [plainly_saved(figure) for figure in figures]
    # Publishers refuse Type 3 fonts, which are matplotlib's default.
    assert all(b"/FontFile2" in files["pdf"] for files in saved)


def test_a_pdfs_font_has_its_glyphs_and_no_layout_tables():
    (figure := Figure()).text(0, 0, "AV")
    (files,) = saving.as_files([figure], STYLE | {"pdf.compression": 0}, 1)
    start = re.search(rb"/Length1.*?stream\n", files["pdf"], re.DOTALL).end()
    font = TTFont(BytesIO(files["pdf"][start:]))
    assert {"A", "V"} <= set(font.getGlyphOrder()) and not {"GSUB", "GPOS", "kern"} & {*font.keys()}


@pytest.mark.parametrize("tokens", [1, 30, 200])
def test_stamped_labels_look_as_ticks_do(tokens):
    names = [f"{'W' * (i == 17)}x{i}" for i in range(tokens)]

    def figure():
        own, axes = styled(panels)(1, 1, 3, 4)
        own.set_layout_engine(None)
        heatmap(axes[0, 0], pd.DataFrame(np.eye(tokens)), numbers=False, ticks="")
        label_cells(axes[0, 0].xaxis, names, 6)
        label_cells(axes[0, 0].yaxis, names[::-1], 6)
        return own

    (saved,) = saving.as_files([figure], STYLE, cores=1)
    assert saved["png"] == plainly_saved(figure())


@pytest.mark.slow
def test_two_cores_leave_the_saving_to_workers(monkeypatch):
    monkeypatch.setattr(saving, "_drawn", lambda *_: pytest.fail("saved in this process"))
    assert len(saving.as_files(drawn(), STYLE, cores=2)) == 4


def test_the_callers_settings_change_no_figure():
    (usual,) = saving.as_files(drawn()[:1], STYLE, cores=1)
    with rc_context({"savefig.bbox": "tight", "savefig.facecolor": "k", "font.weight": "bold"}):
        (saved,) = saving.as_files(drawn()[:1], STYLE, cores=1)
    assert saved["png"] == usual["png"]


def test_a_worker_imports_nothing_heavy():
    script = (
        "import sys, iclprobe.analysis.figures.saving;"
        "print({'torch', 'seaborn', 'pandas'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


@pytest.mark.parametrize(("rasterized", "heights"), [(True, [600, 600]), (False, [300])])
def test_a_pdf_has_fine_pixels_if_it_plots_any(rasterized, heights):
    ax = (figure := Figure(figsize=(2, 2))).add_axes((0, 0, 1, 1))
    figure.colorbar(ax.pcolormesh(np.eye(2), rasterized=rasterized), ax=ax)
    (files,) = saving.as_files([figure], STYLE, cores=1)
    assert [int(height) for height in re.findall(rb"/Height (\d+)", files["pdf"])] == heights


@pytest.mark.parametrize("size", [6, 7.5, 9.24])
def test_the_layout_measures_text_as_a_pdf_draws_it(size):
    words, figure = "hypothesis-broadcast (inputs) " * 3 + "x", Figure(dpi=150)
    with rc_context(STYLE):
        text = figure.text(0, 0, words, size=size)
        points = text.get_window_extent(FigureCanvasAgg(figure).get_renderer()).width * 72 / 150
        outline = text_to_path.get_text_width_height_descent(
            words, text.get_fontproperties(), False
        )
    assert points == pytest.approx(outline[0], abs=1.5)
