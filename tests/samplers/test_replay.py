"""A tape gives autograd's bits, or is not used."""

import itertools
import math
import random
from dataclasses import dataclass
from functools import partial
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.distributions import Gamma, Normal

from pylla import samplers
from pylla.samplers.density import value_and_grad
from pylla.samplers.replay import Replay
from pylla.samplers.tape import same

MATRIX = torch.tensor([[2.0, 0.5, 0], [0.5, 1, 0.2], [0, 0.2, 3]])
LABELS = torch.tensor([2, 0, 0, 1])
LSTM = torch.nn.LSTM(1, 2, batch_first=True)


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.x = x.detach()
        return x**3

    @staticmethod
    def backward(ctx, grad):
        return grad * torch.from_numpy(3 * ctx.x.numpy() ** 2)


def in_place(x):
    y = torch.zeros(4, 3)
    y[:, 1:] += x[:, :2].exp()
    return y.mul_(x).unsqueeze_(1).sum((1, 2))


def onto_a_literal(x):
    total = torch.tensor([0.0, 0, 0, 0])
    total += x.square().sum(1)
    return total


def factorised(x):
    root = torch.linalg.cholesky(MATRIX + x.exp().diag_embed())
    return -torch.cholesky_solve(x[..., None], root).square().sum((1, 2))


def caught(x):
    try:
        return torch.linalg.cholesky(x[:1, :1] - 1.5).sum() * x.sum(1)
    except torch.linalg.LinAlgError:
        return x.sum(1)


@dataclass
class Model:
    network: torch.nn.Module
    prior: Normal
    shift: np.ndarray

    def __call__(self, x, scale=2):
        constant = math.log(scale) + np.log(2 * np.pi)
        centred = x - torch.from_numpy(self.shift)
        return self.network(x)[:, 0] + self.prior.log_prob(centred).sum(1) - constant


REPLAYED = {
    "object": partial(
        Model(torch.nn.Sequential(torch.nn.Linear(3, 1)), Normal(0, 1), np.ones(3, "float32")),
        scale=3,
    ),
    "arithmetic": lambda x: (1 - x[:, 0] / 3) ** 2 - 2 / (1 + x.exp()).sum(1) + 7 * x[:, 1],
    "products": lambda x: -((x @ MATRIX).tanh() * x).sum(1),
    "validated": lambda x: (
        Normal(x[:, 0], x[:, 1].exp()).log_prob(x[:, 2]) + Gamma(2, 1).log_prob(x[:, 1].exp())
    ),
    "indexed": lambda x: (
        x[:, LABELS].square().sum(1) - F.cross_entropy(x, LABELS, reduction="none")
    ),
    "selected": lambda x: torch.where(x > 0, x, x * x).sort(1).values.cumsum(1).amax(1),
    "mapped": torch.vmap(lambda x: -(x @ MATRIX @ x)),
    "widened": lambda x: x.double().logsumexp(1) * 0.1,
    "constant_parts": lambda x: (
        (x * (MATRIX @ MATRIX).diagonal() + torch.ones_like(x)).square().sum(1)
    ),
    "jacobian": lambda x: (
        torch.vmap(torch.func.jacrev(lambda x: (MATRIX @ x).tanh()))(x).square().sum((1, 2))
    ),
    "in_place": in_place,
    "factorised": factorised,
}
REFUSED = {
    "item": lambda x: x.sum(1) * x[0, 0].item(),
    "numpy": lambda x: x.sum(1) * float(x.detach().numpy().max() < 99),
    "tolist": lambda x: x.sum(1) * (x.tolist()[0][0] < 99),
    "masked": lambda x: x.sum(1) + x[x > 0].sum(),
    "random": lambda x: x.sum(1) * torch.rand(4, generator=torch.Generator().manual_seed(0)),
    "custom": lambda x: Cube.apply(x).sum(1),
    "large": lambda x: x.sum(1) + torch.empty(2**23 + 1).shape[0],
    "lstm": lambda x: LSTM(x[..., None])[0].sum((1, 2)),
    "onto_a_literal": onto_a_literal,
    "listed": lambda x: x.sum(1) * torch.tensor([row[0] < 2 for row in x]),
    "listed_index": lambda x: x[[0, 1, 2, 3], [(row[0] > 2).long() for row in x]],
    "split": lambda x: x.tensor_split(1 + (x[:1, 0] > 2).long(), 1)[0].sum(1),
    "printed": lambda x: x.sum(1) * ("True" in str(x > 2)),
    "caught": caught,
}


def replayed(log_prob, batch=lambda call: (), calls=28):
    """Hold each call to autograd, and tell whether the last came from a tape."""
    replay, generator = Replay(log_prob), torch.Generator().manual_seed(0)
    for call in range(calls):
        x, arguments = torch.randn(4, 3, generator=generator), batch(call)
        found = replay.value_and_grad(x, *arguments)
        assert all(map(same, found, value_and_grad(log_prob, x, *arguments)))
    return replay.tape is not None and found is replay.tape.outputs


@pytest.mark.parametrize("name", REPLAYED)
def test_ordinary_densities_are_replayed(name):
    assert replayed(REPLAYED[name])


@pytest.mark.parametrize("name", REFUSED)
def test_the_others_stay_with_autograd(name):
    assert not replayed(REFUSED[name])


OPS = [
    torch.sin,
    lambda x: x.flip(1) * x,
    lambda x: x.T.contiguous().T + 1,
    lambda x: x[:, :1].expand(-1, 3) - x / 7,
    lambda x: x.clone().clamp_(min=-0.3),
    lambda x: x.log_softmax(1),
    lambda x: torch.cat([x[:, 1:], x[:, :1].detach()], 1),
    lambda x: x.log().nan_to_num(),
]


@given(st.lists(st.sampled_from(OPS), max_size=5))
def test_any_composition(ops):
    def log_prob(x):
        for op in ops:
            x = op(x)
        return x.sum(1)

    assert replayed(log_prob, calls=21)


def test_batches_are_read_afresh_whatever_their_size():
    def log_prob(x, batch):
        return -(x @ batch["x"].T - batch["y"]).square().mean(1)

    def batch(call):
        rows = 2 if call % 5 == 4 else 3
        return ({"x": MATRIX[:rows] + call, "y": torch.full((rows,), call / 2)},)

    assert replayed(log_prob, batch)
    assert not replayed(lambda x, scale: x.sum(1) * scale, lambda call: (call // 25,))


def test_a_rare_branch_is_taken_and_keeps_the_tape():
    assert replayed(lambda x: x.sum(1) if x[0, 0] < 1 else x.square().sum(1), calls=60)


CALLS = 0


def count_globally():
    global CALLS
    CALLS += 1
    return CALLS


def count_in_a_cell():
    calls = 0

    def count():
        nonlocal calls
        calls += 1
        return calls

    return count


class Slotted:
    __slots__ = ("calls",)

    def __init__(self):
        self.calls = 0

    def __call__(self):
        self.calls += 1
        return self.calls


def count_in(store):
    def count():
        store[0] += 1
        return store[0]

    return count


def count_on(owner):
    owner.calls = 0

    def count():
        owner.calls += 1
        return owner.calls

    return count


COUNTERS = {
    "global": count_globally,
    "cell": count_in_a_cell(),
    "slot": Slotted(),
    "list": count_in([0]),
    "dict": count_in({0: 0}),
    "array": count_in(np.zeros(1)),
    "tensor": count_in(torch.zeros(1)),
    "attribute": count_on(SimpleNamespace()),
    "class": count_on(type("Settings", (), {})),
    "module": count_on(ModuleType("settings")),
    "network": count_on(torch.nn.Identity()),
    "iterator": partial(next, itertools.count()),
    "random": lambda: random.random(),
    "numpy": lambda: np.random.rand(),
    "generator": np.random.default_rng(0).random,
}


@pytest.mark.parametrize("name", COUNTERS)
def test_a_density_with_state_is_run_every_time(name):
    count = COUNTERS[name]
    assert not replayed(lambda x: x.sum(1) * (1 if count() < 1e6 else 2))


def test_a_density_that_anneals_itself_ends_at_its_target():
    count = count_in_a_cell()

    def log_prob(x):
        return -(10 if count() < 100 else 1) * x.square().sum(1) / 2

    result = samplers.hmc(log_prob, torch.zeros(32, 1), 60, 60, num_steps=3)
    assert result.draws.std().item() == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize(
    "change",
    [
        lambda settings: setattr(settings, "number", 2),
        lambda settings: setattr(settings, "tensor", torch.tensor(2.0)),
        lambda settings: settings.tensor.fill_(2),
        lambda settings: settings.tensor.data.fill_(2),
        lambda settings: setattr(settings.tensor, "data", torch.tensor(2.0)),
        lambda settings: settings.array.fill(2),
        lambda settings: settings.terms.append(2),
    ],
)
def test_a_change_between_batches_is_followed_at_once(change):
    settings = SimpleNamespace(number=1, tensor=torch.tensor(1.0), array=np.ones(1), terms=[])

    def log_prob(x, batch):
        factor = settings.number * settings.array.item() * math.prod(settings.terms)
        return x.sum(1) * (factor / settings.tensor)

    def batch(call):
        if call == 24:
            change(settings)
        return (None,)

    assert replayed(log_prob, batch, calls=24)
    replayed(log_prob, batch)


def test_a_change_that_leaves_no_trace_is_an_error():
    scale = torch.ones(())
    replay, x = Replay(lambda x: x.sum(1) * scale.exp()), torch.ones(2, 2)
    for _ in range(271):
        replay.value_and_grad(x)
    scale.data += 1
    with pytest.raises(RuntimeError, match="replay=False"):
        replay.value_and_grad(x)


@pytest.mark.filterwarnings("ignore::pylla.samplers.SamplingWarning")
@pytest.mark.parametrize(
    "run",
    [
        samplers.nuts,
        samplers.mala,
        lambda f, x, *args, **options: samplers.sghmc(
            f, x, [None], *args, step_size=0.6, **options
        ),
    ],
    ids=["nuts", "mala", "sghmc"],
)
def test_a_run_is_the_same_with_fewer_calls(run, monkeypatch):
    calls, grad = [], torch.autograd.grad
    monkeypatch.setattr(torch.autograd, "grad", lambda *a, **k: calls.append(0) or grad(*a, **k))

    def log_prob(x, batch=None):
        return (x.sqrt().log() - x).sum(1)

    result = run(log_prob, torch.ones(4, 2), 20, 40)
    few, eager = len(calls), run(log_prob, torch.ones(4, 2), 20, 40, replay=False)
    assert torch.equal(result.draws, eager.draws)
    assert result.nonfinite.any()
    assert few < 30 < len(calls) - few
    assert result.sampler.log_prob is log_prob
