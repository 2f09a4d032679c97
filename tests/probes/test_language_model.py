import json
import shutil
import socket

import pytest
import torch
from byte_model import CONTEXT, save_byte_model
from safetensors.torch import load_file, save_file
from tiny_models import randomised

from iclprobe.probes.segment.language_model import LanguageModel
from iclprobe.probes.segment.parses import Span
from iclprobe.trained_models.base.errors import InputError

TEXTS = ["cat", "", "a much longer span, with a\n\nblank line", "café 猫", "dog", "x"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_byte_model(tmp_path_factory.mktemp("lm"))


@pytest.fixture(scope="module")
def lm(folder):
    return LanguageModel(folder, "cpu")


def chance_of(lm, pieces):
    """By the library's own loss, for what follows `<s>-`."""
    ids = torch.tensor([lm.tokenizer.convert_tokens_to_ids(["<s>", "-", *pieces])])
    labels = ids.masked_fill(torch.arange(ids.shape[1]) < 2, -100)
    return -len(pieces) * lm.network(ids, labels=labels).loss.item()


def test_the_space_before_a_span_goes_with_its_first_word(lm):
    (found,) = lm.log_likelihoods([Span("cat", ends=False)]).values()
    assert found == pytest.approx(chance_of(lm, ["Ġcat"]), abs=1e-4)


def test_a_span_ends_at_a_newline_a_blank_line_or_the_end_of_the_text(lm):
    ways = torch.tensor([chance_of(lm, ["Ġcat", "s", end]) for end in ("Ċ", "ĊĊ", "<s>")])
    (found,) = lm.log_likelihoods([Span("cats", ends=True)]).values()
    assert found == pytest.approx(ways.logsumexp(dim=0).item(), abs=1e-4)


def test_a_span_scores_the_same_alone_and_in_a_padded_batch(lm):
    spans = [Span(text + tail, ends=True) for text in TEXTS for tail in ("", "s", "es")]
    alone = {span: lm.log_likelihoods([span])[span] for span in spans}
    assert lm.log_likelihoods(spans) == pytest.approx(alone, abs=1e-4)


def test_each_distinct_text_is_run_once_and_in_batches(lm):
    sizes = []
    spans = [Span(f"word {n}", ends) for n in range(10) for ends in (True, False, True)]
    with lm.network.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0]))):
        lm.log_likelihoods(spans)
    assert sizes == [10]


def test_text_that_spells_a_special_token_stays_text(lm):
    (found,) = lm.log_likelihoods([Span("<s>", ends=False)]).values()
    assert found == pytest.approx(chance_of(lm, ["Ġ", "<", "s", ">"]), abs=1e-4)


def test_a_span_may_fill_the_context_but_not_pass_it(lm):
    assert lm.log_likelihoods([Span("x" * (CONTEXT - 3), ends=True)])
    with pytest.raises(InputError, match=f"{CONTEXT + 1} tokens, past the context of {CONTEXT}"):
        lm.log_likelihoods([Span("x" * (CONTEXT - 2), ends=True)])


def test_a_label_is_answered_if_greedy_decoding_writes_it_and_stops(lm):
    cases, expected = [], []
    for start in (f"{a}{b}:" for a in "pqrs" for b in "klmnouvw"):
        ids = torch.tensor([[0, *lm.tokenizer.encode(start)]])
        written = lm.network.generate(ids, max_new_tokens=3, do_sample=False, pad_token_id=0)
        *own, following = map(lm.tokenizer.decode, written[0, ids.shape[1] :].tolist())
        if len(label := "".join(own)) == 2 and label.isascii():
            for tried in (label, label[0] + "~"):
                cases.append((f"{start}{tried} and more", [(len(start), len(start) + 2)]))
                expected.append([tried == label and not following[0].isalnum()])
    assert lm.answers(cases) == expected
    assert [True] in expected[::2] and [False] in expected[::2]


def test_a_space_before_a_label_is_the_models_to_write(lm):
    """`A: ` and `cat` are scored as `A:` and ` cat`."""
    script = torch.tensor(lm.tokenizer.convert_tokens_to_ids(["Ġcat", "Ċ"]))
    logits = torch.nn.functional.one_hot(script, len(lm.tokenizer)).float()[None]
    head = lm.network.get_output_embeddings()
    with head.register_forward_hook(lambda *_: logits):
        assert lm.answers([("A: cat", [(3, 6)])]) == [[True]]


def test_a_local_folder_loads_offline_and_draws_no_random_number(folder, monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("went online"))
    before = torch.get_rng_state()
    assert LanguageModel(folder).context == CONTEXT
    assert torch.equal(torch.get_rng_state(), before)


def without_a_tokenizer(folder):
    for file in folder.glob("tokenizer*"):
        file.unlink()


def with_nan(folder):
    weights = load_file(folder / "model.safetensors")
    weights["transformer.ln_f.bias"][0] = torch.nan
    save_file(weights, folder / "model.safetensors")


def with_a_layer_missing(folder):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"n_layer": 2}))


def as_an_encoder(folder):
    from transformers import BertConfig, BertForMaskedLM

    sizes = dict(hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8)
    with torch.random.fork_rng():
        randomised(BertForMaskedLM(BertConfig(vocab_size=300, **sizes))).save_pretrained(folder)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (without_a_tokenizer, "tokenizer"),
        (with_nan, "NaN"),
        (with_a_layer_missing, "has no weights for"),
        (as_an_encoder, "sees the tokens that it is to predict"),
        (lambda folder: (folder / "model.safetensors").write_text("cut"), "cannot load"),
    ],
)
def test_a_model_that_would_give_wrong_numbers_is_refused(damage, message, folder, tmp_path):
    damage(shutil.copytree(folder, tmp_path / "lm"))
    with pytest.raises(InputError, match=message) as error:
        LanguageModel(tmp_path / "lm")
    assert "\n" not in str(error.value)
