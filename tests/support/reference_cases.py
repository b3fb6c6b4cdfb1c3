"""A small seeded problem for every posterior, and the outputs that tests/regression records.

Only public names appear here, so that the cases outlive a refactoring. To record the cases that
the fixture lacks, run `python -P tests/support/reference_cases.py`. To record a case again after
an intended change of its results, pass its name.
"""

import json
import sys
import warnings
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

import pylla
from pylla import gp, samplers, variational

FIXTURE_PATH = Path(__file__).parents[1] / "regression" / "reference_outputs.json"
LIKELIHOODS = "regression", "classification"


class Problem(NamedTuple):
    model: nn.Module
    likelihood: str
    train_data: tuple[Tensor, Tensor]
    validation_data: tuple[Tensor, Tensor]
    x_test: Tensor
    hyperparameters: dict[str, float]


def create_generator(seed=0):
    return torch.Generator().manual_seed(seed)


def create_problem(likelihood, dtype):
    """A network of 39 weights, and targets drawn from its own predictive distribution."""
    # Unlike float32 draws, float64 draws do not depend on the instruction set.
    draw_normal = partial(torch.randn, generator=create_generator(), dtype=torch.float64)
    layers = nn.Conv1d(1, 2, 2), nn.Tanh(), nn.Flatten(), nn.Linear(4, 3)
    model = nn.Sequential(*layers, nn.LayerNorm(3, eps=1.0), nn.Tanh(), nn.Linear(3, 3)).double()
    for parameter in model.parameters():
        parameter.data = draw_normal(parameter.shape)
    x = draw_normal(42, 1, 3)
    outputs, noise = model(x).detach(), draw_normal(42, 3)
    y = {
        "regression": (outputs + 0.3 * noise).to(dtype),
        "classification": (outputs - outputs.mean(0) + noise).argmax(1),
        "bernoulli": (outputs + noise > 0).to(dtype),
    }[likelihood]
    train_data, validation_data, (x_test, _) = zip(
        x.to(dtype).split([24, 16, 2]), y.split([24, 16, 2]), strict=True
    )
    hyperparameters = {"prior_precision": 2.0, "temperature": 1.5}
    hyperparameters |= {"sigma_noise": 0.4} if likelihood == "regression" else {}
    return Problem(
        model.to(dtype), likelihood, train_data, validation_data, x_test, hyperparameters
    )


def compute_predictions(posterior, problem, links):
    x, outputs = problem.x_test, {}
    outputs["mean"], outputs["covariance"] = posterior.predictive_moments(x)
    outputs["cross_covariance"] = posterior.predictive_moments(x, joint=True)[1][:3, 3:]
    for link in links if problem.likelihood != "regression" else ():
        outputs[f"link_{link}"] = posterior(
            x, link_approx=link, n_samples=5, generator=create_generator()
        )
    outputs["functional_samples"] = posterior.functional_samples(
        x, n_samples=5, generator=create_generator()
    )[:2]
    return outputs


def compute_network_predictions(posterior, problem, links=None):
    outputs = compute_predictions(posterior, problem, links or posterior.likelihood.links)
    x = problem.x_test
    if problem.likelihood == "regression":
        outputs["variance"] = posterior(x, diagonal_output=True)[1]
    else:
        outputs["predictive_samples"] = posterior.predictive_samples(
            x, n_samples=5, generator=create_generator()
        )[0]
    return outputs | {"hyperparameters": get_hyperparameters(posterior)}


def get_hyperparameters(posterior):
    return torch.cat([posterior.prior_precision, posterior.sigma_noise[None]])


def compute_laplace_outputs(posterior, problem):
    """Predictions and the marginal likelihood, and then the result of each way to tune."""
    outputs = compute_network_predictions(posterior, problem)
    outputs["log_marginal_likelihood"] = posterior.log_marginal_likelihood()
    posterior.optimize_prior_precision(n_steps=5)
    outputs["tuned_by_ascent"] = get_hyperparameters(posterior)
    # The default grid's end is flat, so its minimum may depend on rounding: record the scores.
    scores = posterior.optimize_hyperparameters(problem.validation_data)
    outputs["validation_scores"] = torch.tensor(scores[10:41:10], dtype=torch.float64)
    posterior.optimize_hyperparameters(problem.validation_data, [0.1, 1.0, 10.0, 100.0])
    outputs["tuned_on_validation_data"] = get_hyperparameters(posterior)
    posterior.optimize_hyperparameters(train_loader=problem.train_data)
    outputs["tuned_on_training_data"] = get_hyperparameters(posterior)
    return outputs


def fit_laplace(problem, subset, structure, **options):
    if subset == "subnetwork" and structure in ("kron", "ekfac"):
        options["subnetwork_names"] = ["0", "6"]
    elif subset == "subnetwork":
        options["subnetwork_indices"] = torch.tensor([0, 3, 5, 9, 14, 22, 28, 33, 37])
    options |= {"low_rank": 6} if structure == "lowrank" else {}
    posterior = pylla.Laplace(
        problem.model, problem.likelihood, subset, structure, **problem.hyperparameters, **options
    )
    posterior.fit(problem.train_data)
    return posterior


def run_laplace(problem, subset, structure, **options):
    posterior, outputs = fit_laplace(problem, subset, structure, **options), {}
    if structure != "gp":
        samples = posterior.sample(2, create_generator())
        if subset != "subnetwork":
            outputs["log_prob"] = torch.stack([posterior.log_prob(sample) for sample in samples])
        # Draws in a Kronecker eigenbasis depend on the signs that LAPACK gives its vectors.
        if structure not in ("kron", "ekfac"):
            outputs["weight_samples"] = samples[0, ::3]
            outputs["forward_mode_samples"] = posterior.functional_samples(
                problem.x_test, n_samples=1, generator=create_generator()
            )
            prediction = posterior(
                problem.x_test, "nn", link_approx="mc", n_samples=3, generator=create_generator()
            )
            outputs["nn"] = prediction[-1] if problem.likelihood == "regression" else prediction
    return outputs | compute_laplace_outputs(posterior, problem)


def run_layerwise_tuning(problem):
    posterior = fit_laplace(problem, "all", "kron")
    posterior.optimize_prior_precision(n_steps=5, prior_structure="layerwise")
    return compute_network_predictions(posterior, problem)


def run_ella(problem, validates):
    posterior = pylla.ELLA(problem.model, problem.likelihood, 12, 5, **problem.hyperparameters)
    options = {"val_loader": problem.validation_data, "batch_size": 8} if validates else {}
    posterior.fit(problem.train_data, **options)
    history = {"val_nll": posterior.fit_history_["val_nll"]} if validates else {}
    return history | compute_laplace_outputs(posterior, problem)


def run_valla(problem, inducing, validates=False, start="closed_form", **options):
    posterior = pylla.VaLLA(problem.model, problem.likelihood, inducing, 4, **options)
    val_loader = problem.validation_data if validates else None
    posterior.fit(problem.train_data, iterations=4, val_loader=val_loader, val_steps=2, start=start)
    outputs = {key: values for key, values in posterior.fit_history_.items() if values}
    outputs["inducing_locations"] = posterior.inducing_locations
    return outputs | compute_network_predictions(posterior, problem)


def run_variational(problem, name, **options):
    posterior = getattr(variational, name)(problem.model, problem.likelihood, **options)
    posterior.fit(problem.train_data, iterations=4)
    outputs = {"objective": posterior.fit_history_["objective"]}
    outputs["weight_samples"] = posterior.sample(1, create_generator())[0, ::3]
    return outputs | compute_network_predictions(posterior, problem, ("mc", "probit"))


def run_sampler(problem, name, linearised=False):
    density = samplers.LogPosterior(
        *(problem.model, problem.likelihood, problem.train_data),
        **problem.hyperparameters,
        linearised=linearised,
    )
    arguments = [density.batches(8)] if name == "sgld" else []
    options = {"step_size": 1e-4 if name == "sgld" else 0.01}
    options |= {"hmc": {"num_steps": 3}, "nuts": {"max_depth": 3}}.get(name, {})
    result = getattr(samplers, name)(density, density.start(2), *arguments, 0, 4, **options)
    outputs = {"log_density": density(result.draws[:, -1])}
    posterior = density.posterior(result.draws)
    return outputs | compute_network_predictions(posterior, problem, ("mc", "probit"))


def run_sample_then_optimise(problem):
    laplace = fit_laplace(problem, "all", "diag")
    posterior = samplers.sample_then_optimise(laplace, problem.train_data, 6, tolerance=1e-9)
    return compute_network_predictions(posterior, problem, ("mc", "probit"))


class SquaredExponential(nn.Module):
    def __init__(self):
        super().__init__()
        self.log_scales = nn.Parameter(torch.zeros(2, dtype=torch.float64))

    def forward(self, x1, x2):
        variance, length = self.log_scales.exp()
        return variance * (-0.5 * (x1[:, None] - x2).square().sum(2) / length**2).exp()


def compute_gp_outputs(process, problem):
    outputs = {"hyperparameters": torch.cat([p.detach().flatten() for p in process.parameters()])}
    return outputs | compute_predictions(process, problem, ("mc", "probit"))


def run_exact_gp(problem):
    if problem.likelihood == "regression":
        process = gp.GPRegressor(SquaredExponential(), mean=0.1)
    else:
        process = gp.GPClassifier(SquaredExponential(), problem.likelihood)
    process.fit(*problem.train_data, max_iterations=0)
    outputs = {"initial_log_marginal_likelihood": process.log_marginal_likelihood()}
    process.fit(*problem.train_data, max_iterations=2)
    outputs["log_marginal_likelihood"] = process.log_marginal_likelihood()
    return outputs | compute_gp_outputs(process, problem)


def run_sparse_gp(problem, **options):
    if not options.get("learn_mean", True):
        options["mean"] = problem.model
    process = gp.SparseGP(SquaredExponential(), problem.likelihood, 4, **options)
    process.fit(*problem.train_data, iterations=3, batch_size=12)
    outputs = {"objective": [*process.fit_history_, process.objective(*problem.train_data)]}
    return outputs | compute_gp_outputs(process, problem)


_RUNNERS = {
    **{
        f"{subset}-{structure}": partial(run_laplace, subset=subset, structure=structure)
        for subset in ("all", "last_layer", "subnetwork")
        for structure in ("diag", "kron", "ekfac", "full", "lowrank", "gp")
    },
    "all-kron-damping": partial(run_laplace, subset="all", structure="kron", damping=True),
    "all-kron-layerwise": run_layerwise_tuning,
    "all-diag-mc": partial(run_laplace, subset="all", structure="diag", fisher="mc"),
    "all-full-empirical": partial(run_laplace, subset="all", structure="full", fisher="empirical"),
    "all-gp-function_space": partial(run_laplace, subset="all", structure="gp", n_subset=8),
    "ella": partial(run_ella, validates=False),
    "ella-validation": partial(run_ella, validates=True),
    "valla": partial(run_valla, inducing="kmeans"),
    "valla-validation": partial(run_valla, inducing="random", validates=True),
    "valla-identity": partial(
        run_valla, inducing="random", start="identity", alpha=0.5, mc_softmax_samples=4
    ),
    "mean_field": partial(run_variational, name="MeanField"),
    "mean_field-prior": partial(run_variational, name="MeanField", prior_precision=2.0),
    "gaussian_dropout": partial(run_variational, name="GaussianDropout", adaptive=True),
    "sparse_dropout": partial(run_variational, name="SparseVariationalDropout"),
    "hmc-linearised": partial(run_sampler, name="hmc", linearised=True),
    "nuts": partial(run_sampler, name="nuts"),
    "sgld": partial(run_sampler, name="sgld"),
    "sample_then_optimise": run_sample_then_optimise,
    "exact_gp": run_exact_gp,
    "sparse_gp": run_sparse_gp,
    "sparse_gp-decoupled": partial(run_sparse_gp, mean_inducing=3),
    "sparse_gp-fixed_mean": partial(run_sparse_gp, learn_mean=False),
}

# Each case's name is "runner/likelihood/dtype".
CASES = [
    *(f"{runner}/{likelihood}/float64" for runner in _RUNNERS for likelihood in LIKELIHOODS),
    *(f"{runner}/bernoulli/float64" for runner in ("all-kron", "valla", "exact_gp")),
    *(
        f"{runner}/{likelihood}/float32"
        for runner in ("last_layer-kron", "all-diag", "all-full", "all-gp-function_space", "ella")
        for likelihood in LIKELIHOODS
    ),
]


def compute_outputs(case):
    """The outputs of one of `CASES` by name, each as a float64 vector."""
    runner, likelihood, dtype = case.split("/")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # runs this short do not converge
        outputs = _RUNNERS[runner](create_problem(likelihood, getattr(torch, dtype)))
    return {
        name: torch.as_tensor(value, dtype=torch.float64).detach().flatten()
        for name, value in outputs.items()
    }


def record_outputs(replaced_cases):
    """Write the fixture, with a line for each case. Recorded cases change only if listed."""
    recorded = json.loads(FIXTURE_PATH.read_text()) if FIXTURE_PATH.exists() else {}
    for case in {*replaced_cases, *(set(CASES) - set(recorded))}:
        recorded[case] = {
            name: [float(f"{value:.9g}") for value in values.tolist()]
            for name, values in compute_outputs(case).items()
        }
    lines = (f'"{case}":{json.dumps(recorded[case], separators=(",", ":"))}' for case in CASES)
    FIXTURE_PATH.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    record_outputs(sys.argv[1:])
