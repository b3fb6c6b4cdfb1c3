"""Drawn shapes and layouts against the oracles, and identities that tie the ops together."""

import kernel_cases as cases
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from kernel_checks import DOUBLE, FORMS, LAYOUTS, SINGLE, assert_close, check, normal

from pylla import kernels
from pylla.kernels import Segment

pytestmark = pytest.mark.parametrize("form", FORMS, ids=str)
quick = settings(max_examples=10)

few, some, many = st.integers(1, 3), st.integers(1, 9), st.integers(1, 40)
segments = st.lists(
    st.tuples(st.integers(1, 2), many, some) | st.tuples(st.just(1), st.just(0), many),
    min_size=1,
    max_size=3,
)
flat_segments = st.lists(st.tuples(st.just(1), st.integers(0, 5), some), min_size=1, max_size=3)
sides = st.tuples(some, some)


@st.composite
def convolutions(draw, case):
    axes, groups = draw(few), draw(st.integers(1, 2))
    kernel, stride, dilation, spare = (draw(st.tuples(*[few] * axes)) for _ in range(4))
    size = tuple(d * (k - 1) + s for k, d, s in zip(kernel, dilation, spare, strict=True))
    N, C, channels, O = draw(st.integers(1, 2)), draw(few), groups * draw(few), groups * draw(some)
    return case(N, C, channels, O, size, kernel, stride, dilation, groups)


def moments(N, C, channels, O, *geometry):
    return cases.factor_moments(N, channels, *geometry)


DRAWN = {
    "cross_gram": st.builds(cases.cross_gram, sides, st.none() | sides, segments),
    "self_gram": st.builds(cases.self_gram, few, some, segments, st.booleans()),
    "form_block": convolutions(cases.form_block),
    "squared_sum": convolutions(cases.squared_sum),
    "weighted_squares": convolutions(cases.weighted_squares),
    "squared_norms": convolutions(cases.squared_norms),
    "factor_moments": convolutions(moments),
    "outer_sum": st.builds(cases.outer_sum, many, few, flat_segments),
    "gp_posterior": st.builds(cases.gp_posterior, some, some, many, st.booleans()),
    "decoupled_kl": st.builds(cases.decoupled_kl, many),
}


@pytest.mark.parametrize("op", DRAWN)
def test_drawn_cases_match_the_oracle(form, op):
    @settings(max_examples=4 if form.interpreted else 25)
    @given(DRAWN[op], st.sampled_from([SINGLE, DOUBLE]), st.sampled_from(list(LAYOUTS)))
    def matches(case, precision, layout):
        check(case, form, precision, layout)

    matches()


@quick
@given(few, few, few, some, some)
def test_grams_agree_with_the_formed_block(form, N, C, T, I, O):
    randn, layer = normal(0), [Segment(T, I, O)]
    a, g = randn(N, T, I).to(form.device), randn(N, C, T, O).to(form.device)
    with form.use():
        J = kernels.form_block(a.mT, g.mT).flatten(2)
        gram = kernels.cross_gram(a.flatten(1), g.flatten(2), None, None, layer)
        blocks = kernels.self_gram(a.flatten(1), g.flatten(2), layer)
    assert_close(gram, torch.einsum("ncp,mdp->ncmd", J, J))
    assert_close(blocks, torch.einsum("ncnd->ncd", gram))


@quick
@given(many)
def test_kl_is_the_trace_of_a_posterior(form, M):
    """tr H⁻¹ is the variance that H explains of the unit vectors."""
    root = normal(0)(M, M).to(form.device) / M**0.5
    identity = torch.eye(M).to(root)
    with form.use():
        kl, chol = kernels.decoupled_kl(root @ root.T)
        unexplained = kernels.gp_posterior(chol, identity[:, None], root.new_ones(M, 1))
    assert kl >= 0
    assert_close(kl, chol.diagonal().log().sum() - unexplained.sum() / 2)
