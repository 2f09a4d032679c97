import torch

from iclprobe.analysis.theory import roles_for
from iclprobe.probes.theories.retrieval import bit_search, deflation
from iclprobe.tasks import SparseRetrieval, VectorRetrieval


def test_deflation_on_a_prompt_worked_by_hand():
    task = SparseRetrieval(m=3, examples=3, sparsity=2)
    x = torch.tensor([[[1.0, 1, -1], [1, -1, 1], [1, 1, 1]]])
    predicted = deflation(task).predicted(task.batch(x, torch.tensor([[1.0, 0, 1]])))[0]
    expected = torch.zeros(12, 12).double()
    expected[3, :4] = torch.tensor([0.5, 0.5, 1, 1]) / 3  # {0, 2} and {1, 2} both fit.
    expected[7, 4:8] = torch.tensor([1, 0, 1, 1]) / 3
    torch.testing.assert_close(predicted, expected)


def test_bit_search_on_a_prompt_worked_by_hand():
    task = VectorRetrieval(m=4, examples=3)
    x = torch.tensor([[[1.0, 1, -1, 1], [1, 1, 1, -1], [1, 1, 1, 1]]])
    predicted = bit_search(task).predicted(task.batch(x, torch.tensor([[1.0, 0, 0, 0]])))[0]
    expected = torch.zeros(6, 6).double()
    expected[1, 0] = 1  # The highest consistent index is 0b11, and then 0b01.
    expected[3, 2:4] = 0.5
    torch.testing.assert_close(predicted, expected)


def test_a_search_is_predicted_only_for_its_task():
    def searches(task):
        return {role.name for role in roles_for(task)} & {"deflation", "bit-search"}

    assert searches(SparseRetrieval()) == set()
    assert searches(SparseRetrieval(sparsity=2)) == {"deflation"}
    assert searches(VectorRetrieval()) == {"bit-search"}
    assert searches(VectorRetrieval(sparsity=2)) == set()
