"""What a GPU needs: no waiting for it within a batch or step. Without one, the CPU stands in."""

import pytest
import torch
from problems import LIKELIHOODS, problem
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from pylla import Laplace, VaLLA
from pylla._utils import transfer
from pylla.posteriors.valla import replay


@pytest.fixture(autouse=True)
def asynchronous(device, monkeypatch):
    monkeypatch.setattr(transfer, "ASYNCHRONOUS", {device.type})


@pytest.mark.parametrize("structure", ["diag", "kron", "ekfac", "full"])
@pytest.mark.parametrize("likelihood", ["regression", "bernoulli", "classification"])
def test_a_fit_waits_no_more_often_on_more_batches(likelihood, structure, device):
    model, x, y, _ = problem("regression", rows=64, device=device)
    y, waits = y.softmax(1), []
    for rows in (16, 64):
        with replay.HostWaits() as found:
            Laplace(model, likelihood, "all", structure, memory_budget=9000).fit(
                (x[:rows], y[:rows])
            )
        waits.append([op for op in found.found if "_to_copy" not in op])  # the flags, each second
    assert waits[0] == waits[1]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x, y: x[-2].fill_(torch.nan), "NaN or infinity in the inputs"),
        (lambda x, y: y[-2].fill_(3), "outside the 3 classes"),
    ],
)
@pytest.mark.parametrize("structure", ["diag", "kron", "gp"])
def test_a_deferred_check_names_the_cause_and_keeps_the_earlier_fit(
    spoil, message, structure, device
):
    model, x, y, x_test = problem("classification", device=device)
    la = Laplace(model, "classification", "all", structure)
    la.fit((x, y))
    before = la(x_test)
    spoil(x, y)
    with pytest.raises(ValueError, match=message):
        la.fit((x, y))
    assert la(x_test).equal(before)


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.calls.append((op, args, kwargs or {}, op(*args, **(kwargs or {}))))
        return self.calls[-1][-1]


def recorded(step, inputs):
    """Like a CUDA graph, it repeats the recorded operations on the recorded memory."""
    buffers = [tensor.clone() for tensor in inputs]
    with Recording() as recording:
        outputs = step(*buffers)

    @torch.no_grad()
    def graph(*values):
        torch._foreach_copy_(buffers, list(values))
        for op, args, kwargs, results in recording.calls:
            if not op.is_view:
                for old, new in zip(*map(tree_leaves, (results, op(*args, **kwargs))), strict=True):
                    old.data.copy_(new)
        return outputs

    return graph


@pytest.mark.parametrize("likelihood", LIKELIHOODS)
def test_replayed_steps_are_the_steps(likelihood, device, monkeypatch):
    model, x, y, _ = problem(likelihood, rows=42, device=device)
    replays, capture = [], replay.capture if device.type == "cuda" else recorded

    def counting(step, inputs):
        graph = capture(step, inputs)
        return lambda *values: replays.append(1) or graph(*values)

    monkeypatch.setattr(replay, "capture", counting)
    found = []
    for warm_up in (2, 99):
        monkeypatch.setattr(replay, "_WARM_UP", warm_up)
        va = VaLLA(model, likelihood, "kmeans", 4)
        va.fit(
            (x[:35], y[:35]), iterations=16, batch_size=10, val_loader=(x[35:], y[35:]), val_steps=4
        )
        found.append(va.fit_history_)
    assert len(replays) == 10  # of the 12 whole batches: one to check the graph, and the last 9
    torch.testing.assert_close(*found)


def test_a_step_that_draws_numbers_is_not_replayed(device, monkeypatch):
    model, x, y, _ = problem("classification", device=device)
    monkeypatch.delattr(replay, "capture")
    va = VaLLA(model, "classification", "kmeans", 4, alpha=0.5, mc_softmax_samples=3)
    va.fit((x, y), iterations=12)
    assert len(va.fit_history_["objective"]) == 12
