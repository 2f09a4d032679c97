"""`iclprobe import`, against a Hugging Face GPT-2 and a real `HookedTransformer`."""

import json

import pytest
import safetensors.torch
import torch
from tiny_models import hooked_transformer, only_on_3, randomised
from torch import nn

import iclprobe
from iclprobe import InputError
from iclprobe.analysis.cli import main
from iclprobe.analysis.loading import importers
from iclprobe.trained_models.base.seeds import stream
from iclprobe.trained_models.loading import importing
from iclprobe.trained_models.loading.wrapping import wrap
from iclprobe.trained_models.tasks.regression.families import LinearRegression, SparseRegression

TASK = "sparse-retrieval,m=3,examples=3"
YAML = """\
model:
  family: gpt2
  n_dims: 3
  n_embd: 12
  n_head: 2
  n_layer: 2
  n_positions: 9
out_dir: ../models/run
training:
  curriculum:
    dims: {start: 1, end: 3, inc: 1, interval: 2000}
    points: {start: 3, end: 7, inc: 2, interval: 2000}
  data: gaussian
  learning_rate: 0.0001
  num_tasks: null
  task: linear_regression
  task_kwargs: {}
"""


def import_model(source, task=None, settings=""):
    return importing.import_model(source, task, settings, importers())


@pytest.fixture(scope="module")
def source():
    from transformers import GPT2Config, GPT2Model

    config = GPT2Config(n_positions=18, n_embd=12, n_layer=2, n_head=2, vocab_size=4)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        parts = {
            "_read_in": nn.Linear(3, 12),
            "_backbone": GPT2Model(config),
            "_read_out": nn.Linear(12, 1),
        }
    return randomised(nn.ModuleDict(parts)).eval()


@pytest.fixture
def run(source, tmp_path):
    folder = tmp_path / "a run"
    folder.mkdir()
    (folder / "config.yaml").write_text(YAML)
    old_buffers = {"_backbone.h.0.attn.masked_bias": torch.tensor(-1e4)}
    state = {
        "model_state_dict": source.state_dict() | old_buffers,
        "optimizer_state_dict": torch.optim.Adam(source.parameters()).state_dict(),
        "train_step": 2500,
    }
    torch.save(state, folder / "state.pt")
    return folder


def edit(run, old, new):
    assert old in YAML
    (run / "config.yaml").write_text(YAML.replace(old, new))


def test_a_run_gives_the_outputs_of_its_gpt2(source, run, tmp_path, capsys):
    assert main(["import", str(run), "--out", str(tmp_path / "out")]) == 0
    assert "reached only 2 of 3 dimensions and 5 of 7 examples" in capsys.readouterr().out
    model = iclprobe.load(tmp_path / "out")
    assert model.task == LinearRegression(d=3, examples=7, noise=0, prior_variance=1)
    batch = model.task.sample(32, stream(0))
    tokens = torch.zeros(32, 14, 3)
    tokens[:, ::2], tokens[:, 1::2, 0] = batch.hidden["x"], batch.hidden["y"]
    hidden = source["_backbone"](inputs_embeds=source["_read_in"](tokens)).last_hidden_state
    expected = source["_read_out"](hidden)[:, ::2, 0]
    assert expected.std() > 0.1
    torch.testing.assert_close(model.predict(batch).float(), expected, atol=1e-4, rtol=0)


def test_which_weights_of_a_run_are_taken(source, run):
    for step in (900, 10_000):
        bias = {"_read_out.bias": torch.tensor([float(step)])}
        torch.save(source.state_dict() | bias, run / f"model_{step}.pt")
    assert "state.pt" in import_model(run).origin
    assert import_model(run / "model_900.pt").weights["unembed.b_U"] == 900
    (run / "state.pt").unlink()
    assert import_model(run / "config.yaml").weights["unembed.b_U"] == 10_000


def test_a_runs_task_and_its_arguments(run):
    sparse = "task: sparse_linear_regression\n  task_kwargs: {sparsity: 2, scale: 5e-1}"
    edit(run, "task: linear_regression\n  task_kwargs: {}", sparse)
    expected = SparseRegression(d=3, examples=7, noise=0, prior_variance=0.25, sparsity=2)
    assert import_model(run).task == expected
    shorter = import_model(run, "sparse-regression,examples=4").task
    assert shorter == expected.model_copy(update={"examples": 4})
    edit(run, "linear_regression", "decision_tree")
    assert import_model(run, "linear-regression,d=3,examples=5").task.examples == 5


def test_no_default_replaces_a_runs_noise_or_variance_unannounced(run):
    edit(run, "data: gaussian", "data: uniform")
    carried = import_model(run, "linear-regression")
    assert carried.task == LinearRegression(d=3, examples=7, noise=0, prior_variance=1)
    assert "default" not in carried.origin
    typed = import_model(run, "linear-regression,d=3,examples=7")
    assert typed.task == LinearRegression(d=3, examples=7)
    both = "default noise=0.5, prior_variance=0.333333, where the run has noise=0, prior_variance=1"
    assert both in typed.origin
    edit(run, "linear_regression", "linear_classification")
    assert import_model(run, "logistic-classification").task.signs == "exact"
    origin = import_model(run, "task-mixture,d=3,examples=7").origin
    assert "where the run has signs=exact" in origin and "misreads as prob" in origin


def test_a_gpt2_of_bai_et_al_differs_in_its_task_alone(run):
    usual = import_model(run)
    listed = "tasks:\n  - {name: linear_regression, kwargs: {normalize_w: true}}"
    text = YAML.replace("task: linear_regression\n  task_kwargs: {}", listed)
    unread = "model:\n  encoder_activation: relu\n  normalize_attn: true"
    (run / "config.yaml").write_text(text.replace("model:", unread))
    model = import_model(run)
    assert model.fingerprint() == usual.fingerprint() and model.config.attention == "softmax"
    assert model.task == LinearRegression(d=3, examples=7, noise=0, prior_variance=1 / 3)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_as_windows_saves_it(run, encoding):
    usual = import_model(run).config
    text = YAML.replace("model:", "model: !munch.Munch").replace("2000", "2_000")
    (run / "config.yaml").write_text(text, encoding=encoding, newline="\r\n")
    assert import_model(run).config == usual


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("gpt2", "lstm", "family 'lstm'"),
        ("n_head: 2", "n_heads: 2", "did you mean 'n_head'"),
        ("n_head: 2", "n_head: 5", "does not divide"),
        ("n_head: 2", "n_head: 2\n  n_head: 3", "line 6: 'n_head' is set twice"),
        ("n_layer: 2", "n_layer: 1", "has no place"),
        ("n_layer: 2", "n_layer: 3", r"h\.2\.ln_1\.weight is missing"),
        ("n_positions: 9", "n_positions: 8", r"wpe\.weight has shape \(18, 12\)"),
        ("linear_regression", "decision_tree", "'decision_tree' is not built in.*--task"),
        ("task_kwargs: {}", "task_kwargs: {bias: 1}", "argument 'bias'"),
        ("gaussian", "uniform", "'uniform'"),
        ("end: 3", "end: 2", "ends at 2 of the 3"),
        ("end: 7", "end: 10", "n_ctx is 18"),
        ("null", "!!python/name:builtins.print", "not plain YAML at line 15"),
        ("null", "[&a 1" + ", *a" * 21 + "]", "aliases"),
        (YAML, "", "config.yaml"),
    ],
    ids=lambda text: text[:20],
)
def test_what_a_run_cannot_be_is_refused_by_name(run, old, new, message):
    edit(run, old, new)
    with pytest.raises(InputError, match=message) as caught:
        import_model(run)
    assert "\n" not in str(caught.value)


@pytest.mark.lens
@only_on_3
@pytest.mark.parametrize(
    ("built", "told"),
    [
        ({}, "act_fn=relu"),
        ({"act_fn": "silu", "normalization_type": "RMS", "eps": 0.1}, "act_fn=silu, eps=1e-1"),
        ({"attn_only": True, "normalization_type": None}, "normalization_type=none"),
        ({"normalization_type": "LNPre"}, "act_fn=relu,normalization_type=LNPre"),
        ({"attention_dir": "bidirectional"}, "act_fn=relu,attention_dir=bidirectional"),
        ({"use_attn_scale": False}, "act_fn=relu,attn_scale=1"),
    ],
)
@pytest.mark.parametrize("has_cfg", [False, True])
def test_a_state_dict_gives_the_outputs_of_its_hooked_transformer(tmp_path, built, told, has_cfg):
    module = hooked_transformer(d_vocab=1, **built)
    cfg = json.loads(json.dumps(module.cfg.to_dict(), default=str))
    around = {"cfg": cfg} if has_cfg else {"optimiser": {"eps": 1.0}}
    torch.save({"model": module.state_dict(), **around}, tmp_path / "model.pt")
    model = import_model(tmp_path / "model.pt", TASK, "" if has_cfg else told)
    batch = model.task.sample(8, stream(0))
    outputs = module(batch.values.float() @ module.W_E + module.W_pos, start_at_layer=0)
    expected = outputs[:, list(model.task.readout_positions), 0]
    torch.testing.assert_close(model.predict(batch).float(), expected, atol=1e-4, rtol=0)


@pytest.mark.lens
@only_on_3
def test_a_token_model_is_the_same_imported_and_wrapped(tmp_path):
    module, task = hooked_transformer(d_vocab=40), "induction,span=2,vocabulary=20"
    torch.save(module.state_dict(), tmp_path / "model.pt")
    model = import_model(tmp_path / "model.pt", task, "act_fn=relu")
    batch = model.task.sample(8, stream(0))
    expected = wrap(module, task).predict(batch)
    torch.testing.assert_close(model.predict(batch), expected, atol=1e-4, rtol=0)


@pytest.mark.lens
@only_on_3
@pytest.mark.parametrize(
    ("built", "message"),
    [
        ({"positional_embedding_type": "rotary"}, "rotary positions"),
        ({"gated_mlp": True}, "gated MLPs"),
        ({"n_key_value_heads": 1}, "share keys"),
        ({"act_fn": "solu_ln"}, "norm inside the MLP"),
        ({"normalization_type": "LNPre"}, "--set normalization_type"),
    ],
)
def test_what_a_checkpoint_cannot_hold_is_refused_by_name(tmp_path, built, message):
    torch.save(hooked_transformer(d_vocab=1, **built).state_dict(), tmp_path / "model.pt")
    with pytest.raises(InputError, match=message):
        import_model(tmp_path / "model.pt", TASK, "act_fn=relu")


def test_state_dicts_as_training_scripts_save_them(random_model, tmp_path):
    model = random_model(dtype=torch.float32)
    wrapped = {f"module._orig_mod.{name}": weight for name, weight in model.weights.items()}
    torch.save({"model": wrapped, "step": 3}, tmp_path / "a.pth")
    safetensors.torch.save_file(dict(model.weights), tmp_path / "b.safetensors")
    for name in ("a.pth", "b.safetensors"):
        imported = import_model(tmp_path / name, TASK, "act_fn=gelu")
        assert imported.fingerprint() == model.fingerprint() and imported.shape == model.shape
        assert "assumed: attention_dir=causal, eps=1e-05" in imported.origin


def test_mistakes_get_one_line_and_write_nothing(random_model, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    weights = dict(random_model().weights)
    files = {
        "good.pt": weights,
        "module.pt": nn.Linear(1, 1),
        "other.pt": nn.Linear(1, 1).state_dict(),
        "list.pt": [1],
        "extra.pt": weights | {"head.weight": torch.ones(1)},
        "nan.pt": weights | {"unembed.b_U": weights["unembed.b_U"] * torch.nan},
        "huge.pt": weights | {"pos_embed.W_pos": torch.ones(1, 1).expand(10**10, 12)},
        "local.pt": weights | {"blocks.0.attn.mask": torch.eye(4).bool()},
    }
    for name, content in files.items():
        torch.save(content, name)
    (tmp_path / "cut.pt").write_bytes((tmp_path / "good.pt").read_bytes()[:999])
    told = f"--task {TASK} --set act_fn=gelu"
    mistakes = {
        "good.pt": "name that with --task",
        f"good.pt --task {TASK}": "--set act_fn",
        f"good.pt {told} --set parallel_attn_mlp=true": "unknown key 'parallel_attn_mlp'",
        f"good.pt {told} --set normalization_type=RMS": "no place for 'blocks.0.ln1.b'",
        f"good.pt --task {TASK} --set gelu": "like act_fn=gelu",
        "good.pt --task vector-retrieval --set act_fn=gelu": "does not fit the task",
        f"module.pt {told}": "torch.nn.modules.linear.Linear, and opening that could run code",
        f"other.pt {told}": "neither",
        f"list.pt {told}": "holds no state dict",
        f"extra.pt {told}": "'head.weight'",
        f"nan.pt {told}": "NaN",
        f"huge.pt {told}": "past the limit",
        f"local.pt {told}": "local attention",
        f"cut.pt {told}": "damaged",
        "missing.pt": "no file or folder",
        ".": "has no state.pt",
    }
    for arguments, message in mistakes.items():
        assert main(["import", *arguments.split(), "--out", "out"]) == 2
        error = capsys.readouterr().err
        assert message in error and error.count("\n") == 1, error
        assert not (tmp_path / "out").exists()


def test_nothing_is_overwritten_unasked_and_never_the_source(run, tmp_path, capsys):
    command = ["import", str(run), "--out", str(out := tmp_path / "out")]
    assert main(command) == 0
    assert main([*command, "--task", "linear-regression,examples=3"]) == 2
    assert iclprobe.load(out).task.examples == 7
    assert main([*command, "--task", "linear-regression,examples=3", "--overwrite"]) == 0
    assert iclprobe.load(out).task.examples == 3
    assert main(["import", str(out / "model.safetensors"), "--out", str(out), "--overwrite"]) == 2
    assert "would replace" in capsys.readouterr().err
    assert sorted(path.name for path in out.iterdir()) == ["config.json", "model.safetensors"]


@pytest.mark.lens
@only_on_3
@pytest.mark.parametrize("keys", [(), ("cfg",), ("hyper_parameters", "cfg")])
def test_a_stored_config_is_found_however_it_is_nested(tmp_path, keys):
    built = {"attention_dir": "bidirectional", "normalization_type": "RMS", "final_rms": True}
    around = {"n_ctx": 12, "d_head": 8, "output_logits_soft_cap": 0.0, **built}
    for key in reversed(keys):
        around = {
            "args": {"n_ctx": 12, "d_head": 8},
            key: around,
            "n_ctx": 12,
            "d_head": 8,
            "eps": 1.0,
            "lr": 0.1,
        }
    weights = hooked_transformer(d_vocab=1, **built).state_dict()
    torch.save({"model": weights, **around}, tmp_path / "model.pt")
    model = import_model(tmp_path / "model.pt", TASK, "act_fn=relu")
    assert (model.shape.causal, model.shape.eps) == (False, 1e-5)
    read, assumed = model.origin.split("so they are assumed")
    assert "attention_dir=bidirectional" in read and "attention_dir" not in assumed


@pytest.mark.lens
@only_on_3
def test_every_config_of_the_models_sizes_is_read_and_no_other(tmp_path):
    def imported(settings="", **around):
        torch.save({"model": weights, **around}, tmp_path / "model.pt")
        return import_model(tmp_path / "model.pt", TASK, settings).shape

    weights, sizes = hooked_transformer(d_vocab=1).state_dict(), {"n_ctx": 12, "d_head": 8}
    cfg = sizes | {"attention_dir": "bidirectional", "eps": 0.01}
    teacher = cfg | {"n_layers": 9, "eps": 0.5, "positional_embedding_type": "rotary"}
    shape = imported(**sizes, act_fn="silu", teacher=teacher, cfg=cfg)
    assert (shape.act_fn, shape.causal, shape.eps) == ("silu", False, 0.01)
    trained = {"normalization_type": "LN", "act_fn": "relu", "lr": 0.1}
    assert imported(cfg=cfg | trained, args=sizes | {"max_lr": 1, "eps": 0.5}).eps == 0.01
    with pytest.raises(InputError, match="shortformer"):
        imported(cfg=cfg, args=sizes | {"positional_embedding_type": "shortformer"})
    with pytest.raises(InputError, match=r"both eps=0\.01 and eps=0\.5"):
        imported(cfg=cfg, args=sizes | {"eps": 0.5})
    assert imported("act_fn=relu,eps=0.5", cfg=cfg, args=sizes | {"eps": 0.5}).eps == 0.5


@pytest.mark.lens
@only_on_3
@pytest.mark.parametrize(
    ("key", "has_cfg"),
    [
        ("final_rms", False),
        *((key, True) for key in ("final_rms", "parallel_attn_mlp", "clip_qkv")),
    ],
)
def test_a_setting_that_is_not_covered_is_named_where_the_file_tells(tmp_path, key, has_cfg):
    weights = hooked_transformer(d_vocab=1, **{key: True}).state_dict()
    cfg = {"n_ctx": 12, "d_head": 8, key: True} if has_cfg else {}
    torch.save({"model": weights, "cfg": cfg}, tmp_path / "model.pt")
    with pytest.raises(InputError, match=f"has {key}.*iclprobe.wrap"):
        import_model(tmp_path / "model.pt", TASK, "act_fn=relu")
