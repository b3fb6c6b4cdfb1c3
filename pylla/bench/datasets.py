"""The calibration study's problems: a folder's data sets, split, each with a trained network."""

from collections.abc import Callable
from dataclasses import dataclass
from hashlib import sha256
from math import ceil
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from .workloads import cifar10, mlp, resnet20, scale_for_resnet20

Pair = tuple[Tensor, Tensor]

UCI = ("energy", "concrete", "kin8nm", "power", "protein")
# The files that each problem reads. The second of an image problem's holds the foreign images.
FILES = {name: [f"uci_{name}"] for name in UCI} | {
    "mnist": ["mnist", "fashion_mnist"],
    "fashion": ["fashion_mnist", "mnist"],
    "resnet20": ["cifar10", "fashion_mnist", "cifar10_resnet20"],
}
_BATCH = 100


class Limits(NamedTuple):
    """The most rows of each part to use; None for all."""

    train: int | None = None
    validation: int | None = None
    test: int | None = None
    foreign: int | None = None


@dataclass(frozen=True)
class Problem:
    """A regression is standardised, and `unit` is the deviation that its targets had."""

    model: nn.Module
    likelihood: str
    train: Pair
    validation: Pair
    test: Pair
    foreign: Tensor | None = None
    unit: float = 1.0

    @property
    def rows(self) -> list[int]:
        parts = self.train[0], self.validation[0], self.test[0], self.foreign
        return [len(x) for x in parts if x is not None]


def _read(folder: Path, name: str, *keys: str) -> list[Tensor]:
    with np.load(path := folder / f"{name}.npz") as arrays:
        if missing := [key for key in keys if key not in arrays]:
            raise ValueError(f"{path} lacks the arrays {missing}; it has {list(arrays)}")
        return [torch.from_numpy(arrays[key]) for key in keys]


def _take(pair: Pair, rows: Tensor, limit: int | None) -> Pair:
    return pair[0][rows[:limit]], pair[1][rows[:limit]]


def _shuffled(count: int, seed: int) -> Tensor:
    return torch.randperm(count, generator=torch.Generator().manual_seed(seed))


def _trained(hidden: int, data: Pair, seed: int, cache: Path | None) -> nn.Module:
    """A tanh network with two hidden layers: a regression if the targets are real."""
    x, y = data
    regression, per_epoch = y.is_floating_point(), ceil(len(x) / _BATCH)
    loss: Callable[[Tensor, Tensor], Tensor] = F.mse_loss if regression else F.cross_entropy
    lr, decay, last_lr = (1e-2, 1e-4, 0.0) if regression else (1e-3, 0.0, 1.0)
    epochs = min(500, ceil(5000 / per_epoch)) if regression else 30
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        model = mlp(x.shape[1], hidden, hidden, 1 if regression else 10)
        recipe = repr((hidden, seed, lr, decay, last_lr, epochs)).encode()
        digest = sha256(recipe + x.numpy().tobytes() + y.numpy().tobytes()).hexdigest()
        file = cache and cache / f"{digest[:16]}.safetensors"
        if file and file.exists():
            model.load_state_dict(load_file(file))
            return model.eval()
        adam = torch.optim.Adam(model.parameters(), lr, weight_decay=decay, fused=True)
        schedule = torch.optim.lr_scheduler.LinearLR(adam, 1.0, last_lr, epochs)
        for _ in range(epochs):
            for rows in torch.randperm(len(x)).split(_BATCH):
                loss(model(x[rows]), y[rows]).backward()
                adam.step()
                adam.zero_grad()
            schedule.step()
    if file:
        file.parent.mkdir(parents=True, exist_ok=True)
        save_file(model.state_dict(), file)
    return model.eval()


def _table(folder: Path, name: str, split: int, limits: Limits, cache: Path | None) -> Problem:
    x, y, masks = _read(folder, FILES[name][0], "X", "y", "test_mask")
    rest = (~masks[split]).nonzero()[:, 0]
    validating, training = rest[_shuffled(len(rest), split)].tensor_split([len(rest) // 10])
    table = torch.column_stack([x, y])
    spread, centre = torch.std_mean(table[training[: limits.train]], 0)
    table = ((table - centre) / spread.where(spread > 0, 1)).float()
    parts = zip([training, validating, masks[split].nonzero()[:, 0]], limits, strict=False)
    train, validation, test = (_take((table[:, :-1], table[:, -1:]), *part) for part in parts)
    model = _trained(50, train, split, cache)
    return Problem(model, "regression", train, validation, test, unit=spread[-1].item())


def _grey(folder: Path, name: str, seed: int, limits: Limits, cache: Path | None) -> Problem:
    def images(file: str, part: str) -> Pair:
        x, y = _read(folder, file, f"x_{part}", f"y_{part}")
        return x.flatten(1) / 255, y.long()

    own, other = FILES[name]
    pool, (x, y) = images(own, "train"), images(own, "test")
    N = len(pool[1])
    training, validating = torch.arange(N).tensor_split([N - min(2000, N // 6)])
    train, test = _take(pool, training, limits.train), (x[: limits.test], y[: limits.test])
    return Problem(
        *(_trained(200, train, seed, cache), "classification"),
        *(train, _take(pool, validating, limits.validation), test),
        images(other, "test")[0][: limits.foreign],
    )


def _colour(folder: Path, seed: int, limits: Limits) -> Problem:
    """The network has fitted the training images, so a fifth of the test images validate."""
    train, held_out = cifar10(folder, "train"), cifar10(folder, "test")
    validating, testing = _shuffled(N := len(held_out[1]), seed).tensor_split([N // 5])
    (grey,) = _read(folder, FILES["resnet20"][1], "x_test")
    return Problem(
        *(resnet20(folder), "classification"),
        _take(train, _shuffled(len(train[1]), seed), limits.train),
        _take(held_out, validating, limits.validation),
        _take(held_out, testing, limits.test),
        scale_for_resnet20(F.pad(grey[: limits.foreign, None], (2, 2, 2, 2))),
    )


def check_files(folder: Path, name: str) -> None:
    for file in FILES[name]:
        if not (path := folder / f"{file}.npz").is_file():
            raise ValueError(f"{name} needs {path}; add it, or name the problems to run")


def most_repeats(folder: Path, name: str, wanted: int) -> int:
    """A table has only so many splits."""
    if name not in UCI or not (folder / f"{FILES[name][0]}.npz").is_file():
        return wanted
    return min(wanted, len(_read(folder, FILES[name][0], "test_mask")[0]))


def load(folder: Path, name: str, repeat: int, limits: Limits, cache: Path | None) -> Problem:
    """`repeat` is a table's split, and the seed of all that is drawn. `cache` keeps networks."""
    if name == "resnet20":
        return _colour(folder, repeat, limits)
    return (_table if name in UCI else _grey)(folder, name, repeat, limits, cache)
