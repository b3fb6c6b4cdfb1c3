"""Models and labels that would give a wrong answer, and must give an error."""

import exact
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from zoo import Net, mlp

from pylla import Laplace, load


def data(rows=8):
    torch.manual_seed(0)
    return torch.randn(rows, 3), torch.arange(rows) % 2


def built_in_inference_mode():
    with torch.inference_mode():
        return mlp(3, 2)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Net(torch.no_grad()(lambda m, x: m.f(x)), f=mlp(3, 2)), "depends on none"),
        (lambda: Net(lambda m, x: m.f(x) / len(x), f=mlp(3, 2)), "rest of its batch"),
        (lambda: mlp(3, 2).append(nn.Sigmoid()), "take off its sigmoid"),
        (lambda: Net(lambda m, x: m.f(x).sigmoid()[:, :2], f=mlp(3, 3)), "take off its sigmoid"),
        (lambda: nn.Embedding(3, 2, max_norm=1.0), "max_norm"),
        (built_in_inference_mode, "inference_mode"),
    ],
)
@pytest.mark.parametrize("structure", ["diag", "kron", "gp"])
def test_a_model_that_cannot_be_right_is_refused(make, message, structure):
    with pytest.raises(ValueError, match=message):
        exact.fit(structure, make(), "classification", data())


def test_padding_to_a_batchs_longest_row_is_noticed_in_a_later_batch():
    def forward(m, x):
        packed = pack_padded_sequence(x[0], x[1], batch_first=True, enforce_sorted=False)
        return m.head(pad_packed_sequence(m.rnn(packed)[0], batch_first=True)[0].mean(1))

    torch.manual_seed(0)
    model = Net(forward, rnn=nn.GRU(2, 3, batch_first=True), head=nn.Linear(3, 2))
    x, la = torch.randn(5, 4, 2), Laplace(model, "classification")
    la.fit((x, torch.full((5,), 4), torch.arange(5) % 2))
    with pytest.raises(ValueError, match="rest of its batch"):
        la((x, torch.tensor([2, 4, 4, 4, 4])))


def test_a_models_own_error_says_how_it_was_called():
    with pytest.raises(TypeError) as caught:
        Laplace(mlp(3, 2), "classification").fit(({"x": data()[0]}, data()[1]))
    assert caught.value.__notes__ == ["pylla called the model on 2 rows: (dict)"]


def test_a_cache_that_grows_and_an_infinite_mask_are_not_faults(tmp_path):
    def forward(m, x):
        m.cache = torch.zeros(len(m.cache) + 1)
        return m.f((x["x"] + x["mask"]).softmax(1))

    model, (x, y) = Net(forward, f=mlp(3, 2)), data()
    model.register_buffer("cache", torch.zeros(1), persistent=False)
    batch = {"x": x, "mask": torch.tensor([0, 0, -torch.inf]).expand(8, 3)}
    la = exact.fit("kron", model, "classification", (batch, y))
    la.save(tmp_path / "saved")
    assert la(batch).equal(load(tmp_path / "saved", model)(batch))


@pytest.mark.parametrize("width", [3, 100, 101])
def test_one_negated_row_of_weights_is_noticed(width):
    model, x = mlp(width, 60), torch.randn(4, width)
    la = exact.fit("diag", model, "regression", (x, torch.randn(4, 60)))
    model[0].weight.data[7].neg_()
    with pytest.raises(RuntimeError, match=r"'0\.weight' has changed"):
        la(x)
