"""ResNet-18, BERT-base and ViT-B from `transformers` configurations, with random weights."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .measure import Settings, import_optional

_REDUCED_BATCH_SIZE, _REDUCED_INPUT_SIZE = 4, 32
_REDUCED_ENCODER = {
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_attention_heads": 2,
    "num_hidden_layers": 1,
}


class Classifier(nn.Module):
    """A `transformers` classifier as a function from one tensor to the logits [N, C]."""

    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network = network

    def forward(self, x: Tensor) -> Tensor:
        return self.network(x).logits

    def get_head(self) -> nn.Linear:
        return [layer for layer in self.modules() if isinstance(layer, nn.Linear)][-1]


@dataclass(frozen=True)
class Problem:
    """A model in eval mode, and a function that draws a random batch (x, y) for it."""

    name: str
    batch_description: str
    model: Classifier
    draw_batch: Callable[[], tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class Architecture:
    """A `transformers` model class and the batch size at which it fills an H100.

    Attributes:
        input_size: The side of an image, or the number of tokens.
        options: The arguments of the class's configuration.
        reduced_options: Their overrides under a `scale` below 1.
    """

    name: str
    class_name: str
    batch_size: int
    input_size: int
    options: Mapping[str, Any]
    reduced_options: Mapping[str, Any]

    def build_problem(self, settings: Settings, dtype: torch.dtype = torch.float32) -> Problem:
        """Seed torch and build the model on `settings.device`."""
        model_class = getattr(import_optional("transformers"), self.class_name)
        name, options, N, size = self.name, self.options, self.batch_size, self.input_size
        if settings.scale < 1:
            name, options = f"reduced {name}", {**options, **self.reduced_options}
            N, size = _REDUCED_BATCH_SIZE, _REDUCED_INPUT_SIZE
        config, device = model_class.config_class(**options), settings.device
        torch.manual_seed(0)
        with device:
            model = Classifier(model_class(config)).to(device, dtype).eval()
        if model_class.main_input_name == "input_ids":
            description = f"{N} sequences of {size} tokens"
            draw_inputs = partial(torch.randint, 1, config.vocab_size, (N, size), device=device)
        else:
            description = f"{N} images of {size} × {size}"
            draw_inputs = partial(torch.randn, N, 3, size, size, dtype=dtype, device=device)

        def draw_batch() -> tuple[Tensor, Tensor]:
            return draw_inputs(), torch.randint(config.num_labels, (N,), device=device)

        return Problem(name, description, model, draw_batch)


ARCHITECTURES = {
    "resnet18": Architecture(
        "ResNet-18",
        "ResNetForImageClassification",
        batch_size=256,
        input_size=224,
        options={
            "layer_type": "basic",
            "depths": [2, 2, 2, 2],
            "hidden_sizes": [64, 128, 256, 512],
            "num_labels": 1000,
        },
        reduced_options={
            "embedding_size": 4,
            "depths": [1, 1],
            "hidden_sizes": [4, 8],
            "num_labels": 5,
        },
    ),
    "bert": Architecture(
        "BERT-base",
        "BertForSequenceClassification",
        batch_size=128,
        input_size=128,
        options={"num_labels": 2},
        reduced_options=_REDUCED_ENCODER | {"vocab_size": 64, "max_position_embeddings": 32},
    ),
    "vit": Architecture(
        "ViT-B/16",
        "ViTForImageClassification",
        batch_size=128,
        input_size=224,
        options={"num_labels": 1000},
        reduced_options=_REDUCED_ENCODER | {"image_size": _REDUCED_INPUT_SIZE, "num_labels": 5},
    ),
}
