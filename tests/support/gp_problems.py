"""Small problems for `pylla.gp`, and one covariance function in each library's terms."""

import torch
from gpytorch.kernels import RBFKernel, ScaleKernel


def regression(rows=40, outputs=1, seed=0):
    generator = torch.Generator().manual_seed(seed)
    x = 1.5 * torch.randn(rows, 2, generator=generator, dtype=torch.float64)
    noise = torch.randn(rows, outputs, generator=generator, dtype=torch.float64)
    return x, (x[:, :1] + torch.arange(outputs)).sin() + 0.5 * x[:, 1:].cos() + 0.2 * noise


def classification(rows=40, classes=3, seed=0):
    x, scores = regression(rows, classes, seed)
    noise = torch.randn(scores.shape, generator=torch.Generator().manual_seed(seed + 100))
    return x, (scores + 0.3 * noise).argmax(1)


def scaled(base=None, variance=1.5, length=0.8):
    kernel = ScaleKernel(base or RBFKernel()).double()
    kernel.outputscale = torch.tensor(variance, dtype=torch.float64)
    kernel.base_kernel.lengthscale = torch.tensor(length, dtype=torch.float64)
    return kernel


def plain(x1, x2):
    """`scaled()` as a function."""
    return 1.5 * (-0.5 * (x1[:, None] - x2).square().sum(2) / 0.8**2).exp()


def differences(value, parameters, step=1e-5):
    """The gradient of `value()` by central differences."""
    gradients = [torch.zeros_like(parameter) for parameter in parameters]
    for parameter, gradient in zip(parameters, gradients, strict=True):
        for index in range(parameter.numel()):
            entry = parameter.detach().view(-1)[index]
            start = entry.item()
            for sign in (1, -1):
                entry.fill_(start + sign * step)
                gradient.view(-1)[index] += (
                    sign * torch.as_tensor(value(), dtype=gradient.dtype).item()
                )
            entry.fill_(start)
    return [gradient / (2 * step) for gradient in gradients]
