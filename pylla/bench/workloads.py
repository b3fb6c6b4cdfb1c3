"""The networks and data that the benchmarks run on."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset


def mlp(*widths: int) -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(widths):
        layers += [nn.Linear(inputs, outputs), nn.Tanh()]
    return nn.Sequential(*layers[:-1])


def lenet() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 6, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
        *(nn.Linear(400, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)),
    )


class _Residual(nn.Module):
    def __init__(self, I: int, O: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(I, O, 3, O // I, 1, bias=False), nn.BatchNorm2d(O)
        self.conv2, self.bn2 = nn.Conv2d(O, O, 3, 1, 1, bias=False), nn.BatchNorm2d(O)
        self.relu1, self.relu2 = nn.ReLU(), nn.ReLU()
        self.downsample = None
        if I != O:
            self.downsample = nn.Sequential(nn.Conv2d(I, O, 1, 2, bias=False), nn.BatchNorm2d(O))

    def forward(self, x: Tensor) -> Tensor:
        residual = self.bn2(self.conv2(self.relu1(self.bn1(self.conv1(x)))))
        return self.relu2(residual + (x if self.downsample is None else self.downsample(x)))


def resnet20(data: Path | str | None = None) -> nn.Module:
    """ResNet-20 for CIFAR-10 (He et al., 2016), in eval mode.

    Its weights are random, or the state dictionary in the folder `data`'s cifar10_resnet20.npz.
    """
    layers: OrderedDict[str, nn.Module] = OrderedDict(
        conv1=nn.Conv2d(3, 16, 3, 1, 1, bias=False), bn1=nn.BatchNorm2d(16), relu=nn.ReLU()
    )
    for stage, (I, O) in enumerate(pairwise([16, 16, 32, 64]), 1):
        layers[f"layer{stage}"] = nn.Sequential(_Residual(I, O), _Residual(O, O), _Residual(O, O))
    layers.update(pool=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten(), fc=nn.Linear(64, 10))
    model = nn.Sequential(layers)
    if data is not None:
        with np.load(Path(data) / "cifar10_resnet20.npz") as arrays:
            model.load_state_dict({name: torch.from_numpy(arrays[name]) for name in arrays})
    return model.eval()


def scale_for_resnet20(images: Tensor) -> Tensor:
    """From bytes [N, 3, 32, 32], or grey ones [N, 1, 32, 32]."""
    mean, std = torch.tensor([[0.4914, 0.4822, 0.4465], [0.2023, 0.1994, 0.2010]])[..., None, None]
    return (images / 255 - mean) / std


def cifar10(data: Path | str, part: str) -> tuple[Tensor, Tensor]:
    """The "train" or "test" images of `data`'s cifar10.npz, scaled for `resnet20`, and labels."""
    with np.load(Path(data) / "cifar10.npz") as arrays:
        x, y = (torch.from_numpy(arrays[f"{name}_{part}"]) for name in "xy")
    return scale_for_resnet20(x), y.long()


def draw_targets(model: nn.Module, likelihood: str, x: Tensor) -> Tensor:
    """Targets that the model explains, as a trained model would its own."""
    with torch.no_grad():
        f = torch.cat([model(part) for part in x.split(1024)])
    if likelihood == "regression":
        return f + 0.1 * torch.randn_like(f)
    return torch.distributions.Categorical(logits=f).sample()


@dataclass(frozen=True)
class Workload:
    network: Callable[[], nn.Module]
    likelihood: str
    input_shape: tuple[int, ...]
    train_rows: int
    test_rows: int
    batch_size: int
    gp_rows: int = 128
    valla_steps: int = 3
    num_inducing: int = 100
    ella_rows: int = 200
    description: str = ""

    def build(self, device: torch.device | str = "cpu") -> tuple[nn.Module, Tensor, Tensor, Tensor]:
        """Seed torch, and return a model, training inputs, their targets and test inputs."""
        torch.manual_seed(0)
        model = self.network().eval().to(device)
        dtype = next(model.parameters()).dtype
        x = torch.randn(self.train_rows, *self.input_shape, dtype=dtype, device=device)
        y = draw_targets(model, self.likelihood, x)
        return model, x, y, torch.randn(self.test_rows, *x.shape[1:], dtype=dtype, device=device)

    def loader(self, x: Tensor, y: Tensor) -> DataLoader:
        return DataLoader(TensorDataset(x, y), batch_size=self.batch_size)


WORKLOADS = {
    "tabular": Workload(
        *(lambda: mlp(8, 50, 50, 1), "regression", (8,), 8192, 2048, 256, 2000, 30),
        description="8-50-50-1 regression",
    ),
    "mlp": Workload(
        *(lambda: mlp(784, 200, 200, 10), "classification", (784,), 512, 128, 64),
        description="784-200-200-10",
    ),
    "cnn": Workload(lenet, "classification", (1, 28, 28), 512, 256, 64, description="LeNet-5"),
    "resnet20": Workload(
        resnet20, "classification", (3, 32, 32), 64, 32, 16, 32, description="ResNet-20"
    ),
}
