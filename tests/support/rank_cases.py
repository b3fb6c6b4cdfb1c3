"""Fits that two ranks make together, and one process makes alone. torchrun runs this file."""

import os
import runpy
import sys
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, TensorDataset

import pylla

N = 23


class Place(NamedTuple):
    """A rank, or with no group, the process that has all the data."""

    rank: int = 0
    group: object = None

    def part(self, cut, *tensors):
        rows = slice(None) if self.group is None else (slice(cut), slice(cut, None))[self.rank]
        return tuple(tensor[rows] for tensor in tensors)

    def sampler(self, data, **options):
        return None if self.group is None else DistributedSampler(data, 2, self.rank, **options)


class Branches(nn.Module):
    """Wide rows use `rare`, and use `body` in a way that has no factors."""

    def __init__(self):
        super().__init__()
        self.body, self.rare, self.never = nn.Linear(4, 5), nn.Linear(5, 5), nn.Linear(2, 2)
        self.head = nn.Linear(5, 3)

    def forward(self, x):
        if x.shape[1] == 4:
            return self.head(self.body(x).tanh())
        hidden = x[:, :4] @ self.body.weight.sin().T + self.body.bias
        return self.head(self.rare(hidden.tanh()))


class Named(nn.Sequential):
    def forward(self, batch):
        return super().forward(batch["x"] * torch.tensor(list(map(len, batch["words"])))[:, None])


def problem(likelihood="classification", kind=nn.Sequential):
    torch.manual_seed(0)
    model = kind(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3)).double()
    x = torch.randn(N, 4, dtype=torch.float64)
    return model, x, x[:, :3].sin() if likelihood == "regression" else torch.arange(N) % 3


def answers(la, x=None):
    x = torch.linspace(-2, 2, 12, dtype=torch.float64).view(3, 4) if x is None else x
    found = {"covariance": la.predictive_moments(x, joint=True)[1], "rows": la.n_data}
    if not isinstance(la, pylla.VaLLA):
        found["evidence"] = la.log_marginal_likelihood()
    return found | getattr(la, "fit_history_", {})


def laplace(structure, subset="all", **options):
    return lambda model, likelihood: pylla.Laplace(model, likelihood, subset, structure, **options)


POSTERIORS = {
    **{name: laplace(name) for name in ("diag", "kron", "ekfac", "full", "lowrank", "gp")},
    "last_layer": laplace("kron", "last_layer"),
    "subnetwork": laplace("full", "subnetwork", subnetwork_indices=torch.tensor([40, 3, 7])),
    "empirical": laplace("diag", fisher="empirical"),
    "gp_weights": laplace("gp", "last_layer"),
    "gp_subset": laplace("gp", n_subset=9),
    "gp_subset_weights": laplace("gp", "last_layer", n_subset=15),
    "ella": partial(pylla.ELLA, subsample_size=12, n_eigenvalues=5),
    "valla": partial(pylla.VaLLA, num_inducing=4),
}


def fit(name, model, likelihood, data, place, **options):
    la = POSTERIORS[name](model, likelihood)
    if name == "valla":  # with whole shards for batches, steps do not depend on the split
        options = {"iterations": 3, "start_rows": 14} | options
    la.fit(data, process_group=place.group, **options)
    return la


def shards(name, likelihood, cut, place):
    model, x, y = problem(likelihood)
    return answers(fit(name, model, likelihood, place.part(cut, x, y), place))


def sampled(name, how, place):
    model, x, y = problem()
    data = TensorDataset(x, y)
    sampler = place.sampler(data, shuffle=how != "in_order", seed=3)
    if sampler is not None and how == "batch_sampler":
        loader = DataLoader(data, batch_sampler=BatchSampler(sampler, 5, False))
    else:
        loader = DataLoader(data, N if name == "valla" else 5, sampler=sampler)
    return answers(fit(name, model, "classification", loader, place))


def validated(name, cut, place):
    model, x, y = problem("regression")
    held_out = place.part(cut, x[:7] + 0.5, y[:7])
    options = {"val_loader": held_out, "val_steps": 2}
    return answers(fit(name, model, "regression", place.part(8, x, y), place, **options))


def added(name, place):
    model, x, y = problem()
    la = fit(name, model, "classification", place.part(4, x[:10], y[:10]), place)
    la.fit(place.part(0, x[10:], y[10:]), override=False, process_group=place.group)
    return answers(la)


def ignored(name, place):
    model, x, y = problem()
    y[:8] = -100
    return answers(fit(name, model, "classification", place.part(8, x, y), place))


def routed(name, place):
    _, x, y = problem()
    batches = [(x[:9], y[:9]), (torch.cat([x, x], 1)[9:], y[9:])]
    data = batches if place.group is None else [batches[place.rank]]
    return answers(fit(name, Branches().double(), "classification", data, place), batches[1][0][:2])


def mappings(place):
    model, x, y = problem(kind=Named)
    x_own, y_own = place.part(8, x, y)
    data = {"x": x_own, "labels": y_own, "words": ["é" * (1 + label) for label in y_own.tolist()]}
    return answers(
        fit("gp", model, "classification", data, place), {"x": x[:2], "words": ["a"] * 2}
    )


def wrapped(place):
    bare, x, y = problem()
    model = bare if place.group is None else nn.parallel.DistributedDataParallel(bare)
    state = fit("kron", model, "classification", place.part(8, x, y), place).state_dict()
    la = POSTERIORS["kron"](bare, "classification")
    la.load_state_dict(state)
    # The wrapper still averages gradients.
    model(place.part(11, x[:22])[0]).square().mean().backward()
    return answers(la) | {"gradient": bare[0].weight.grad}


EQUAL = {"mappings": mappings, "wrapped": wrapped}
for name in POSTERIORS:
    EQUAL[f"{name}-uneven"] = partial(shards, name, "regression", 5)
    EQUAL[f"{name}-first_empty"] = partial(shards, name, "classification", 0)
for name in ("kron", "gp", "gp_subset", "ella"):
    for how in ("in_order", "shuffled", "batch_sampler"):
        EQUAL[f"{name}-{how}"] = partial(sampled, name, how)
EQUAL["valla-shuffled"] = partial(sampled, "valla", "shuffled")
for name in ("ella", "valla"):
    EQUAL[f"{name}-validated"] = partial(validated, name, 2)
    EQUAL[f"{name}-validated_on_one"] = partial(validated, name, 7)
    EQUAL[f"{name}-ignored"] = partial(ignored, name)
for name in ("diag", "kron", "ekfac", "full", "lowrank"):
    EQUAL[f"{name}-added"] = partial(added, name)
    EQUAL[f"{name}-ignored"] = partial(ignored, name)
    EQUAL[f"{name}-routed"] = partial(routed, name)


def streamed(place):
    """Rows from streams, and balanced ones, are not the ones that one process would draw."""
    model, x, y = problem()
    stream = [place.part(8, x, y)]
    gp = fit("gp_subset", model, "classification", stream, place)
    ella = fit("ella", model, "classification", stream, place, balanced=True)
    valla = pylla.VaLLA(model, "classification", num_inducing=4, alpha=0.5, mc_softmax_samples=4)
    valla.fit(stream, max_iterations=4, val_steps=2, process_group=place.group)
    held = torch.cat([batch.x for batch in gp._batches])
    return {"held": held, "answers": [answers(la) for la in (gp, ella, valla)]}


def attempt(la, data, place, **options):
    """The error of a second fit, and whether the first is as it was."""
    before = answers(la)["covariance"]
    try:
        la.fit(data, process_group=place.group, **options)
    except Exception as error:
        return f"{type(error).__name__}: {error}", answers(la)["covariance"].equal(before)
    return "no error", False


class Failing:
    """A shard that calls `fail` part of the way through its pass number `at`."""

    def __init__(self, batch, at, fail):
        self.batch, self.left, self.fail = batch, at, fail

    def __iter__(self):
        yield self.batch
        self.left -= 1
        if not self.left:
            self.fail()


def failing(name, at, place, fail=lambda: 1 / 0):
    model, x, y = problem()
    la = fit(name, model, "classification", own := place.part(8, x, y), place)
    return attempt(la, Failing(own, at, fail) if place.rank else [own], place)


def differing(what, place):
    model, x, y = problem()
    data, odd = place.part(8, x, y), place.rank == 1
    with torch.no_grad():
        model[2].bias += odd and what == "weights"
    model[0].bias.requires_grad_(not (odd and what == "frozen"))
    if odd and what == "layers":
        model[1] = nn.ReLU()
    structure = "diag" if odd and what == "structure" else "ekfac"
    la = pylla.Laplace(model, "classification", "all", structure)
    la.prior_precision = 1.0 + (odd and what == "prior")
    la.fit(data)
    if what == "epoch":
        rows = TensorDataset(x, y)
        data = DataLoader(rows, sampler=place.sampler(rows, seed=place.rank))
    data = {"empty": [], "spent": iter([data]) if odd else data}.get(what, data)
    return attempt(la, data, place, override=what != "earlier")


PASSES = {"diag": 1, "kron": 1, "ekfac": 2, "full": 1, "lowrank": 2, "gp": 1, "ella": 2, "valla": 3}
REFUSED = {
    "weights": "differ in the model's '2.bias'",
    "layers": "differ in the model's layer '1' (Tanh against ReLU)",
    "frozen": "differ in the parameters that require gradients",
    "structure": "differ in hessian_structure (ekfac against diag)",
    "prior": "differ in prior_precision (1.0 against 2.0)",
    "earlier": "differ in the fit to add to",
    "epoch": "do not split one data set",
    "empty": "no rows on any rank",
    "spent": "an iterator is empty after its first pass",
}


def main(folder):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/torchrun_fit.py"))
    example["main"](str(folder / "example.safetensors"))
    rank, store = int(os.environ["RANK"]), dist.FileStore(str(folder / "store"), 2)
    dist.init_process_group("gloo", None, timedelta(minutes=5), 2, rank, store)
    place = Place(rank, dist.group.WORLD)
    # Failures come first, so the rest shows that they leave the group in step.
    found = {f"raises-{name}": failing(name, at, place) for name, at in PASSES.items()}
    found |= {f"refused-{what}": differing(what, place) for what in REFUSED}
    found |= {name: case(place) for name, case in EQUAL.items()}
    found["streamed"] = streamed(place)
    torch.save(found, folder / f"{rank}.pt")
    sys.stdout.flush()
    # With any other status, torchrun would end the survivor before it could be asked.
    torch.save(failing("kron", 1, place, partial(os._exit, 0)), folder / "survivor.pt")
    os._exit(0)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
