from itertools import pairwise, permutations
from math import inf

import pytest
import torch

from iclprobe.analysis.loading import construct
from iclprobe.analysis.verdicts.trial import judge
from iclprobe.circuits.constructions.segmentation.likelihood import Segmenting
from iclprobe.trained_models.base.errors import InputError
from iclprobe.trained_models.base.seeds import stream
from iclprobe.trained_models.network.sites import parse_heads
from iclprobe.trained_models.tasks.interface import check_interface
from iclprobe.trained_models.tasks.segmentation.bigram import WORDS, Bigram
from iclprobe.trained_models.tasks.segmentation.task import SegmentationTask


def equation_4(p0, tokens):
    """-log2 of it for each pair, by cutting text as Section 4 says. Infeasible is infinite."""
    bits, text, found = p0.bits.tolist(), "".join(map(str, tokens[1:])), []
    for lsep, esep in permutations(map(str, range(WORDS, p0.begin)), 2):
        chunks = [chunk.split(lsep) for chunk in text.split(esep)]
        spans = [[p0.begin, *map(int, span), p0.begin] for chunk in chunks for span in chunk]
        if text.endswith(lsep):
            spans.pop()
        spans[-1].pop()  # The query has no <end>.
        total = sum(bits[a][b] for span in spans for a, b in pairwise(span))
        found.append(inf if any(len(chunk) > 2 for chunk in chunks) else total)
    return found


def mixed_prompts(task, count=12):
    """The task's own, their counterfactuals, and tokens drawn with no form at all."""
    batch, generator = task.sample(count, stream(0)), stream(1)
    others = [task.counterfactual(batch, name, generator) for name in task.counterfactuals]
    chances = torch.tensor([*[3.0] * WORDS, *[1.0] * task.delimiters]).expand(count, -1)
    tokens = torch.multinomial(chances, task.length, replacement=True, generator=generator)
    tokens[:, 0] = task.p0.begin
    return [batch, *others, task.batch(tokens, batch.hidden["pair"])]


def directly(task, batch):
    rows = batch.hidden["tokens"].tolist()
    found = [[equation_4(task.p0, row[: i + 1]) for i in task.readout_positions] for row in rows]
    return torch.tensor(found, dtype=torch.float64)


@pytest.mark.parametrize(
    "size", ["period=6", "examples=2,period=4", "delimiters=4,examples=5,period=5"]
)
def test_the_weights_and_the_ideal_choose_the_likeliest_pair(size):
    model = construct(f"segmentation,{size}")
    for batch in mixed_prompts(model.task):
        least, expected = directly(model.task, batch).min(dim=-1)
        some = least.isfinite()
        assert torch.equal(model.predict(batch), model.task.ideal(batch))
        assert torch.equal(model.predict(batch)[some], expected[some].double())


def test_each_pairs_heads_hold_equation_4():
    """Lemma 3."""
    task = SegmentationTask()
    plan = Segmenting(task)
    model = plan.assemble(plan.bits())
    for batch in mixed_prompts(task):
        found = model.network(model.encode(batch), task.readout_positions).double()
        expected = directly(task, batch)
        feasible = expected.isfinite()
        assert feasible.any() and not feasible.all()
        torch.testing.assert_close(found[feasible], expected[feasible], atol=1e-3, rtol=0)
        assert found[~feasible].min() > found[feasible].max()


@pytest.mark.parametrize("size", ["delimiters=5,examples=64,period=4", "examples=2,period=128"])
def test_float32_is_enough_for_the_longest_prompts(size):
    model = construct(f"segmentation,{size}")
    batch = model.task.sample(4, stream(0))
    assert torch.equal(model.predict(batch), model.task.ideal(batch))


def test_prompts_have_the_form_of_equation_1():
    task = SegmentationTask(delimiters=4)
    check_interface(task)
    batch = task.sample(64, stream(0))
    for row, number in zip(batch.hidden["tokens"].tolist(), batch.targets[:, 0], strict=True):
        lsep, esep = map(str, task.p0.pairs[int(number)].tolist())
        *examples, query = (c.split(lsep) for c in "".join(map(str, row[1:])).split(esep))
        assert len(examples) == task.examples - 1
        assert all(len(example) == 2 and all(example) for example in examples)
        assert query[0] and query[1:] == [""]
    assert (sum(batch.mask(name).int() for name in task.regions) == 1).all()


def test_p0_spends_no_more_than_all_of_its_probability():
    assert ((2 ** -Bigram(5).bits).sum(dim=1) <= 1).all()


def test_the_loss_is_the_share_of_wrong_pairs():
    predictions = torch.tensor([2.0, 3.0, 5.0], requires_grad=True)
    loss = SegmentationTask().loss(predictions, torch.tensor(2.0))
    assert loss.tolist() == [0, 1, 1]
    assert torch.autograd.grad(loss.sum(), predictions)[0].tolist() == [0, 2, 6]


@pytest.mark.lens
@pytest.mark.slow
@pytest.mark.parametrize("prompts", [256, 1024])
def test_the_declared_roles_are_the_supported_ones(prompts):
    model = construct("segmentation")
    verdicts = judge(model, prompts=prompts).verdicts
    assert set(verdicts["verdict"]) == {"supported"}
    # A pair that is rarely the answer has a head that adds little, and is named as dropped.
    for row in verdicts.itertuples():
        heads, dropped = set(parse_heads(row.heads)), set(parse_heads(row.dropped))
        assert heads <= set(model.config.circuit.heads(row.role, row.queries)) <= heads | dropped


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("delimiters=2", "greater than or equal to 3"),
        ("delimiters=6", "less than or equal to 5"),
        ("period=3", "greater than or equal to 4"),
        ("examples=100", "past the limit of 256"),
        ("example=3", "did you mean 'examples'"),
    ],
)
def test_an_impossible_size_is_refused(setting, message):
    with pytest.raises(InputError, match=message):
        construct(f"segmentation,{setting}")
