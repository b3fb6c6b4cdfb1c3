"""Error bars for a Hugging Face model, from a posterior over its LoRA adapters alone.

A sentiment model is tuned on a few product reviews. It has no class for a sentence with no opinion
in it, and still answers with confidence. The posterior takes most of that back. With so little
data it doubts the reviews too, though less.

python examples/lora.py [MODEL]  # a two-class DistilBERT; the default is a 270 MB download
"""

import sys
from collections import Counter
from collections.abc import Callable, Mapping

import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import pylla

BAD = [
    "The handle broke within a week.",
    "This kettle leaks all over the counter.",
    "The battery is dead by lunchtime.",
    "A flimsy lamp and a waste of money.",
    "The zip jammed on the first day.",
    "These boots hurt my feet.",
    "The blender is loud and weak.",
    "I regret buying this chair.",
    "The screen cracked far too easily.",
    "A poor tent that lets the rain in.",
    "The blade went blunt after two meals.",
    "This printer is slow and unreliable.",
]
GOOD = [
    "The handle feels solid and comfortable.",
    "This kettle is quick and beautifully made.",
    "The battery happily lasts all week.",
    "A lovely lamp and worth every penny.",
    "The zip runs perfectly smoothly.",
    "These boots keep my feet warm.",
    "The blender is quiet and powerful.",
    "I am glad I bought this chair.",
    "The screen is bright and clear.",
    "A fine tent that kept us dry.",
    "The blade is still wonderfully sharp.",
    "This printer is fast and dependable.",
]
NO_OPINION = [
    "The train leaves from platform four.",
    "Water is made of hydrogen and oxygen.",
    "The meeting was moved to Tuesday.",
    "Turn left after the second bridge.",
    "Seven is a prime number.",
    "Der Zug kommt um acht Uhr an.",
]


def run(model: nn.Module, tokenizer: Callable, steps: int = 8, lr: float = 2e-3) -> tuple:
    def encode(sentences: list[str]) -> Mapping:
        return tokenizer(sentences, padding=True, return_tensors="pt")

    # A batch is the tokenizer's mapping, with its targets under "labels". A DataLoader of such
    # batches does as well, each padded to its own length.
    training = {**encode(BAD[:8] + GOOD[:8]), "labels": torch.arange(2).repeat_interleave(8)}

    # These are DistilBERT's names for the queries and values of attention.
    model = get_peft_model(model, LoraConfig(r=4, target_modules=["q_lin", "v_lin"]))
    optimizer = torch.optim.Adam(model.parameters(), lr)
    for _ in range(steps):
        optimizer.zero_grad()
        model(**training).loss.backward()
        optimizer.step()

    # The model needs no wrapper. "all" means all that require gradients: here, the adapters.
    posterior = pylla.Laplace(model, "classification", "all", "kron")
    posterior.fit(training)
    # With held-out sentences, pass those instead: optimize_hyperparameters(held_out).
    posterior.optimize_hyperparameters(train_loader=training)
    # A "dense" route would be exact, but slow.
    routes = dict(Counter(posterior.routes().values()))
    print(f"{posterior.n_params:,} uncertain weights; parameters by route: {routes}")

    groups = {"trained on": BAD[:8] + GOOD[:8], "new reviews": BAD[8:] + GOOD[8:]}
    confidence = {}
    print(f"{'mean confidence':16}{'plain':>8}{'Laplace':>9}")
    for name, sentences in (groups | {"no opinion": NO_OPINION}).items():
        x = encode(sentences)
        with torch.no_grad():
            predictions = model.eval()(**x).logits.softmax(1), posterior(x)
        confidence[name] = [p.amax(1).mean().item() for p in predictions]
        print("{:16}{:8.3f}{:9.3f}".format(name, *confidence[name]))
    return confidence, routes


def main(name: str = "distilbert/distilbert-base-uncased-finetuned-sst-2-english") -> None:
    torch.manual_seed(0)
    model = AutoModelForSequenceClassification.from_pretrained(name)
    run(model, AutoTokenizer.from_pretrained(name))


if __name__ == "__main__":
    main(*sys.argv[1:2])
