"""What is compared with the frozen data. The same calls recorded it, so they must not change."""

import json
from functools import cache

import pandas as pd
import torch
from release.compatible import STORED
from typer.main import get_command

import iclprobe
from iclprobe.analysis.cli import _app, main

RETRIEVAL = "construction:one-sparse,m=3,examples=3"
MIXTURE = "construction:select-task,d=2,examples=9,steps=3"


def seeded(seed):
    return torch.Generator().manual_seed(seed)


def checksum(tensor):
    """Moves with any entry or its place, but hardly with the last bit of a normal draw."""
    values = tensor.double().flatten()
    return float(values @ torch.arange(1, len(values) + 1).double().cos())


def command_line():
    """Each command's arguments by place and flags by name: what each takes, and its default."""
    found = {}
    for name, command in get_command(_app()).commands.items():
        found[name], place = "command", 0
        for part in command.params:
            takes = "values" if part.multiple or part.nargs != 1 else "value"
            takes = "nothing" if getattr(part, "is_flag", False) else takes
            keys = part.opts
            if part.param_type_name == "argument":
                keys = [f"argument {(place := place + 1)}"]
            default = "required" if part.required else part.default
            found |= {f"{name} {key}": [takes, default] for key in keys}
    return found


def prompts(task):
    """Checksums of all that a task draws from a seed."""

    def sums(batch):
        tensors = batch.values, batch.targets, batch.example_of
        return [checksum(t) for t in (*tensors, task.ideal(batch), task.context_free(batch))]

    batch = task.sample(6, seeded(0))
    found = {
        "as trained": sums(batch),
        "stages": [checksum(task.sample_stage(6, seeded(1), stage).values) for stage in range(3)],
        "masks": {name: checksum(mask) for name, mask in batch.masks.items()},
        "hidden": {name: checksum(value) for name, value in batch.hidden.items()},
        "variables": {name: checksum(value) for name, value in task.variables(batch).items()},
        "layout": [task.length, task.channels, task.outputs, list(task.readout_positions)],
        "regions": set(task.regions),
        "roles": {f"{role.name}@{role.queries}" for role in iclprobe.roles_for(task)},
    }
    for condition in task.conditions:
        batch = task.sample(6, seeded(2), condition)
        found[condition] = sums(batch)
        for name in task.counterfactuals:
            found[f"{condition} {name}"] = sums(task.counterfactual(batch, name, seeded(3)))
    return found


def predictions(model):
    batch = model.task.sample(4, seeded(0))
    # A code magnifies the last bit of a normal draw, so it gets rounded values.
    values = ((64 * batch.values).round() + 0.3) / 64
    rounded = iclprobe.Batch(values, batch.targets, batch.example_of, batch.masks, batch.hidden)
    return {
        "features": checksum(model.encode(rounded)),
        "predictions": model.predict(batch).flatten().tolist(),
    }


def curve(folder):
    table = pd.read_csv(folder / "curve.csv")
    return {f"{r.step} {r.condition}": [r.loss, r.ideal_loss, r.excess] for r in table.itertuples()}


def rows(table, keys, value="effect"):
    """One column, by the columns that name a row."""
    names = [" ".join(map(str, row)) for row in table[keys.split()].to_numpy()]
    assert len(set(names)) == len(names)
    return dict(zip(names, table[value].tolist(), strict=True))


def effects(**seed):
    """Measurements of the stored checkpoint, which depend on the prompts that were drawn."""
    model, options = iclprobe.load(STORED / "trained"), {"prompts": 32, **seed}
    sites = ["L0H0.z", "L1.pattern@query-prediction", "L1.resid@context-labels"]
    edges = ["embed -> L1H0.k", "L0.mlp -> L1H1.k"]
    tables = iclprobe.probe(model, **options).tables
    compared = iclprobe.compare([model, iclprobe.load(RETRIEVAL)], **options).table("gate")
    attributed = iclprobe.attribute(model, edges, check=None, **options)
    probes = iclprobe.linear_probes(model, condition="gaussian", **options | {"prompts": 128})
    probes = probes.query("layer == 1 and control == 'none'")
    circuit = iclprobe.discover_circuit(model, edges, **options)
    by_pair, by_site, ends = "condition counterfactual", "condition site", "source target"
    return {
        "patch": rows(iclprobe.patch(model, sites, **options), f"{by_pair} site"),
        "ablate": rows(iclprobe.ablate(model, sites, **options), by_site, "rise"),
        "ablate mean": rows(
            iclprobe.ablate(model, sites, ablation="mean", **options), by_site, "rise"
        ),
        "interchange": rows(iclprobe.interchange(model, sites, **options), by_site),
        "patch_edges": rows(iclprobe.patch_edges(model, edges, **options), f"{by_pair} {ends}"),
        "ablate_edges": rows(
            iclprobe.ablate_edges(model, edges, **options), f"condition {ends}", "rise"
        ),
        "attribute": rows(attributed, f"{by_pair} site"),
        "discover_circuit": rows(circuit.edges, ends, "score"),
        "linear_probes": rows(probes, "variable positions", "r2"),
        "probe gate": rows(tables["gate"], by_pair),
        "probe behaviour": rows(tables["behaviour"], "condition example", "loss"),
        "compare gate": rows(compared.query("model == 'trained'"), by_pair),
    }


@cache
def findings(name):
    return iclprobe.probe(iclprobe.load(name), prompts=32)


def columns(tables):
    return {name: set(table.columns) for name, table in tables.items()}


def interventions():
    model, few = iclprobe.load(RETRIEVAL), {"prompts": 32, "condition": "gaussian"}
    site, edge = "L2.resid@context-labels", "embed -> L3H0.v"
    circuit = iclprobe.discover_circuit(model, **few)
    parts = ("edges", "faithfulness", "completeness", "minimality")
    return {
        "patch": iclprobe.patch(model, site, **few),
        "ablate": iclprobe.ablate(model, site, **few),
        "interchange": iclprobe.interchange(model, site, **few),
        "subspace_interchange": iclprobe.subspace_interchange(model, site, steps=2, **few),
        "linear_probes": iclprobe.linear_probes(model, **few),
        "patch_edges": iclprobe.patch_edges(model, edge, **few),
        "ablate_edges": iclprobe.ablate_edges(model, edge, **few),
        "attribute": iclprobe.attribute(model, edge, **few),
        **{f"Discovery.{part}": getattr(circuit, part) for part in parts},
    }


def comparison():
    both = iclprobe.compare(
        [iclprobe.load(RETRIEVAL), iclprobe.load(STORED / "trained")], prompts=16
    )
    names = ("verdicts", "gate", "behaviour", "attention")
    return {
        "Comparison.verdicts": both.verdicts,
        **{f"Comparison.table({name})": both.table(name) for name in names},
        **{f"Comparison.findings {n}": t for n, t in both.findings["trained"].tables.items()},
    }


TABLES = {
    "probe retrieval": lambda: findings(RETRIEVAL).tables,
    "probe mixture": lambda: findings(MIXTURE).tables,
    "compare": comparison,
    "interventions": interventions,
}
COMMANDS = {
    "probe retrieval": ["probe", RETRIEVAL, "--prompts", "32", "--fit"],
    "probe mixture": ["probe", MIXTURE, "--prompts", "32"],
    "compare": ["compare", RETRIEVAL, str(STORED / "trained"), "--prompts", "32"],
    "circuit": ["circuit", RETRIEVAL, "--prompts", "32"],
    "replicate": ["replicate", "formation", "pretraining", "segmentation", "delimiters"],
}


def run(*words):
    assert main([str(word) for word in words]) == 0


def key_paths(data, prefix=""):
    if isinstance(data, list):
        return {path for entry in data for path in key_paths(entry, prefix)}
    found = set()
    for key, value in data.items() if isinstance(data, dict) else ():
        found |= {prefix + key, *key_paths(value, f"{prefix}{key}.")}
    return found


def report(folder):
    """A run's files, the keys of its run.json, and its tables' columns."""
    files = {p.relative_to(folder).as_posix() for p in folder.rglob("*") if p.is_file()}
    tables = {f"tables/{p.name}": pd.read_csv(p) for p in sorted(folder.glob("tables/*.csv"))}
    record = json.loads((folder / "run.json").read_text(encoding="utf-8"))
    return {"files": files, "run.json": key_paths(record), **columns(tables)}
