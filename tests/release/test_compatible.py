"""The comparisons pass additions, and fail every other change."""

import pytest
from release.compatible import broken_calls, lost

THEN = "model, sites=None, *, seed=0, on_stage=..."


@pytest.mark.parametrize(
    ("now", "faults"),
    [
        ("model, sites=None, *, seed=0, on_stage=print", []),
        ("model, sites=None, more=1, *, on_stage=None, seed=0, new=2", []),
        ("model=None, sites=None, seed=0, on_stage=None, **rest", []),
        ("model, sites=None, *, on_stage=None", ["seed is gone"]),
        ("model, places=None, *, seed=0, on_stage=None", ["sites is gone"]),
        ("model, /, sites=None, *, seed=0, on_stage=None", ["model is gone", "model is required"]),
        ("model, new=1, sites=None, *, seed=0, on_stage=None", ["sites has moved"]),
        ("model, *, sites=None, seed=0, on_stage=None", ["sites has moved"]),
        ("model, sites=None, *, seed=1, on_stage=None", ["seed defaults to 1"]),
        ("model, sites=None, *, seed=0, on_stage", ["on_stage is required"]),
        ("model, sites=None, *, new, seed=0, on_stage=None", ["new is required"]),
    ],
)
def test_signatures(now, faults):
    assert broken_calls(THEN, eval(f"lambda {now}: None")) == faults


def test_any_number_of_arguments():
    assert broken_calls("*signals", lambda *parts, new=0: None) == []
    assert broken_calls("*signals", lambda signals=(): None) == ["*signals is gone"]
    assert broken_calls("*signals", lambda new=0, *signals: None) != []


@pytest.mark.parametrize(
    ("change", "faults"),
    [
        ({"new": 1, "gate": {"low", "effect", "new"}, "effect": [0.50001]}, []),
        ({"gate": {"effect", "lower"}}, ["/gate: low is gone"]),
        ({"flags": {"--rng": 0}}, ["/flags/--seed is gone"]),
        ({"flags": {"--seed": None}}, ["/flags/--seed was 0, and is None"]),
        ({"effect": [0.501]}, ["/effect/0 was 0.5, and is 0.501"]),
        ({"effect": [float("nan")]}, ["/effect/0 was 0.5, and is nan"]),
        ({"effect": []}, ["/effect was [0.5], and is []"]),
    ],
)
def test_data(change, faults):
    then = {"gate": ["effect", "low"], "flags": {"--seed": 0}, "effect": [0.5]}
    assert lost(then, then | change, 1e-4) == faults
