"""Independent priors on the weights."""

from torch import Tensor

PRIORS = ("gaussian", "laplace")


class Prior:
    """Gaussian or Laplace weights about `mean`, with the variance 1 / `precision` either way."""

    def __init__(self, kind: str, mean: Tensor, precision: Tensor) -> None:
        self._gaussian, self._mean = kind == "gaussian", mean if mean.any() else None
        self._slope = -precision if self._gaussian else -(2 * precision).sqrt()
        # Of a Gaussian about zero, which an op may add on its way; None for any other prior.
        self.centred_precision = precision if self._gaussian and self._mean is None else None

    def value_and_grad(self, position: Tensor) -> tuple[Tensor, Tensor]:
        """The log-density [chains], less its constant and in float64, and its gradient."""
        offset = position if self._mean is None else position - self._mean
        gradient = self._slope * (offset if self._gaussian else offset.sign())
        value = (gradient * offset).sum(1).double()
        return value / 2 if self._gaussian else value, gradient
