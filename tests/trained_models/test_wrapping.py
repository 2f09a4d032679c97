"""`wrap`, against the wrapped model's own forward pass and hooks."""

from dataclasses import replace

import pandas as pd
import pytest
import torch
from tiny_models import bridge, hooked_transformer, only_on_3, save_language_model

import iclprobe
from iclprobe import InputError
from iclprobe.circuits.patching import ablation_losses
from iclprobe.tasks import SparseRetrieval
from iclprobe.trained_models.base.seeds import stream
from iclprobe.trained_models.loading.vocabulary import token_ids
from iclprobe.trained_models.loading.wrapping import wrap
from iclprobe.trained_models.network.hooks import attention_patterns
from iclprobe.trained_models.tasks.induction import Induction

pytestmark = pytest.mark.lens

NUMBERS, TOKENS = SparseRetrieval(m=2, examples=3), Induction(span=2, vocabulary=20)
SITES = ["L0.resid@followers", "L0H1.z@followers", "L1H0.pattern@query", "L0.mlp@runs"]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    return {kind: save_language_model(kind, root / kind) for kind in ("gpt2", "llama", "gemma")}


def own_predictions(module, batch, hooks=()):
    ids = token_ids(TOKENS, module.tokenizer, module.cfg.d_vocab)
    with torch.no_grad():
        logits = module.run_with_hooks(ids[batch.values[..., 0].long()], fwd_hooks=list(hooks))
    chosen = logits[:, list(TOKENS.readout_positions)][..., ids[:20]]
    return TOKENS.read_predictions(chosen.double(), batch)


def state(module):
    return (
        {name: weight.clone() for name, weight in module.named_parameters()},
        {n: (part.training, len(part._forward_pre_hooks)) for n, part in module.named_modules()},
        {name: len(point._forward_hooks) for name, point in module.hook_dict.items()},
        {name: len(point.fwd_hooks) for name, point in module.hook_dict.items()},
        repr(vars(module.cfg)),
        torch.get_rng_state(),
    )


@pytest.mark.parametrize(("kind", "fused"), [("gpt2", True), ("llama", True), ("gemma", False)])
def test_a_bridge_predicts_and_patches_as_it_does_itself(folders, kind, fused):
    module = bridge(folders[kind])
    model, batch = wrap(module, TOKENS), TOKENS.sample(16, stream(1))
    assert model.is_fused == fused
    assert ("fused engine" if fused else "under plain hooks because") in model.origin
    assert "not processed" in model.origin
    torch.testing.assert_close(
        model.predict(batch), own_predictions(module, batch), atol=1e-4, rtol=0
    )

    ablated = own_predictions(module, batch, [("blocks.1.attn.hook_z", lambda z, hook: z * 0)])
    table = ablation_losses(model, batch, batch, [[iclprobe.Site("z", 1)]], "zero")
    expected = float((ablated - batch.targets)[:, -1].square().mean())
    assert table["loss"].item() == pytest.approx(expected, abs=1e-4)
    assert abs(table["rise"].item()) > 1e-3


def test_the_two_engines_give_one_table(folders):
    module = bridge(folders["gpt2"])
    fused = iclprobe.patch(wrap(module, TOKENS), SITES, prompts=16)
    hooked = wrap(module, TOKENS, engine="hooks")
    assert hooked.hooked() is module
    assert not hooked.is_fused and fused["effect"].abs().max() > 1e-3
    pd.testing.assert_frame_equal(iclprobe.patch(hooked, SITES, prompts=16), fused, atol=1e-5)


@pytest.mark.parametrize("kind", ["gpt2", "gemma"])
def test_the_model_is_left_as_it_was(folders, kind):
    module = bridge(folders[kind])
    module.train()
    module.blocks[0].eval()
    module.add_hook("blocks.0.attn.hook_z", lambda z, hook: None)
    own_predictions(module, TOKENS.sample(1, stream(0)))  # A bridge sets itself up on first use.
    before = state(module)
    model = wrap(module, TOKENS)
    batch = TOKENS.sample(4, stream(0))
    assert torch.equal(model.predict(batch), model.predict(batch))  # Dropout is off.
    iclprobe.ablate(model, SITES, ablation="mean", prompts=4)
    with pytest.raises(ZeroDivisionError):
        model.outputs(batch, [("blocks.0.attn.hook_z", lambda z, hook: 1 / 0)])
    after = state(module)
    assert all(torch.equal(before[0][name], weight) for name, weight in after[0].items())
    for old, new in zip(before[1:-1], after[1:-1], strict=True):
        assert old == new
    assert torch.equal(before[-1], after[-1])


def test_an_edit_of_the_users_stays_in_force(folders):
    module, batch = bridge(folders["gpt2"]), TOKENS.sample(4, stream(0))
    intact = own_predictions(module, batch)
    module.add_hook("blocks.0.hook_mlp_out", lambda x, hook: -x)
    model = wrap(module, TOKENS)
    assert not model.is_fused and "Your hooks or edits make it differ" in model.origin
    assert (model.predict(batch) - intact).abs().max() > 0.01


def test_processed_weights_are_reported(folders):
    module, batch = bridge(folders["gpt2"]), TOKENS.sample(4, stream(0))
    before = own_predictions(module, batch)
    module.enable_compatibility_mode(disable_warnings=True)
    model = wrap(module, TOKENS)
    assert "had processed" in model.origin
    torch.testing.assert_close(model.predict(batch), before, atol=1e-4, rtol=0)


def test_what_needs_the_fused_pass_refuses_in_one_line(folders, tmp_path):
    model = wrap(bridge(folders["gemma"]), TOKENS, name="mine")
    for attempt in (
        lambda: iclprobe.save(model, tmp_path / "out"),
        lambda: iclprobe.attribute(model, prompts=16),
        lambda: iclprobe.discover_circuit(model, prompts=16),
        lambda: iclprobe.patch(model, SITES, engine="fused"),
    ):
        with pytest.raises(InputError, match=r"^mine runs under plain hooks because .*differs.*$"):
            attempt()
    assert not (tmp_path / "out").exists()


def test_our_own_hooked_model_comes_back_fused(any_model):
    model, batch = wrap(any_model.hooked(), any_model.task), any_model.task.sample(4, stream(0))
    assert model.is_fused, model.origin
    torch.testing.assert_close(model.predict(batch), any_model.predict(batch), atol=1e-5, rtol=0)


def test_a_read_in_of_the_users_own(folders):
    module, batch = bridge(folders["gpt2"]), NUMBERS.sample(4, stream(0))
    with pytest.raises(InputError, match="pass a forward="):
        wrap(module, NUMBERS)
    read_in = torch.randn(1, 16, generator=stream(0))
    for change, fused in ((lambda x: x + 1, True), (torch.sin, False)):

        def forward(values, change=change):
            return module(change(values) @ read_in)

        model = wrap(module, NUMBERS, forward=forward)
        expected = forward(batch.values.float())[:, list(NUMBERS.readout_positions), 0]
        assert model.is_fused == fused
        torch.testing.assert_close(model.predict(batch).float(), expected, atol=1e-4, rtol=0)


@only_on_3
@pytest.mark.parametrize(
    ("settings", "fused"),
    [
        ({}, True),
        ({"attn_only": True, "normalization_type": None}, True),
        ({"positional_embedding_type": "rotary"}, True),
        ({"n_key_value_heads": 1}, True),
        ({"scale_attn_by_inverse_layer_idx": True}, False),
        ({"gated_mlp": True}, True),
        ({"use_attn_scale": False}, True),
        ({"parallel_attn_mlp": True}, True),
        ({"use_local_attn": True, "attn_types": ["local"] * 2, "window_size": 4}, False),
    ],
)
def test_a_lookup_table_reads_real_values_as_features(settings, fused):
    module = hooked_transformer(d_vocab=1, **settings)
    model, batch = wrap(module, NUMBERS), NUMBERS.sample(4, stream(0))
    resid = batch.values.float() @ module.W_E
    if hasattr(module, "pos_embed"):
        resid = resid + module.W_pos[: NUMBERS.length]
    outputs, cache = module.run_with_cache(resid, start_at_layer=0)
    assert model.is_fused == fused, model.origin
    expected = outputs[:, list(NUMBERS.readout_positions), 0]
    torch.testing.assert_close(model.predict(batch).float(), expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(attention_patterns(model, batch)[:, 1], cache["pattern", 1])


@only_on_3
def test_a_users_hook_on_the_embedding_sees_the_real_values():
    module, batch = hooked_transformer(d_vocab=1), NUMBERS.sample(4, stream(0))
    expected = wrap(module, NUMBERS).predict(replace(batch, values=-batch.values))
    module.add_hook("hook_embed", lambda embedded, hook: -embedded)
    torch.testing.assert_close(wrap(module, NUMBERS).predict(batch), expected, atol=1e-4, rtol=0)


def test_mistakes_get_one_line(folders):
    module = bridge(folders["gpt2"])
    cases = {
        "no TransformerLens hooks": lambda: wrap(torch.nn.Linear(1, 1), NUMBERS),
        "context is 48 tokens": lambda: wrap(module, Induction(span=20)),
        "to spare": lambda: wrap(module, "induction,span=2"),
        "did you mean 'induction'": lambda: wrap(module, "inducton"),
        "is not a task": lambda: wrap(module, Induction),
        "ZeroDivisionError": lambda: wrap(module, TOKENS, forward=lambda ids: 1 / 0),
        "return a tensor": lambda: wrap(module, TOKENS, forward=lambda ids: module(ids)[:, -1]),
        "call it once": lambda: wrap(
            module, TOKENS, forward=lambda ids: ids[..., None].repeat(1, 1, 64).float()
        ),
    }
    for message, attempt in cases.items():
        with pytest.raises(InputError, match=message) as caught:
            attempt()
        assert "\n" not in str(caught.value)


def test_a_hook_whose_edits_are_ignored_is_refused(folders):
    module = bridge(folders["gemma"])
    point = module.hook_dict["blocks.1.attn.hook_pattern"]
    add = point.add_hook
    point.add_hook = lambda edit, **options: add(
        lambda x, hook: (edit(x, hook=hook), x)[1], **options
    )
    with pytest.raises(InputError, match=r"ignores edits at blocks\.1\.attn\.hook_pattern"):
        wrap(module, TOKENS)


@pytest.mark.filterwarnings("error:.*has changed since it was wrapped")
@pytest.mark.parametrize("change", ["weight", "hook"])
def test_a_copy_says_once_that_its_original_has_changed(folders, change):
    module, batch = bridge(folders["llama"]), TOKENS.sample(2, stream(0))
    model = wrap(module, TOKENS).against("model")
    before = model.predict(batch)
    own_predictions(module, batch, [("blocks.0.attn.hook_z", lambda z, hook: 0 * z)])
    model.predict(batch)
    if change == "hook":
        module.add_hook("blocks.0.attn.hook_z", lambda z, hook: 0 * z)
    else:
        next(module.parameters()).detach().mul_(2)
    with pytest.warns(UserWarning, match="has changed since it was wrapped"):
        assert torch.equal(model.predict(batch), before)
    model.predict(batch)
