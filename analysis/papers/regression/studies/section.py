"""The studies' part of the report: figures, and sentences generated from the tables."""

from collections.abc import Iterable, Mapping
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from iclprobe.analysis.phrases import interval, listed, number, on, spoken
from iclprobe.probes.theories.regression.optimisers import objectives
from iclprobe.probes.theories.regression.resemblance import TELLING_STEPS
from iclprobe.trained_models.network.model import Model
from iclprobe.trained_models.tasks.regression.families import Mixture

from . import figures, rules
from .algorithms import PREFIX
from .readings import linear_task, shortened, signs_of

Tables = Mapping[str, pd.DataFrame]
_PROMPTS_A_WIDTH = 8
_NAMES = {
    "gradient-descent": "gradient descent",
    "proximal-gradient": "proximal gradient descent",
    "newton": "Newton's iteration",
    "penalty-path": "a falling penalty",
}


def section(model: Model, every: Tables) -> tuple[dict[str, Figure], dict[str, object]]:
    tables = {n.removeprefix(PREFIX): table for n, table in every.items() if n.startswith(PREFIX)}
    task, rows = linear_task(shortened(model)), []
    drawn = {"algorithm-layers": figures.layers(tables), "algorithm-w": figures.weights(tables)}
    for row in tables["answers"].to_dict("records"):
        if row["question"] == "selection":
            assert isinstance(task, Mixture)
            variable = task.variable.replace("-", " ")
            drawn["algorithm-choice"] = figures.choice(tables, variable)
            text = _selection(tables, row["answer"], variable)
        else:
            own = {
                name: table[table["condition"] == row["condition"]]
                for name, table in tables.items()
                if "condition" in table
            }
            text = (_optimiser if row["question"] == "optimiser" else _weights)(own, row["answer"])
            text = f"On {spoken(row['condition'])} prompts, {text}"
        rows.append(row | {"sentence": text})
    context = {"answers": rows, "objectives": objectives(task), "rules": rules}
    context |= {"signs": signs_of(task), "is_mixture": isinstance(task, Mixture)}
    return drawn, context | {"few": rows[0]["prompts"] < _PROMPTS_A_WIDTH * model.shape.d_model}


def _optimiser(tables: Tables, answer: str) -> str:
    progress = tables["layers"].query("control == 'none'")
    if (holding := rules.holding(progress)).empty:
        best = progress.loc[progress["r2"].idxmax()]
        return f"no layer clearly holds an estimate: the highest R² is {_shown(best, 'r2')}."
    output, first = progress["layer"].max(), holding.iloc[0]
    nearest = tables["estimators"].query("nearest")
    parts = [
        f"an estimate first appears {_at([first['layer']], output)} (R² {_shown(first, 'r2')})."
    ]
    for layer in dict.fromkeys([first["layer"], holding["layer"].max()]):
        rows = nearest[nearest["layer"] == layer]
        parts.append(
            f"{_at([layer], output).capitalize()} it is nearest to "
            f"{' or '.join(rows['estimator'])}, with {rows['unexplained'].min():.1%} unexplained."
        )
    return " ".join([*parts, _path(tables, answer, output)])


def _path(tables: Tables, answer: str, output: int) -> str:
    steps, leads = tables["steps"], tables["leads"]
    name = answer if answer in _NAMES else steps.groupby("optimiser")["beyond"].mean().idxmax()
    own = steps[steps["optimiser"] == name]
    shown = own if answer == "none" else rules.resembling(own)
    shown = own if shown.empty else shown
    least, most = number(shown["beyond"].min()), number(shown["beyond"].max())
    size, others = _tuning(own)
    path = (
        f"{_NAMES[name]}{size}, with "
        f"step{'s' * (len(shown) > 1)} {listed(map(_step, shown.to_dict('records')))} "
        f"{_at(shown['layer'], output)}, which explain{'s' * (len(shown) == 1)} "
        f"{least if least == most else f'{least} to {most}'} of the departure from the optimum"
    )
    path += f".{others}"
    rival = leads.loc[leads.loc[leads["optimiser"] == name, "low"].idxmin()]
    lead = f"Its lead over {_NAMES[rival['rival']]} is {_shown(rival, 'lead')}."
    if answer == "none":
        return f"No optimiser is resembled at {rules.STEPS} steps. The nearest is {path} {lead}"
    if answer == "undecided":
        return (
            f"No optimiser both shows its steps and beats all others. The nearest is {path} {lead}"
        )
    return f"The layers follow {path} {lead}"


def _tuning(steps: pd.DataFrame) -> tuple[str, str]:
    """A path's step size and penalty, and a sentence if others fit about as well."""
    row = steps.iloc[0]
    if pd.isna(row["rate"]) or steps["step"].max() < TELLING_STEPS:
        return "", ""
    size = f"of step size {row['rate']:.3g} and penalty {round(row['penalty'], 2):.3g}"
    if row["pinned"]:
        return f" {size}", ""
    low, high = (f"{row[end]:.2g}" for end in ("rate_low", "rate_high"))
    others = f": at least the sizes from {low} to {high} fit about as well" * (low != high)
    return f", perhaps {size}", f" These numbers are not pinned down{others}."


def _weights(tables: Tables, answer: str) -> str:
    probes = tables["w_probes"]
    best = probes.loc[probes.query("control == 'none'")["r2"].idxmax()]
    text = f"w is read best at {_site(best)}, with R² {_shown(best, 'r2')} ({_controls(probes)})."
    if tables["w_swaps"].empty:
        return text
    swaps = rules.beyond_random(tables["w_swaps"])
    top = swaps.sort_values("margin", ascending=False).iloc[0]
    whole = f" and {number(top['attainable'])} for that prompt's whole context"
    return (
        f"{text} Another prompt's w is applied most when it is put in at {_site(top)}: "
        f"{_shown(top, 'applied', 'applied_')}, against {number(top['random'])} for random "
        f"directions{whole * pd.notna(top['attainable'])}."
    )


def _selection(tables: Tables, answer: str, variable: str) -> str:
    probes, swaps = tables["choice_probes"], tables["choice_swaps"]
    own = probes.query("control == 'none'")
    best, readable = own.loc[own["r2"].round(2).idxmax()], own[own["low"] > rules.READABLE]
    read = f"best at {_site(best)}, with R² {_shown(best, 'r2')} ({_controls(probes)})."
    if swaps.empty:
        return f"The {variable} is too faint to patch. It is read {read}"
    text = f"The {variable} can be read from layer {readable['layer'].min()} on, and {read}"
    if (found := rules.switching(swaps)).empty:
        top = swaps.query("patch == 'direction'").sort_values("switch_low", ascending=False).iloc[0]
        return (
            f"{text} No patch of it passes the rule for a switch. The strongest is "
            f"{_switch(top, swaps)}"
        )
    first = found.sort_values(["layer", "switch_low"], ascending=[True, False]).iloc[0]
    finished = rules.finished_from(tables["layers"])
    reason = {
        "testing-before": "No stream so far holds an estimate, so the choice precedes the fit.",
        "validating-after": f"The fit is finished from layer {finished}, so the choice follows it.",
        "undecided": "By then the fit has begun and is not finished, which suits neither order.",
    }[answer]
    return f"{text} Patching it first switches the algorithm {_switch(first, swaps)} {reason}"


def _switch(row: pd.Series, swaps: pd.DataFrame) -> str:
    own = swaps[swaps["condition"] == row["condition"]]
    controls = own[own["layer"] == row["layer"]].set_index("patch")["switch"]
    intact = own[own["patch"] == "none"].iloc[0]
    what, name = "share of outputs between 0 and 1", "bounded"
    if "penalty" in swaps:
        what, name = "nearest ridge's penalty, which stopping early also raises,", "penalty"
    return (
        f"at layer {row['layer']}, {on([row['condition']])}: {_shown(row, 'switch', 'switch_')} "
        f"of the way, against {number(controls['random'])} for random directions and "
        f"{number(controls['same-condition'])} for a donor of the same condition. The {what} goes "
        f"from {_shown(intact, name, f'{name}_')} to {_shown(row, name, f'{name}_')}."
    )


def _controls(probes: pd.DataFrame) -> str:
    best = probes.query("control != 'none'").groupby("control")["r2"].max()
    return "controls: " + ", ".join(f"{n.replace('-', ' ')} {number(r)}" for n, r in best.items())


def _shown(row: pd.Series, value: str, prefix: str = "") -> str:
    return interval(row[value], row[f"{prefix}low"], row[f"{prefix}high"])


def _site(row: pd.Series) -> str:
    return f"L{row['layer']}.resid@{row['positions']}"


def _step(row: Mapping[str, Any]) -> str:
    tied = f" ({row['first']}–{row['last']})" if row["first"] < row["last"] else ""
    return f"{row['step']}{tied}"


def _at(layers: Iterable[int], output: int) -> str:
    every = list(layers)
    streams = [str(layer) for layer in every if layer != output]
    parts = [f"entering layer{'s' * (len(streams) > 1)} {listed(streams)}"] if streams else []
    return " and ".join(parts + ["in the output"] * (output in every))
