"""A laplace-torch script gets the same numbers from pylla. Each test runs one script on both."""

import copy
import inspect
import re
from pathlib import Path

import pytest
import torch
from problems import LIKELIHOODS
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from zoo import Net, mlp

import pylla

laplace = pytest.importorskip("laplace", reason="see tests/peer-requirements.txt")
pytestmark = pytest.mark.filterwarnings("ignore")
both = pytest.mark.parametrize("likelihood", LIKELIHOODS)
structures = pytest.mark.parametrize("structure", ["diag", "kron", "full"])


def cnn():
    layers = nn.Conv2d(1, 2, 3, padding=1), nn.Tanh(), nn.Conv2d(2, 3, 2, stride=2), nn.Tanh()
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(12, 3))


NETWORKS = {"mlp": (lambda: mlp(4, 6, 5, 3), (4,)), "cnn": (cnn, (1, 4, 4))}
LABELS = torch.arange(23) % 3


def assert_same(ours, theirs, tolerance):
    if isinstance(theirs, list | tuple):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair, tolerance)
    else:
        scale = float(torch.as_tensor(theirs).detach().abs().max())
        torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance * scale)


def same(script, likelihood="regression", network=NETWORKS["mlp"], y=None, tolerance=1e-6):
    torch.manual_seed(0)
    model, x = network[0]().double(), torch.randn(28, *network[1]).double()
    if y is None:
        y = torch.randn(23, 3).double() if likelihood == "regression" else LABELS
    loader = DataLoader(TensorDataset(x[:23], y), batch_size=5)
    ours, theirs = (script(lib, copy.deepcopy(model), loader, x[23:]) for lib in (pylla, laplace))
    assert_same(ours, theirs, tolerance)


@both
@structures
@pytest.mark.parametrize("subset", ["all", "last_layer"])
@pytest.mark.parametrize("network", NETWORKS.values(), ids=NETWORKS)
def test_predictions_and_marginal_likelihoods(likelihood, structure, subset, network):
    def script(lib, model, loader, x):
        noise = 0.4 if likelihood == "regression" else 1.0
        la = lib.Laplace(model, likelihood, subset, structure, noise, 0.7, 0.1, 1.3)
        la.fit(loader)
        found = [
            la(x),
            la.log_marginal_likelihood(),
            la.log_likelihood,
            la.loss,
            la.log_prob(la.mean + 0.1),
        ]
        if likelihood == "regression":
            found += [la(x, joint=True), la(x, diagonal_output=True)]
        else:
            found += [la(x, link_approx=link) for link in ("bridge", "bridge_norm")]
        la.prior_precision = torch.linspace(0.5, 2, la.n_layers if subset == "all" else 1).double()
        return [*found, la(x), la.log_marginal_likelihood()]

    same(script, likelihood, network)


@both
@structures
def test_tuning(likelihood, structure):
    def script(lib, model, loader, x):
        la, found = lib.Laplace(model, likelihood, "all", structure), []
        la.fit(loader)
        for prior_structure in ("scalar", "layerwise"):
            la.optimize_prior_precision(n_steps=15, prior_structure=prior_structure)
            found.append(la.prior_precision)
        return found

    same(script, likelihood)


@both
def test_a_validation_grid(likelihood):
    def script(lib, model, loader, x):
        la = lib.Laplace(model, likelihood)
        la.fit(loader)
        la.optimize_prior_precision(method="gridsearch", val_loader=loader, grid_size=17)
        return la.prior_precision

    same(script, likelihood)


@both
@structures
def test_the_empirical_fisher_and_added_data(likelihood, structure):
    def script(lib, model, loader, x):
        options = {"backend": laplace.curvature.CurvlinopsEF}
        options |= {"sigma_noise": 0.5} if likelihood == "regression" else {}
        la = lib.Laplace(model, likelihood, "all", structure, **options)
        la.fit(loader)
        la.fit(DataLoader(TensorDataset(x, loader.dataset.tensors[1][:5]), 2), override=False)
        return la(x), la.log_marginal_likelihood()

    same(script, likelihood)


def test_damping():
    def script(lib, model, loader, x):
        la = lib.KronLaplace(model, "classification", prior_precision=2.0, damping=True)
        la.fit(loader)
        return la(x), la.log_marginal_likelihood()

    same(script, "classification")


@pytest.mark.parametrize("structure", ["diag", "full"])
def test_a_subnetwork(structure):
    def script(lib, model, loader, x):
        indices = torch.tensor([70, 3, 26, 40, 81])
        la = lib.Laplace(
            model, "classification", "subnetwork", structure, subnetwork_indices=indices
        )
        la.fit(loader)
        return la(x), la.log_marginal_likelihood(), la.posterior_precision, la.mean.detach()

    same(script, "classification")


WEIGHTS = torch.tensor([0.5, 2.0, 1.0]).double()
SOFT = torch.linspace(0, 9, 69).double().sin().view(23, 3).softmax(1)
PAIRED = (lambda: Net(lambda m, x: (m.f(x), m.g(x).exp()), f=mlp(4, 5, 3), g=mlp(4, 3)), (4,))
PAIRS = (lambda: Net(lambda m, x: m.f(x).flatten(1), f=mlp(4, 5, 1)), (2, 4))
OTHERS = {
    "class weights": (nn.CrossEntropyLoss(WEIGHTS, label_smoothing=0.1), NETWORKS["mlp"], LABELS),
    "ignored labels": (nn.CrossEntropyLoss(ignore_index=1), NETWORKS["mlp"], LABELS),
    "soft targets": ("classification", NETWORKS["mlp"], SOFT),
    "bernoulli": (nn.BCEWithLogitsLoss(pos_weight=WEIGHTS), NETWORKS["mlp"], SOFT),
    "heteroscedastic": (nn.GaussianNLLLoss(), PAIRED, SOFT),
    "rewards": ("reward_modeling", PAIRS, LABELS % 2),
}


@pytest.mark.parametrize(("likelihood", "network", "y"), OTHERS.values(), ids=OTHERS)
def test_other_likelihoods(likelihood, network, y):
    def script(lib, model, loader, x):
        la = lib.Laplace(model, likelihood, "all", "diag")
        la.fit(loader)
        return la(x[:, 0] if network is PAIRS else x), la.log_marginal_likelihood()

    same(script, network=network, y=y)


def test_the_gp_on_a_subset_in_regression():
    def script(lib, model, loader, x):
        la = lib.Laplace(model, "regression", "all", "gp", n_subset=9, sigma_noise=0.5, seed=3)
        la.fit(loader)
        return la(x), la(x, joint=True)

    same(script, network=(lambda: mlp(4, 6, 3), (4,)))


@both
def test_marglik_training(likelihood):
    def script(lib, model, loader, x):
        la, _, margliks, losses = lib.marglik_training(model, loader, likelihood, n_epochs=3)
        return la(x), la.prior_precision, margliks, losses

    same(script, likelihood, tolerance=1e-5)


def test_the_migration_page_covers_every_public_name_and_argument():
    page = (Path(__file__).parents[1] / "docs" / "migration.md").read_text().replace("```", "")
    wanted = set(laplace.__all__)
    for name in laplace.__all__:
        item = getattr(laplace, name)
        functions = [item] if inspect.isfunction(item) else []
        if inspect.isclass(item) and issubclass(item, laplace.BaseLaplace):
            wanted |= {member for member in dir(item) if not member.startswith("_")}
            functions = [item.__init__, item.__call__, item.fit, item.optimize_prior_precision]
        for function in functions:
            wanted |= set(inspect.signature(function).parameters) - {"self", "args", "kwargs"}
    assert not wanted - set(re.findall(r"\w+", " ".join(re.findall(r"`[^`]+`", page))))
