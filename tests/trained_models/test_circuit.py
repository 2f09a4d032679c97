import pytest

from iclprobe.trained_models.base.errors import InputError
from iclprobe.trained_models.network.config import Config
from iclprobe.trained_models.network.sites import Edge, Site


def role(*heads):
    return {"roles": [{"role": "label-match", "queries": "labels", "heads": list(heads)}]}


@pytest.fixture
def parse(random_model):
    stored = random_model().config.model_dump(mode="json")
    return lambda circuit: Config.parse(stored | {"circuit": circuit}, "config.json").circuit


def test_a_circuit_is_stored_as_readable_text(parse):
    stored = role("L0H1", "L1H0") | {
        "edges": ["L0H1.z -> L0.mlp", "L1H0.z -> readout"],
        "position_edges": ["embed -> L0H1.q"],
        "uniform": False,
        "subspaces": [{"name": "w", "start": 1, "stop": 3}],
    }
    circuit = parse(stored)
    assert circuit.columns("w") == slice(1, 3)
    assert circuit.heads("label-match", "labels") == ((0, 1), (1, 0))
    assert circuit.heads("label-match", "inputs") == ()
    assert circuit.edges[0] == Edge(Site("z", 0, 1), Site("mlp", 0))
    assert circuit.model_dump(mode="json") == stored
    assert type(circuit).model_validate(circuit.model_dump()) == circuit


@pytest.mark.parametrize(
    ("circuit", "message"),
    [
        ({"subspaces": [{"name": "w", "start": 0, "stop": 999}]}, "within the width"),
        (role("L2H0"), "the layers are 0 to 1"),
        (role("L0H2"), "the heads are 0 to 1"),
        (role("L0"), "not a head"),
        (role(None), "not a head"),
        (role(), "at least 1"),
        ({"edges": ["L0H0.z"]}, "not an edge"),
        ({"edges": [3]}, "not an edge"),
        ({"edges": ["L0H0.q -> readout"]}, "an edge runs from one of embed"),
        ({"edges": ["embed -> L0.q"]}, "names no head"),
        ({"edges": ["L0.mlp -> L0H0.q"]}, "must be computed before"),
        ({"position_edges": ["embed -> L5.mlp"]}, "the layers are 0 to 1"),
        ({"edges": ["embed -> readout"], "position_edges": ["embed -> readout"]}, "keep one"),
        ({"edge": []}, "did you mean 'edges'"),
    ],
)
def test_a_circuit_that_the_model_cannot_have_is_refused(parse, circuit, message):
    with pytest.raises(InputError, match=message):
        parse(circuit)
