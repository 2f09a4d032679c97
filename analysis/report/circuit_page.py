"""The page of `iclprobe circuit`."""

from collections.abc import Iterable

import pandas as pd

from iclprobe.circuits.engine import graph
from iclprobe.circuits.faithfulness import RANDOM_CIRCUITS, ends
from iclprobe.trained_models.network.declared import Circuit
from iclprobe.trained_models.network.sites import Head, Site

from ..figures import edges as plots
from ..figures.circuit_diagram import Drawing, diagram
from ..verdicts.circuit_study import CircuitFindings
from . import circuit_sentences as sentences
from .page import Page, provenance
from .probe_page import describe

_BOLD_EDGES = 30


def circuit_page(findings: CircuitFindings) -> Page:
    model, found, theory = findings.model, findings.discovery, findings.theory
    tables = {
        "edges": found.edges,
        "faithfulness": found.faithfulness,
        "completeness": found.completeness,
        "minimality": found.minimality,
        "verdicts": findings.judgement.verdicts,
    }
    drawings = [_discovered(findings)]
    if theory and theory.config.circuit:
        title = "Declared" if theory is model else f"Theory: {theory.name}"
        drawings.append(_declared(title, theory.config.circuit))
    names = ([str(site) for site in end(model.shape)] for end in (graph.sources, graph.targets))
    figures = {
        "circuit": diagram(drawings),
        "edges": plots.edge_matrix(found.edges, *names),
        "faithfulness": plots.faithfulness(found.faithfulness, len(found.circuit)),
        "completeness": plots.completeness(found.completeness),
        "attribution": plots.attribution(found.edges),
    }
    if found.circuit:
        figures["minimality"] = plots.minimality(found.minimality, found.threshold)
    context = {
        "model": model,
        "description": describe(model),
        "findings": findings,
        "found": found,
        "learned": sentences.learned(findings),
        "opening": sentences.opening(findings),
        "remarks": sentences.remarks(findings),
        "replacement": sentences.replacement(findings),
        "bold_edges": _BOLD_EDGES,
        "random_circuits": RANDOM_CIRCUITS,
        "floor": plots.FLOOR,
    }
    arguments = {
        "model": model.name,
        "prompts": findings.prompts,
        "seed": findings.seed,
        "ablation": found.ablation,
        "conditions": found.conditions,
        "threshold": found.threshold,
    }
    results = {"circuit": [str(edge) for edge in found.circuit], "auroc": found.auroc}
    run = provenance("circuit", arguments, model) | results
    return Page("circuit.html", run, tables, figures, context)


def _discovered(findings: CircuitFindings) -> Drawing:
    edges = findings.discovery.edges
    kept = edges[edges["in_circuit"]]
    bold = kept["score"].rank(ascending=False, method="first") <= _BOLD_EDGES
    drawn = kept.assign(
        weight=(kept["score"] / kept["score"].max()).fillna(0) ** 0.5,
        style=bold.map({True: "solid", False: "faint"}),
    )
    title = f"Discovered: {len(kept)} of {len(edges)} edges"
    return Drawing(title, drawn, _labels(sentences.head_roles(findings)))


def _declared(title: str, circuit: Circuit) -> Drawing:
    drawn = pd.DataFrame(ends([*circuit.edges, *circuit.position_edges]))
    styles = ["solid"] * len(circuit.edges) + ["position"] * len(circuit.position_edges)
    roles = [(head, entry.role) for entry in circuit.roles for head in entry.heads]
    title = f"{title}, {len(circuit.edges)} edges"
    return Drawing(title, drawn.assign(weight=0.5, style=styles), _labels(roles))


def _labels(roles: Iterable[tuple[Head, str]]) -> dict[Site, list[str]]:
    labels: dict[Site, list[str]] = {}
    for head, role in dict.fromkeys(roles):
        labels.setdefault(Site("z", *head), []).append(role)
    return labels
