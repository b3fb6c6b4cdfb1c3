from pathlib import Path

import pytest
import torch
from gp_problems import classification, plain, regression, scaled
from gpytorch.kernels import MaternKernel, RBFKernel
from gpytorch.priors import GammaPrior
from torch.testing import assert_close

from pylla.gp import GPClassifier, GPRegressor, SparseGP

X_TEST = regression(6, seed=1)[0]


def with_prior():
    return scaled(RBFKernel(lengthscale_prior=GammaPrior(3.0, 3.0)))


MODELS = {
    "exact": lambda: GPRegressor(with_prior(), mean=0.5),
    "closures": lambda: GPRegressor(lambda *x: plain(*x), mean=lambda x: x.sin()),
    "softmax": lambda: GPClassifier(scaled()),
    "shared": lambda: SparseGP(with_prior(), inducing=5),
    "decoupled": lambda: SparseGP(scaled(), "classification", 4, mean_inducing=3),
    "fixed mean": lambda: SparseGP(scaled(), inducing=5, mean=torch.sin, learn_mean=False),
}


def fitted(name, device="cpu"):
    gp = MODELS[name]()
    x, y = regression(outputs=2) if gp.likelihood == "regression" else classification()
    data = x.to(device), y.to(device)
    return gp.fit(*data, **({"iterations": 4} if isinstance(gp, SparseGP) else {})), data


@pytest.mark.parametrize("name", MODELS)
def test_a_file_with_no_code_restores_the_fit(name, device, tmp_path):
    (gp, data), x, again = fitted(name, device), X_TEST.to(device), MODELS[name]()
    torch.save(gp.state_dict(), tmp_path / "gp.pt")
    with torch.inference_mode():
        again.load_state_dict(torch.load(tmp_path / "gp.pt", weights_only=True))
    assert_close(*(each.predictive_moments(x, joint=True) for each in (again, gp)))
    assert again.sigma_noise == gp.sigma_noise
    if isinstance(gp, SparseGP):
        assert again.fit_history_ == gp.fit_history_
        assert again.objective(*data) == pytest.approx(gp.objective(*data))
        again.step(*data, num_data=40)
        assert (again.inducing != gp.inducing).all()
    else:
        assert_close(again.log_marginal_likelihood(), gp.log_marginal_likelihood())


@pytest.mark.parametrize("name", MODELS)
def test_a_released_state_gives_its_answers(name):
    # Never write this file again: it stands for those that users keep.
    kept = torch.load(Path(__file__).with_name("format1.pt"), weights_only=True)
    (gp := MODELS[name]()).load_state_dict(kept[name]["state"])
    assert_close(gp.predictive_moments(kept["x"]), kept[name]["moments"])


@pytest.mark.parametrize("name", MODELS)
def test_a_released_state_is_saved_again_with_the_same_keys_and_values(name):
    expected = torch.load(Path(__file__).with_name("format1.pt"), weights_only=True)[name]["state"]
    (gp := MODELS[name]()).load_state_dict(expected)
    actual = gp.state_dict()
    assert actual.pop("settings") == expected.pop("settings")
    assert_close(actual, expected, rtol=1e-12, atol=1e-12)  # the prior is evaluated again


def test_a_state_shares_nothing_with_the_gps_on_either_side():
    (gp, data), again = fitted("decoupled"), MODELS["decoupled"]()
    state, expected = gp.state_dict(), gp(X_TEST)
    gp.step(*data, num_data=40)
    for _ in range(2):
        again.load_state_dict(state)
        assert_close(again(X_TEST), expected)
        again.step(*data, num_data=40)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: SparseGP(scaled(), inducing=5), "'kind': 'GPRegressor'"),
        (lambda: GPRegressor(RBFKernel()), "another covariance"),
        (lambda: GPRegressor(scaled(MaternKernel())), "another covariance"),  # the same parameters
        (lambda: GPRegressor(scaled(), mean=0.1), "another mean"),
    ],
)
def test_the_state_of_another_gp_is_refused_and_changes_nothing(build, message):
    state, gp = GPRegressor(scaled()).fit(*regression()).state_dict(), build()
    gp.fit(*regression(seed=2), **({"iterations": 2} if isinstance(gp, SparseGP) else {}))
    before = gp(X_TEST)
    with pytest.raises(ValueError, match=message):
        gp.load_state_dict(state)
    assert_close(gp(X_TEST), before)


def test_a_sparse_state_needs_its_own_sizes():
    with pytest.raises(ValueError, match=r"'inducing': 5.*'inducing': 6"):
        SparseGP(with_prior(), inducing=6).load_state_dict(fitted("shared")[0].state_dict())
