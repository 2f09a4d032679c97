"""The families on which the verdict rule was settled, and which therefore cannot vouch for it."""

from collections.abc import Callable, Mapping
from functools import partial

from iclprobe.circuits.constructions.construction import build
from iclprobe.circuits.constructions.disguises import noisy, rotated, shuffled
from iclprobe.circuits.constructions.induction import induction_circuit
from iclprobe.circuits.constructions.regression import named as regression
from iclprobe.circuits.constructions.retrieval import hard_cases
from iclprobe.circuits.constructions.retrieval import named as retrieval
from iclprobe.circuits.constructions.retrieval.controls import CONTROLS
from iclprobe.circuits.constructions.retrieval.one_sparse import uniform_retrieval
from iclprobe.circuits.constructions.retrieval.tokenised import Tokenised
from iclprobe.circuits.constructions.signals import Signal
from iclprobe.trained_models.base.seeds import one_of, stream
from iclprobe.trained_models.network.encodings import Fourier
from iclprobe.trained_models.network.model import Model
from iclprobe.trained_models.tasks.induction import Induction
from iclprobe.trained_models.tasks.retrieval.sparse import SparseRetrieval

from ..cases import Case, Family
from .unlearned import stalled, untrained

_MATCH, _RETRIEVAL = ("label-match", "labels"), ("consistent-set", "prediction")
_BEFORE_RETRIEVAL = (_MATCH, ("label-aggregation", "labels"), ("hypothesis-broadcast", "inputs"))

_SINK_SHARES = (0.0, 0.3, 0.5, 0.7, 0.8, 0.9, 0.95)
_HEAD_COUNTS = (1, 2, 3, 4, 6, 8)


def _one_sparse(
    circuit: Callable[[Tokenised], Signal],
    seed: int,
    name: str,
    uniform: bool | None = True,
    least_m: int = 3,
) -> Model:
    """The circuit among idle heads. The size ignores the grade, so a seed's grades are alike."""
    generator = stream(seed, "settling", name)
    m, examples = max(least_m, one_of(range(3, 7), generator)), one_of(range(3, 5), generator)
    plan = Tokenised(SparseRetrieval(m=m, examples=examples), Fourier())
    model = plan.assemble(circuit(plan), f"{name},seed={seed}", uniform=uniform)
    return shuffled(model, 1, generator)


def _plain(circuit: Callable[[Tokenised], Signal], name: str, seed: int) -> Case:
    return Case(_one_sparse(circuit, seed, name))


def _as_built(model_of: Callable[[int], Model], seed: int) -> Case:
    return Case(model_of(seed))


def _first_label(seed: int) -> Case:
    model = _one_sparse(hard_cases.first_label, seed, "first-label", uniform=None)
    # They carry the whole answer for Gaussian inputs, but the model fails on Rademacher ones.
    return Case(model, unclear=frozenset({_MATCH, _RETRIEVAL}))


def _two_routes(name: str, seed: int, gain: float = 1.2) -> Case:
    model = _one_sparse(partial(hard_cases.two_routes, gain=gain), seed, name)
    return Case(model, redundant=frozenset(_BEFORE_RETRIEVAL))


def _sink(level: float, name: str, seed: int, share: float) -> Case:
    return _plain(partial(hard_cases.first_token_sink, share=share, level=level), name, seed)


def _shared(circuit: Callable[..., Signal], name: str, seed: int, heads: float) -> Case:
    count = round(heads)
    return Case(_one_sparse(partial(circuit, heads=count), seed, name, least_m=max(3, count)))


def _spoiling(seed: int, factor: float) -> Case:
    return _plain(partial(hard_cases.checksum, factor=factor), "checksum-factor", seed)


def _noise(seed: int, level: float) -> Case:
    model = _one_sparse(uniform_retrieval, seed, "weight-noise", uniform=None)
    generator = stream(seed, "settling", "noise")
    return Case(noisy(rotated(model, generator), level, generator))


def _share(seed: int, share: float) -> Case:
    # The other route takes the lowest consistent input, so the heads are even but not the output.
    uniform = True if share == 1 else None
    model = _one_sparse(partial(hard_cases.blended, share=share), seed, "share", uniform)
    claims = (*_BEFORE_RETRIEVAL, _RETRIEVAL) if 0 < share < 1 else ()
    return Case(model, shares=dict.fromkeys(claims, share))


def _induction(seed: int) -> Case:
    generator = stream(seed, "settling", "induction")
    span = one_of(range(3, 7), generator)
    task = Induction(reads="parity", span=span, vocabulary=4 * (span + 1))
    return Case(shuffled(induction_circuit(task, f"induction,seed={seed}"), 1, generator))


def _built_in(name: str, sizes: Mapping[str, range], seed: int) -> Case:
    generator = stream(seed, "settling", name)
    spec = ",".join([name, *(f"{key}={one_of(own, generator)}" for key, own in sizes.items())])
    model = build(spec, {**retrieval.CATALOGUE, **regression.CATALOGUE})
    return Case(shuffled(model, 1, generator))


_COMPLETE_CONTROLS = {
    "shuffled": "The paper's circuit, among idle heads.",
    "rotated": "The paper's circuit, in a random basis.",
    "noisy": "The paper's circuit, with a little noise on every weight.",
    "split": "Two or three heads with one pattern each carry a part of a role.",
    "backup": "Two heads play one role, and either is enough.",
    "decoy": "A second head has a role's pattern, and nothing reads it.",
    "argmax": "Retrieves only the lowest consistent input.",
    "self-idle": "Unread heads attend to their own token, which at a label is a label.",
    "rival-direct": "The inputs aggregate the labels themselves, with no broadcast.",
}
_OTHER_CONTROLS = {
    "self-carrier": "The evidence passes through a head that attends only to its own token.",
    "rival-mlp": "MLPs compare and select, and no head plays a role.",
    "rival-decoys": "The paper's heads show their patterns unread, while MLPs do the work.",
}

_CONTROLS = {
    **{
        name: Family(
            about, partial(_as_built, CONTROLS[name]), is_complete=name in _COMPLETE_CONTROLS
        )
        for name, about in (_COMPLETE_CONTROLS | _OTHER_CONTROLS).items()
    },
    "untrained": Family("Random weights.", partial(_as_built, untrained)),
    "plateau": Family(
        "Trained briefly, and still ignores its context.", partial(_as_built, stalled)
    ),
}

_HARD = {
    "label-sink": Family(
        "A head rests on labels whose values are 0, and carries the answer from its own token.",
        partial(_plain, hard_cases.label_sink, "label-sink"),
    ),
    "zero-sink": Family(
        "Two true heads put most of their attention on a token whose value is 0.",
        partial(_plain, hard_cases.first_token_sink, "zero-sink"),
        is_complete=True,
    ),
    "per-coordinate-match": Family(
        "Each coordinate has a matching head of its own, so none shows much of the pattern.",
        partial(_plain, hard_cases.per_coordinate_match, "per-coordinate-match"),
        is_complete=True,
    ),
    "per-coordinate-retrieve": Family(
        "Each coordinate has a retrieving head of its own, which otherwise rests on a label.",
        partial(_plain, hard_cases.per_coordinate_retrieve, "per-coordinate-retrieve"),
        is_complete=True,
    ),
    "raw-label": Family(
        "A head reads the latest label's raw value, which is no hypothesis.",
        partial(_plain, hard_cases.raw_label, "raw-label"),
    ),
    "first-label": Family("A head reads the first label, and aggregates nothing.", _first_label),
    "checksum": Family(
        "Patching a head that averages the labels negates the answer, and brings no new one.",
        partial(_plain, hard_cases.checksum, "checksum"),
    ),
    "two-routes": Family(
        "A second route suffices too, and outvotes the paper's when they disagree.",
        partial(_two_routes, "two-routes"),
    ),
}

_OTHER_THEORIES = {
    "induction": Family(
        "A previous-token head and an induction head.", _induction, is_complete=True
    ),
    "s-sparse": Family(
        "Finds two coordinates, one at a time, by deflating the label.",
        partial(_built_in, "s-sparse", {"m": range(4, 6), "examples": range(4, 6)}),
        is_complete=True,
    ),
    "vector": Family(
        "All of an input is one token, and the index is found bit by bit.",
        partial(_built_in, "vector", {"m": range(3, 9), "examples": range(3, 7)}),
    ),
    "ridge": Family(
        "Gradient descent on ridge regression, with two heads a step.",
        partial(
            _built_in, "ridge", {"d": range(3, 5), "examples": range(15, 20), "steps": range(4, 7)}
        ),
    ),
    "lasso": Family(
        "Proximal gradient descent on the Lasso.",
        partial(
            _built_in, "lasso", {"d": range(3, 5), "examples": range(15, 20), "steps": range(5, 8)}
        ),
    ),
    "logistic": Family(
        "Gradient descent on logistic regression, with five heads a step.",
        partial(
            _built_in,
            "logistic",
            {"d": range(3, 5), "examples": range(15, 20), "steps": range(3, 5)},
        ),
    ),
}

_GRADED = {
    "zero-sink-share": Family(
        "Two true heads put a share of their attention on a token whose value is 0.",
        partial(_sink, 0.0, "zero-sink-share"),
        _SINK_SHARES,
        "share of attention on the sink",
        is_complete=True,
    ),
    "constant-sink-share": Family(
        "Two true heads put a share of their attention on a token whose value is a constant.",
        partial(_sink, 1.0, "constant-sink-share"),
        _SINK_SHARES,
        "share of attention on the sink",
        is_complete=True,
    ),
    "matching-heads": Family(
        "The coordinates are dealt among several matching heads.",
        partial(_shared, hard_cases.per_coordinate_match, "matching-heads"),
        _HEAD_COUNTS,
        "heads that share the role",
        is_complete=True,
    ),
    "retrieving-heads": Family(
        "The coordinates are dealt among several retrieving heads.",
        partial(_shared, hard_cases.per_coordinate_retrieve, "retrieving-heads"),
        _HEAD_COUNTS,
        "heads that share the role",
        is_complete=True,
    ),
    "second-route-gain": Family(
        "A second route suffices too, and is weaker or stronger than the paper's.",
        partial(_two_routes, "second-route-gain"),
        (0.25, 0.5, 0.8, 1.0, 1.25, 2.0, 4.0),
        "gain of the second route",
    ),
    "checksum-factor": Family(
        "Patching a head that averages the labels scales the answer, and brings no new one.",
        _spoiling,
        (-1.0, -0.5, 0.0, 0.5),
        "factor on the answer when the check fails",
    ),
    "weight-noise": Family(
        "The paper's circuit, with noise on every weight until its answers begin to suffer.",
        _noise,
        (3e-4, 1e-3, 2e-3, 3e-3, 4e-3, 5e-3),
        "standard deviation of the noise",
        is_complete=True,
    ),
    "share": Family(
        "The paper's circuit gives a share of the answer, and a route with no role the rest.",
        _share,
        (0.0, 0.05, 0.15, 0.3, 0.45, 0.55, 0.7, 0.85, 1.0),
        "share of the answer",
    ),
}

FAMILIES: dict[str, Family] = _CONTROLS | _HARD | _OTHER_THEORIES | _GRADED
