"""One model for two noise levels, and one for two tasks, each against the specialists."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from statistics import fmean

import pandas as pd

from iclprobe.trained_models.base.seeds import stream
from iclprobe.trained_models.network.model import Model
from iclprobe.trained_models.tasks.regression.estimators import ridge
from iclprobe.trained_models.tasks.regression.families import NoiseMixture, TaskMixture
from iclprobe.trained_models.training.evaluation import LEARNED

from ...figures.style import prompts_title
from ...loading import load
from ...replicate.experiment import Claim, Exhibit, Setup, Writeup, judged
from .measures import MODEL, NEAR, Contest, causal, error_curves, predict, shortened

NOISE_MODEL, TASK_MODEL = "regression-noise-mixture", "regression-task-mixture"
FINER_MODEL = "regression-noise-mixture-ideal"
SPECIALISTS = {"regression": "regression-linear", "classification": "regression-logistic"}
PROMPTS, JUDGED_AT = 2048, 10
COMPROMISE = "best single ridge"
_ESTIMATORS = {"regression": "ridge", "classification": "logistic regression"}
_NOISES, _TASKS = "Bai et al., two noise levels", "Bai et al., two tasks"


def noise_contest(model: Model, condition: str | None, seed: int) -> Contest:
    """With no condition, on prompts of both noise levels."""
    task = model.task
    assert isinstance(task, NoiseMixture)
    batch = task.sample(PROMPTS, stream(seed, "algorithm-selection", condition), condition)
    ridges = {f"{name} ridge": part.ideal(batch) for name, part in task.components.items()}
    # The best predictor that is linear in the labels depends on the noise's mean variance alone.
    penalty = fmean(part.penalty for part in task.components.values())
    compromise = task.fitted(batch, partial(ridge, penalty=penalty))
    return Contest(task, batch, {MODEL: model.predict(batch), **ridges, COMPROMISE: compromise})


def task_contest(
    model: Model, specialists: Mapping[str, Model], condition: str, seed: int
) -> Contest:
    """A causal specialist that takes longer prompts is read on their beginning."""
    task = model.task
    assert isinstance(task, TaskMixture)
    longest = max(each.task.model_dump()["examples"] for each in (model, *specialists.values()))
    generator = stream(seed, "algorithm-selection", condition)
    long = causal(task, longest).sample(PROMPTS, generator, condition)
    models = {MODEL: model} | {f"{name} transformer": each for name, each in specialists.items()}
    predictions = {n: predict(each, task, long)[:, : task.examples] for n, each in models.items()}
    batch = shortened(task, long)
    predictions |= {label: task.specialist(batch, name) for name, label in _ESTIMATORS.items()}
    # Judged as its own task, so that telling the two apart does not count as a gain.
    return Contest(task.components[condition], batch, predictions)


def run(setup: Setup) -> Writeup:
    """Bai et al.: one model for two noise levels, and for two tasks."""
    noise_model, finer, task_model = (
        load(name, setup.device) for name in (NOISE_MODEL, FINER_MODEL, TASK_MODEL)
    )
    specialists = {task: load(name, setup.device) for task, name in SPECIALISTS.items()}
    noises, finely = (
        {c: noise_contest(model, c, setup.seed) for c in NoiseMixture.conditions}
        for model in (noise_model, finer)
    )
    tasks = {c: task_contest(task_model, specialists, c, setup.seed) for c in SPECIALISTS}
    by_noise, by_finer, by_task = (
        pd.concat(found.losses(prompts_title(condition)) for condition, found in contests.items())
        for contests in (noises, finely, tasks)
    )
    return Writeup(
        title="Algorithm selection by trained models",
        method=(
            "One model was trained on two noise levels, and one on regression and classification. "
            f"Neither is told which a prompt is. Each is run on {PROMPTS:,} fresh prompts of each "
            "kind, beside the estimator that suits either kind. The second is also run beside two "
            "transformers of its size that were trained on one task each."
        ),
        remarks=[
            "One ridge between the two can beat the wrong ridge at both noise levels, and selects "
            f"nothing. Only beating the {COMPROMISE} shows that the model adapts to the noise.",
            f"{FINER_MODEL} is a second model of the two noise levels. It is deeper, and was "
            "trained for longer, on Bayes's predictions in place of the labels.",
            "This is behaviour. For where the choice is made, run iclprobe probe on each model.",
            "The classification specialist is an encoder, so it is compared at one length.",
            "Bai et al.'s regression has no noise. Ours has that of the regression specialist.",
        ],
        claims=[
            *_noise_claims(noises, noise_contest(noise_model, None, setup.seed)),
            *(
                replace(claim, claim=f"{claim.claim} ({FINER_MODEL})")
                for claim in _noise_claims(finely, noise_contest(finer, None, setup.seed))
            ),
            *_task_claims(tasks),
        ],
        exhibits={
            "noise": Exhibit(
                error_curves(by_noise, "mean squared error", logarithmic=True),
                "The model of two noise levels, with 95% bands. Bayes is not told the level.",
            ),
            "noise-ideal": Exhibit(
                error_curves(by_finer, "mean squared error", logarithmic=True),
                f"The same for {FINER_MODEL}.",
            ),
            "tasks": Exhibit(
                error_curves(by_task, "mean squared error"),
                "The model of two tasks. Here Bayes is told the task. On classes the error is the "
                "Brier score, and the two regression specialists lie above the plot.",
            ),
        },
        tables={"errors": pd.concat([by_noise, by_task]), "errors-ideal": by_finer},
        models=[noise_model, finer, task_model, *specialists.values()],
    )


def _noise_claims(contests: Mapping[str, Contest], mixed: Contest) -> Iterator[Claim]:
    for (condition, found), other in zip(contests.items(), reversed([*contests]), strict=True):
        yield judged(
            f"On {condition} prompts, better than the {other} ridge",
            _NOISES,
            f"multiple of its loss at {JUDGED_AT} examples",
            found.loss_ratio(MODEL, f"{other} ridge", range(JUDGED_AT, JUDGED_AT + 1)),
            most=1,
        )
        yield judged(
            f"On {condition} prompts, as good as the {condition} ridge",
            _NOISES,
            f"multiple of its loss at {found.last[0]} examples",
            found.loss_ratio(MODEL, f"{condition} ridge", found.last),
            most=NEAR,
        )
    # Until there are more examples than dimensions, little in a prompt shows its noise.
    enough = range(mixed.task.d + 1, mixed.task.examples)
    yield judged(
        f"On both noise levels together, better than the {COMPROMISE}",
        f"ours, after {_NOISES}",
        f"multiple of its loss, over {enough[0]} to {enough[-1]} examples",
        mixed.loss_ratio(MODEL, COMPROMISE, enough),
        most=1,
    )


def _task_claims(contests: Mapping[str, Contest]) -> Iterator[Claim]:
    for condition, found in contests.items():
        for rival, spoken in (
            (f"{condition} transformer", "the transformer trained on them alone"),
            (_ESTIMATORS[condition], _ESTIMATORS[condition]),
        ):
            yield judged(
                f"On {condition} prompts, as good as {spoken}",
                _TASKS,
                f"share of its gain over ignoring the context, at {found.last[0]} examples",
                found.gain_ratio(MODEL, rival, found.last),
                least=LEARNED,
            )
