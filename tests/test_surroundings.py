"""Whatever the caller has set, and whatever the machine lacks, the results are the usual ones."""

import errno
import fcntl
import io
import os
import sys
import warnings
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from functools import cache, partial

import numpy as np
import pandas as pd
import pytest
import torch
from release.compatible import STORED

import iclprobe
from iclprobe.analysis.cli import main
from iclprobe.analysis.figures.glyphs import make_legible
from iclprobe.analysis.figures.style import panels, styled
from iclprobe.analysis.figures.ticks import label_cells
from iclprobe.analysis.sweep.grid import read_grid
from iclprobe.trained_models.base.devices import usual_modes
from iclprobe.trained_models.base.files import staged, write_atomically
from iclprobe.trained_models.base.seeds import stream
from iclprobe.trained_models.tasks import TASKS

RECIPE = {
    "task": {"name": "sparse-retrieval", "m": 2, "examples": 2},
    "model": {"n_layers": 1, "d_model": 4},
    "training": {"steps": 3, "batch_size": 4},
}


@contextmanager
def float64_default():
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@contextmanager
def medium_precision():
    torch.set_float32_matmul_precision("medium")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision("highest")


MODES = {
    "medium": medium_precision,
    "no_grad": torch.no_grad,
    "inference": torch.inference_mode,
    "autocast": partial(torch.autocast, "cpu"),
    "float64": float64_default,
}
every_mode = pytest.mark.parametrize("mode", MODES.values(), ids=list(MODES))


def interventions():
    model, few = iclprobe.load(STORED / "trained"), {"prompts": 16, "condition": "gaussian"}
    site, edge = "L1.resid@context-labels", "embed -> L1H0.k"
    return [
        pd.DataFrame(model.predict(model.task.sample(4, stream(0)))),
        iclprobe.patch(model, site, **few),
        iclprobe.ablate(model, site, ablation="mean", **few),
        iclprobe.interchange(model, site, **few),
        iclprobe.subspace_interchange(model, site, steps=2, **few),
        iclprobe.patch_edges(model, edge, **few),
        iclprobe.ablate_edges(model, edge, **few),
        iclprobe.attribute(model.to(dtype=torch.float64), edge, **few),
    ]


def reports():
    models = [iclprobe.load(STORED / "trained"), iclprobe.load("construction:ridge,d=2,steps=2")]
    live = iclprobe.wrap(models[0].hooked(), models[0].task, engine="hooks")
    return [
        *iclprobe.probe(models[0], prompts=16, fit=True).tables.values(),
        *iclprobe.probe(models[1], prompts=16).tables.values(),
        iclprobe.compare(models, prompts=16).table("verdicts"),
        iclprobe.discover_circuit(models[0], prompts=16).edges,
        iclprobe.patch(live, "L1H0.z", prompts=16),
    ]


@cache
def usual(calls):
    return calls()


@contextmanager
def all_at_once():
    with torch.inference_mode(), torch.autocast("cpu"), float64_default():
        yield


@pytest.mark.parametrize(
    ("calls", "mode"),
    [
        *(pytest.param(interventions, mode, id=name) for name, mode in MODES.items()),
        pytest.param(reports, all_at_once, marks=pytest.mark.slow),
    ],
)
def test_public_calls_give_their_usual_tables(calls, mode):
    with mode():
        state = torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")
        found = calls()
        assert (torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")) == state
    for own, expected in zip(found, usual(calls), strict=True):
        pd.testing.assert_frame_equal(own, expected, check_dtype=False, atol=1e-4, rtol=1e-3)


def test_a_model_that_is_copied_under_inference_mode_has_gradients():
    model = iclprobe.load(STORED / "trained")
    with torch.inference_mode():
        scaled = {name: 1.0 * weight for name, weight in model.weights.items()}
        copies = [deepcopy(model), replace(model, weights=scaled)]
    for copy in copies:
        pd.testing.assert_frame_equal(*(iclprobe.attribute(m, prompts=16) for m in (copy, model)))


def test_each_new_tensor_in_a_weights_place_is_seen(monkeypatch):
    monkeypatch.setattr("iclprobe.trained_models.network.model._MAX_CHECKED_PARAMETERS", 0)
    model, name = iclprobe.load(STORED / "trained"), "blocks.0.attn.W_V"
    batch, usual = model.task.sample(4, stream(0)), model.weights[name]

    def scaled(factor):
        model.weights[name] = factor * usual
        found = model.predict(batch)[0, -1].item()
        model.weights[name] = usual
        return found

    assert len({scaled(factor) for factor in range(20)}) == 20


def test_an_edit_of_a_moved_copy_leaves_the_original():
    model = iclprobe.load(STORED / "trained")
    before = model.fingerprint()
    model.to("cpu").weights["blocks.0.attn.W_O"].zero_()
    assert model.fingerprint() == before


@pytest.mark.parametrize("one", [np.int64(1), torch.tensor(1), 1.0])
def test_a_seed_of_any_type_draws_the_same(one):
    assert stream(one, "a").initial_seed() == stream(1, "a").initial_seed()


@pytest.mark.slow
def test_a_report_is_of_the_weights_that_were_probed(tmp_path):
    model, numbers = (
        iclprobe.load(STORED / "trained"),
        {"prompts": np.int64(16), "seed": np.int8(1)},
    )
    results = iclprobe.probe(model, **numbers), iclprobe.compare([model.to(), model], **numbers)
    model.weights["blocks.0.attn.W_O"].neg_()
    for found in results:
        with pytest.raises(iclprobe.InputError, match="have changed since it was probed"):
            found.write(tmp_path)
    model.weights["blocks.0.attn.W_O"].neg_()
    assert all(found.write(tmp_path, overwrite=True).exists() for found in results)


def test_a_name_in_place_of_a_model_is_one_line():
    with pytest.raises(iclprobe.InputError, match=r"give it to iclprobe\.load"):
        iclprobe.compare(["retrieval-mixed", "retrieval-paper"])


def test_another_default_device_changes_nothing(tmp_path):
    def calls(folder):
        trained = iclprobe.train(RECIPE, tmp_path / folder)
        built = iclprobe.load("construction:one-sparse,m=2,examples=2")
        return [iclprobe.patch(model, "L0H0.z", prompts=16) for model in (trained, built)]

    with torch.device("meta"):
        found = calls("a")
    for own, expected in zip(found, calls("b"), strict=True):
        pd.testing.assert_frame_equal(own, expected)


def test_a_cpu_is_kept_from_bfloat16_products():
    cpu = torch.backends.mkldnn.matmul
    with medium_precision():
        with usual_modes():
            assert cpu.fp32_precision == "ieee"
        assert cpu.fp32_precision == "bf16" and torch.get_float32_matmul_precision() == "medium"


def test_a_precision_that_was_inherited_still_is():
    cpu = torch.backends.mkldnn.matmul
    cpu.fp32_precision = "none"
    with torch.backends.flags(fp32_precision="tf32"), usual_modes():
        assert cpu.fp32_precision == "ieee"
    assert cpu.fp32_precision == "none"


@every_mode
def test_training_gives_its_usual_weights(mode, tmp_path):
    with mode():
        found = iclprobe.train(RECIPE, tmp_path / "a")
    assert found.fingerprint() == iclprobe.train(RECIPE, tmp_path / "b").fingerprint()


@every_mode
def test_a_seed_draws_its_usual_prompts(mode):
    def drawn():
        for task in (kind() for kind in TASKS.values()):
            batch = task.sample(4, stream(0))
            yield batch.values, task.ideal(batch), task.sample_stage(4, stream(0), 0).values
            for name in task.counterfactuals:
                yield task.counterfactual(batch, name, stream(1)).values

    with mode():
        found = list(drawn())
    torch.testing.assert_close(found, list(drawn()), check_dtype=False)


@pytest.mark.lens
def test_overflow_in_float16_is_not_blamed_on_training(random_model):
    model = random_model(dtype=torch.float32, normalization_type=None)
    live = model.hooked()
    with torch.no_grad():
        for weight in live.parameters():
            weight.mul_(10)
    assert iclprobe.wrap(live, model.task, engine="hooks").dtype == torch.float32
    with pytest.raises(iclprobe.InputError, match=r"overflows in float16.*use float32"):
        iclprobe.wrap(live.half(), model.task)


@pytest.mark.parametrize("fault", [errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, errno.EINVAL, 524])
def test_a_filesystem_without_locks_can_be_written_to(fault, tmp_path, monkeypatch):
    def refuse(*arguments):
        raise OSError(fault, os.strerror(fault))

    monkeypatch.setattr(fcntl, "flock", refuse)
    with staged(tmp_path, ["page"]) as stage:
        write_atomically(stage / "page", b"whole")
    assert [path.name for path in tmp_path.iterdir()] == ["page"]


def test_a_failed_write_names_the_file_that_was_meant(tmp_path, monkeypatch):
    def refuse(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", refuse)
    with pytest.raises(OSError, match="No space") as caught, staged(tmp_path, ["page"]) as stage:
        write_atomically(stage / "page", b"whole")
    assert caught.value.filename == str(tmp_path / "page") and not any(tmp_path.iterdir())


def test_a_stdout_that_is_not_utf8_spells_out_what_it_lacks(tmp_path, monkeypatch):
    (tmp_path / "grid.toml").write_text('base = "retrieval-mixed"\n[[grid]]\nseeds = [0]\n')
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(raw := io.BytesIO(), encoding="ascii"))
    assert main(["sweep", str(tmp_path / "grid.toml"), "--dry-run", "--out", "模型"]) == 0
    assert rb"\u6a21\u578b" in raw.getvalue()


def test_a_folders_name_that_is_not_utf8_becomes_text(random_model, tmp_path):
    iclprobe.save(random_model(), folder := tmp_path / os.fsdecode(b"caf\xe9"))
    assert iclprobe.load(folder).name == "caf\ufffd"


def test_a_grids_base_may_be_in_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(STORED))
    (tmp_path / "grid.toml").write_text('base = "~/unfinished.toml"\n[[grid]]\nseeds = [4]\n')
    assert read_grid(tmp_path / "grid.toml")[0].recipe.seed == 4


def test_no_name_is_drawn_as_boxes(caplog):
    """No font has the last character. One that ships with matplotlib has the first."""
    name = "\U0001d49c模型é\U000e0fff"
    figure, axes = styled(panels)(1, 1, 2)
    axes[0, 0].plot([0, 1], label=name)
    axes[0, 0].set_xticks([0, 1], [name, "b"])
    label_cells(axes[0, 0].yaxis, [name, "b"], 7)
    axes[0, 0].legend(title=name)
    with warnings.catch_warnings(action="error"):
        assert figure._repr_png_()
    assert not caplog.records
    make_legible(figure)
    for text in (axes[0, 0].get_xticklabels()[0], axes[0, 0].get_legend().get_title()):
        assert text.get_text().startswith("\U0001d49c") and text.get_text().endswith(r"é\U000e0fff")
