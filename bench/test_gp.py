"""`pylla.gp` beside GPyTorch's Cholesky-based models, both in float64 and on the same kernel."""

from functools import partial

import pytest
import torch

from pylla.bench import measure
from pylla.bench.measure import settle
from pylla.gp import GPRegressor, SparseGP

gpytorch = pytest.importorskip("gpytorch")

FEATURES, SPARSE_ROWS, SIGMA, LR = 8, 20_000, 0.3, 0.01
# Rows in a step, inducing inputs, and test rows.
SIZES = {
    "exact 200": (200, 0, 200),
    "exact 2000": (2000, 0, 2000),
    "sparse 100": (256, 100, 2000),
    "sparse 500": (1024, 500, 10_000),
}


def draw(rows, seed):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(rows, FEATURES + 1, generator=generator, dtype=torch.float64)
    return x[:, 1:].contiguous(), x[:, 1:].sin().sum(1) / 2 + SIGMA * x[:, 0]


def covariance(name):
    base = getattr(gpytorch.kernels, f"{name}Kernel")(ard_num_dims=FEATURES)
    kernel = gpytorch.kernels.ScaleKernel(base)
    kernel.double().base_kernel.lengthscale = 2.0
    return kernel


class Prior:
    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(x.new_zeros(len(x)), self.kernel(x))


class Exact(Prior, gpytorch.models.ExactGP):
    pass


class Variational(Prior, gpytorch.models.ApproximateGP):
    def __init__(self, z):
        q = gpytorch.variational.CholeskyVariationalDistribution(len(z))
        super().__init__(gpytorch.variational.VariationalStrategy(self, z, q))


def descend(optimizer, objective):
    optimizer.zero_grad()
    (-objective).backward()
    optimizer.step()
    return objective.item()


def gpytorch_model(x, y, inducing, name):
    likelihood = gpytorch.likelihoods.GaussianLikelihood().double()
    likelihood.noise = SIGMA**2
    model = Variational(x[:inducing]).double() if inducing else Exact(x, y, likelihood)
    model.kernel = covariance(name)
    if inducing:
        objective = gpytorch.mlls.VariationalELBO(likelihood, model, SPARSE_ROWS)
    else:
        objective = gpytorch.mlls.ExactMarginalLogLikelihood(likelihood, model)
    return model, objective, torch.optim.Adam(objective.parameters(), LR, fused=True)


def with_gpytorch(x, y, inducing, name):
    model, objective, optimizer = gpytorch_model(x, y, inducing, name)

    def step():
        return descend(optimizer, objective(model(x), y))

    @torch.no_grad()
    def predict(x_test):
        if model.training:
            model.eval()
        posterior = model(x_test)
        return posterior.mean, posterior.variance

    return step, predict


def with_pylla(x, y, inducing, name):
    if inducing:
        gp = SparseGP(covariance(name), inducing=x[:inducing], sigma_noise=SIGMA)
        gp.fit(x, y, iterations=0)
    else:
        gp = GPRegressor(covariance(name), sigma_noise=SIGMA).fit(x, y, max_iterations=0)
        optimizer = torch.optim.Adam(gp.parameters(), LR, fused=True)

    def step():
        if inducing:
            return gp.step(x, y, SPARSE_ROWS, lr=LR)
        return descend(optimizer, gp.log_marginal_likelihood() / len(x))

    return step, lambda x_test: [part.flatten() for part in gp(x_test)]


CONTENDERS = {"pylla": with_pylla, "gpytorch": with_gpytorch}


@pytest.fixture(autouse=True, scope="module")
def _cholesky_on_every_core():
    settle()
    with gpytorch.settings.fast_computations(False, False, False):
        yield


def test_the_exact_contenders_agree():
    results = []
    for build in CONTENDERS.values():
        step, predict = (build(*draw(200, 0), 0, "RBF")[index] for index in range(2))
        results.append((step(), *predict(draw(50, 1)[0])))
    torch.testing.assert_close(*results, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("name", ["RBF", "RQ", "Matern"])
def test_speed(record, name, size):
    rows, inducing, test_rows = SIZES[size]
    x_test, times = draw(test_rows, 1)[0], []
    for build in CONTENDERS.values():
        step, predict = build(*draw(rows, 0), inducing, name)
        assert torch.tensor(step()).isfinite()
        (stepping,) = measure.median(step, settings=measure.Settings(), least=3)
        assert (predict(x_test)[1] > 0).all()
        (predicting,) = measure.median(
            partial(predict, x_test), settings=measure.Settings(), least=3
        )
        times.append((stepping, predicting))
    for job, pair in zip(
        ("a step", f"predict {test_rows:,} rows"), zip(*times, strict=True), strict=True
    ):
        record(f"{size}, {name}: {job}", *pair, against="GPyTorch", at_least=2)


@pytest.mark.parametrize(
    ("contender", "steps"), [("pylla", 300), ("gpytorch", 300), ("gpytorch", 900)]
)
def test_a_whole_sparse_fit(benchmark, contender, steps):
    """Both take pylla's default rate and its schedule. The ELBO goes into `extra_info`."""
    x, y = draw(SPARSE_ROWS, 0)

    def fit():
        if contender == "pylla":
            gp = SparseGP(covariance("RBF"), inducing=x[:100], sigma_noise=SIGMA)
            gp.fit(x, y, iterations=steps)
            return lambda: gp.objective(x, y) / len(x)
        model, objective, optimizer = gpytorch_model(x, y, 100, "RBF")
        batches = torch.randint(len(x), (steps, 256), generator=torch.Generator().manual_seed(0))
        for index, rows in enumerate(batches):
            optimizer.param_groups[0]["lr"] = 0.05 * min(1, 2 - 2 * index / steps)
            descend(optimizer, objective(model(x[rows]), y[rows]))
        return lambda: objective(model(x), y).item()

    benchmark.group = "a whole sparse fit"
    benchmark.extra_info["elbo"] = elbo = benchmark.pedantic(fit)()
    assert elbo > -1
