import json
import os
import re
import subprocess
import sys

import pytest
import safetensors.torch
import torch

from iclprobe.trained_models.base.errors import InputError
from iclprobe.trained_models.base.seeds import stream
from iclprobe.trained_models.loading.checkpoint import read_checkpoint, save


@pytest.fixture
def folder(random_model, tmp_path):
    save(random_model(dtype=torch.float32), tmp_path / "model")
    return tmp_path / "model"


def edit_config(change):
    def edit(folder):
        config = json.loads((folder / "config.json").read_text())
        change(config)
        (folder / "config.json").write_text(json.dumps(config))

    return edit


def edit_weights(change):
    def edit(folder):
        weights = safetensors.torch.load((folder / "model.safetensors").read_bytes())
        change(weights)
        safetensors.torch.save_file(weights, folder / "model.safetensors")

    return edit


def truncate(name):
    return lambda folder: (folder / name).write_bytes((folder / name).read_bytes()[:-40])


def test_every_architecture_opens_as_it_was_saved(any_model, tmp_path):
    save(any_model, tmp_path)
    opened = read_checkpoint(tmp_path)
    assert opened.config == any_model.config
    assert opened.fingerprint() == any_model.fingerprint()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["config.json", "model.safetensors"]


def test_a_new_process_gives_identical_predictions(random_model, folder):
    script = (
        "import sys, iclprobe, torch; model = iclprobe.load(sys.argv[1]);"
        "print(model.predict(model.task.sample(4, torch.Generator().manual_seed(0))).tolist())"
    )
    output = subprocess.check_output([sys.executable, "-c", script, folder], text=True)
    model = random_model(dtype=torch.float32)
    batch = model.task.sample(4, torch.Generator().manual_seed(0))
    assert json.loads(output) == model.predict(batch).tolist()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "config.json").unlink(), "has no config.json"),
        (lambda folder: (folder / "model.safetensors").unlink(), "model.safetensors is missing"),
        (lambda folder: (folder / "config.json").write_text("[]"), "not an iclprobe config"),
        (lambda folder: (folder / "config.json").write_text('{"a":1,"a":2}'), "'a' twice"),
        (lambda folder: (folder / "config.json").write_text(" " * 2**20), "larger than the limit"),
        (truncate("model.safetensors"), "truncated or damaged"),
        (truncate("config.json"), "not valid JSON"),
        (edit_config(lambda c: c.update(format=2, novelty=1)), "format 2.*upgrade"),
        (edit_config(lambda c: c.update(attention="sigmoid")), "attention: .*softmax"),
        (edit_config(lambda c: c["model"].update(d_model=16)), "has shape .* config implies"),
        (edit_config(lambda c: c["model"].update(n_layers=3)), "lack 'blocks.2"),
        (edit_config(lambda c: c["model"].update(n_layers=1)), "no place for 'blocks.1"),
        (edit_config(lambda c: c["model"].update(use_attn_scale=False)), "unknown key"),
        (edit_config(lambda c: c["model"].update(d_model=10**9)), "past the limit"),
        (edit_config(lambda c: c["model"].pop("d_head")), "model.d_head is missing"),
        (edit_config(lambda c: c["task"].update(examples=9)), "n_ctx is 13"),
        (edit_config(lambda c: c["task"].update(sparsity=9)), "sparsity 9 is above"),
        (edit_config(lambda c: c["task"].update(name="os.system")), "unknown task"),
        (edit_config(lambda c: c.update(task="sparse-retrieval")), "task: expected a table"),
        (edit_weights(lambda w: w["unembed.W_U"][0].fill_(torch.nan)), "unembed.W_U holds NaN"),
        (edit_weights(lambda w: w.update({"unembed.b_U": torch.ones(1).long()})), "torch.int64"),
    ],
)
def test_a_bad_checkpoint_is_refused_in_one_line(folder, damage, message):
    damage(folder)
    with pytest.raises(InputError) as caught:
        read_checkpoint(folder)
    assert re.search(message, str(caught.value)) and "\n" not in str(caught.value)


def test_half_precision_weights_are_widened(folder):
    edit_weights(lambda w: w.update({name: value.half() for name, value in w.items()}))(folder)
    model = read_checkpoint(folder)
    assert model.dtype == torch.float32
    assert model.predict(model.task.sample(2, stream(0))).isfinite().all()


def test_saving_never_overwrites_unasked(random_model, folder):
    before, other = read_checkpoint(folder).fingerprint(), random_model(seed=1)
    with pytest.raises(InputError, match="already exists"):
        save(other, folder)
    assert read_checkpoint(folder).fingerprint() == before
    save(other, folder, overwrite=True)
    assert read_checkpoint(folder).fingerprint() == other.fingerprint()


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
def test_a_folders_name_need_not_be_utf8(random_model, tmp_path):
    model, folder = random_model(), tmp_path / os.fsdecode(b"caf\xe9")
    save(model, folder)
    assert read_checkpoint(folder).fingerprint() == model.fingerprint()
