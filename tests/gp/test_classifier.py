import pytest
import torch
import torch.nn.functional as F
from gp_problems import classification, differences, plain, scaled
from sklearn.gaussian_process import GaussianProcessClassifier
from sklearn.gaussian_process.kernels import RBF
from torch.testing import assert_close

from pylla.gp import GPClassifier

X_TEST = classification(12, seed=1)[0]


def test_two_classes_are_scikit_learns_posterior(device):
    x, y = classification(classes=2)
    peer = GaussianProcessClassifier(1.5 * RBF(0.8), optimizer=None).fit(x, y)
    gp = GPClassifier(plain, "bernoulli").fit(x.to(device), y.to(device))
    x_test, expected = X_TEST.to(device), peer.latent_mean_and_variance(X_TEST.numpy())
    for found, part in zip(gp.predictive_moments(x_test), expected, strict=True):
        assert_close(found.flatten().cpu(), torch.tensor(part), rtol=1e-5, atol=1e-6)
    assert gp.log_marginal_likelihood().item() == pytest.approx(peer.log_marginal_likelihood())
    p, generator = peer.predict_proba(X_TEST)[:, 1], torch.Generator(device).manual_seed(0)
    assert gp(x_test)[:, 0].tolist() == pytest.approx(p, abs=0.01)
    sampled = gp(x_test, link_approx="mc", n_samples=50_000, generator=generator)
    assert sampled[:, 0].tolist() == pytest.approx(p, abs=0.004)


def test_it_finds_scikit_learns_hyperparameters():
    x, y = classification(60, classes=2)
    peer = GaussianProcessClassifier(1.5 * RBF(0.8)).fit(x, y)
    kernel = GPClassifier(scaled(), "bernoulli").fit(x, y).covariance
    found = [kernel.outputscale.item(), kernel.base_kernel.lengthscale.item()]
    assert found == pytest.approx(torch.tensor(peer.kernel_.theta).exp(), rel=1e-2)


def test_one_hot_bernoulli_targets_are_scikit_learns_one_against_the_rest():
    x, y = classification()
    peer = GaussianProcessClassifier(1.5 * RBF(0.8), optimizer=None).fit(x, y)
    gp = GPClassifier(plain, "bernoulli").fit(x, F.one_hot(y))
    assert gp.log_marginal_likelihood().item() / 3 == pytest.approx(peer.log_marginal_likelihood())
    assert_close(
        F.normalize(gp(X_TEST), p=1), torch.tensor(peer.predict_proba(X_TEST)), rtol=0, atol=0.01
    )


def test_a_softmax_of_two_is_a_sigmoid_with_twice_the_variance():
    x, y = classification(classes=2)
    softmax = GPClassifier(plain).fit(x, y)
    sigmoid = GPClassifier(lambda *x: 2 * plain(*x), "bernoulli").fit(x, y)
    assert_close(softmax(X_TEST)[:, 1:], sigmoid(X_TEST))
    assert_close(softmax.log_marginal_likelihood(), sigmoid.log_marginal_likelihood())


@pytest.mark.parametrize("variance", [1.0, 1e4])
def test_the_softmax_is_a_dense_laplace_approximation(variance):
    (x, y), eye = classification(15), torch.eye(3, dtype=torch.float64)

    def offset(x):
        return x[:, :1] * torch.arange(3)

    def kernel(x1, x2):
        return torch.kron(variance * plain(x1, x2), eye)

    def loss(f):
        return F.cross_entropy(offset(x) + f.view(-1, 3), y, reduction="sum")

    gp = GPClassifier(lambda *x: variance * plain(*x), mean=offset).fit(x, y)
    K, cross, f = (
        kernel(x, x),
        kernel(X_TEST, x),
        (gp.predictive_moments(x)[0] - offset(x)).flatten(),
    )
    a, W = -torch.func.grad(loss)(f), torch.autograd.functional.hessian(loss, f)
    assert_close(K @ a, f)  # the mode's equation
    B = torch.eye(45) + W @ K
    expected = (
        offset(X_TEST).flatten() + cross @ a,
        kernel(X_TEST, X_TEST) - cross @ torch.linalg.solve(B, W) @ cross.T,
    )
    assert_close(gp.predictive_moments(X_TEST, joint=True), expected)
    blocks = expected[1].view(12, 3, 12, 3).diagonal(0, 0, 2).permute(2, 0, 1)
    assert_close(gp.predictive_moments(X_TEST)[1], blocks)
    assert_close(gp.log_marginal_likelihood(), -loss(f) - a @ f / 2 - B.logdet() / 2)
    generator = torch.Generator().manual_seed(0)
    sampled = gp(X_TEST, link_approx="mc", n_samples=10_000, generator=generator)
    assert_close(gp(X_TEST), sampled, rtol=0, atol=0.05)


@pytest.mark.parametrize("likelihood", ["classification", "bernoulli"])
def test_the_marginal_likelihoods_gradient_follows_the_mode(likelihood):
    x, y = classification(20)
    gp = GPClassifier(scaled(variance=8.0), likelihood)
    gp.fit(x, F.one_hot(y).double(), max_iterations=0)
    found = torch.autograd.grad(gp.log_marginal_likelihood(), gp.parameters())
    assert_close(list(found), differences(gp.log_marginal_likelihood, gp.parameters()))


def test_separable_classes_can_be_fitted():
    x = torch.linspace(-3, 3, 30)
    y = (x > -1).long() + (x > 1)
    assert GPClassifier(scaled()).fit(x, y)(x).argmax(1).equal(y)


@pytest.mark.parametrize(
    ("likelihood", "y", "message"),
    [
        ("regression", [0, 1], "likelihood must be"),
        ("classification", [0, -1], "label -1"),
        ("classification", [0.0, 1.0], "integer class indices"),
        ("classification", [[1.0, 1.0], [0.0, 1.0]], "sum to 1"),
        ("bernoulli", [-1, 1], r"\[0, 1\]"),
    ],
)
def test_bad_targets_are_refused(likelihood, y, message):
    with pytest.raises(ValueError, match=message):
        GPClassifier(plain, likelihood).fit(X_TEST[:2], torch.tensor(y))
