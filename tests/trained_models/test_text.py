"""The token tasks and their roles, against what the prompts themselves say."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from iclprobe import InputError, patch
from iclprobe.analysis.theory import roles_for
from iclprobe.circuits.constructions.induction import induction_circuit
from iclprobe.tasks import TextRetrieval
from iclprobe.trained_models.base.seeds import stream
from iclprobe.trained_models.tasks.induction import Induction
from iclprobe.trained_models.tasks.interface import check_interface
from iclprobe.trained_models.tasks.specs import as_task
from iclprobe.trained_models.training.evaluation import behaviour


def symbols(batch):
    return batch.values[..., 0].long().tolist()


def lines(task, prompt):
    text = "".join(task.words[symbol] for symbol in prompt[1:])
    return [line.split() for line in text.split("\n")]


def with_counterfactuals(task):
    batch = task.sample(32, stream(0))
    return [batch, *(task.counterfactual(batch, name, stream(1)) for name in task.counterfactuals)]


@pytest.mark.parametrize("task", [Induction(), Induction(span=2, vocabulary=12), TextRetrieval()])
def test_the_interface_holds(task):
    check_interface(task)
    assert task.worth.mean().abs() < 1e-12 and task.worth.square().mean() == pytest.approx(1)


def test_the_answer_and_the_induction_key_are_what_followed_the_token_before():
    task = Induction(span=3, vocabulary=16)
    _, induction = roles_for(task)
    for batch in with_counterfactuals(task):
        keys, ideal = induction.predicted(batch), task.ideal(batch)
        assert keys.any(dim=-1).equal(batch.mask("repeat"))
        for index, prompt in enumerate(symbols(batch)):
            assert len(set(prompt)) == task.length - task.span
            for example, position in enumerate(task.readout_positions):
                key = prompt.index(prompt[position]) + 1
                assert keys[index, position, key] == 1
                assert ideal[index, example] == task.worth[prompt[key]]


def test_each_counterfactual_of_induction_flips_the_answer_and_changes_only_its_own_tokens():
    task = Induction()
    batch, relabelled, moved = with_counterfactuals(task)
    for other, region in ((relabelled, "followers"), (moved, "runs")):
        assert (other.values != batch.values)[..., 0].equal(batch.mask(region))
        assert task.ideal(other)[:, -1].equal(-task.ideal(batch)[:, -1])


def test_the_previous_token_is_never_the_start():
    task = Induction(span=2, vocabulary=12)
    keys = roles_for(task)[0].predicted(task.sample(1, stream(0)))[0]
    assert keys.nonzero().tolist() == [[query, query - 1] for query in range(2, 7)]


def test_text_retrieval_against_a_reading_of_its_text():
    task = TextRetrieval(m=4, examples=3)
    worth = dict(zip(map(str.strip, task.words), task.worth.tolist(), strict=False))
    roles = {role.name: role for role in roles_for(task)}
    for batch in with_counterfactuals(task):
        consistent, match = (roles[n].predicted(batch) for n in ("consistent-set", "label-match"))
        for index, prompt in enumerate(symbols(batch)):
            first, second, query = lines(task, prompt)
            assert first[4] == "=" and len(query) == 6
            left = [j for j in range(4) if first[j] == first[5] and second[j] == second[5]]
            mean = sum(worth[query[j]] for j in left) / len(left)
            assert task.ideal(batch)[index, -1].item() == pytest.approx(mean)
            assert consistent[index, 19].nonzero()[:, 0].tolist() == [15 + j for j in left]
            equal = [1 + j for j in range(4) if first[j] == first[5]]
            assert match[index, 6].nonzero()[:, 0].tolist() == equal


def test_move_keeps_the_labels_and_relabel_the_inputs():
    batch, relabelled, moved = with_counterfactuals(TextRetrieval())
    for other, kept in ((relabelled, "inputs"), (moved, "context-labels"), (moved, "query-inputs")):
        assert other.values[batch.mask(kept)].equal(batch.values[batch.mask(kept)])
        assert (other.hidden["column"] != batch.hidden["column"]).all()


def test_the_readout_is_the_mean_worth_and_ignores_other_outputs():
    task = Induction(span=2, vocabulary=12)
    logits = torch.full((13,), -torch.inf)
    logits[[0, 1, 12]] = torch.tensor([0.25, 0.75, 100.0]).log()
    assert task.readout(logits).item() == pytest.approx(0.5)


def answering(task, choose):
    """The induction circuit, but it says `choose(token)` where that would say `token`."""
    model = induction_circuit(task)
    said = F.one_hot(choose(torch.arange(task.vocabulary)), task.vocabulary).to(model.dtype)
    unembed = model.weights["unembed.W_U"] @ said
    return replace(model, weights={**model.weights, "unembed.W_U": unembed})


@pytest.mark.parametrize(("shift", "loss", "effect"), [(0, 0, 1), (2, 1, 0)])
def test_a_wrong_token_of_the_right_parity_has_a_high_loss_and_no_effect(shift, loss, effect):
    task = Induction(span=2, vocabulary=40)
    model = answering(task, lambda token: (token + shift) % task.vocabulary)
    assert behaviour(model, 32)["loss"].iloc[-1] == pytest.approx(loss, abs=1e-6)
    for name in task.counterfactuals:
        table = patch(model, ["L1H0.z@query"], counterfactual=name, prompts=32)
        assert table["effect"].item() == pytest.approx(effect, abs=1e-6)

    batch = task.sample(32, stream(0))
    outputs = model.logits(batch)
    torch.testing.assert_close(
        task.readout(outputs).double(), batch.targets
    )  # Its parity is right.
    assert task.training_loss(outputs, batch).mean() == pytest.approx(40 * loss, abs=1e-3)


def test_induction_reads_the_last_prediction_alike_in_a_prompt_and_its_counterfactuals():
    task = Induction(span=3, vocabulary=16)
    batch, *others = with_counterfactuals(task)
    outputs = torch.randn(2, len(batch), task.span, 17, generator=stream(0))
    last = task.read_predictions(outputs, batch)[..., -1:]
    for prompts in (batch, *others):
        torch.testing.assert_close(task.read_predictions(outputs[:, :, -1:], prompts), last)


def test_a_task_typed_on_one_line():
    assert as_task(" induction , span = 4 ") == Induction(span=4)
    assert as_task("text-retrieval,m=3", TextRetrieval(examples=9)) == TextRetrieval(
        m=3, examples=9
    )
    mistakes = {
        "induction,spam=4": "did you mean 'span'",
        "induction,4": "not key=value",
        "induction,span=3,span=4": "set twice",
        "induction,span=x": "valid integer",
        "induction,vocabulary=10": "needs a vocabulary of 84",
        "text-retrieval,examples=1000": "past the limit",
        "": "unknown task",
    }
    for spec, message in mistakes.items():
        with pytest.raises(InputError, match=message):
            as_task(spec)
