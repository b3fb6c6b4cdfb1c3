"""What squared_norms guarantees on its Gram route, besides its values."""

import pytest
import torch
from kernel_checks import FORMS, normal

from pylla import kernels
from pylla.kernels._convolution import Convolution
from pylla.kernels.squared_norms.route import should_use_grams

TOKENS = Convolution((1,), (1,), (1,), 1)


@pytest.mark.parametrize(
    ("C", "T", "I", "O", "expected"),
    [
        (1, 128, 768, 3072, True),
        (1, 1024, 768, 768, False),
        (1, 512, 768, 8, False),
        (1, 128, 576, 64, False),
        (10, 128, 576, 64, True),  # the outputs share the input's Gram
    ],
)
def test_the_route_has_the_fewer_products(C, T, I, O, expected):
    a, g = torch.empty(1, I, T, device="meta"), torch.empty(1, C, O, T, device="meta")
    assert should_use_grams(a, g, TOKENS) == expected


@pytest.mark.parametrize("form", FORMS, ids=str)
def test_positions_that_cancel_give_no_negative_square(form):
    randn = normal(0)
    a, g = randn(24, 40, 1).expand(-1, -1, 3), randn(24, 1, 40, 3)
    a, g = (x.to(form.device, torch.float32) for x in (a, g - g.mean(3, keepdim=True)))
    assert should_use_grams(a, g, TOKENS)
    with form.use():
        squares = kernels.squared_norms(a, g)
    assert (squares >= 0).all()
    assert squares.max() < 1e-5 * 3 * 40 * 40  # relative to the sum without cancellation
