"""The page of `iclprobe circuit`, with sentences generated from its tables."""

from collections.abc import Iterable
from pathlib import PurePath

import pandas as pd

from iclprobe.circuits.discovery import STEPS, Discovery
from iclprobe.circuits.engine import ABLATIONS, graph
from iclprobe.circuits.engine.graph import node
from iclprobe.circuits.faithfulness import RANDOM_CIRCUITS, SAMPLED_NODES, ends
from iclprobe.circuits.pruning import allowed_loss
from iclprobe.trained_models.base.intervals import RELIABLE_PROMPTS
from iclprobe.trained_models.network.declared import Circuit
from iclprobe.trained_models.network.sites import Edge, Head, Site, name_heads
from iclprobe.trained_models.tasks.prompts.task import PromptTask

from ..figures import edges as plots
from ..figures.diagram import Drawing, diagram
from ..figures.edges import FLOOR, found_share
from ..figures.style import name_prompts
from ..phrases import counted, interval, listed, number, on
from ..verdicts.circuit_study import CircuitFindings
from .caveats import on_model, preview
from .page import Page, provenance
from .probe_page import describe
from .prompts_page import METRICS

_BOLD_EDGES, _BOLD_SHARE = 30, 0.1


def circuit_page(findings: CircuitFindings) -> Page:
    model, found, theory = findings.model, findings.discovery, findings.theory
    task = model.task if isinstance(model.task, PromptTask) else None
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
    names = [[str(site) for site in end(model.shape)] for end in (graph.sources, graph.targets)]
    figures = {
        "circuit": diagram(drawings),
        "edges": plots.edge_matrix(found.edges, _ranked_by(found), *names),
        "faithfulness": plots.faithfulness(found.faithfulness, len(found.circuit)),
        "completeness": plots.completeness(found.completeness),
        "attribution": plots.attribution(found.edges),
    }
    if found.circuit:
        figures["minimality"] = plots.minimality(found.minimality, found.threshold)
    for figure in figures.values():
        name_prompts(figure, found.conditions)
        if task:  # The title keeps its style.
            figure.texts[0].set_text(f"Prompts of {PurePath(task.file).name}")
    context = {
        "model": model,
        "description": describe(model),
        "findings": findings,
        "found": found,
        "learned": not findings.failed,
        "opening": opening(findings),
        "remarks": remarks(findings),
        "replacement": replacement(findings),
        "file": task,
        "metric": _metric(findings),
        "is_exact": found.scoring == "exact",
        "is_grid": drawings[0].is_grid,
        "is_cut": len(names[0]) > plots.MAX_SOURCES or len(names[1]) > plots.MAX_TARGETS,
        "steps": STEPS,
        "allowed_loss": allowed_loss(found.threshold),
        "bold_edges": _bold_edges(found),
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
    results: dict[str, object] = {
        "circuit": [str(edge) for edge in found.circuit],
        "auroc": found.auroc,
    }
    results |= {"scoring": found.scoring, "prompts_used": found.prompts, "warning": found.warning}
    arguments |= {"task": task.model_dump(mode="json")} if task else {}
    run = provenance("circuit", arguments, model) | results
    return Page("circuit.html", run, tables, figures, context)


def _ranked_by(found: Discovery) -> str:
    return "score" if found.scoring == "exact" else "attribution"


def _bold_edges(found: Discovery) -> int:
    return min(2 * _BOLD_EDGES, max(_BOLD_EDGES, round(_BOLD_SHARE * len(found.circuit))))


def _metric(findings: CircuitFindings) -> str:
    task = findings.model.task
    return METRICS[task.metric] if isinstance(task, PromptTask) else "the last prediction"


def _discovered(findings: CircuitFindings) -> Drawing:
    edges = findings.discovery.edges
    kept = edges[edges["in_circuit"]]
    scores = kept[_ranked_by(findings.discovery)]
    bold = scores.rank(ascending=False, method="first") <= _bold_edges(findings.discovery)
    drawn = kept.assign(
        weight=(scores / scores.max()).fillna(0) ** 0.5,
        style=bold.map({True: "solid", False: "faint"}),
    )
    title = f"Discovered: {len(kept):,} of {len(edges):,} edges"
    return Drawing(title, drawn, _labels(head_roles(findings)))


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


GAP = 0.1
"""The completeness gap from which a part of the circuit is said to have a backup."""
_DENSE, _TOP, _MAX_NAMED, _MAX_HEADS = 0.25, 20, 5, 12


def head_roles(findings: CircuitFindings) -> list[tuple[Head, str]]:
    """Each head with the roles that it is shown to play, on the kinds of prompt that were used."""
    verdicts = findings.judgement.verdicts.set_index(["condition", "role", "queries"])["verdict"]
    given: dict[tuple[Head, str], set[str]] = {}
    for (condition, role), group in findings.judgement.groups.items():
        for head in group.heads if condition in findings.discovery.conditions else ():
            verdict = verdicts[condition, role.name, role.queries]
            given.setdefault((head, role.name), set()).add(verdict)
    endings = {"supported": "", "redundant": " (redundant)", "minor": " (minor)"}
    return [
        (head, role + next(ending for verdict, ending in endings.items() if verdict in found))
        for (head, role), found in given.items()
        if found & set(endings)
    ]


def replacement(findings: CircuitFindings) -> str:
    """What an ablated edge carries."""
    kind = findings.discovery.ablation
    if kind in ABLATIONS:
        return ABLATIONS[kind]
    does = findings.model.task.counterfactuals[kind]
    prompt = does.removeprefix("is ") if does.startswith("is ") else f"a prompt that {does}"
    return f"what it carries on {prompt}"


def opening(findings: CircuitFindings) -> str:
    found, model = findings.discovery, findings.model
    notes = [preview(found.prompts[1]), on_model(model)]
    if isinstance(model.task, PromptTask):
        few = f"With under {RELIABLE_PROMPTS} rows to test on, the intervals can be too narrow."
        notes = [few * (found.prompts[1] < RELIABLE_PROMPTS), *model.task.grid.notes]
    return " ".join(filter(None, (_result(findings), found.warning, _economies(found), *notes)))


def _economies(found: Discovery) -> str:
    return (
        "For the model's size, edges were ranked by integrated gradients, not patched one by one, "
        "and completeness and minimality are only sampled. Every faithfulness is from an exact run."
    ) * (found.scoring != "exact")


def _result(findings: CircuitFindings) -> str:
    found, row = findings.discovery, findings.discovery.summary
    size, total, has_metric = len(found.circuit), len(found.edges), "recovered" in row

    def estimate(name: str) -> str:
        return interval(row[name], row[f"{name}_low"], row[f"{name}_high"])

    faithful = interval(row["faithfulness"], row["low"], row["high"])
    fault = "is not shown to prefer the right answers" if has_metric else "has not learned the task"
    where = f" {on(findings.failed)}" if 0 < len(findings.failed) < len(found.conditions) else ""
    sentences = [f"This model {fault}{where}."] if findings.failed else []
    if not size:
        sentences.append(
            f"Under {found.ablation} ablation the search kept no edge at a threshold of "
            f"{found.threshold:g}; with every edge ablated, faithfulness is {faithful}."
        )
        return " ".join(sentences)
    zero = "halfway to the counterfactual" if has_metric else "the best constant"
    sentences.append(
        f"Under {found.ablation} ablation, a circuit of {size:,} of the model's {total:,} edges "
        f"has faithfulness {faithful} on fresh prompts, where 1 is the whole model and 0 {zero}. "
        f"Random circuits of that size have {estimate('random')}."
    )
    if has_metric:
        sentences.append(
            f"In {_metric(findings)}, it recovers {estimate('recovered')} of the gap between the "
            f"empty circuit and the model, and random ones {estimate('random_recovered')}."
        )
    poor = found.faithfulness.query(f"high < 0.5 and 1 < size < {size}")
    if size > max(_DENSE * total, _TOP) and len(poor):
        last = poor.iloc[-1]
        sentences.append(
            f"The search found no sparse circuit: this one keeps {size / total:.0%} of the edges, "
            f"and its top {last['size']} alone reach {number(last['faithfulness'])}."
        )
    return " ".join([*sentences, *_against_theory(findings)])


def remarks(findings: CircuitFindings) -> dict[str, str]:
    """A sentence or two for each section."""
    found = findings.discovery
    return {
        "roles": _roles(findings),
        "completeness": _completeness(found) + _sampled_removals(found),
        "minimality": _minimality(found),
        "attribution": _attribution(found),
    }


def _against_theory(findings: CircuitFindings) -> list[str]:
    found, theory = findings.discovery, findings.theory
    if theory is None or (declared := theory.config.circuit) is None:
        return []
    if theory is not findings.model:
        return [f"The construction for this task has {counted(len(declared.edges), 'edge')}."]
    missed = [edge for edge in declared.edges if edge not in found.circuit]
    extra = [e for e in found.circuit if e not in (*declared.edges, *declared.position_edges)]
    auroc = "" if found.auroc is None else f" (edge AUROC {number(found.auroc, 3)})"
    if not missed and not extra:
        placing = sum(edge in declared.position_edges for edge in found.circuit)
        also = f", {placing} that carry position alone," if placing else ""
        held = f"all {len(declared.edges)} declared edges{also}"
        return [f"It holds {held} and no undeclared one{auroc}."]
    faults = [f"{verb} {_named(own)}" for verb, own in (("misses", missed), ("adds", extra)) if own]
    sentences = [f"Against the declared circuit{auroc}, it {', and '.join(faults)}."]
    if missed and found.ablation not in ABLATIONS:
        sentences.append("A counterfactual finds only the edges whose values it changes.")
    return sentences


def _named(edges: list[Edge]) -> str:
    return listed(map(str, edges)) if len(edges) <= _MAX_NAMED else counted(len(edges), "edge")


def _roles(findings: CircuitFindings) -> str:
    nodes = dict.fromkeys(node(edge.source) for edge in findings.discovery.circuit)
    inside = [head for head in findings.model.shape.heads if Site("z", *head) in nodes]
    if not inside:
        return "The circuit holds no head."
    players = {head for head, _ in head_roles(findings)}
    text = f"The circuit holds {len(inside)} of {counted(len(findings.model.shape.heads), 'head')}"
    if findings.judgement.verdicts.empty:
        first = [str(site).removesuffix(".z") for site in nodes if site.head is not None]
        return f"{text}. Those with the top-ranked edges are {listed(first[:_MAX_HEADS])}."
    if others := [head for head in inside if head not in players]:
        names = listed(name_heads([head]) for head in others)
        names = names if len(others) <= _MAX_HEADS else f"{len(others)} of them"
        return f"{text}. No role of the theory is shown for {names}."
    return f"{text}, and each plays a role of the theory."


def _sampled_removals(found: Discovery) -> str:
    nodes = len({node(edge.source) for edge in found.circuit})
    return (
        f" Of the circuit's {nodes} sources, only the {SAMPLED_NODES} with the top-ranked edges "
        "were removed."
    ) * (found.scoring != "exact" and nodes > SAMPLED_NODES)


def _completeness(found: Discovery) -> str:
    if not found.circuit:
        return "An empty circuit has no edge to remove."
    table = found.completeness
    clear = table[(table["low"] > GAP) | (table["high"] < -GAP)]
    worst = table.loc[(clear if len(clear) else table)["gap"].abs().idxmax()]
    gap = interval(worst["gap"], worst["low"], worst["high"])
    if not (wide := len(clear)):
        tried = f"Over {counted(len(table) - 1, 'removal')}, the widest gap is {gap}"
        if table[["low", "high"]].abs().max(axis=None) <= GAP:
            return f"Circuit and model suffer alike when edges are removed from both. {tried}."
        return f"{tried}. These prompts do not settle whether any gap is above {GAP}."
    return (
        f"The circuit is incomplete: in {wide} of {len(table)} trials, circuit and model clearly "
        f"differ by more than {GAP}. With {worst['removed']} removed, the model has faithfulness "
        f"{number(worst['model'])} and the circuit {number(worst['circuit'])}, a gap of {gap}."
    )


def _minimality(found: Discovery) -> str:
    table = found.minimality
    if table.empty:
        return "An empty circuit has no edge to drop."
    needed, weakest = int(table["needed"].sum()), table.loc[table["drop"].idxmin()]
    if len(table) < len(found.circuit):
        return (
            f"Of the circuit's {len(found.circuit):,} edges, {len(table)} were tried, evenly "
            f"spaced by rank. Dropping one measurably lowers the circuit's faithfulness for "
            f"{needed} of them. The search does not try to make the circuit minimal."
        )
    if needed == len(table):
        return (
            "Every edge is needed: dropping the weakest costs "
            f"{interval(weakest['drop'], weakest['low'], weakest['high'], 3)} of faithfulness."
        )
    return (
        f"Dropping one edge measurably lowers the circuit's faithfulness for {needed} of its "
        f"{len(table)} edges; for the other {len(table) - needed}, these prompts show no loss."
    )


def _attribution(found: Discovery) -> str:
    edges = found.edges
    if found.scoring != "exact":
        checked = edges.dropna(subset="score")
        ratio = checked["attribution"].clip(lower=FLOOR) / checked["score"].clip(lower=FLOOR)
        return (
            f"Of {counted(len(checked), 'edge')} that were also patched exactly, the estimated "
            f"score is within a factor of 2 for {int(ratio.between(0.5, 2).sum())}, and off by "
            f"more than a factor of 10 for {int((~ratio.between(0.1, 10)).sum())}."
        )
    if not (count := min(_TOP, int((edges["score"] > FLOOR).sum()))):
        return "No edge has a score to estimate."
    top = edges.nlargest(count, "score")
    ratio = top["attribution"] / top["score"]
    return (
        f"Attribution patching finds {round(count * found_share(edges, count))} of the {count} "
        f"edges with the highest exact scores, and is off by more than a factor of 10 on "
        f"{int((~ratio.between(0.1, 10)).sum())} of those {count}."
    )
