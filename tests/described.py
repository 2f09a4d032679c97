"""Descriptions of any heads, where a probe gives only those of heads that play no role."""

from iclprobe.analysis.theory import chosen_quantities, chosen_roles
from iclprobe.analysis.verdicts.budget import Budget
from iclprobe.analysis.verdicts.evidence import Sample
from iclprobe.analysis.verdicts.other_heads import _scan, _strongest, _tables


def describe_heads(model, heads, condition=None, prompts=None, roles=None):
    budget, task, subjects = Budget.of(model, prompts), model.task, {}
    for name in task.chosen_conditions(condition):
        sample = Sample(model, chosen_roles(task, roles), name, budget.map_prompts, 0, "map")
        effects = _scan(sample, heads, list(task.counterfactuals))
        subjects[sample] = [subject for subject, _ in _strongest(sample, heads, effects)]
    return _tables(subjects, chosen_quantities(task, roles), budget, 0)
