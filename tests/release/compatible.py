"""The frozen data, and comparisons with it that allow additions and nothing else."""

import json
from inspect import Parameter, signature
from pathlib import Path

import pytest

FROZEN, STORED = (Path(__file__).with_name(name) for name in ("frozen", "stored"))
_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_NAMED = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def frozen(name):
    return json.loads((FROZEN / f"{name}.json").read_text(encoding="utf-8"))


def broken_calls(parameters, function):
    """How `function` fails calls written for `parameters`, in which `...` is any default."""
    then = signature(eval(f"lambda {parameters}: None")).parameters.values()
    now = signature(function).parameters
    places = [new for new in now.values() if new.kind in _POSITIONAL]
    faults, kept = [], set()
    for place, old in enumerate(then):
        if old.kind in _VARIADIC:
            if old.kind not in [new.kind for new in now.values()]:
                faults.append(f"{old} is gone")
            elif old.kind is Parameter.VAR_POSITIONAL and len(places) > place:
                faults.append(f"{places[place].name} takes the place of {old}")
            continue
        new = now.get(old.name)
        if new is None or (old.kind in _NAMED and new.kind not in _NAMED):
            faults.append(f"{old.name} is gone")
            continue
        kept.add(old.name)
        if old.kind in _POSITIONAL and [p.name for p in places[place : place + 1]] != [old.name]:
            faults.append(f"{old.name} has moved")
        if old.default is not old.empty and new.default is new.empty:
            faults.append(f"{old.name} is required")
        elif old.default not in (old.empty, ..., new.default):
            faults.append(f"{old.name} defaults to {new.default!r}")
    return faults + [
        f"{new.name} is required"
        for new in now.values()
        if new.name not in kept and new.default is new.empty and new.kind not in _VARIADIC
    ]


def lost(then, now, tolerance=0.0, path=""):
    """What `now` lacks of `then`, or has otherwise. A dict may gain keys, and a set members."""
    if isinstance(now, set):
        return [f"{path}: {name} is gone" for name in then if name not in now]
    if isinstance(then, dict) and isinstance(now, dict):
        pairs = {key: (value, now[key]) for key, value in then.items() if key in now}
        faults = [f"{path}/{key} is gone" for key in then if key not in now]
    elif isinstance(then, list) and isinstance(now, list) and len(then) == len(now):
        pairs, faults = dict(enumerate(zip(then, now, strict=True))), []
    else:
        wanted = pytest.approx(then, tolerance, tolerance) if isinstance(then, float) else then
        return [] if now == wanted else [f"{path} was {then!r}, and is {now!r}"]
    for key, pair in pairs.items():
        faults += lost(*pair, tolerance, f"{path}/{key}")
    return faults
