"""Per-example reductions of a factored Jacobian that store no shared weight's block."""

import oracle
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from zoo import CASES

import pylla
from pylla.curvature.blockwise import Basis, weighted_gram
from pylla.linearize import Jacobian, Linearizer
from pylla.linearize.factors.indexed import Indexed
from pylla.linearize.factors.terms import Bias, Dense, Outer, Patches

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


class OperatorLog(TorchDispatchMode):
    """Records each operator's name, and the largest tensor that one allocates."""

    def __init__(self):
        super().__init__()
        self.names, self.max_elements = [], 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if not op.is_view:
            self.names.append(op.overloadpacket.__name__)
            sizes = [x.numel() for x in tree_leaves(result) if isinstance(x, torch.Tensor)]
            self.max_elements = max([self.max_elements, *sizes])
        return result


def make_jacobian(terms, size):
    N, C = terms[0].g.shape[:2]
    return Jacobian(terms[0].g.new_zeros(N, C), {"weight": size}, {"weight": terms}, C)


def make_tied_embedding(entries, width, dtype=torch.float64):
    """An embedding's term and its tied head's, with a repeated token, and their dense sum."""
    torch.manual_seed(0)
    ids = torch.tensor([[1, 4, 1], [0, 2, 3]])
    g, a = torch.randn(2, 2, 3, width).to(dtype), torch.randn(2, 4, width).to(dtype)
    head_g = torch.randn(2, 2, 4, entries).to(dtype)
    one_hot = nn.functional.one_hot(ids, entries).double()
    dense = torch.einsum("ntv,nctd->ncvd", one_hot, g.double())
    dense += torch.einsum("nctv,ntd->ncvd", head_g.double(), a.double())
    return [Indexed(g, ids, entries), Outer(head_g, a)], dense.flatten(2)


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_squared_norms_match_autograd(case, device):
    model, x = case.build(device=device)
    expected = oracle.jacobian(model, x)[1].square().sum(2)
    linearizer = Linearizer(model)
    with linearizer.active():
        chunks = linearizer.jacobians(x, formed=False)
        oracle.assert_close(torch.cat([part.compute_squared_norms() for part in chunks]), expected)


def test_a_tied_embedding_keeps_its_cross_term_and_is_not_formed():
    terms, dense = make_tied_embedding(entries=50, width=40)
    with OperatorLog() as log:
        actual = make_jacobian(terms, 2000).compute_squared_norms()
    oracle.assert_close(actual, dense.square().sum(2))
    assert log.max_elements < 2000


def test_uses_of_different_kinds_are_formed_in_chunks(monkeypatch):
    monkeypatch.setattr("pylla.linearize.factors.blocks.SCRATCH", 1)
    terms, dense = make_tied_embedding(entries=50, width=40)
    extra = torch.randn_like(dense)
    with OperatorLog() as log:
        actual = make_jacobian([*terms, Dense(extra)], 2000).compute_squared_norms()
    oracle.assert_close(actual, (dense + extra).square().sum(2))
    assert log.max_elements == dense[0].numel()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_precision_factors_accumulate_in_float32(dtype):
    torch.manual_seed(0)
    g, ids = (300 * torch.rand(2, 1, 500, 3)).to(dtype), torch.zeros(2, 500, dtype=torch.long)
    summed = g.double().sum(2).square().sum(2)  # each sum exceeds float16's range
    for term, size, expected in [
        (Bias(g), 3, summed),
        (Indexed(g, ids, 2), 6, summed),
        (Outer(g[:, :, :1], g[:, 0, :1]), 9, g[:, :, 0].double().square().sum(2).square()),
        (Dense(g), 1500, g.double().square().sum((2, 3))),
    ]:
        with torch.autocast("cpu", dtype):
            actual = make_jacobian([term], size).compute_squared_norms()
        assert actual.dtype == torch.float32
        oracle.assert_close(actual, expected, 1e-5)


@pytest.mark.parametrize("name", ["conv2d", "tied"])
def test_variances_form_no_block(name):
    model, x = CASES[name].build()
    jacobian, dense = pylla.jacobian(model, x), oracle.jacobian(model, x)[1]
    weights = torch.rand(dense.shape[2], dtype=torch.float64)
    terms = map(jacobian.term, jacobian.sizes)
    pairs = zip(terms, weights.split(list(jacobian.sizes.values())), strict=True)
    with OperatorLog() as log:
        actual = weighted_gram(pairs, "variance", jacobian)
    oracle.assert_close(actual, dense.square() @ weights)
    assert "weighted_squares" in log.names
    assert "form_block" not in log.names


@pytest.mark.parametrize("T", [2, 200], ids=["factors", "block"])
def test_rotation_copies_no_operand(T):
    torch.manual_seed(0)
    g, a = torch.randn(3, 4, T, 5).double().transpose(0, 1), torch.randn(4, T, 6).double()
    basis = Basis(torch.randn(1, 5, 5).double(), torch.randn(1, 6, 6).double())
    with OperatorLog() as log:
        rotated = basis.rotate(Outer(g, a))
    expected = torch.einsum("ncto,nti,op,ij->ncpj", g, a, basis.left[0], basis.right[0])
    oracle.assert_close(rotated.dense(), expected.flatten(2))
    assert isinstance(rotated, Outer if T == 2 else Dense)
    assert not {"clone", "copy_"} & set(log.names)


@pytest.mark.parametrize("index", [[70, 3], [9, 70, 10, 9], list(range(0, 72, 5))], ids=str)
def test_columns_of_a_convolution_need_no_data_dependent_shape(index):
    torch.manual_seed(0)
    term = Patches(torch.randn(2, 3, 6, 4, 4), torch.randn(2, 3, 5, 5), (2, 2), (1, 1), (1, 1), 1)
    with OperatorLog() as log:
        actual = term.columns(torch.tensor(index))
    patches = nn.functional.unfold(term.a.double(), 2)
    expected = torch.einsum("ncot,nit->ncoi", term.g.double().flatten(3), patches).flatten(2)
    oracle.assert_close(actual, expected[:, :, index], 1e-5)
    assert not any("unique" in name for name in log.names)
