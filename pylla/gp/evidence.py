"""Gaussian processes that keep all their data, and maximise its marginal likelihood."""

import warnings
from abc import abstractmethod
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from .._utils.arguments import check_count
from .._utils.inputs import check_finite
from .._utils.memory import check_fits
from ..io.gp import DenseFit
from . import diagnostics
from .process import Batch, GaussianProcess


class WithGradients(torch.autograd.Function):
    """Makes `value` a function of `inputs`, given its gradients in closed form.

    They take a fraction of the work of a backward pass through a Cholesky factorisation.
    """

    @staticmethod
    def forward(ctx: Any, value: Tensor, gradients: list[Tensor], *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*gradients)
        return value.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise NotImplementedError("the marginal likelihood has first derivatives only")
        return None, None, *(grad * gradient for gradient in ctx.saved_tensors)


class DenseGP(GaussianProcess):
    _data: Batch

    @abstractmethod
    def _matrices(self, outputs: int) -> int:
        """About how many N × N matrices a training step holds."""

    @abstractmethod
    def _evidence(self, gram: Tensor) -> Tensor:
        """log p(y | X), differentiable in the Gram matrix and the noise."""

    def _export_fit(self) -> DenseFit:
        return DenseFit(self._data.x, self._data.offset, self._data.y)

    def _restore_fit(self, fit: DenseFit) -> None:
        self._data = Batch(fit.x, fit.prior_mean, fit.y)

    def _gram(self) -> Tensor:
        return self._covariance(self._data.x, self._data.x)

    def log_marginal_likelihood(self) -> Tensor:
        """log p(y | X) at the present hyperparameters, differentiable in `parameters()`."""
        self._check_fitted()
        return self._evidence(self._gram())

    @torch.inference_mode(False)
    def fit(self, x: Tensor, y: Tensor, *, max_iterations: int = 200) -> Self:
        """Condition on the data, at the hyperparameters that L-BFGS reaches from the present ones.

        It maximises the marginal likelihood, times any priors that a GPyTorch kernel has.

        Args:
            max_iterations: 0 leaves the hyperparameters as they are.
        """
        check_count("max_iterations", max_iterations, least=0)
        data = self._batch(x, y)
        N, C = data.offset.shape
        what = f"an exact GP on {N:,} rows"
        check_fits(8 * N**2 * self._matrices(C), x.device, what, "use SparseGP")
        trains = bool(max_iterations and self.parameters())
        with self._or_as_before():
            self._adopt(x)
            self._start_noise(data)
            self._data = data
            if trains and self.likelihood.has_noise:
                diagnostics.check_targets(self._covariance, data.x, data.y - data.offset)
            if trains and not self._maximise(max_iterations):
                warnings.warn(
                    f"the marginal likelihood was still rising after {max_iterations} iterations; "
                    "raise max_iterations, or call fit again to go on",
                    stacklevel=3,
                )
            self._posterior()
        if trains:
            diagnostics.check_inputs(self._covariance, data.x, data.x, self._noise_to_beat)
        return self

    def _objective(self) -> Tensor:
        return self.log_marginal_likelihood() + self._covariance.log_prior()

    def _maximise(self, max_iterations: int) -> bool:
        """Whether L-BFGS came to a stop by itself."""
        from scipy.optimize import minimize  # slow to import

        parameters = self.parameters()
        sizes = [parameter.numel() for parameter in parameters]

        def flat(tensors: Any) -> np.ndarray:
            return torch.cat([t.detach().cpu().flatten() for t in tensors]).numpy()

        def assign(point: np.ndarray) -> None:
            for parameter, part in zip(
                parameters, torch.tensor(point, device="cpu").split(sizes), strict=True
            ):
                parameter.detach().copy_(part.view_as(parameter))

        best, lowest = flat(parameters), np.inf

        def loss_and_gradient(point: np.ndarray) -> tuple[float, np.ndarray]:
            nonlocal best, lowest
            assign(point)
            try:
                loss = -self._objective()
                gradient = flat(torch.autograd.grad(loss, parameters, materialize_grads=True))
                check_finite(torch.from_numpy(gradient), "the covariance function's gradients")
            except (FloatingPointError, ValueError):
                if lowest == np.inf:
                    raise
                # A trial step went too far. A finite rise makes the line search draw back.
                return lowest + abs(lowest) + 1, np.zeros_like(point)
            if loss.item() < lowest:
                best, lowest = point.copy(), loss.item()
            return loss.item(), gradient

        options = {"maxiter": max_iterations}
        try:
            result = minimize(loss_and_gradient, best, jac=True, method="L-BFGS-B", options=options)
        finally:
            assign(best)
        return result.status != 1
