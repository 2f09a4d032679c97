"""Effects as shares of another change than the ideal one, and roles tested along a path."""

from dataclasses import replace

import pytest
import torch

import iclprobe
from iclprobe import InputError
from iclprobe.analysis.report.opening import learning
from iclprobe.analysis.verdicts.measuring import assess
from iclprobe.analysis.verdicts.trial import judge
from iclprobe.circuits.constructions.induction import induction_circuit
from iclprobe.tasks import Induction

EXACT = iclprobe.load("construction:one-sparse,m=3,examples=3")
ROLES = [role for role in iclprobe.roles_for(EXACT.task) if role.name == "consistent-set"]
SITE = "L0.resid@context-labels"


def scaled(factor):
    names = ("unembed.W_U", "unembed.b_U")
    return replace(EXACT, weights=EXACT.weights | {n: factor * EXACT.weights[n] for n in names})


def test_each_reference_scales_an_effect_by_its_own_change():
    def effects(model):
        return torch.tensor(iclprobe.patch(model, SITE, prompts=32)["effect"].to_numpy())

    weak, whole = scaled(0.4), effects(EXACT)
    assert whole.max() > 0.9
    torch.testing.assert_close(effects(weak), 0.4 * whole, atol=1e-3, rtol=0)
    torch.testing.assert_close(effects(weak.against("model")), whole, atol=1e-3, rtol=0)
    timid = weak.against(lambda batch: 0.8 * EXACT.task.ideal(batch))
    torch.testing.assert_close(effects(timid), 0.5 * whole, atol=1e-3, rtol=0)
    assert weak.reference == "ideal"


@pytest.mark.parametrize(
    ("factor", "reference", "is_supported"),
    [(0.4, "ideal", False), (0.4, "model", True), (0.05, "model", False), (-1, "model", False)],
)
def test_a_weak_model_is_judged_on_what_it_does_and_a_stalled_one_gets_no_support(
    factor, reference, is_supported
):
    found = judge(scaled(factor).against(reference), ROLES, prompts=64)
    roles = found.verdicts.query("measure == 'effect'")
    assert set(roles["verdict"] == "supported") == set(found.gates["passed"]) == {is_supported}
    assert found.gates["effect"].tolist() == pytest.approx([factor] * 4, abs=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("factor", [0, 0.01])
def test_no_share_of_a_stalled_models_own_change_is_reported(factor, tmp_path):
    found = iclprobe.probe(scaled(factor).against("model"), ROLES, prompts=32)
    assert (
        set(found.verdicts["reason"]) == {"gate"}
        and found.tables["patching"]["effect"].isna().all()
    )
    assert all(found.tables[name].empty for name in ("outside", "unexplained", "descriptions"))
    assert "no effect is mapped" in found.write(tmp_path).read_text()


def test_an_ablation_keeps_nothing_of_an_estimator_that_shrinks_the_whole_answer():
    model = scaled(0.25).against(lambda batch: 0.25 * EXACT.task.ideal(batch))
    roles = judge(model, ROLES, prompts=256).verdicts.query("measure == 'effect'")
    assert roles["ablated"].tolist() == pytest.approx([0, 0], abs=0.1)


@pytest.mark.parametrize("spoil", [torch.randn_like, torch.log])
def test_a_reference_must_be_a_finite_function_of_the_batch(spoil):
    with pytest.raises(InputError, match="gives NaN, or other predictions each time"):
        EXACT.against(lambda batch: spoil(batch.targets))


def test_the_report_names_the_reference():
    model = iclprobe.load("construction:ridge,d=2,examples=5,steps=2").against("least-squares")
    assert "the estimator least-squares" in learning(assess(model, prompts=16))
    for reference, message in (("ols", "choose from ideal, model"), (len, "must give a tensor")):
        with pytest.raises(InputError, match=message):
            model.against(reference)


def test_a_path_is_supported_only_into_the_input_that_reads_it():
    model = induction_circuit(Induction(span=3, vocabulary=16))
    previous, induction = iclprobe.roles_for(model.task)

    def into(readers):
        return replace(previous, name=f"into {readers}", test=replace(previous.test, into=readers))

    roles = [induction, *map(into, ("induction.k", "induction.q + L1H0.v", "L0H0.k"))]
    found = judge(model, roles, prompts=64).verdicts[1:]
    assert found["reason"].tolist() == ["carries", "nothing", "no-readers"]
    assert found["into"].tolist() == ["L1H0.k", "L1H0.q + L1H0.v", "L0H0.k"]
    assert found["effect"].tolist() == pytest.approx([1, 0, 0], abs=1e-3)

    mistakes = {"induction": "write it like", "inducton.k": "did you mean", "L5H0.q": "layers are"}
    for readers, message in mistakes.items():
        with pytest.raises(InputError, match=message):
            judge(model, [induction, into(readers)], prompts=16)
