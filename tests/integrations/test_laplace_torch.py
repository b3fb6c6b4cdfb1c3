"""The backends give the default backend's numbers, and a converted posterior the original's."""

import copy
import pickle
from functools import partial

import oracle
import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_map
from torch.utils.data import DataLoader, TensorDataset
from zoo import CASES, Net, mlp

import pylla
from pylla.linearize import Convention
from pylla.linearize.adapters import linearized

laplace = pytest.importorskip("laplace", reason="see tests/peer-requirements.txt")

from pylla.integrations.laplace_torch import PyllaEF, PyllaGGN, from_laplace  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore")
DEFAULTS = {PyllaGGN: laplace.curvature.CurvlinopsGGN, PyllaEF: laplace.curvature.CurvlinopsEF}
backends = pytest.mark.parametrize("backend", DEFAULTS)
both = pytest.mark.parametrize("likelihood", ["regression", "classification"])

LABELS = torch.arange(11) % 3
SOFT = torch.linspace(0, 9, 33).double().sin().view(11, 3).softmax(1)
WEIGHTS = torch.tensor([0.5, 2.0, 1.0]).double()
INDICES = torch.tensor([30, 3, 26, 40, 11])


def cnn():
    layers = nn.Unflatten(1, (1, 2, 2)), nn.Conv2d(1, 2, 2, padding=1), nn.Tanh(), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(18, 2, bias=False), nn.Tanh(), nn.Linear(2, 3))


def paired():
    return Net(lambda m, x: (m.f(x), m.g(x).exp()), f=mlp(4, 5, 3), g=mlp(4, 3))


def problem(likelihood, network=cnn, y=None):
    torch.manual_seed(0)
    model, x = network().double(), torch.randn(15, 4).double()
    y = (SOFT if likelihood == "regression" else LABELS) if y is None else y
    return model, DataLoader(TensorDataset(x[:11], y), batch_size=6), x[11:]


def assert_same(ours, theirs):
    if isinstance(theirs, list | tuple):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    else:
        assert ours.dtype == theirs.dtype
        oracle.assert_close(ours, theirs, 1e-6)


def same(script, backend, model, *arguments):
    assert_same(
        *(script(b, copy.deepcopy(model), *arguments) for b in (backend, DEFAULTS[backend]))
    )


def fitted(model, loader, likelihood, *arguments, **options):
    la = laplace.Laplace(model, likelihood, *arguments, **options)
    la.fit(loader)
    return la


def answers(la, x):
    torch.manual_seed(0)  # a user's own likelihood predicts by sampling
    return la(x), la.log_marginal_likelihood().double()


@backends
@both
def test_each_call_of_the_contract(backend, likelihood, device):
    def script(kind, model, x, y):
        interface, chosen = kind(model, likelihood), (LABELS[:6] + 1).to(x.device) % 3
        loss, kron = interface.kron(x, y, N=11)
        return [
            *(loss, kron.kfacs, interface.diag(x, y, N=11), interface.full(x, y, N=11)),
            interface.jacobians(x),
            interface.selected_output_jacobians(x, chosen),
            interface.selected_output_jacobians(x, torch.stack([chosen, 2 - chosen], 1)),
            interface.gradients(x, y),
        ]

    model, loader, _ = problem(likelihood)
    x, y = next(iter(loader))
    # The peer runs on the CPU: its `full` creates an identity matrix there whatever the device.
    expected = script(DEFAULTS[backend], copy.deepcopy(model), x, y)
    found = script(backend, model.to(device), x.to(device), y.to(device))
    assert_same(found, tree_map(lambda tensor: tensor.to(device), expected))


@backends
@both
@pytest.mark.parametrize(
    ("subset", "structure", "options"),
    [
        *((s, h, {}) for s in ("all", "last_layer") for h in ("diag", "kron", "full")),
        *(("subnetwork", h, {"subnetwork_indices": INDICES}) for h in ("diag", "full")),
        ("all", "kron", {"damping": True}),
        ("all", "kron", {"asdl_fisher_kwargs": {"kfac_approx": "reduce"}}),
    ],
)
def test_a_fit_and_its_predictions(backend, likelihood, subset, structure, options):
    options = options | ({"sigma_noise": 0.5} if likelihood == "regression" else {})

    def script(kind, model, loader, x):
        la = fitted(model, loader, likelihood, subset, structure, backend=kind, **options)
        return answers(la, x)

    same(script, backend, *problem(likelihood))


class Poisson(laplace.Likelihood):
    name = "poisson"

    def distribution(self, f):
        return torch.distributions.Poisson(f.exp(), validate_args=False)

    def output_hessian(self, f, y=None):
        return torch.diag_embed(f.exp())


OTHERS = {
    "class weights": (nn.CrossEntropyLoss(WEIGHTS, label_smoothing=0.1), cnn, LABELS),
    "ignored labels": (nn.CrossEntropyLoss(ignore_index=1), cnn, LABELS),
    "an ignored batch": ("classification", cnn, LABELS.where(torch.arange(11) < 6, -100)),
    "soft targets": ("classification", cnn, SOFT),
    "bernoulli": ("bernoulli", cnn, SOFT.round()),
    "known noise": (laplace.GaussianLikelihood(sigma_noise=WEIGHTS), cnn, SOFT),
    "heteroscedastic": (nn.GaussianNLLLoss(full=True), paired, SOFT),
    "a user's own": (Poisson(), cnn, SOFT.round()),
}
REFUSED = {("class weights", "kron"), ("a user's own", "kron")}  # by the default backend
OTHER_CELLS = [(k, h) for k in OTHERS for h in ("diag", "kron", "full") if (k, h) not in REFUSED]


@backends
@pytest.mark.parametrize(("name", "structure"), OTHER_CELLS)
def test_other_likelihoods(backend, name, structure):
    def script(kind, model, loader, x):
        return answers(fitted(model, loader, OTHERS[name][0], "all", structure, backend=kind), x)

    same(script, backend, *problem(*OTHERS[name]))


FUNCTIONAL = {
    "gp": lambda m, lik, **o: laplace.FunctionalLaplace(m, lik, 7, **o),
    "last-layer gp": lambda m, lik, **o: laplace.FunctionalLLLaplace(m, lik, 7, **o),
    "ella": lambda m, lik, **o: laplace.ELLA(m, lik, 9, 4, **o),
    "valla": lambda m, lik, **o: laplace.VaLLA(m, lik, "random", 3, **o),
}


def fitted_functional(method, model, loader, likelihood, **options):
    la = FUNCTIONAL[method](model, likelihood, prior_precision=0.7, **options)
    la.fit(loader, **({"iterations": 3, "lr": 0.1} if method == "valla" else {}))
    return la


@both
@pytest.mark.parametrize("method", FUNCTIONAL)
def test_the_methods_in_function_space(method, likelihood):
    def script(kind, model, loader, x):
        return fitted_functional(method, model, loader, likelihood, backend=kind)(x)

    same(script, PyllaGGN, *problem(likelihood))


@pytest.mark.parametrize("subset", ["all", "last_layer"])
def test_predictions_are_differentiable(subset):
    def script(kind, model, loader, x):
        la = fitted(model, loader, "regression", subset, backend=kind, enable_backprop=True)
        mean, covariance = la(x := x.clone().requires_grad_())
        return torch.autograd.grad(mean.sum() + covariance.sum(), x)

    same(script, PyllaGGN, *problem("regression"))


def test_marglik_training_moves_the_weights_under_the_backend():
    def script(kind, model, loader, x):
        return answers(laplace.marglik_training(model, loader, n_epochs=2, backend=kind)[0], x)

    same(script, PyllaGGN, *problem("classification"))


def test_the_monte_carlo_fisher_is_seeded_and_estimates_the_ggn():
    model, loader, _ = problem("classification")
    x, y = next(iter(loader))
    one, twin = (PyllaGGN(model, "classification", stochastic=True, num_samples=300) for _ in "ab")
    estimate, exact = one.full(x, y)[1], oracle.ggn(model, "classification", x)
    assert 1e-4 < (estimate - exact).norm() / exact.norm() < 0.1
    assert estimate.equal(twin.full(x, y)[1])
    assert not estimate.equal(twin.full(x, y)[1])


def test_a_fitted_object_can_be_pickled():
    model, loader, x = problem("classification")
    la = fitted(model, loader, "classification", "all", backend=PyllaGGN)
    assert_same(pickle.loads(pickle.dumps(la))(x), la(x))


def test_kron_gives_a_norm_its_exact_block_and_refuses_a_weight_with_no_factors():
    model, x = CASES["flat batch norm"].build()
    kron = PyllaGGN(model, "classification").kron(x, LABELS[:5], N=5)[1]
    oracle.assert_close(kron.kfacs[2][0], oracle.ggn(model, "classification", x)[25:30, 25:30])
    model, x = CASES["conv groups"].build()
    with pytest.raises(ValueError, match=r"'0\.weight' has no pair of Kronecker factors"):
        PyllaGGN(model, "classification").kron(x, LABELS[:5], N=5)


@pytest.mark.parametrize("name", ["unused", "twice", "long tokens", "time first", "conv twice"])
def test_kron_over_shared_weights_and_chunks_is_pyllas_own(name):
    model, x = CASES[name].build()
    with linearized(model, convention=Convention(class_axis=-1)) as linearizer:
        linearizer.memory_budget = 1
    loader = DataLoader(TensorDataset(x, LABELS[:5]), batch_size=3)
    la = fitted(model, loader, "classification", "all", "kron", backend=PyllaGGN)
    own = pylla.Laplace(model, "classification", "all", "kron")
    own.fit(loader)
    assert_same(answers(la, x), answers(own, x))


class Cosine(nn.Linear):
    def forward(self, x):
        return nn.functional.linear(x, nn.functional.normalize(self.weight), self.bias)


def tied(forward):
    model = Net(forward, h=nn.Linear(4, 4), f=nn.Linear(4, 4))
    model.f.weight = model.h.weight
    return model


ENDS = {
    "plain": lambda: Net(lambda m, x: m.f(m.h(x)), h=mlp(4, 4, 4), f=nn.Linear(4, 4)),
    "no bias": lambda: Net(lambda m, x: m.f(x), f=nn.Linear(4, 4, bias=False)),
    "dropout": lambda: Net(lambda m, x: m.f(m.h(x)), h=nn.Dropout(), f=nn.Linear(4, 4)),
    "squashed": lambda: Net(lambda m, x: m.f(x).tanh(), f=nn.Linear(4, 4)),
    "twice": lambda: Net(lambda m, x: m.f(m.f(x).tanh()), f=nn.Linear(4, 4)),
    "borrowed": lambda: Net(lambda m, x: m.f(x @ m.f.weight), f=nn.Linear(4, 4)),
    "tied": lambda: tied(lambda m, x: m.f(m.h(x))),
    "cosine": lambda: Net(lambda m, x: m.f(x), f=Cosine(4, 4)),
    "weight norm": lambda: Net(
        lambda m, x: m.f(x), f=nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))
    ),
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("end", ENDS)
def test_a_last_layers_jacobian_is_the_models_own(end, mode):
    model, _, x = problem("regression", ENDS[end])
    model.requires_grad_(False).f.requires_grad_(True)
    f, J = oracle.jacobian(model, x)
    backend = PyllaGGN(laplace.utils.FeatureExtractor(model, "f"), "regression", last_layer=True)
    with mode():
        assert_same(backend.last_layer_jacobians(x.clone()), (J, f))
    assert model.training


@pytest.mark.parametrize("structure", ["diag", "kron"])
def test_a_last_layers_frozen_bias_is_uncertain_as_under_the_default(structure):
    def script(kind, model, loader, x):
        model[-1].bias.requires_grad_(False)
        la = fitted(model, loader, "classification", "last_layer", structure, backend=kind)
        return answers(la, x)

    same(script, PyllaGGN, *problem("classification"))


@backends
def test_mappings_and_preference_pairs(backend):
    def script(kind, model, loader, x):
        rows = [{"input_ids": x.view(2, 2), "labels": y % 2} for x, y in loader.dataset]
        la = fitted(model, DataLoader(rows, 6), "reward_modeling", "all", "diag", backend=kind)
        expected = answers(la, x := {"input_ids": x[:, :2]})
        assert_same(answers(from_laplace(la), x), expected)
        return expected

    network = partial(Net, lambda m, x: m.f(x["input_ids"]).flatten(1), f=mlp(2, 5, 1))
    same(script, backend, *problem("classification", network))


@backends
@pytest.mark.parametrize("structure", ["diag", "kron", "full"])
@pytest.mark.parametrize(
    ("likelihood", "y"),
    [
        ("classification", torch.stack([LABELS, LABELS.where(LABELS > 0, -100)], 1)),
        ("regression", torch.stack([SOFT, -SOFT], 1)),
    ],
)
def test_outputs_at_each_position(backend, structure, likelihood, y):
    def script(kind, model, loader, x):
        return answers(fitted(model, loader, likelihood, "all", structure, backend=kind), x)

    def network():  # the second position sees the first
        return Net(
            lambda m, x: m.g(m.f(x.unflatten(1, (2, 2))).cumsum(1)), f=mlp(2, 3), g=mlp(3, 4, 3)
        )

    same(script, backend, *problem(likelihood, network, y))


def test_bad_selectors():
    model, _, x = problem("regression")
    with pytest.raises(ValueError, match=r"for 4 inputs, got \[11\]"):
        PyllaGGN(model, "regression").selected_output_jacobians(x, LABELS)
    with pytest.raises(ValueError, match="output 3 is outside the model's 3"):
        PyllaGGN(model, "regression").selected_output_jacobians(x, torch.arange(4))


@both
@pytest.mark.parametrize("backend", DEFAULTS.values())
@pytest.mark.parametrize(
    ("subset", "structure", "options"),
    [
        *((s, h, {}) for s in ("all", "last_layer") for h in ("diag", "kron", "full")),
        *(("subnetwork", h, {"subnetwork_indices": INDICES}) for h in ("diag", "full")),
    ],
)
def test_a_converted_posterior(likelihood, backend, subset, structure, options, tmp_path):
    model, loader, x = problem(likelihood)
    options = options | {"prior_precision": 0.7, "prior_mean": 0.1, "temperature": 1.3}
    options |= {"sigma_noise": 0.5} if likelihood == "regression" else {}
    la = fitted(model, loader, likelihood, subset, structure, backend=backend, **options)
    if subset == "all":
        la.prior_precision = torch.linspace(0.5, 2, la.n_layers).double()
    expected = answers(la, x)
    from_laplace(la).save(tmp_path / "posterior")
    assert_same(answers(pylla.load(tmp_path / "posterior", model), x), expected)
    assert_same(answers(la, x), expected)


@pytest.mark.parametrize("name", [name for name in OTHERS if name != "a user's own"])
def test_other_likelihoods_convert(name):
    model, loader, x = problem(*OTHERS[name])
    la = fitted(model, loader, OTHERS[name][0], "all", "diag")
    assert_same(answers(from_laplace(la), x), answers(la, x))


def test_a_gp_with_one_output_converts_to_its_own_numbers():
    model, loader, x = problem("regression", lambda: mlp(4, 5, 5, 1), SOFT[:, :1])
    la = fitted_functional("gp", model, loader, "regression", sigma_noise=0.4, temperature=1.3)
    assert_same(from_laplace(la)(x), la(x))


@both
@pytest.mark.parametrize("method", FUNCTIONAL)
def test_the_methods_in_function_space_convert(method, likelihood):
    model, loader, x = problem(likelihood)
    la = fitted_functional(method, model, loader, likelihood)
    posterior, expected = from_laplace(la), la.predictive_moments(x)
    # laplace-torch's GP drops Λ's off-diagonal, and transposes K(x, x′)'s blocks of outputs.
    if method == "gp" or (method, likelihood) == ("last-layer gp", "classification"):
        model[: -1 if method != "gp" else 0].requires_grad_(False)
        rows, prior = torch.cat([x for x, _ in la.train_loader]), 0.7 * 11 / 7
        joint = oracle.lla_covariance(model, likelihood, rows, x, prior)
        expected = expected[0], oracle.marginals(joint)
    assert_same(posterior.predictive_moments(x), expected)


def test_laplace_torchs_gp_transposes_the_blocks_between_new_and_fitted_rows():
    model, loader, x = problem("regression", lambda: mlp(4, 5, 5, 3))
    la = laplace.FunctionalLaplace(model, "regression", 11)
    la.fit(loader)
    J, new = (oracle.jacobian(model, rows)[1] for rows in (loader.dataset.tensors[0], x))
    gram, cross = torch.einsum("ncp,mdp->ncmd", J, J), torch.einsum("ncp,mdp->ncmd", new, J)
    inverse = (gram.reshape(33, 33) + torch.eye(33)).inverse()
    right, swapped = (
        k.flatten(2) @ inverse @ k.flatten(2).mT for k in (cross, cross.transpose(1, 3))
    )
    assert_same(from_laplace(la)(x)[1], new @ new.mT - right)
    assert_same(la(x)[1], new @ new.mT - swapped)
    assert (right - swapped).abs().max() > 1e-3


def test_a_converted_posterior_takes_more_data():
    model, loader, x = problem("regression", lambda: mlp(4, 3))
    posterior = from_laplace(fitted(model, loader, "regression", "all", "full", backend=PyllaGGN))
    posterior.fit((x, SOFT[:4]), override=False)
    rows = torch.cat([loader.dataset.tensors[0], x])
    oracle.assert_close(posterior.H, oracle.ggn(model, "regression", rows))


def test_what_does_not_convert():
    model, loader, _ = problem("regression")
    with pytest.raises(TypeError, match="got Sequential"):
        from_laplace(model)
    with pytest.raises(RuntimeError, match="has not been fitted"):
        from_laplace(laplace.Laplace(model, "regression"))
    with pytest.raises(ValueError, match="damping"):
        from_laplace(fitted(model, loader, "regression", "all", damping=True))
    with pytest.raises(ValueError, match="independent_outputs"):
        from_laplace(fitted_functional("gp", model, loader, "regression", independent_outputs=True))
    hessian = laplace.curvature.CurvlinopsHessian
    with pytest.raises(ValueError, match="CurvlinopsHessian"):
        from_laplace(fitted(model, loader, "regression", "all", "full", backend=hessian))
    with pytest.raises(TypeError, match="Poisson"):
        from_laplace(fitted(model, loader, Poisson(), "all", "diag"))
    la = fitted(model, loader, "regression", "all", "diag")
    model[-1].bias.data += 1
    with pytest.raises(RuntimeError, match="changed since the fit"):
        from_laplace(la)
