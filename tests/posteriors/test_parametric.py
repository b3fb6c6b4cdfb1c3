import copy

import oracle
import pytest
import torch
import torch.nn.functional as F
from problems import LIKELIHOODS, digits, fitted, problem, sine
from torch import nn
from zoo import CASES, Net, mlp

from pylla import FunctionalLaplace, Laplace
from pylla.curvature import moments
from pylla.linearize.factors.terms import Outer

STRUCTURES = ["diag", "kron", "ekfac", "full", "lowrank"]
both = pytest.mark.parametrize("likelihood", LIKELIHOODS)
every_structure = pytest.mark.parametrize("structure", STRUCTURES)


def kronecker_factors(model, likelihood, x):
    """For each parameter of a stack of linear and convolutional layers, G and A (1 for a bias)."""
    model, h, seen = copy.deepcopy(model).double(), x.double(), []
    for layer in model:
        a, h = h, layer(h.clone())
        if isinstance(layer, nn.Conv2d):
            geometry = layer.kernel_size, layer.dilation, layer.padding, layer.stride
            seen.append((F.unfold(a, *geometry).mT.flatten(0, 1), h, True))
        elif isinstance(layer, nn.Linear):
            seen.append((a.flatten(0, -2), h, False))
    hessian, factors = oracle.output_hessian(likelihood, h.detach()), []
    for a, output, conv in seen:
        g = torch.stack(
            [torch.autograd.grad(f.sum(), output, retain_graph=True)[0] for f in h.T], 1
        )
        g = g.flatten(3).mT if conv else g.reshape(*h.shape, -1, g.shape[-1])
        G = torch.einsum("ncto,ncd,ndtp->op", g, hessian, g).contiguous()
        factors += [(G, (a.T @ a / len(a)).detach()), (G, torch.ones(1, 1).to(G))]
    return factors


def curvature(structure, model, likelihood, x):
    H = oracle.ggn(model, likelihood, x)
    if structure in ("kron", "ekfac"):
        factors = kronecker_factors(model, likelihood, x)
        if structure == "kron":
            return torch.block_diag(*(torch.kron(*pair) for pair in factors))
        bases = [[torch.linalg.eigh(factor)[1].contiguous() for factor in pair] for pair in factors]
        basis = torch.block_diag(*(torch.kron(*pair) for pair in bases))
        return basis * (basis.T @ H @ basis).diagonal() @ basis.T
    if structure == "lowrank":
        values, vectors = (part[..., -10:] for part in torch.linalg.eigh(H))
        return vectors * values @ vectors.T
    return H if structure == "full" else H.diagonal().diag()


@both
@every_structure
@pytest.mark.parametrize("name", ["mlp", "conv2d", "long tokens"])
@pytest.mark.parametrize("prior", ["scalar", "layerwise"])
def test_everything_follows_from_the_precision(likelihood, structure, name, prior, device):
    model, x = CASES[name].build(34, device=device)
    x, x_test = x[:30], x[30:]
    y = torch.randn(30, 3) if likelihood == "regression" else torch.arange(30) % 3
    noise, sizes = 0.5 if likelihood == "regression" else 1, [p.numel() for p in model.parameters()]
    delta = 0.5 + torch.rand(1 if prior == "scalar" else len(sizes)).to(x)
    options = {"sigma_noise": noise, "prior_mean": 0.2, "temperature": 1.5, "memory_budget": 80_000}
    la = fitted(model, likelihood, x, y, structure, prior_precision=delta, **options)
    delta.requires_grad_()
    diagonal = delta.expand(len(sizes)).repeat_interleave(torch.tensor(sizes).to(device))
    precision = curvature(structure, model, likelihood, x) / (1.5 * noise**2) + diagonal.diag()
    tolerance = 2e-2 if structure == "lowrank" else 1e-8

    joint = oracle.joint_covariance(model, x_test, precision).detach()
    oracle.assert_close(la.predictive_moments(x_test)[1], oracle.marginals(joint), tolerance)
    oracle.assert_close(la.predictive_moments(x_test, joint=True)[1], joint.view(12, 12), tolerance)
    oracle.assert_close(
        la._moments(x_test, "variance")[1].flatten(), joint.view(12, 12).diag(), tolerance
    )

    theta = nn.utils.parameters_to_vector(model.parameters()).detach()
    evidence = oracle.log_likelihood(likelihood, model(x).detach(), y.to(device), noise) / 1.5
    evidence = evidence - 0.5 * (
        diagonal @ (theta - 0.2) ** 2 + precision.logdet() - diagonal.log().sum()
    )
    oracle.assert_close(la.log_marginal_likelihood(), evidence, tolerance)
    gradients = [
        torch.autograd.grad(v, delta)[0] for v in (la.log_marginal_likelihood(delta), evidence)
    ]
    oracle.assert_close(*gradients, tolerance)

    posterior = torch.distributions.MultivariateNormal(
        theta, None, precision.detach(), validate_args=False
    )
    value = (theta + 0.1 * torch.randn_like(theta)).requires_grad_()
    densities = la.log_prob(value), posterior.log_prob(value)
    oracle.assert_close(*densities, tolerance)
    oracle.assert_close(*(torch.autograd.grad(d, value)[0] for d in densities), tolerance)

    root = la._solver.colour(torch.eye(len(theta)).to(theta), la._scale().detach())
    oracle.assert_close(root.T @ root, precision.inverse(), tolerance)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_every_kind_of_model(name):
    model, x = CASES[name].build(9)
    x, x_test, y = x[:6], x[6:], model.eval()(x[:6]).detach()
    H = oracle.ggn(model, "regression", x)
    for structure, expected in {"full": H, "diag": H.diagonal().diag()}.items():
        la = fitted(model, "regression", x, y, structure, memory_budget=20_000)
        joint = oracle.joint_covariance(model, x_test, expected + torch.eye(len(H)))
        oracle.assert_close(la(x_test)[1], oracle.marginals(joint))
    # Whatever blocks Kronecker structure chooses, predictions must be those of its precision,
    # and EKFAC's has the GGN's trace.
    for structure in ("kron", "ekfac"):
        la = fitted(model, "regression", x, y, structure, memory_budget=20_000)
        precision = torch.func.hessian(la.square_norm)(la.mean) / 2
        joint = oracle.joint_covariance(model, x_test, precision)
        oracle.assert_close(la(x_test)[1], oracle.marginals(joint))
    oracle.assert_close(precision.trace() - len(H), H.trace())


@pytest.mark.parametrize("limit", [1024, 2])
def test_a_parameter_with_no_kronecker_form_gets_its_block_or_its_diagonal(limit, monkeypatch):
    monkeypatch.setattr(moments, "_DENSE_BLOCK", limit)
    model, x = CASES["flat batch norm"].build(8)
    la = fitted(model, "regression", x, torch.randn(8, 3), "kron")
    found = (torch.func.hessian(la.square_norm)(la.mean) / 2 - torch.eye(la.n_params))[25:30, 25:30]
    block = oracle.ggn(model, "regression", x)[25:30, 25:30]
    oracle.assert_close(found, block if limit > 5 else block.diagonal().diag())


def test_kron_starts_again_when_a_later_batch_changes_a_parameters_route():
    def branching(m, x):
        return m.f(x) if x.shape[1] == 2 else m.f(x) + x @ m.f.weight.T.sin()

    torch.manual_seed(0)
    model = Net(lambda m, x: branching(m, x).sum(1), f=nn.Linear(3, 2, bias=False)).double()
    batches = [(torch.randn(4, T, 3).double(), torch.randn(4, 2)) for T in (2, 3)]
    la = Laplace(model, "regression", "all", "kron")
    la.fit(batches)
    expected = sum(oracle.ggn(model, "regression", x) for x, _ in batches) + torch.eye(6)
    oracle.assert_close(torch.func.hessian(la.square_norm)(la.mean) / 2, expected)
    assert la.n_data == 8


@both
def test_full_structure_matches_the_gp_form(likelihood):
    model, x, y, x_test = problem(likelihood)
    full, gp = fitted(model, likelihood, x, y), fitted(model, likelihood, x, y, "gp")
    assert isinstance(gp, FunctionalLaplace)
    oracle.assert_close(*(la.predictive_moments(x_test, joint=True)[1] for la in (full, gp)))
    oracle.assert_close(full.log_marginal_likelihood(), gp.log_marginal_likelihood())


@pytest.mark.parametrize("structure", ["full", "kron", "diag"])
@pytest.mark.parametrize("noise", [0.1, 0.01, 0.001])
@pytest.mark.parametrize("seed", [0, 1])
def test_float32_variances_are_within_one_percent_at_small_noise(structure, noise, seed):
    model, x, y, x_test = sine(seed)
    la = fitted(model, "regression", x, y, structure, sigma_noise=noise)
    precision = curvature(structure, model, "regression", x) / noise**2 + torch.eye(61)
    expected = oracle.marginals(oracle.joint_covariance(model, x_test, precision))
    torch.testing.assert_close(la(x_test)[1].double(), expected, rtol=1e-2, atol=0)


@pytest.mark.parametrize("structure", ["kron", "ekfac", "diag", "lowrank"])
def test_float32_is_within_one_percent_or_refused_under_any_prior(structure):
    tasks = [
        ("regression", *sine()),
        ("classification", digits()[0], *digits()[1], digits()[3][0][:20]),
    ]
    for likelihood, model, x, y, x_test in tasks:
        narrow = fitted(model, likelihood, x, y, structure)
        wide = fitted(copy.deepcopy(model).double(), likelihood, x, y, structure)
        for prior in torch.logspace(-14, 4, 19).tolist():
            narrow.prior_precision = wide.prior_precision = prior
            try:
                found = narrow._moments(x_test, "variance")[1]
            except FloatingPointError:
                assert prior < 1e-4
            else:
                torch.testing.assert_close(
                    found, wide._moments(x_test, "variance")[1], rtol=1e-2, atol=0
                )


@pytest.mark.parametrize("structure", ["diag", "full"])
def test_a_prior_for_each_weight(structure):
    model, x, y, x_test = problem("regression")
    prior, mean = 0.5 + torch.rand(67).double(), torch.randn(67).double()
    la = fitted(model, "regression", x, y, structure, prior_precision=prior, prior_mean=mean)
    precision = curvature(structure, model, "regression", x) + prior.diag()
    oracle.assert_close(
        la(x_test)[1], oracle.marginals(oracle.joint_covariance(model, x_test, precision))
    )
    oracle.assert_close(la.scatter, prior @ (la.mean - mean) ** 2)
    oracle.assert_close(la.log_det_posterior_precision, precision.logdet())
    oracle.assert_close(la.posterior_variance, precision.inverse().diagonal())
    oracle.assert_close(
        la.posterior_precision, precision if structure == "full" else precision.diag()
    )


@both
def test_the_empirical_and_monte_carlo_fishers(likelihood):
    model, x, y, _ = problem(likelihood)
    noise = 0.5 if likelihood == "regression" else 1.0
    f, J = oracle.jacobian(model, x)
    score = torch.func.grad(lambda f: oracle.log_likelihood(likelihood, f, y, noise))(f)
    rows = torch.einsum("nc,ncp->np", score, J)
    la = fitted(model, likelihood, x, y, fisher="empirical", sigma_noise=noise)
    oracle.assert_close(la.posterior_precision, rows.T @ rows + torch.eye(67))
    sampled = [
        fitted(model, likelihood, x, y, fisher="mc", fisher_samples=400, seed=s) for s in (0, 0, 1)
    ]
    assert sampled[0].H.equal(sampled[1].H)
    assert not sampled[0].H.equal(sampled[2].H)
    oracle.assert_close(sampled[0].H, oracle.ggn(model, likelihood, x), 0.05)


@pytest.mark.parametrize("structure", ["kron", "full"])
@pytest.mark.parametrize(
    ("activation", "rows", "spread"), [(nn.Softplus, 40_000, 1), (nn.ReLU, 5000, 30)]
)
def test_small_noise_with_many_rows(structure, activation, rows, spread):
    torch.manual_seed(0)
    model, x = mlp(8, 200, 1, activation=activation), spread * torch.randn(rows + 20, 8)
    found = []
    for network in (model, copy.deepcopy(model).double()):
        la = Laplace(network, "regression", "last_layer", structure, sigma_noise=1e-3)
        la.fit((x[:rows], model(x[:rows])))
        found.append(la(x[rows:])[1].double())
    torch.testing.assert_close(*found, rtol=1e-2, atol=0)


def test_a_refusal_does_not_depend_on_earlier_calls():
    model, x, y, x_test = sine()
    la = fitted(model, "regression", x, y, sigma_noise=1.5e-5)
    la.log_marginal_likelihood()
    with pytest.raises(FloatingPointError, match="float32"):
        la(x_test)


@pytest.mark.parametrize("structure", ["diag", "ekfac", "lowrank"])
def test_blocks_are_formed_within_the_budget(structure, monkeypatch):
    model, sizes, dense = (
        Net(lambda m, x: m.f(x).sum(1)[:, :2], f=nn.Linear(64, 64)),
        [],
        Outer.dense,
    )
    monkeypatch.setattr(
        Outer, "dense", lambda term: (sizes.append((j := dense(term)).nbytes), j)[1]
    )
    la, x = (
        Laplace(model, "regression", "all", structure, memory_budget=1 << 20),
        torch.randn(90, 4, 64),
    )
    la.fit((x, torch.randn(90, 2)))
    la(x)
    assert 0 < max(sizes) <= 1 << 20


@both
@pytest.mark.parametrize("subset", ["all", "subnetwork"])
def test_weight_sampled_prediction_runs_the_network_on_its_draws(likelihood, subset):
    model, x, y, x_test = problem(likelihood)
    options = {"subnetwork_indices": torch.tensor([50, 3, 33])} if subset != "all" else {}
    la = fitted(model, likelihood, x, y, "full", subset, **options)
    clone, outputs = copy.deepcopy(model), []
    for draw in la.sample(6, torch.Generator().manual_seed(0)):
        nn.utils.vector_to_parameters(draw, clone.parameters())
        outputs.append(clone(x_test).detach())
    outputs = torch.stack(outputs)
    found = la(
        x_test, "nn", link_approx="mc", n_samples=6, generator=torch.Generator().manual_seed(0)
    )
    regression = likelihood == "regression"
    expected = (outputs.mean(0), outputs.var(0)) if regression else outputs.softmax(2).mean(0)
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("structure", ["diag", "kron", "full", "lowrank"])
def test_adding_data_is_fitting_it_all(structure):
    model, x, y, x_test = problem("classification", 8)
    options = {"low_rank": 16} if structure == "lowrank" else {}
    whole = fitted(model, "classification", x, y, structure, **options)
    parts = fitted(model, "classification", x[:3], y[:3], structure, **options)
    parts.fit((x[3:], y[3:]), override=False)
    oracle.assert_close(parts(x_test), whole(x_test), 1e-7)
    oracle.assert_close(parts.log_marginal_likelihood(), whole.log_marginal_likelihood())


@every_structure
def test_continual_learning(structure):
    model, x, y, _ = problem("regression")
    la = Laplace(model, "regression", "all", structure, prior_precision=4.0, prior_mean=0.1)
    theta = nn.utils.parameters_to_vector(model.parameters()).detach()
    oracle.assert_close(
        la.log_prob(theta), torch.distributions.Normal(0.1, 0.5).log_prob(theta).sum(), 1e-7
    )
    la.fit((x, y))
    before = la.square_norm(theta + 0.1)
    nn.utils.vector_to_parameters(la.mean.add_(0.1), model.parameters())
    assert la.square_norm(theta + 0.1) == before
    la.fit((x, y), override=False)
    assert (la.square_norm(theta + 0.1), la.n_data) == (0, 24)
    assert la.square_norm(theta) > before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hessian_structure": "block"}, "hessian_structure"),
        ({"subset_of_weights": "some"}, "subset_of_weights"),
        ({"subset_of_weights": "subnetwork"}, "subnetwork_indices"),
        ({"subnetwork_names": ["0"]}, "subnetwork"),
        ({"last_layer_name": "head"}, "named 'head'"),
        ({"subset_of_weights": "subnetwork", "subnetwork_indices": [1]}, "no 'kron' structure"),
        ({"subset_of_weights": "all", "prior_precision": torch.ones(67)}, "67 entries"),
        ({"feature_reduction": "average"}, "feature_reduction"),
        ({"asdl_fisher_kwargs": {"a": 1}}, "asdl_fisher_kwargs"),
        ({"backend": type("CurvlinopsHessian", (), {})}, "CurvlinopsHessian"),
        ({"backend_kwargs": {"kfac_approx": "reduce"}}, "kfac_approx"),
        ({"fisher": "mc", "backend": type("AsdlEF", (), {})}, "ask for 'empirical'"),
        ({"fisher_samples": 3}, "fisher_samples"),
        ({"low_rank": 3}, "low_rank"),
        ({"hessian_structure": "diag", "damping": True}, "damping"),
        ({"functional_approximation": "nystrom"}, "needs"),
    ],
    ids=str,
)
def test_an_argument_with_no_meaning_is_refused_by_name(options, message):
    with pytest.raises(ValueError, match=message):
        Laplace(problem("regression")[0], "regression", **options)


def test_a_structure_too_large_for_memory_is_refused():
    with pytest.raises(MemoryError, match=r'GiB.*"kron"'):
        fitted(mlp(2, 2000, 2000, 1), "regression", torch.ones(3, 2), torch.ones(3))


@pytest.mark.parametrize("structure", ["diag", "kron"])
def test_variances_of_factored_blocks_take_a_chunk_in_one_piece(structure, monkeypatch):
    torch.manual_seed(0)
    layers = nn.Linear(40, 40), nn.Tanh(), nn.Flatten(), nn.Linear(80, 2)
    model, x = nn.Sequential(*layers).double(), torch.randn(8, 2, 40, dtype=torch.float64)
    la = fitted(model, "regression", x, model(x).detach(), structure, memory_budget=200_000)
    covariance, row_counts = la._solver.covariance, []

    def record_rows(jacobian, *arguments):
        row_counts.append(len(jacobian))
        return covariance(jacobian, *arguments)

    monkeypatch.setattr(la._solver, "covariance", record_rows)
    variances = la(x, diagonal_output=True)[1]
    assert row_counts == [8]
    precision = curvature(structure, model, "regression", x) + torch.eye(la.n_params)
    expected = oracle.marginals(oracle.joint_covariance(model, x, precision))
    oracle.assert_close(variances, expected.diagonal(0, 1, 2))
    la(x)  # covariances between outputs form the block, which three rows fill
    assert max(row_counts[1:]) == 3
