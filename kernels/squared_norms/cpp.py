from typing import Any

from torch import Tensor

from .._convolution import Convolution
from .._cpp import call, native
from .route import should_use_grams


def squared_norms(a: Tensor, g: Tensor, *args: Any) -> None:
    *geometry, out = args
    call(native.squared_norms, a, g, *geometry, should_use_grams(a, g, Convolution(*geometry)), out)
