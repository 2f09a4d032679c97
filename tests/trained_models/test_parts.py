"""The parts of a block and the one forward pass, against code that shares nothing with them."""

import json

import pytest
import torch
import torch.nn.functional as F

import iclprobe
from iclprobe import InputError
from iclprobe.tasks import LinearRegression
from iclprobe.trained_models.base.seeds import stream
from iclprobe.trained_models.network.forward import Network, keys_of
from iclprobe.trained_models.training.learner import Learner
from iclprobe.trained_models.training.recipe import Recipe

ROTARY = {"positional_embedding_type": "rotary"}
PARTS = {
    "rotary": ROTARY,
    "no-positions": {"positional_embedding_type": "none"},
    "shared-keys": {"n_key_value_heads": 1},
    "gated": {"gated_mlp": True},
    "parallel": {"parallel_attn_mlp": True},
    "linear": {"attention": "linear"},
    "stream-before": {"norm_placement": "stream-before"},
    "stream-after": {"norm_placement": "stream-after"},
    "mlp-readout": {"d_readout": 8},
}


def recipe(attention="softmax", **parts):
    return {
        "attention": attention,
        "task": LinearRegression(d=1, examples=5, noise=0.1, layout="encoder"),
        "model": {"n_layers": 2, "d_model": 16, "n_heads": 2, **parts},
        "training": {"steps": 250, "warmup_steps": 5, "curriculum_steps": 0, "learning_rate": 0.01},
    }


@pytest.mark.slow
@pytest.mark.parametrize("part", PARTS.values(), ids=PARTS)
def test_each_part_learns_in_context_and_opens_again(part, tmp_path):
    model = iclprobe.train(recipe(**part), tmp_path)
    batch = model.task.sample(512, stream(1))
    ideal, opened = model.task.ideal(batch), iclprobe.load(tmp_path)
    assert (model.predict(batch) - ideal).square().mean() < 0.25 * ideal.square().mean()
    assert opened.config == model.config
    assert torch.equal(opened.predict(batch), model.predict(batch))
    settings = dict(opened.shape) | {"attention": opened.config.attention}
    assert part.items() <= settings.items()


def test_a_wrong_shape_is_noticed_while_the_tests_run(random_model):
    with pytest.raises(TypeError, match="features"):
        random_model().network.embed(torch.zeros(12, 1, dtype=torch.float64))


@pytest.mark.parametrize("part", PARTS.values(), ids=PARTS)
def test_a_step_moves_every_weight_of_each_part(part):
    learner = Learner(Recipe.parse(recipe(**part), ""), torch.device("cpu"))
    before = {name: weight.detach().clone() for name, weight in learner.weights().items()}
    for _ in range(2):  # SOAP's first step only sets it up.
        learner.advance()
    still = [name for name, weight in learner.weights().items() if weight.equal(before[name])]
    assert [name for name in still if not name.endswith("b_K")] == []  # A softmax ignores b_K.


def test_a_recipe_can_ask_for_no_norm():
    assert Recipe.parse(recipe(normalization_type="none"), "").model.normalization_type is None


def test_a_checkpoint_names_only_the_optional_parts_that_it_uses(random_model, tmp_path):
    stored = []
    for name, parts in {"plain": {}, "gated": {"gated_mlp": True}}.items():
        iclprobe.save(random_model(**parts), tmp_path / name)
        stored.append(json.loads((tmp_path / name / "config.json").read_text())["model"])
    assert len(stored[0]) == 13 and stored[1] == stored[0] | {"gated_mlp": True}


def layer_of(model, layer):
    prefix = f"blocks.{layer}."
    return {n.removeprefix(prefix): w for n, w in model.weights.items() if n.startswith(prefix)}


def normed(x, w, name):
    return F.layer_norm(x, x.shape[-1:], w[f"{name}.w"], w[f"{name}.b"])


def mlp(x, w, activation):
    return activation(x @ w["mlp.W_in"] + w["mlp.b_in"]) @ w["mlp.W_out"] + w["mlp.b_out"]


def assert_reads_out(model, batch, x):
    outputs = x @ model.weights["unembed.W_U"] + model.weights["unembed.b_U"]
    expected = outputs[:, list(model.task.readout_positions), 0]
    torch.testing.assert_close(model.predict(batch), expected)


def test_it_holds_the_block_of_abernethy_et_al(random_model):
    model = random_model(norm_placement="stream-before", act_fn="gelu_new", d_mlp=None)
    batch = model.task.sample(4, stream(0))
    x = batch.values @ model.weights["embed.W_E"] + model.weights["pos_embed.W_pos"][:12]
    for w in (layer_of(model, 0), layer_of(model, 1)):
        x = normed(x, w, "ln1")
        q, k, v = (x[:, None] @ w[f"attn.W_{p}"] + w[f"attn.b_{p}"][:, None] for p in "QKV")
        z = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = normed(x + (z @ w["attn.W_O"]).sum(dim=1) + w["attn.b_O"], w, "ln2")
        x = x + mlp(x, w, lambda hidden: F.gelu(hidden, approximate="tanh"))
    assert_reads_out(model, batch, x)


def test_it_holds_the_block_of_bai_et_al(random_model):
    parts = dict(norm_placement="stream-after", positional_embedding_type="none", attn_scale=1.0)
    sizes = dict(n_heads=1, d_head=12, act_fn="relu", attention_dir="bidirectional")
    task = LinearRegression(d=2, examples=6, layout="encoder")
    model, batch = (
        random_model(0, task, attention="relu", **parts, **sizes),
        task.sample(4, stream(0)),
    )
    for name, weight in model.weights.items():
        if "attn.b_" in name or name.endswith("W_O"):
            weight.copy_(torch.eye(12) if name.endswith("W_O") else torch.zeros(()))
    x = batch.values @ model.weights["embed.W_E"]
    for w in (layer_of(model, 0), layer_of(model, 1)):
        q, k, v = (x @ w[f"attn.W_{part}"][0] for part in "QKV")
        x = normed(x + (q @ k.mT).relu() / 6 @ v, w, "ln1")
        x = normed(x + mlp(x, w, F.relu), w, "ln2")
    assert_reads_out(model, batch, x)


def test_one_layer_of_linear_attention_can_take_a_gradient_step(random_model):
    task = LinearRegression(d=3, examples=9, layout="encoder")
    sizes = dict(n_layers=1, n_heads=1, d_model=4, d_head=4, attn_scale=1.0, attn_only=True)
    model = random_model(0, task, attention="linear", normalization_type=None, **sizes)
    inputs = torch.diag(torch.tensor([1.0, 1, 1, 0]))
    written = {"W_E": torch.eye(4), "W_Q": inputs, "W_K": inputs, "W_V": torch.eye(4) - inputs}
    written |= {"W_O": torch.eye(4), "W_U": torch.eye(4)[:, 3:]}
    for name, weight in model.weights.items():
        weight.copy_(written.get(name.rpartition(".")[2], torch.zeros(())))
    batch = task.sample(8, stream(0))
    x, y = batch.hidden["x"], batch.hidden["y"]
    step = (y[:, :-1, None] * x[:, :-1]).sum(dim=1) / 9
    torch.testing.assert_close(model.predict(batch)[:, 0], (step * x[:, -1]).sum(dim=1))


def test_the_pass_starts_at_any_layer_and_position(any_model):
    network, depth = any_model.network, any_model.shape.n_layers
    features = any_model.encode(any_model.task.sample(3, stream(0)))
    cache = network.read(features, [*keys_of(any_model.shape), (depth, "resid")])
    for layer in range(depth):
        for start in (0, 1, 7, 11) if any_model.shape.causal else (0,):
            resid, layers = cache[layer, "resid"][:, start:], range(layer, depth)
            final = network.run(resid, layers=layers, start=start, past=cache)
            torch.testing.assert_close(final, cache[depth, "resid"][:, start:])


def test_an_edit_of_any_activation_reaches_the_output(any_model):
    features = any_model.encode(any_model.task.sample(3, stream(0)))
    intact = any_model.network(features, [10])
    for key in [*keys_of(any_model.shape), (any_model.shape.n_layers, "resid")]:
        edited = any_model.network(features, [10], {key: lambda x, at: x.roll(1, dims=0)})
        assert (edited - intact).abs().max() > 1e-6, key


def test_gradients_equal_finite_differences(any_model):
    features, generator = any_model.encode(any_model.task.sample(2, stream(0))), stream(1)
    steps = {n: torch.randn(w.shape, generator=generator) for n, w in any_model.weights.items()}

    def output(size):
        weights = {name: w + size * steps[name].double() for name, w in any_model.weights.items()}
        return Network(any_model.shape, weights, any_model.config.attention)(features, [4, 10])

    assert torch.autograd.gradcheck(
        output, torch.zeros((), dtype=torch.float64, requires_grad=True)
    )


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"rotary_base": 100}, 'need positional_embedding_type = "rotary"'),
        (ROTARY | {"d_head": 5}, "set an even rotary_dim"),
        (ROTARY | {"rotary_dim": 10}, "at most d_head"),
        ({"n_key_value_heads": 3}, "does not divide n_heads 2"),
        ({"attn_only": True, "gated_mlp": True}, "leaves no MLP"),
        ({"norm_placement": "stream-after", "normalization_type": None}, "needs a norm"),
        ({"norm_placement": "stream-after", "parallel_attn_mlp": True}, "parallel block"),
        ({"norm_placement": "post"}, "'stream-before' or 'stream-after'"),
        ({"attn_only": True, "act_fn": None, "d_readout": 4}, "d_readout needs it"),
    ],
)
def test_parts_that_do_not_fit_together_get_one_line(parts, message, tmp_path):
    with pytest.raises(InputError, match=message) as caught:
        iclprobe.train(recipe(**parts), tmp_path)
    assert "\n" not in str(caught.value)
