"""Pretrained families against Hugging Face's own code, under plain torch hooks."""

import json
from contextlib import ExitStack

import pytest
import torch
from tiny_models import bridge, save_language_model

import iclprobe
from iclprobe import Edge, InputError, Site
from iclprobe.circuits.edges import circuit_changes, edge_changes
from iclprobe.circuits.engine.graph import all_edges
from iclprobe.circuits.engine.run import HookedRun
from iclprobe.circuits.pairs import Pairs
from iclprobe.circuits.patching import changes
from iclprobe.tasks import Induction
from iclprobe.trained_models.base import memory
from iclprobe.trained_models.base.seeds import stream
from iclprobe.trained_models.loading.vocabulary import token_ids
from iclprobe.trained_models.network.lens import HAS_HOOKED_TRANSFORMER

pytestmark = pytest.mark.lens

TASK = Induction(span=2, vocabulary=20)
COPIED = ["gpt2", "unscaled-gpt2", "llama", "qwen", "pythia", "gpt-neo", "gpt-j", "opt"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    return lambda kind: (
        root / kind if (root / kind).exists() else save_language_model(kind, root / kind)
    )


class Raw:
    """Predictions by Hugging Face alone."""

    def __init__(self, source, task=TASK, has_tokenizer=True, dtype=torch.float32):
        from transformers import AutoModelForCausalLM, AutoTokenizer

        self.network, self.task = AutoModelForCausalLM.from_pretrained(source, dtype=dtype), task
        tokenizer = AutoTokenizer.from_pretrained(source) if has_tokenizer else None
        self.ids = token_ids(task, tokenizer, self.network.config.vocab_size)

    @torch.no_grad()
    def __call__(self, batch, before=()):
        """`before` has modules, each with a function of its input."""
        with ExitStack() as hooks:
            for module, edit in before:
                hooks.enter_context(module.register_forward_pre_hook(lambda _, x, f=edit: f(*x)))
            logits = self.network(self.ids[batch.values[..., 0].long()]).logits[:, -1]
        return self.task.read_predictions(logits[:, None, self.ids[:-1]].double(), batch)[:, 0]

    def head_and_edges(self, pairs, source, head, target):
        """A head's patch, and its edges into a layer's heads, its MLP and the readout."""
        body, kept = self.network.base_model, []
        writer, reader = body.layers[source], body.layers[target]
        out = writer.attention.dense if hasattr(writer, "attention") else writer.self_attn.o_proj
        _, before = (self(batch, [(out, kept.append)]) for batch in (pairs.other, pairs.base))
        own = torch.arange(out.in_features).view(self.network.config.num_attention_heads, -1)[head]
        moved = torch.zeros_like(kept[0]).index_copy(-1, own, (kept[0] - kept[1])[..., own])
        last = body.norm if hasattr(body, "norm") else body.final_layer_norm
        readers = (reader.input_layernorm, reader.post_attention_layernorm, last)
        edits = [(out, moved.add), *((norm, (moved @ out.weight.T).add) for norm in readers)]
        return torch.stack([self(pairs.base, [edit]) - before for edit in edits], dim=1)


def assert_patches_as_hugging_face(model, raw, source, head, target, tolerance):
    pairs = Pairs.sample(model.task, "random-token", "relabel", 4, stream(0))
    expected, site = raw.head_and_edges(pairs, source, head, target), Site("z", source, head)
    ends = [[Site(part, target) for part in "qkv"], [Site("mlp", target)], [Site("readout")]]
    groups = [[Edge(site, end) for end in own] for own in ends]
    node = changes(model, pairs.base, [[site]], pairs.other)
    found = torch.cat([node, edge_changes(model, pairs.base, groups, pairs.other)], dim=1)
    assert (expected.abs().amax(dim=0) > 10 * tolerance).all(), expected
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=0)
    hooked = changes(model, pairs.base, [[site]], pairs.other, HookedRun)
    torch.testing.assert_close(node, hooked, atol=tolerance, rtol=0)
    return pairs


def assert_predicts_as(model, raw):
    batch = model.task.sample(8, stream(5))
    assert raw(batch).std() > 0.01
    torch.testing.assert_close(model.predict(batch)[:, -1], raw(batch), atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", COPIED)
def test_a_family_gets_the_fused_engine_and_equals_hugging_face(folder, kind, tmp_path):
    model, raw = iclprobe.load(folder(kind), task=TASK), Raw(folder(kind))
    assert model.is_fused and "Hugging Face's own code computes" in model.origin
    assert_predicts_as(model, raw)
    assert model.parameters == raw.network.num_parameters()
    iclprobe.save(model, tmp_path)
    assert_predicts_as(iclprobe.load(tmp_path), raw)
    sites = ["L0H1.pattern", "L1H0.z@query", "L0.mlp@followers"]
    fast, hooked = (iclprobe.patch(model, sites, prompts=8, engine=e) for e in ("fused", "hooks"))
    assert fast["effect"].abs().max() > 1e-3
    assert fast["effect"].tolist() == pytest.approx(hooked["effect"].tolist(), abs=1e-5)


@pytest.mark.parametrize("kind", ["llama", "pythia"])
def test_heads_edges_and_circuits_equal_hugging_face(folder, kind):
    model = iclprobe.load(folder(kind), task=TASK)
    pairs = assert_patches_as_hugging_face(model, Raw(folder(kind)), 0, 1, 1, 1e-5)
    ends = circuit_changes(model, pairs.base, [[], all_edges(model.shape)], pairs.other)
    whole = Raw(folder(kind))(pairs.other) - Raw(folder(kind))(pairs.base)
    torch.testing.assert_close(ends, torch.stack([whole, 0 * whole], dim=1), atol=1e-5, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "sites"),
    [("EleutherAI/pythia-70m", (3, 5, 4)), ("HuggingFaceTB/SmolLM2-135M", (18, 6, 23))],
)
def test_real_models_patch_as_hugging_face(name, sites):
    model = iclprobe.load(name, task="induction,span=4")
    assert model.is_fused, model.origin
    # In float32, Pythia's own rounding would hide a small fault.
    raw, exact = Raw(name, model.task, dtype=torch.float64), model.to(dtype=torch.float64)
    assert_patches_as_hugging_face(exact, raw, *sites, 1e-4)


@pytest.mark.parametrize("opened", ["by name", "as a bridge"])
@pytest.mark.parametrize("kind", ["unscaled-gpt2", "cohere", "hunyuan"])
def test_what_the_bridge_gets_wrong_is_mended_or_refused_by_name(folder, kind, opened):
    def model():
        if opened == "by name":
            return iclprobe.load(folder(kind), task=TASK)
        return iclprobe.wrap(bridge(folder(kind)), TASK)

    if kind != "unscaled-gpt2" and HAS_HOOKED_TRANSFORMER:
        with pytest.raises(InputError, match=rf"(?i)another function .* this {kind}.*$"):
            model()
    else:
        assert_predicts_as(model(), Raw(folder(kind)))


def test_a_users_hook_on_a_wrong_bridge_is_not_dropped(folder):
    module = bridge(folder("unscaled-gpt2"))
    module.add_hook("blocks.0.hook_mlp_out", lambda x, hook: -x)
    with pytest.raises(InputError, match="your hooks or edits cannot be followed"):
        iclprobe.wrap(module, TASK)


def test_a_family_with_no_copy_and_no_working_hooks_is_named_with_a_way(folder):
    with pytest.raises(InputError, match=r"GPTNeoForCausalLM ignores edits.*no_processing.*wrap$"):
        iclprobe.load(folder("short-sighted-gpt-neo"), task=TASK)
    with pytest.raises(InputError, match="cannot run this OPTForCausalLM"):
        iclprobe.load(folder("post-norm-opt"), task=TASK)


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_a_folder_with_no_tokenizer_starts_with_token_0(kind, tmp_path):
    for path in save_language_model(kind, tmp_path).glob("tokenizer*"):
        path.unlink()
    raw = Raw(tmp_path, has_tokenizer=False)
    assert raw.ids[-1] == 0
    assert_predicts_as(iclprobe.load(tmp_path, task=TASK), raw)
    if kind == "gpt2":  # Its bridge makes up an empty tokenizer.
        assert_predicts_as(iclprobe.wrap(bridge(tmp_path), TASK), raw)
    with pytest.raises(InputError, match="has no tokenizer"):
        iclprobe.load(tmp_path, task="text-retrieval,m=2,examples=2")


@pytest.mark.parametrize(("special", "start"), [({"eos_token": "a"}, 2), ({}, 0)])
def test_with_no_start_token_it_is_the_end_token_or_token_0(tmp_path, special, start):
    path = save_language_model("llama", tmp_path) / "tokenizer_config.json"
    stored = {k: v for k, v in json.loads(path.read_text()).items() if "os_token" not in k}
    path.write_text(json.dumps(stored | special))
    raw = Raw(tmp_path)
    assert raw.ids[-1] == start
    assert_predicts_as(iclprobe.load(tmp_path, task=TASK), raw)
    assert iclprobe.wrap(bridge(tmp_path), TASK).is_fused


@pytest.mark.parametrize(
    ("left", "what"), [([0], "the weights of"), ([10**9, 0], "the fused engine's copy of")]
)
def test_a_model_with_no_room_is_refused(left, what, folder, monkeypatch):
    monkeypatch.setattr(memory, "memory_left", iter(left).__next__)
    with pytest.raises(InputError, match=f"^{what} .* choose a smaller model"):
        iclprobe.load(folder("gpt2"), task=TASK)
