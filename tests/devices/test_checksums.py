"""The check of a model's weights detects every kind of change, in a few operations."""

import pytest
import torch
from emulated_device import EagerDispatchMode
from torch import nn

from pylla._utils import transfer
from pylla.linearize.model import fingerprint

DTYPES = [torch.float32, torch.float64, torch.bfloat16]


@pytest.fixture(params=["by_row", "fused"])
def checksum_device(request, device, monkeypatch):
    """On the CPU too, "fused" concatenates the matrices, as an accelerator does."""
    monkeypatch.setattr(transfer, "ASYNCHRONOUS", {device.type})
    monkeypatch.setattr(fingerprint, "_LANE_COUNT", 509)
    monkeypatch.setattr(fingerprint, "_BUFFER_BYTES", 50_000)
    monkeypatch.setattr(fingerprint, "_FUSED_BYTES", 50_000 * (request.param == "fused"))
    return device


def make_model(dtype, device):
    torch.manual_seed(0)
    layers = nn.Linear(67, 71), nn.BatchNorm1d(71), nn.Linear(71, 64), nn.Linear(64, 80)
    model = nn.Sequential(*layers).to(device, dtype)
    model.register_buffer("mask", torch.ones(3, dtype=torch.bool, device=device))
    model.register_buffer("undefined", torch.full((3,), torch.nan, device=device))
    model.register_buffer("unused", torch.empty(0, 2, device=device))
    return model


def flip_lowest_bit(tensor, index):
    tensor.view(-1).view(torch.uint8)[index * tensor.itemsize] ^= 1


def swap_entries(tensor):
    tensor[[3, 5]] = tensor[[5, 3]]


CHANGES = {
    "first_entry": ("0.weight", lambda tensor: flip_lowest_bit(tensor, 0)),
    "middle_entry": ("2.weight", lambda tensor: flip_lowest_bit(tensor, 2001)),
    "last_entry": ("3.weight", lambda tensor: flip_lowest_bit(tensor, -1)),
    "sign": ("3.weight", torch.Tensor.neg_),
    "rows": ("2.weight", swap_entries),
    "columns": ("3.weight", lambda tensor: swap_entries(tensor.T)),
    "vector": ("2.bias", swap_entries),
    "integer": ("1.num_batches_tracked", lambda tensor: tensor.add_(1)),
    "boolean": ("mask", torch.Tensor.logical_not_),
}


@pytest.mark.parametrize("dtype", DTYPES)
def test_each_write_through_data_is_named_and_equal_values_pass(dtype, checksum_device):
    model = make_model(dtype, checksum_device)
    checksums = fingerprint.Checksums(model)
    original = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    for name, change in CHANGES.values():
        change(model.state_dict()[name].data)
        with pytest.raises(RuntimeError, match=f"'{name}' has changed"):
            checksums.check_model(model)
        model.load_state_dict(original)
        checksums.check_model(model)


@pytest.mark.parametrize("dtype", DTYPES)
def test_equal_values_pass_in_another_layout(dtype, checksum_device):
    model = make_model(dtype, checksum_device)
    checksums = fingerprint.Checksums(model)
    # As views of one vector, at an offset that is not a multiple of a word.
    vector = nn.utils.parameters_to_vector(model.parameters()).detach()
    nn.utils.vector_to_parameters(torch.cat([vector[:1], vector])[1:], model.parameters())
    model[2].weight.data = model[2].weight.data.T.contiguous().T
    checksums.check_model(model)


@pytest.mark.parametrize(
    "create_buffer",
    [
        lambda: torch.ones(4, 4, dtype=torch.float64)[:1, 1],
        lambda: torch.ones(3, dtype=torch.complex64).conj(),
    ],
    ids=["one_strided_entry", "conjugate_view"],
)
def test_buffer_that_is_a_view_is_checked(create_buffer):
    model = nn.Linear(2, 2)
    model.register_buffer("constant", create_buffer())
    checksums = fingerprint.Checksums(model)
    checksums.check_model(model)
    model.constant.data.mul_(2)
    with pytest.raises(RuntimeError, match="'constant' has changed"):
        checksums.check_model(model)


class KernelCounter(EagerDispatchMode):
    count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.count += not operator.is_view
        return operator(*args, **kwargs or {})


def test_kernel_count_does_not_grow_with_the_layers(device, monkeypatch):
    monkeypatch.setattr(transfer, "ASYNCHRONOUS", {device.type})
    counts = []
    for layer_count in (10, 40):
        model = nn.Sequential(*(nn.Linear(128, 128) for _ in range(layer_count))).to(device)
        checksums = fingerprint.Checksums(model)
        with KernelCounter() as counter:
            checksums.check_model(model)
        counts.append(counter.count)
    assert counts[0] == counts[1] <= 8
