import pytest
import torch

from iclprobe.tasks import VectorRetrieval
from iclprobe.trained_models.base.errors import InputError
from iclprobe.trained_models.base.seeds import stream
from iclprobe.trained_models.network.hooks import attention_patterns, run_hooked

pytestmark = pytest.mark.lens


def prompts(model, count=8):
    return model.task.sample(count, stream(0))


def test_the_fused_pass_equals_transformer_lens(any_model):
    batch = prompts(any_model)
    # 4.x computes the norms without parameters in float32.
    torch.testing.assert_close(
        run_hooked(any_model, batch, {}), any_model.predict(batch), atol=1e-5, rtol=0
    )


@pytest.mark.parametrize("m", [4, 11])
def test_the_stream_starts_as_features_times_w_e_plus_w_pos(random_model, m):
    model = random_model(task=VectorRetrieval(m=m, examples=3))
    features = model.encode(prompts(model))
    _, cache = model.hooked().run_with_cache(features)
    expected = features @ model.weights["embed.W_E"] + model.weights["pos_embed.W_pos"][:6]
    torch.testing.assert_close(cache["blocks.0.hook_resid_pre"], expected)


def test_it_is_a_real_transformer_lens_model(random_model):
    import transformer_lens
    from transformer_lens.model_bridge import TransformerBridge

    from iclprobe.trained_models.network.lens import HAS_HOOKED_TRANSFORMER

    kind = transformer_lens.HookedTransformer if HAS_HOOKED_TRANSFORMER else TransformerBridge
    assert isinstance(random_model().hooked(), kind)


def test_a_run_resumes_at_a_layer(random_model):
    model = random_model()
    hooked = model.hooked()
    outputs, cache = hooked.run_with_cache(model.encode(prompts(model)))
    torch.testing.assert_close(hooked(cache["blocks.1.hook_resid_pre"], start_at_layer=1), outputs)


def test_a_prompt_runs_the_same_alone_and_in_a_batch(random_model):
    model = random_model()
    batch = prompts(model)
    torch.testing.assert_close(
        attention_patterns(model, batch[3:4]), attention_patterns(model, batch)[3:4]
    )


def test_building_leaves_the_global_generator_and_shares_no_weights(random_model):
    model = random_model()
    state, fingerprint = torch.get_rng_state(), model.fingerprint()
    for parameter in model.hooked().parameters():
        parameter.data.zero_()
    assert torch.equal(torch.get_rng_state(), state)
    assert model.fingerprint() == fingerprint


@pytest.mark.parametrize("direction", ["causal", "bidirectional"])
@pytest.mark.parametrize("edited", ["q", "k"])
def test_relu_attention_follows_edits_of_queries_and_keys(random_model, direction, edited):
    model = random_model(attention="relu", attention_dir=direction)
    hooked, features, names = model.hooked(), model.encode(prompts(model)), "blocks.0.attn.hook_"
    _, cache = hooked.run_with_cache(features)
    scores = torch.einsum("bqhd,bkhd->bhqk", cache[names + "q"], cache[names + "k"]) / 5**0.5
    seen = torch.ones(12, 12).tril() if direction == "causal" else torch.ones(12, 12)
    expected = scores.relu() * seen / seen.sum(dim=-1, keepdim=True)
    torch.testing.assert_close(cache[names + "pattern"], expected)

    with hooked.hooks(fwd_hooks=[(names + edited, lambda x, hook: 3 * x)]):
        _, cache = hooked.run_with_cache(features)
    torch.testing.assert_close(cache[names + "pattern"], 3 * expected)


@pytest.mark.parametrize("placement", ["input", "stream-before", "stream-after"])
def test_the_middle_hook_holds_the_stream_between_attention_and_mlp(random_model, placement):
    model = random_model(norm_placement=placement)
    features, norm = model.encode(prompts(model)), model.network.blocks[0].norms["middle"]
    middle = model.hooked().run_with_cache(features)[1]["blocks.0.hook_resid_mid"]
    (expected,) = model.network.read(features, [(0, "mlp_in")]).values()
    found = norm(middle) if placement == "stream-before" else middle
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)


def test_a_misspelt_component_raises(random_model):
    model = random_model()
    with pytest.raises(InputError, match="did you mean 'pattern'"):
        run_hooked(model, prompts(model), {(0, "patern"): lambda x, at: x})


def test_no_hook_stays_behind_after_an_error(random_model):
    model = random_model()
    batch = prompts(model)
    with pytest.raises(ZeroDivisionError):
        run_hooked(model, batch, {(0, "z"): lambda x, at: 0 * x, (1, "z"): lambda x, at: 1 / 0})
    torch.testing.assert_close(run_hooked(model, batch, {}), model.predict(batch))
