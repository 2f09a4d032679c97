import os
import subprocess
import sys
from dataclasses import replace
from itertools import count
from pathlib import Path

import pandas as pd
import pytest
import torch

from iclprobe import load
from iclprobe.analysis.cli import main
from iclprobe.tasks import SparseRetrieval
from iclprobe.trained_models.base.errors import InputError
from iclprobe.trained_models.loading.checkpoint import read_checkpoint
from iclprobe.trained_models.training.evaluation import behaviour, describe_learning, share_learned
from iclprobe.trained_models.training.learner import Learner
from iclprobe.trained_models.training.recipe import Recipe, Schedule, read_recipe
from iclprobe.trained_models.training.run import train, train_together

RECIPE = """\
[task]
name = "sparse-retrieval"
m = 3
examples = 2

[model]
n_layers = 1
n_heads = 2
d_model = 8

[training]
steps = 24
batch_size = 8
learning_rate = 1e-2
warmup_steps = 2
curriculum_steps = 9
evaluate_every = 12
snapshot_every = 16
"""


def written(tmp_path, text=RECIPE, encoding="utf-8"):
    (tmp_path / "recipe.toml").write_bytes(text.encode(encoding))
    return tmp_path / "recipe.toml"


@pytest.fixture
def recipe(tmp_path):
    return read_recipe(written(tmp_path))


def stop_at(last):
    def on_step(step, curve):
        if step == last:
            raise KeyboardInterrupt

    return on_step


@pytest.mark.slow
def test_a_run_stopped_at_any_write_resumes_to_the_same_weights(recipe, tmp_path, monkeypatch):
    state = torch.get_rng_state()
    unbroken = train(recipe, tmp_path / "unbroken")
    assert torch.equal(torch.get_rng_state(), state)
    rename = Path.replace
    for allowed in count():
        folder, renames = tmp_path / str(allowed), count()

        def dying(path, target, allowed=allowed, renames=renames):
            if next(renames) == allowed:
                raise KeyboardInterrupt
            return rename(path, target)

        monkeypatch.setattr(Path, "replace", dying)
        try:
            train(recipe, folder)
            break
        except KeyboardInterrupt:
            monkeypatch.undo()
        assert not (folder / "config.json").exists()
        assert train(recipe, folder, resume=True).fingerprint() == unbroken.fingerprint()
        assert (folder / "curve.csv").read_text() == (tmp_path / "unbroken/curve.csv").read_text()
        assert sorted(os.listdir(folder)) == sorted(os.listdir(tmp_path / "unbroken"))  # noqa: PTH208
    assert allowed >= 10


@pytest.mark.slow
def test_a_killed_process_resumes_to_the_same_weights(tmp_path):
    path = written(tmp_path, RECIPE.replace("steps = 24", "steps = 300"))
    command = [sys.executable, "-m", "iclprobe", "train", path, "--out", tmp_path / "killed"]
    for lines in (3, 2):
        with subprocess.Popen([*command, "--resume"], stderr=subprocess.PIPE, text=True) as run:
            for _ in range(lines):
                assert run.stderr.readline().startswith("step")
            run.kill()
        assert not (tmp_path / "killed/config.json").exists()
    subprocess.run([*command, "--resume"], check=True, capture_output=True)
    unbroken = train(read_recipe(path), tmp_path / "unbroken")
    assert read_checkpoint(tmp_path / "killed").fingerprint() == unbroken.fingerprint()


def test_nothing_is_overwritten_unasked(recipe, tmp_path):
    folder, other = tmp_path / "run", recipe.replacing(seed=1)
    with pytest.raises(KeyboardInterrupt):
        train(recipe, folder, on_step=stop_at(15))
    with pytest.raises(InputError, match="unfinished run"):
        train(recipe, folder)
    with pytest.raises(InputError, match=r"training\.steps = 24, not 30"):
        train(recipe.replacing(steps=30), folder, resume=True)
    first = train(recipe, folder, resume=True).fingerprint()
    with pytest.raises(InputError, match="already exists"):
        train(other, folder)
    with pytest.raises(InputError, match="seed = 0, not 1"):
        train(other, folder, resume=True)
    assert train(recipe, folder, resume=True, on_step=stop_at(1)).fingerprint() == first
    assert train(other, folder, overwrite=True).fingerprint() != first


@pytest.mark.parametrize("setting", ['signs = "exact"', "middle_noise = [0.3]"])
def test_a_setting_that_is_stored_only_if_set_cannot_be_dropped_on_resuming(setting, tmp_path):
    name = "task-mixture" if "signs" in setting else "noise-mixture"
    text = RECIPE.replace('"sparse-retrieval"\nm = 3', f'"{name}"\nd = 2\n# more')
    plain, begun = (
        read_recipe(written(tmp_path, text.replace("# more", s))) for s in ("", setting)
    )
    for one, other in (plain, begun), (begun, plain):
        assert setting.split()[0] in one.difference(other.model_dump(mode="json"))


def test_a_snapshot_is_not_taken_for_the_finished_run(recipe, tmp_path):
    train(recipe, tmp_path / "run")
    with pytest.raises(InputError, match="is a snapshot"):
        train(recipe, tmp_path / "run/snapshots/step-000016", resume=True)


@pytest.mark.parametrize("method", ["sample", "ideal"])
def test_a_subclass_is_not_trained_on_its_parents_prompts(method, recipe, tmp_path):
    def scaled(self, *arguments):
        found = getattr(SparseRetrieval, method)(self, *arguments)
        return 4 * found if method == "ideal" else replace(found, values=4 * found.values)

    def trained(folder, **settings):
        schedule = recipe.training.model_copy(update={"targets": "ideal", **settings})
        return train(recipe.model_copy(update={"task": task, "training": schedule}), folder)

    fields = {"__annotations__": {"name": str}, "name": "scaled", "__module__": __name__}
    task = type("Scaled", (SparseRetrieval,), {**fields, method: scaled})(m=3, examples=2)
    with pytest.raises(InputError, match="inherits a curriculum"):
        trained(tmp_path / "a")
    assert trained(tmp_path / "b", curriculum_steps=0, steps=2).task == task


def test_a_run_may_stop_early_in_an_inherited_curriculum_that_never_ends(recipe):
    class Warming:
        def sample_stage(self, prompts, generator, stage):
            batch = self.sample(prompts, generator)
            return replace(batch, values=batch.values * (1 - 1 / 2.0**stage))

    class Alike(Warming, SparseRetrieval):
        name: str = "alike"

        def sample(self, *arguments):
            return super().sample(*arguments)

    own = recipe.model_copy(update={"task": Alike(m=8)})
    own.require_reachable()
    assert own.ends_in_curriculum()


def test_damaged_resume_state_is_named(recipe, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        train(recipe, tmp_path, on_step=stop_at(2))
    (tmp_path / "resume.pt").write_bytes((tmp_path / "resume.pt").read_bytes()[:999])
    with pytest.raises(InputError, match=r"resume\.pt is damaged"):
        train(recipe, tmp_path, resume=True)


@pytest.mark.slow
def test_training_learns_a_small_task(tmp_path):
    text = RECIPE.split("steps = 24")[0] + "steps = 500\nlearning_rate = 1e-2\nwarmup_steps = 10"
    text = text.replace("m = 3", 'm = 2\ninputs = "rademacher"').replace(
        "d_model = 8", "d_model = 16"
    )
    model = train(
        read_recipe(written(tmp_path, text.replace("n_layers = 1", "n_layers = 2"))), tmp_path
    )
    assert share_learned(behaviour(model))["rademacher"] > 0.9
    assert list(pd.read_csv(tmp_path / "curve.csv")["step"].unique()) == [0, 250, 500]


def test_a_fixed_training_set_is_memorised_and_resumes_exactly(tmp_path):
    recipe = Recipe.parse(
        {
            "attention": "relu",
            "task": {"name": "linear-regression", "examples": 3, "layout": "encoder"},
            "model": {"n_layers": 1, "d_model": 16, "attention_dir": "bidirectional"},
            "training": {"steps": 80, "prompts": 8, "batch_size": 8, "optimizer": "adam"}
            | {"warmup_steps": 0, "curriculum_steps": 0, "evaluate_every": 40},
        },
        "recipe",
    )
    model, seen = train(recipe, tmp_path / "unbroken"), recipe.training_set()
    assert (model.predict(seen) - seen.targets).square().mean() < 0.02
    assert behaviour(model, 256)["loss"].item() > 1
    with pytest.raises(KeyboardInterrupt):
        train(recipe, tmp_path / "broken", on_step=stop_at(45))
    assert train(recipe, tmp_path / "broken", resume=True).fingerprint() == model.fingerprint()


def test_the_rate_warms_up_holds_and_decays():
    schedule = Schedule(steps=1000, learning_rate=2.0, warmup_steps=100, decay_fraction=0.4)
    rates = [schedule.rate(step) for step in (49, 99, 600, 800, 999)]
    assert rates == pytest.approx([1, 2, 2, 1, 2 / 400])


def test_sizes_may_be_numbers_in_quotes(recipe, tmp_path):
    text = RECIPE.replace("d_model = 8", 'd_model = "8"').replace("n_heads = 2", 'n_heads = "2"')
    assert read_recipe(written(tmp_path, text)) == recipe


def test_a_task_on_words_trains_on_one_hot_tokens(tmp_path):
    text = '[task]\nname = "induction"\n[model]\nn_layers = 1\nd_model = 8\n[training]\nsteps = 2'
    recipe = read_recipe(written(tmp_path, text))
    learner = Learner(recipe, torch.device("cpu"))
    before = learner.weights()["embed.W_E"].clone()
    for _ in range(2):  # SOAP's first step only sets it up.
        learner.advance()
    assert len(before) == len(recipe.task.words)
    assert not torch.equal(learner.weights()["embed.W_E"], before)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_recipe_saved_on_windows_reads_the_same(recipe, tmp_path, encoding):
    text = RECIPE.replace("\n", "\r\n").replace("1e-2", "0.01").replace("= 24", "= 2_4")
    assert read_recipe(written(tmp_path, text, encoding)) == recipe


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("learning_rate", "learning_rat", "training: unknown key .* 'learning_rate'"),
        ("[training]", "[trainig]", "did you mean 'training'"),
        ("n_heads = 2", "n_heads = 3", "does not divide among 3 heads"),
        ("n_heads = 2", "n_heads = 0", "model.n_heads"),
        ("d_model = 8", "", "model.d_model is missing"),
        ("d_model = 8", "d_model = 8\nn_ctx = 4", "n_ctx is 4"),
        ("d_model = 8", 'd_model = 8\nattention_dir = "bidirectional"', "would read the labels"),
        ("batch_size", "prompts", "no curriculum; set curriculum_steps = 0"),
        ("1e-2", "nan", "finite"),
        ("steps = 24", "steps = 2.5", "training.steps"),
        ("m = 3", "m 3", "not valid TOML.*line 3"),
    ],
)
def test_an_impossible_recipe_is_refused(tmp_path, old, new, message):
    with pytest.raises(InputError, match=message):
        read_recipe(written(tmp_path, RECIPE.replace(old, new)))


def test_runs_that_take_turns_end_as_they_would_alone(recipe, tmp_path):
    recipes = {tmp_path / "0": recipe, tmp_path / "1": recipe.replacing(seed=1, steps=13)}
    turns = []
    runs = {at: (own, lambda step, _: turns.append(step)) for at, own in recipes.items()}
    train_together(runs, resume=False, overwrite=False, device="cpu")
    assert turns[:4] == [1, 1, 2, 2]
    for folder, own in recipes.items():
        alone = train(own, folder.with_suffix(".alone"))
        assert read_checkpoint(folder).fingerprint() == alone.fingerprint()


@pytest.mark.slow
def test_several_seeds_end_as_they_would_alone(recipe, tmp_path, capsys):
    command = ["train", str(tmp_path / "recipe.toml"), "--out", str(tmp_path / "runs"), "--seeds"]
    assert main([*command, "3, 5"]) == 0
    assert "seed5: step 24/24" in capsys.readouterr().err
    for seed in (3, 5):
        alone = train(recipe.replacing(seed), tmp_path / f"alone{seed}")
        assert read_checkpoint(tmp_path / f"runs/seed{seed}").fingerprint() == alone.fingerprint()
    assert main([*command, "4,5"]) == 2 and not (tmp_path / "runs/seed4").exists()
    assert main([*command, "3,5", "--resume"]) == 0


@pytest.mark.parametrize(
    "options", ["--seeds 0-2", "--seeds 1.5", "--seeds=", "--seeds 1 --seed 1"]
)
def test_seeds_that_could_be_misread_are_refused(options, tmp_path, capsys):
    assert main(["train", "retrieval-mixed", "--out", str(tmp_path), *options.split()]) == 2
    assert "--seeds" in capsys.readouterr().err


def test_a_model_that_is_clearly_worse_than_blind_is_not_put_at_0():
    assert describe_learning(-0.7, "Bayes") == "worse than ignoring the context"
    assert "plateau: 0% of the way" in describe_learning(-0.05, "Bayes")


def test_false_is_no_number_where_a_setting_is_optional(tmp_path):
    with pytest.raises(InputError, match="beta1 must be a number"):
        read_recipe(written(tmp_path, RECIPE + "beta1 = false"))


def test_a_model_trained_on_ideal_targets_says_so(tmp_path):
    model = train(read_recipe(written(tmp_path, RECIPE + 'targets = "ideal"')), tmp_path / "run")
    assert "predictions of Bayes, in place of the labels" in model.origin


@pytest.mark.parametrize("seed", range(4))
def test_the_way_to_bayes_holds_no_noise_of_the_labels(seed, monkeypatch):
    model = load("construction:ridge,d=2,examples=6,noise=5,steps=1")
    monkeypatch.setattr(type(model), "predict", lambda self, batch: self.task.ideal(batch) / 2)
    assert share_learned(behaviour(model, 256, seed)).item() == pytest.approx(0.75)
