"""Descriptions of any heads, where a probe gives only those of heads that play no role."""

from iclprobe.analysis.theory import chosen_quantities, chosen_roles
from iclprobe.analysis.verdicts.budget import Budget
from iclprobe.analysis.verdicts.descriptions import describe
from iclprobe.analysis.verdicts.evidence import Sample
from iclprobe.analysis.verdicts.measuring import _by_name
from iclprobe.analysis.verdicts.other_heads import _scan, _strongest, _tables
from iclprobe.trained_models.base.intervals import MIN_PROMPTS


def describe_heads(model, heads, condition=None, prompts=None, roles=None):
    budget, task, tables = Budget.of(model, prompts), model.task, []
    for name in task.chosen_conditions(condition):
        sample = Sample(model, chosen_roles(task, roles), name, budget.map_prompts, 0, "map")
        effects = _scan(sample, heads, list(task.counterfactuals))
        subjects = sorted((s for s, _ in _strongest(sample, heads, effects)), key=lambda s: s.head)
        fresh = max(MIN_PROMPTS, budget.prompts // 2)
        found = describe(sample, subjects, chosen_quantities(task, roles), fresh, 0)
        tables.append(_tables(name, found))
    return _by_name(tables)
