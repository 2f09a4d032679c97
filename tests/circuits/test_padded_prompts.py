"""Patching prompts of different lengths, against Hugging Face run on each prompt alone."""

from copy import deepcopy

import pandas as pd
import pytest
import torch
from byte_model import save_byte_model
from tiny_models import hooked_transformer, only_on_3

import iclprobe
from iclprobe import InputError
from iclprobe.circuits.engine import ENGINES, changes_under
from iclprobe.circuits.engine.interventions import Along, FromKeys, Patch, Together
from iclprobe.trained_models.loading.vocabulary import tokenised
from iclprobe.trained_models.network.hooks import attention_patterns
from iclprobe.trained_models.network.sites import Edge, Site

pytestmark = pytest.mark.lens

ROWS = [
    ("So {{who:Al}} met", "So {{who:Bo}} met", "1", "2"),
    ("{{who:Alice}} saw a", "{{who:Jo}} saw a", "3", "4"),
    ("Then, {{who:I}} fed", "Then, {{who:you}} fed", "5", "1"),
    ("{{who:x}}y", "{{who:z}}y", "7", "8"),
]
TABLE = pd.DataFrame(ROWS, columns=["prompt", "counterfactual", "answer", "counterfactual_answer"])


@pytest.fixture(scope="module", params=["gpt2", "llama"])
def folder(request, tmp_path_factory):
    return save_byte_model(tmp_path_factory.mktemp("model"), request.param, layers=3)


def loaded(folder, metric="logit-difference"):
    return iclprobe.load(folder, task=iclprobe.read_prompts(TABLE, metric=metric, verbatim=True))


@pytest.fixture(scope="module")
def model(folder):
    return loaded(folder)


@pytest.fixture(scope="module")
def alone(folder):
    """For each row: its answers, and the last logits on the prompt, on its counterfactual, and
    with L1H0's output at the last token taken from that.
    """
    from transformers import AutoModelForCausalLM, AutoTokenizer

    network = AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    names = ("h.1.attn.c_proj", "layers.1.self_attn.o_proj")
    (writer,) = (module for name, module in network.named_modules() if name.endswith(names))

    def run(text, donor=None):
        seen = []

        def hook(_, inputs):
            if donor is not None:
                inputs[0][0, -1, :8] = donor
            seen.append(inputs[0][0, -1, :8].clone())

        ids = tokenizer.encode("<s>" + text.replace("{{who:", "").replace("}}", ""))
        with writer.register_forward_pre_hook(hook):
            return network(torch.tensor([ids])).logits[0, -1].double(), seen[0]

    found = []
    for prompt, other, *answers in ROWS:
        theirs, z = run(other)
        logits = torch.stack([run(prompt)[0], theirs, run(prompt, z)[0]])
        found.append((tokenizer.convert_tokens_to_ids(answers), logits))
    return found


METRICS = {
    "logit-difference": lambda logits, right, wrong: logits[:, right] - logits[:, wrong],
    "probability": lambda logits, right, wrong: logits.softmax(-1)[:, right],
    "kl": lambda logits, right, wrong: torch.distributions.kl_divergence(
        *(torch.distributions.Categorical(logits=own) for own in (logits[0], logits))
    ),
}


@pytest.mark.parametrize("metric", METRICS)
def test_an_effect_is_a_mean_change_over_the_mean_change_of_the_counterfactual(
    folder, alone, metric
):
    base, other, patched = sum(METRICS[metric](logits, *answers) for answers, logits in alone)
    expected, model = float((patched - base) / (other - base)), loaded(folder, metric)
    for engine in ("fused", "hooks"):
        (row,) = iclprobe.patch(model, "L1H0.z@last", engine=engine).itertuples()
        assert (row.effect, row.pairs) == (pytest.approx(expected, abs=2e-4), len(ROWS))


def test_a_prompt_scores_the_same_alone_and_padded_in_every_engine(folder, model, alone):
    from tiny_models import bridge

    live = iclprobe.wrap(bridge(folder), model.task, engine="hooks")
    for version in (0, 1):
        batch = model.task.batch(torch.arange(len(ROWS)), version)
        expected = torch.stack([logits[version] for _, logits in alone]).float()
        for logits in (model.outputs(batch), model.outputs(batch, []), live.outputs(batch)):
            torch.testing.assert_close(logits[:, 0], expected, atol=1e-4, rtol=0)
    ours, theirs = (iclprobe.patch(own, ["L0.resid@who", "L1H1.z@who"]) for own in (model, live))
    assert ours["effect"].tolist() == pytest.approx(theirs["effect"].tolist(), abs=1e-3)


def test_padding_gets_no_attention_and_the_engines_agree_on_every_kind_of_site(model):
    batch = model.task.batch(torch.arange(len(ROWS)))
    patterns = attention_patterns(model, batch)
    seen = patterns * ~batch.padding[:, None, None, :, None]
    assert batch.padding.any() and not (seen * batch.padding[:, None, None, None]).any()
    torch.testing.assert_close(patterns.sum(dim=-1), torch.ones(patterns.shape[:-1]))

    sites = [
        f"L{layer}{part}@{tokens}"
        for layer in (0, 2)
        for part in (".resid", "H1.z", "H0.pattern", ".mlp")
        for tokens in model.task.regions
    ]
    sites.append("L0.resid@who + L1.pattern")  # The donor attends to cells that are padding here.
    fused, hooked = (iclprobe.patch(model, sites, engine=e)["effect"] for e in ("fused", "hooks"))
    assert fused.tolist() == pytest.approx(hooked.tolist(), abs=1e-3) and fused.abs().max() > 0.1


@pytest.mark.parametrize("components", [("pattern",), ("v",), ("pattern", "v")])
def test_the_engines_agree_on_a_patch_through_keys_after_one_of_those_keys(model, components):
    def keys(batch):
        return batch.mask("who")[:, None].expand(-1, model.task.length, -1)

    batch, other = (model.task.batch(torch.arange(len(ROWS)), version) for version in (0, 1))
    through = FromKeys([Site("z", 1, 0)], keys, other, components, batch.rolled())
    both = Together([Patch([Site("resid", 0, None, "who")], other), through])
    fused, hooked = (changes_under(model, batch, [both], ENGINES[e]) for e in ("fused", "hooks"))
    torch.testing.assert_close(fused, hooked, atol=1e-3, rtol=0)


def test_kl_is_from_a_live_model_as_it_is_now(folder):
    from tiny_models import bridge

    module = bridge(folder)
    live = iclprobe.wrap(module, loaded(folder, "kl").task, engine="hooks")
    for _ in range(2):
        assert live.predict(live.task.batch(torch.arange(len(ROWS)))).abs().max() < 1e-5
        next(own for own in module.blocks[0].parameters() if own.ndim == 2).data.mul_(3)


@pytest.mark.filterwarnings("error:the tokens of")
def test_an_ablation_says_when_it_takes_the_values_of_other_tokens(model):
    with pytest.warns(UserWarning, match="the tokens of L1.resid@who are at other places"):
        iclprobe.ablate(model, "L1.resid@who")
    with pytest.warns(UserWarning, match="@who are at other places"):
        iclprobe.ablate_edges(model, [Edge(Site("z", 0, 1, "who"), Site("v", 1, 1))])
    iclprobe.ablate(model, ["L1.resid@last", "L1H0.z"])
    iclprobe.ablate(model, "L1.resid@who", ablation="zero")


@pytest.mark.parametrize("tokens", ["who", "last"])
def test_a_path_is_its_edges(model, tokens):
    senders = [Site("z", 0, 1, tokens), Site("z", 1, 0, tokens)]
    readers = [Site("v", 1, 1), Site("q", 2, 0), Site("k", 2, 1), Site("q", 0, 0)]
    edges = [Edge(a, b) for a in senders for b in readers if a.layer < b.layer]
    batch, other = (model.task.batch(torch.arange(len(ROWS)), version) for version in (0, 1))
    moved = changes_under(model, batch, [Along(Patch(senders, other), readers)], beside=other)
    along, whole = moved.sum(dim=0)
    expected = iclprobe.patch_edges(model, [edges])["effect"].item()
    assert float(along / whole) == pytest.approx(expected, abs=1e-4) and abs(expected) > 1e-3


def test_a_tokenizer_with_no_start_token_gets_no_word_as_one(model):
    tokenizer = deepcopy(model.task.grid.tokenizer)
    tokenizer.bos_token = tokenizer.eos_token = None
    with pytest.raises(InputError, match="has none; set its bos_token"):
        tokenised(model.task.grid.prompts, tokenizer, len(tokenizer))


@only_on_3
@pytest.mark.parametrize("engine", ["auto", "hooks"])
def test_a_bidirectional_model_is_refused_as_it_would_see_the_padding(folder, engine):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    network = hooked_transformer(attention_dir="bidirectional", n_ctx=64, d_vocab=len(tokenizer))
    network.tokenizer = tokenizer
    with pytest.raises(InputError, match="would see the padding"):
        iclprobe.wrap(network, TABLE, engine=engine)
