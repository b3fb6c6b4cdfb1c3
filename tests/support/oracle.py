"""Brute-force float64 answers from plain autograd, sharing no code with pylla."""

import copy
from contextlib import contextmanager

import torch


@contextmanager
def disable_cudnn():
    """cuDNN's recurrent layers have no backward pass in eval mode."""
    was_enabled, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = was_enabled


@disable_cudnn()
def jacobian(model, x):
    """Outputs [N, C] and the Jacobian [N, C, P], one backward pass for each entry."""
    model = copy.deepcopy(model).double().eval()
    parameters = [p for p in model.parameters() if p.requires_grad]

    def cast(tensor):
        return tensor.double().clone() if tensor.is_floating_point() else tensor

    x = {key: cast(value) for key, value in x.items()} if isinstance(x, dict) else cast(x)
    outputs = model(x)
    outputs = outputs.reshape(len(outputs), -1)
    rows = [
        torch.autograd.grad(value, parameters, retain_graph=True, materialize_grads=True)
        for value in outputs.flatten()
    ]
    flat = torch.stack([torch.cat([g.to_dense().flatten() for g in row]) for row in rows])
    return outputs.detach(), flat.unflatten(0, outputs.shape)


def output_hessian(likelihood, f, noise=1.0):
    if likelihood == "regression":
        return torch.eye(f.shape[1]).to(f).expand(len(f), -1, -1) / noise**2
    p = f.softmax(-1)
    return torch.diag_embed(p) - p[:, :, None] * p[:, None, :]


def ggn(model, likelihood, x, noise=1.0):
    f, J = jacobian(model, x)
    return J.flatten(0, 1).T @ (output_hessian(likelihood, f, noise) @ J).flatten(0, 1)


def joint_covariance(model, x, precision):
    """J precision⁻¹ Jᵀ, [N, C, N, C]."""
    _, J = jacobian(model, x)
    rows = J.flatten(0, 1)
    return (rows @ torch.linalg.solve(precision, rows.T)).reshape(*J.shape[:2], *J.shape[:2])


def lla_covariance(model, likelihood, x, x_test, prior=1.0, noise=1.0, temperature=1.0):
    H = ggn(model, likelihood, x, noise) / temperature
    return joint_covariance(model, x_test, H + prior * torch.eye(len(H)).to(H))


def marginals(joint):
    """[N, C, N, C] to [N, C, C]."""
    return joint.diagonal(0, 0, 2).permute(2, 0, 1)


def log_likelihood(likelihood, f, y, noise=1.0):
    if likelihood == "regression":
        return torch.distributions.Normal(f, noise).log_prob(y.double()).sum()
    return torch.distributions.Categorical(logits=f).log_prob(y).sum()


def assert_close(found, expected, tolerance=1e-9):
    """Within `tolerance` of the largest expected entry."""
    scale = float(expected.detach().abs().max())
    torch.testing.assert_close(found.double(), expected.double(), rtol=0, atol=tolerance * scale)
