import runpy
from functools import cache
from itertools import product
from math import log
from pathlib import Path
from types import SimpleNamespace

import matplotlib.pyplot as plt
import pytest
import torch
import torch.nn.functional as F
from scipy.optimize import brentq
from sklearn.cluster import KMeans
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA, LatentDirichletAllocation
from sklearn.gaussian_process import GaussianProcessClassifier, GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, WhiteKernel
from sklearn.metrics import roc_auc_score
from sklearn.mixture import GaussianMixture
from torch.distributions import MultivariateNormal, kl_divergence
from torch.testing import assert_close

FOLDER = Path(__file__).parents[2] / "examples" / "textbook"
SMALL = {
    "bayesian_network": {"draws": 5},
    "conjugate": {"draws": 5},
    "gradient_estimators": {"iterations": 5},
    "inducing_points": {"iterations": 5},
    "ising": {"size": 8, "sweeps": 5},
    "lda": {"side": 2, "documents": 10, "tokens": 5, "sweeps": 2},
    "probabilistic_pca": {"steps": 5},
    "vae": {"steps": 5},
    "wide_networks": {"count": 200},
}


@cache
def example(name):
    return SimpleNamespace(**runpy.run_path(str(FOLDER / f"{name}.py")))


@pytest.fixture(autouse=True)
def _seeded():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield


@pytest.mark.parametrize("name", sorted(path.stem for path in FOLDER.glob("*.py")))
def test_it_draws_its_plot_and_is_in_the_manual(name):
    plt.switch_backend("agg")
    figure = example(name).main(**SMALL.get(name, {}))
    figure.set_dpi(30)
    figure.canvas.draw()
    plt.close(figure)
    assert all(ax.has_data() for ax in figure.axes)
    assert f"`{name}.py`" in (FOLDER.parents[1] / "docs" / "textbook.md").read_text()


@pytest.mark.parametrize("name", ["normal", "gamma", "beta", "Dirichlet"])
def test_online_updates_are_bayes_rule_and_nuts_agrees(name):
    conjugate = example("conjugate")
    model = conjugate.MODELS[name]
    y, theta = model.likelihood(model.truth).sample((8,)), model.prior.sample((5,))
    posterior = conjugate.beliefs(model, y)[-1]
    joint = model.prior.log_prob(theta) + model.likelihood(theta).log_prob(y[:, None]).sum(0)
    assert (joint - posterior.log_prob(theta)).std() < 1e-4  # the evidence, whatever θ
    draws = conjugate.sample_posterior(model, y, chains=128, draws=50)
    assert ((draws.mean(0) - posterior.mean).abs() < 0.08 * posterior.stddev).all()
    assert_close(draws.std(0), posterior.stddev, rtol=0.06, atol=0)


def test_the_bayesian_network_explains_away():
    network = example("bayesian_network")
    outage = 0.9 * 0.02 + 0.1 * 0.6
    on, off = 0.2 * (0.4 + 0.55 * outage), 0.8 * (0.02 + 0.88 * outage)
    assert network.by_enumeration({"offline": 1})["update"] == pytest.approx(on / (on + off))
    exact = network.by_enumeration(evidence := {"offline": 1, "flicker": 1})
    assert exact["update"] < 0.6 * on / (on + off)
    assert network.by_gibbs(evidence) == pytest.approx(exact, abs=0.015)


def test_forward_kl_matches_moments_and_reverse_kl_takes_one_mode():
    kl = example("kl_directions")
    q = kl.forward_fit()
    assert_close((q.mean, q.stddev), (kl.TARGET.mean, kl.TARGET.stddev), rtol=0, atol=0.06)
    for start, weight, mean, scale in zip(
        (-2.0, 2.0), kl.WEIGHTS, kl.MEANS, kl.SCALES, strict=True
    ):
        q = kl.reverse_fit(start)
        assert_close((q.mean, q.stddev), (mean, scale), rtol=0, atol=0.01)
        assert kl.reverse_kl(q).item() == pytest.approx(-log(weight), abs=0.002)


def test_both_gradient_estimators_are_unbiased_and_mean_field_finds_the_best_q():
    regression = example("gradient_estimators")
    (x, y), m, s = regression.make_data(), torch.tensor([0.3, -0.2]), torch.tensor([0.2, 0.4])
    mean, precision = regression.posterior(x, y)
    exact = torch.cat([precision @ (mean - m), 1 - precision.diagonal() * s**2])
    spreads = []
    for estimator in regression.pathwise, regression.log_derivative:
        estimates = estimator(m, s, x, y, 100_000)
        spreads.append(estimates.std(0))
        assert ((estimates.mean(0) - exact).abs() < 4 * spreads[-1] / 100_000**0.5).all()
    assert (spreads[1] > 2 * spreads[0]).all()
    (m, s), best = regression.mean_field(x, y, iterations=1000), precision.diagonal().rsqrt()
    assert ((m - mean).abs() < 0.3 * best).all()
    assert_close(s, best, rtol=0.1, atol=0)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_em_and_its_limit_are_scikit_learns_mixture_and_k_means():
    mixture = example("gaussian_mixture")
    x = mixture.make_data()
    start = mixture.spherical(x[[0, 150, 300]], 1.0)
    found, history = mixture.em(x, start, steps=5)
    names = "weights_init", "means_init", "precisions_init"
    given = {name: part.numpy().copy() for name, part in zip(names, start, strict=True)}
    peer = GaussianMixture(3, tol=0, reg_covar=0, max_iter=5, **given).fit(x.numpy())
    expected = peer.weights_, peer.means_, peer.covariances_
    assert_close(list(found), list(map(torch.tensor, expected)))
    assert history[-1] == pytest.approx(peer.lower_bound_)
    centres = KMeans(3, init=start.means.numpy(), tol=0).fit(x.numpy()).cluster_centers_
    assert_close(mixture.k_means(x, start.means).means, torch.tensor(centres))


def test_probabilistic_pca_is_scikit_learns():
    ppca, x = example("probabilistic_pca"), torch.tensor(load_digits().data[:300]) / 16
    model, seen = ppca.em(x, 4), torch.arange(64) % 3 > 0
    covariance = torch.tensor(PCA(4).fit(x).get_covariance()) * 299 / 300
    assert_close(model.covariance_matrix, covariance, rtol=0, atol=1e-6)
    gain = torch.linalg.solve(covariance[seen][:, seen], covariance[seen])
    expected = x.mean(0) + (x - x.mean(0))[:, seen] @ gain
    assert_close(ppca.fill_in(model, x, seen), expected, rtol=0, atol=1e-5)


def test_the_ising_model_against_enumeration():
    ising, coupling, field = example("ising"), 0.2, 0.1 * torch.randn(4, 4) + 0.1

    def bonds(spins):
        return (spins * (spins.roll(1, -1) + spins.roll(1, -2))).sum((-1, -2))

    def energy(spins):
        return coupling * bonds(spins) + (field * spins).sum((-1, -2))

    states = torch.cartesian_prod(*[torch.tensor([-1.0, 1.0])] * 16).view(-1, 4, 4)
    p = energy(states).softmax(0)
    draws = ising.gibbs(torch.ones(2000, 4, 4), coupling, field, sweeps=50)
    assert_close(draws.mean((0, 1)), torch.tensordot(p, states, 1), rtol=0, atol=0.025)
    assert bonds(draws).mean().item() == pytest.approx((p @ bonds(states)).item(), rel=0.02)

    means = ising.mean_field(torch.zeros(4, 4), coupling, field).requires_grad_()
    elbo = energy(means) + torch.special.entr((1 + torch.stack([means, -means])) / 2).sum()
    assert torch.autograd.grad(elbo, means)[0].abs().max() < 1e-5
    assert 0 < energy(states).logsumexp(0) - elbo < 1
    root = brentq(lambda m: torch.tensor(1.2 * m).tanh() - m, 0.1, 1)
    assert ising.mean_field(torch.ones(2, 2), 0.3).mean().item() == pytest.approx(root, abs=1e-5)
    ordered = ising.gibbs(torch.ones(20, 16, 16), 0.55, sweeps=100).mean().item()
    assert ordered == pytest.approx(ising.onsager(torch.tensor(0.55)).item(), abs=0.005)


def test_lda_against_enumeration():
    lda, corpus = example("lda"), torch.tensor([[0, 0, 1], [1, 2, 2]])

    def log_sequences(counts, prior):  # under a Dirichlet, for each row
        total = prior * counts.shape[-1]
        each = (counts + prior).lgamma() - torch.tensor(prior).lgamma()
        whole = (counts.sum(-1) + total).lgamma() - torch.tensor(total).lgamma()
        return (each.sum(-1) - whole).sum(-1)

    z = F.one_hot(torch.tensor(list(product((0, 1), repeat=6)))).float()
    by_topic = z.mT @ F.one_hot(corpus.flatten()).float()
    joint = log_sequences(z.view(64, 2, 3, 2).sum(2), lda.ALPHA) + log_sequences(by_topic, lda.ETA)
    draws = lda.collapsed_gibbs(corpus, 2, 3, chains=2000, sweeps=30).reshape(-1, 6)
    shares = (draws @ 2 ** torch.arange(5, -1, -1)).bincount(minlength=64) / len(draws)
    assert (shares - joint.softmax(0)).abs().sum() < 0.05
    history = torch.tensor(lda.variational_em(corpus, 2, 3, steps=30)[2], dtype=torch.float64)
    assert history.diff().min() > -1e-9
    assert history[-1] < joint.logsumexp(0)


def test_variational_lda_has_scikit_learns_bound_and_finds_the_topics():
    lda = example("lda")
    corpus, truth = lda.make_corpus(3, 100, 40)
    _, topics, history = lda.best_of(5, corpus, 6, 9)
    assert torch.cdist(truth, F.normalize(topics, p=1), p=1).amin(1).max() < 0.3
    counts = F.one_hot(corpus).sum(1).double().numpy()
    peer = LatentDirichletAllocation(
        6, doc_topic_prior=lda.ALPHA, topic_word_prior=lda.ETA, max_iter=0
    ).fit(counts)
    peer.components_ = topics.numpy()
    peer.exp_dirichlet_component_ = lda.expected_log(topics).exp().numpy()
    assert history[-1] == pytest.approx(peer.score(counts), rel=1e-3)


def test_a_linear_vae_is_probabilistic_pca_and_its_elbo_finds_outliers():
    module, x = example("vae"), torch.tensor(load_digits().data, dtype=torch.float32) / 16
    vae = module.train(x - x.mean(0), latents=3, hidden=0, steps=1000)
    scores = module.outlier_scores(vae, x - x.mean(0))
    assert 0 < PCA(3).fit(x).score(x) + scores["−ELBO"].mean() < 0.1
    turned = x[:200].view(-1, 8, 8).mT.flatten(1) - x.mean(0)
    both = torch.cat([scores["−ELBO"], module.outlier_scores(vae, turned)["−ELBO"]])
    assert roc_auc_score(torch.arange(len(both)) >= len(x), both) > 0.99


def test_wide_networks_approach_their_gaussian_process():
    wide, x = example("wide_networks"), torch.tensor([[-0.4], [0.4], [2.0]])
    limit = wide.limit(x).float()
    narrow, broad = (wide.random_networks(x, width, 20_000) for width in (1, 30))
    assert_close(broad.T.cov(), limit, rtol=0, atol=0.1)

    def kurtosis(f):
        return (f[:, 0] - f[:, 1]).pow(4).mean() / (f[:, 0] - f[:, 1]).square().mean() ** 2

    assert kurtosis(narrow) > 6
    assert kurtosis(broad) == pytest.approx(3, abs=0.3)


def test_gp_regression_is_scikit_learns():
    module, grid = example("gp_regression"), torch.linspace(-5, 5, 20).double()
    x, y = module.make_data()
    gp = module.fit(x, y)
    peer = GaussianProcessRegressor(RBF() + WhiteKernel(0.05)).fit(x[:, None], y)
    mean, variance = (part.flatten() for part in gp(grid))
    expected = list(map(torch.tensor, peer.predict(grid[:, None], return_std=True)))
    assert_close([mean, (variance + gp.sigma_noise**2).sqrt()], expected, rtol=0, atol=1e-3)
    assert gp.log_marginal_likelihood().item() == pytest.approx(peer.log_marginal_likelihood())
    assert module.fit(x, y, 0.1).log_marginal_likelihood() < gp.log_marginal_likelihood() - 5


def test_gp_classification_is_scikit_learns_and_the_variational_fit_is_bolder():
    module = example("gp_classification")
    x, y = module.make_data(60)
    laplace, variational = module.fit(x, y)
    peer = GaussianProcessClassifier(1.0 * RBF()).fit(x, y)
    assert laplace(x)[:, 0].tolist() == pytest.approx(peer.predict_proba(x)[:, 1], abs=0.02)
    assert (variational(x) - 0.5).abs().mean() > (laplace(x) - 0.5).abs().mean()


def test_more_inducing_inputs_close_the_gap_to_the_exact_gp():
    module = example("inducing_points")
    x, y = module.make_data(60)
    exact = module.GPRegressor(module.ScaleKernel(module.RBFKernel())).fit(x, y)
    evidence, gaps = exact.log_marginal_likelihood().item(), []
    for sizes in (5, 0), (5, 10), (16, 0):
        sparse = module.approximate(exact, x, y, *sizes, iterations=60)
        gaps.append(evidence - sparse.objective(x, y))
        # What the divergence is on three inputs, it is at least on all of them.
        q, p = (
            MultivariateNormal(*gp.predictive_moments(x[:3], joint=True)) for gp in (sparse, exact)
        )
        assert 0 < kl_divergence(q, p) < gaps[-1]
    assert gaps[0] > gaps[1] > 1 > gaps[2]
    mean, variance = (part.flatten() for part in exact(x))
    assert ((sparse(x)[0][:, 0] - mean).square() / (2 * variance)).max() < gaps[2]
