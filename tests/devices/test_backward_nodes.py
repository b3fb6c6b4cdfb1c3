"""The batched backward pass on the autograd nodes of every backend."""

import cudnn_emulation
import oracle
import pytest
import torch
from torch import nn

import pylla
from pylla.linearize.tracing import batched_backward


def make_batch_norm_problem(device="cpu"):
    """A float64 CNN with non-trivial batch norm statistics, and its inputs."""
    torch.manual_seed(0)
    norm = nn.BatchNorm2d(4, eps=0.3)
    for tensor in (norm.weight.data, norm.bias.data, norm.running_mean, norm.running_var):
        tensor.uniform_(0.5, 2.0)
    layers = nn.Conv2d(2, 4, 2), norm, nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(16, 3)
    model = nn.Sequential(*layers).to(device, torch.float64).eval()
    return model, torch.randn(6, 2, 5, 5).to(device, torch.float64)


def assert_exact_covariance(model, x):
    posterior = pylla.Laplace(model, "regression", "all", "full")
    posterior.fit((x, model(x).detach()))
    expected = oracle.marginals(oracle.lla_covariance(model, "regression", x, 2 * x))
    oracle.assert_close(posterior(2 * x)[1], expected)


@pytest.mark.parametrize("name", batched_backward.RULES)
def test_node_class_has_every_attribute_that_its_rule_reads(name):
    assert batched_backward.RULES[name].supports(getattr(torch._C._functions, name))


def test_batch_norm_of_the_device_gives_the_exact_covariance(device):
    assert_exact_covariance(*make_batch_norm_problem(device))


@pytest.mark.parametrize("backend", ["cudnn", "miopen"])
def test_vendor_batch_norm_node_uses_its_rule(backend, monkeypatch):
    model, x = make_batch_norm_problem()
    name, node_names = f"{backend.capitalize()}BatchNormBackward0", set()
    rule = batched_backward.RULES[name]

    def record_node(node, *arguments):
        node_names.add(node.name())
        return rule.formula(node, *arguments)

    monkeypatch.setitem(batched_backward.RULES, name, rule._replace(formula=record_node))
    with cudnn_emulation.emulate_batch_norm(backend):
        assert_exact_covariance(model, x)
    assert node_names == {name}


@pytest.mark.parametrize("name", ["NativeBatchNormBackward0", "ConvolutionBackward0"])
def test_node_without_a_declared_attribute_falls_back_to_the_engine(name, monkeypatch):
    monkeypatch.setitem(
        batched_backward.RULES, name, batched_backward.RULES[name]._replace(attributes=("absent",))
    )
    assert_exact_covariance(*make_batch_norm_problem())
