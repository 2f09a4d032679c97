"""The measures behind `gradient-descent` and `rates`: right, and able to fail."""

from iclprobe.analysis.papers.regression import gradient_descent, rates
from iclprobe.analysis.replicate.experiment import Setup
from iclprobe.circuits.constructions.regression.named import Ridge
from iclprobe.trained_models.tasks.regression.estimators import Objective


def test_the_ridge_claims_fail_for_another_penalty_and_for_too_few_steps():
    def held(steps, penalty):
        construction = Ridge(d=2, steps=steps, penalty=1)
        paths = gradient_descent._paths(construction, Objective(l2=penalty), Setup())
        return [claim.held for claim in gradient_descent._exact_claims("ridge", paths)]

    assert held(12, 1) == [True, True]
    assert held(12, 2) == [False, False]
    assert held(2, 1) == [True, False]


def test_the_excess_error_of_least_squares_is_the_closed_form():
    found = rates._excess(Ridge(d=3, examples=25, steps=12, penalty=0, noise=2), Setup())
    assert abs(found["excess"] - 2**2 * 3 / (24 - 3 - 1)) < 3 * found["standard_error"] < 0.25
