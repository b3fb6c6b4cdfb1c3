"""The jobs of the part `gpu`, on reduced models."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

import pylla
from pylla.bench import eight_schools, measure, model_jobs, nuts_job, suite
from pylla.bench.large_models import ARCHITECTURES
from pylla.bench.measure import Settings
from pylla.bench.oracle import WrongResult
from pylla.bench.workloads import mlp

REDUCED = Settings(seconds=1e-4, scale=0.01)


def run_job(name, settings=REDUCED):
    return [entry for _, _, entry in suite.tasks(settings, None, {})[f"gpu/{name}"]()]


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers")


@pytest.fixture
def small_memory_budget(monkeypatch):
    """At the default budget, a fit would join hundreds of reduced batches between checkpoints."""
    monkeypatch.setattr(model_jobs, "Laplace", partial(pylla.Laplace, memory_budget=2**20))


@pytest.mark.usefixtures("transformers", "small_memory_budget")
@pytest.mark.parametrize(
    ("name", "goal", "entry_count"),
    [
        ("kfac-resnet18", 2.2, 3),
        ("kfac-bert", 1.5, 3),
        ("clipping-bert-bfloat16", 1.15, 1),
        ("clipping-vit-float32", 1.15, 1),
        ("last-layer-bert-float32", 1.15, 1),
        ("last-layer-vit-bfloat16", 1.15, 1),
    ],
)
def test_job_reports_its_cost_in_baseline_passes(name, goal, entry_count, device):
    entries = run_job(name, Settings(device, seconds=1e-4, scale=0.01))
    first = entries[0]
    assert (len(entries), first["at_most"], first["scale"]) == (entry_count, goal, 0.01)
    assert first["ratio"] == first["ours"] / first["peer"] > 0
    assert first["title"].startswith("reduced")


@pytest.mark.usefixtures("transformers", "small_memory_budget")
@pytest.mark.parametrize(
    ("name", "owner", "attribute"),
    [
        ("kfac-bert", pylla.ParametricLaplace, "square_norm"),
        ("clipping-vit-float32", model_jobs, "per_sample_gradient_norms"),
        ("last-layer-bert-float32", pylla.Posterior, "__call__"),
        ("last-layer-bert-float32", pylla.Posterior, "predictive_moments"),
    ],
)
def test_result_with_2_percent_error_is_not_timed(name, owner, attribute, monkeypatch):
    original = getattr(owner, attribute)

    def perturb_result(*args):
        result = original(*args)
        return (result[0], 1.02 * result[1]) if isinstance(result, tuple) else 1.02 * result

    monkeypatch.setattr(owner, attribute, perturb_result)
    with pytest.raises(WrongResult):
        run_job(name)


@pytest.mark.usefixtures("transformers")
@pytest.mark.parametrize(
    ("name", "parameter_count"),
    [("resnet18", 11_689_512), ("bert", 109_483_778), ("vit", 86_567_656)],
)
def test_full_size_models_have_the_published_parameter_counts(name, parameter_count):
    problem = ARCHITECTURES[name].build_problem(Settings(torch.device("meta"), scale=16))
    assert sum(p.numel() for p in problem.model.parameters()) == parameter_count
    assert len(problem.draw_batch()[0]) == ARCHITECTURES[name].batch_size


def test_clipped_sum_equals_a_loop_over_examples():
    torch.manual_seed(0)
    model, y = mlp(3, 4, 2), torch.randint(2, (8,))
    x = torch.randn(8, 3) * torch.logspace(-1, 1, 8)[:, None]
    losses = F.cross_entropy(model(x), y, reduction="none")
    gradients = [
        torch.autograd.grad(loss, model.parameters(), retain_graph=True) for loss in losses
    ]
    gradients = torch.stack([torch.nn.utils.parameters_to_vector(g) for g in gradients])
    assert gradients.norm(dim=1).min() < 1 < gradients.norm(dim=1).max()
    found = torch.nn.utils.parameters_to_vector(model_jobs.compute_clipped_sum(model, x, y))
    torch.testing.assert_close(found, gradients.renorm(2, 0, 1).sum(0))


@pytest.mark.parametrize("memory_budget", [2**12, 2**16])
def test_marginal_time_excludes_probes_whether_batches_are_split_or_joined(
    memory_budget, monkeypatch
):
    model, batch = mlp(3, 4, 2), (torch.randn(32, 3), torch.randint(2, (32,)))
    clock = []
    model.register_forward_hook(lambda _, __, outputs: clock.append(len(outputs)))
    monkeypatch.setattr(measure, "read_clock", lambda _: sum(clock))
    monkeypatch.setattr(model_jobs, "Laplace", partial(pylla.Laplace, memory_budget=memory_budget))
    loader = model_jobs._fit_kfac(model, batch, "mc", 5, aborts=True)[1]
    assert loader.compute_batch_seconds() == 32
    assert (loader.checkpoints[-1][0] > 5) == (memory_budget == 2**16)


@pytest.mark.parametrize(("name", "package"), [("kfac-bert", "transformers"), ("nuts", "numpyro")])
def test_missing_package_is_recorded_as_a_skip(name, package, monkeypatch):
    monkeypatch.setattr(measure, "find_spec", lambda _: None)
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    assert run_job(name) == [{"skipped": f"{package} is not installed"}]


def test_exact_eight_schools_moments_match_posteriordb():
    """θ₁, μ and τ, from the 10,000 reference draws of `eight_schools_noncentered`."""
    mean, deviation = eight_schools.compute_exact_moments()
    assert mean[[0, 8, 9]].tolist() == pytest.approx([6.151, 4.411, 3.602], abs=0.1)
    assert deviation[[0, 8, 9]].tolist() == pytest.approx([5.616, 3.309, 3.198], abs=0.1)


def test_draw_check_accepts_nuts_and_rejects_shifted_draws(device):
    torch.manual_seed(0)
    init = torch.randn(32, eight_schools.DIMENSION, device=device)
    draws = eight_schools.constrain_draws(nuts_job._build_pylla_run(init)().cpu().double())
    nuts_job.check_draws("pylla", draws, effective_count=2000)
    with pytest.raises(WrongResult, match="pylla's draws"):
        nuts_job.check_draws("pylla", draws + 1, effective_count=2000)
