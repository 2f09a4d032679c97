"""The question of Abernethy et al. (2023), asked of few-shot prompts from a user's word pairs."""

from iclprobe.probes.theories.few_shot import few_shot_roles

from ..theory import Theory

THEORY = Theory(
    "few_shot",
    roles=few_shot_roles,
)
