from math import cos, exp, sin, sqrt
from statistics import NormalDist

import pytest
import torch

from iclprobe.tasks import SparseRetrieval, VectorRetrieval
from iclprobe.trained_models.base.errors import InputError
from iclprobe.trained_models.base.seeds import stream
from iclprobe.trained_models.network.config import Config
from iclprobe.trained_models.network.encodings import Buckets, Fourier, RandomVectors, separation

CODES = [Buckets(), RandomVectors(), Fourier()]
VALUES = torch.randn(200, generator=stream(0)).double()


def splitmix64(step):
    z = step * 0x9E3779B97F4A7C15 % 2**64
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
    return z ^ z >> 31


def test_the_codes_are_fixed_by_their_formulas():
    """Checkpoints depend on these, so they must never change."""
    assert splitmix64(1) == 0xE220A8397B1DCDAF  # The generator's first output from seed 0.
    values = torch.tensor([-1.25, 0.3, 9.0], dtype=torch.float64)
    assert Buckets(epsilon=0.5, limit=2).code(values).argmax(dim=1).tolist() == [1, 4, 7]

    signs = [[2 * (splitmix64(b * 8192 + i + 1) >> 63) - 1 for i in range(16)] for b in (-3, 0, 18)]
    assert (4 * RandomVectors(epsilon=0.5, dimensions=16).code(values)).tolist() == signs

    frequencies = [2.5 / 1e-5 * NormalDist().inv_cdf(level) for level in (5 / 8, 7 / 8)]
    waves = [wave(0.3 * w) / sqrt(2) for wave in (cos, sin) for w in frequencies]
    assert Fourier(frequencies=2).code(values)[1].tolist() == pytest.approx(waves, abs=1e-8)


def test_fourier_features_approximate_a_gaussian_kernel():
    distances = torch.linspace(0, 2, 21, dtype=torch.float64)
    codes = Fourier(epsilon=1, frequencies=256).code(0.7 + distances)
    kernel = [exp(-((2.5 * distance) ** 2) / 2) for distance in distances.tolist()]
    assert (codes @ codes[0]).tolist() == pytest.approx(kernel, abs=0.005)


@pytest.mark.parametrize(
    "encoding", [Buckets(), RandomVectors(dimensions=1024), Fourier(epsilon=0.1, frequencies=256)]
)
def test_long_codes_satisfy_assumption_2(encoding):
    assert separation(encoding, VALUES).holds(tau=3)


def test_the_check_finds_each_way_to_break_assumption_2():
    assert separation(Buckets(limit=1), VALUES).far == 1
    assert not separation(Fourier(), VALUES).holds(tau=1)
    straddling = separation(RandomVectors(epsilon=0.1, dimensions=1024), VALUES)
    assert straddling.far < 1 / 6 and straddling.near < 0 and not straddling.holds(tau=3)


@pytest.mark.parametrize("encoding", CODES)
@pytest.mark.parametrize("task", [SparseRetrieval(m=3), VectorRetrieval(m=3)])
def test_a_token_is_encoded_from_its_own_values(encoding, task):
    batch = task.sample(4, stream(0))
    features = encoding.encode(task, batch)
    assert features.shape == (4, task.length, encoding.features(task))
    token = batch.values[2, 4]
    torch.testing.assert_close(features[2, 4], torch.cat([token, encoding.code(token).flatten()]))


def test_an_additive_label_is_the_sum_of_its_summands_codes():
    task, encoding = SparseRetrieval(m=3, examples=2, sparsity=2), Fourier(additive=True)
    x = torch.randn(1, 2, 3, generator=stream(0)).double()
    features = encoding.encode(task, task.batch(x, torch.tensor([[1.0, 0, 1]])))[0]
    own, summed = features[:, 1:].chunk(2, dim=1)
    torch.testing.assert_close(own[4:7], encoding.code(x[0, 1]))
    torch.testing.assert_close(summed[7], own[4] + own[6])
    assert not own[[3, 7]].any() and not summed[4:7].any()


@pytest.mark.parametrize(
    ("encoding", "task", "message"),
    [
        ({"name": "furier"}, "sparse-retrieval", "'fourier'"),
        ({"name": "fourier", "frequency": 3}, "sparse-retrieval", "did you mean 'frequencies'"),
        ({"name": "buckets", "epsilon": 1e-9}, "sparse-retrieval", "raise epsilon"),
        ({"name": "random", "additive": True}, "vector-retrieval", "additive labels need"),
        ({"name": "fourier"}, "sparse-retrieval", "gives 17 features"),
    ],
)
def test_a_bad_encoding_is_refused(random_model, encoding, task, message):
    stored = random_model().config.model_dump(mode="json")
    stored |= {"encoding": encoding, "task": stored["task"] | {"name": task}}
    with pytest.raises(InputError, match=message):
        Config.parse(stored, "config.json")
