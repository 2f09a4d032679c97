from itertools import combinations

import pytest
import torch

from iclprobe.analysis.theory import roles_for
from iclprobe.circuits.constructions.retrieval.hard_cases import first_token_sink
from iclprobe.circuits.constructions.retrieval.tokenised import Tokenised
from iclprobe.circuits.engine.run import HookedRun
from iclprobe.probes.attention import score_heads
from iclprobe.probes.weighed import Weighed, _discounted, as_predicted, weigh
from iclprobe.tasks import SparseRetrieval
from iclprobe.trained_models.base.seeds import stream
from iclprobe.trained_models.network.encodings import Fourier
from iclprobe.trained_models.network.hooks import attention_patterns

HEAD = (0, 0)


@pytest.mark.parametrize("seed", range(5))
def test_the_rival_is_the_best_even_spread_by_brute_force(seed):
    rows = torch.rand(3, 2, 5, generator=stream(seed)) ** (1 + 2 * seed)
    rows[0, 0] = 0

    def best(row):
        subsets = (list(keys) for count in range(1, 6) for keys in combinations(range(5), count))
        return max(row[keys].clamp(max=row.sum() / len(keys)).sum() for keys in subsets)

    weighed = Weighed(
        [HEAD],
        torch.zeros(3, 1),
        torch.ones(3, 1),
        rows[:, None],
        1 + rows,
        rows >= 0,
        rows[0, :, 0] < 0,
    )
    expected = sum(map(best, rows.flatten(0, 1))) / rows.sum()
    assert weighed.rival([HEAD]) == pytest.approx(float(expected), abs=1e-5)


@pytest.mark.lens
@pytest.mark.parametrize("level", [0.0, 1.0])
def test_attention_on_a_key_that_nothing_moves_is_discounted(level):
    task = SparseRetrieval(m=3, examples=4)
    plan = Tokenised(task, Fourier())
    model = plan.assemble(first_token_sink(plan, share=0.9, level=level))
    role = next(role for role in roles_for(task) if role.name == "hypothesis-broadcast")
    batch = task.sample(32, stream(0), "gaussian")
    partners = {name: task.counterfactual(batch, name, stream(1)) for name in task.counterfactuals}
    (head,) = model.config.circuit.heads(role.name, role.queries)
    assert score_heads(model, batch, [role])[role].mean("mass").max() == pytest.approx(
        0.1, abs=0.01
    )
    weighed = weigh(model, batch, partners, [role], lambda *of: HookedRun(model, *of).activation)
    weighed = weighed[role]
    own = weighed.attention[:, model.shape.heads.index(head)]
    assert own[..., 0].sum() / own.sum() == pytest.approx(0.009 / (0.1 + 0.009), abs=0.01)
    assert weighed.overlap([head]) == pytest.approx(1)


def test_a_sink_is_discounted_alike_however_much_a_key_that_is_left_out_gets():
    rows = torch.tensor([[0.6, 0.27, 0.03, 0.1], [0.6, 0.27, 0.03, 5]])
    found = _discounted(rows, torch.tensor([1.0, 1, 1, 0]), torch.tensor([0.01, 1, 1, 1]))
    torch.testing.assert_close(found, torch.tensor([[0.0357, 0.27, 0.03, 0]] * 2))


@pytest.mark.lens
def test_imposing_gives_the_predicted_shares_and_moves_nothing_else(random_model):
    model = random_model()
    role, batch = roles_for(model.task)[1], model.task.sample(4, stream(0))
    patterns, predicted = attention_patterns(model, batch)[:, 0], role.predicted(batch)
    imposed, keys = as_predicted(model, role, batch, patterns), (predicted > 0)[:, None]
    torch.testing.assert_close(imposed * ~keys, patterns * ~keys)
    torch.testing.assert_close(imposed.sum(dim=-1), patterns.sum(dim=-1))
    summed = (imposed * keys).sum(dim=1)
    torch.testing.assert_close(summed, summed.sum(dim=-1, keepdim=True) * predicted.to(summed))
