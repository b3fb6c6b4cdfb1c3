"""Latent Dirichlet allocation, by variational EM and by collapsed Gibbs sampling.

A document draws topic shares from Dir(α), a topic draws word probabilities from Dir(η), and each
token draws a topic and then a word. Here the words are a grid's cells, and the true topics are its
rows and columns. A corpus is word indices [documents, tokens].
"""

import matplotlib.pyplot as plt
import numpy as np
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import Generator, Tensor
from torch.distributions import Dirichlet, kl_divergence

from pylla import samplers

ALPHA, ETA = 0.3, 0.2


def make_corpus(side: int, documents: int, tokens: int) -> tuple[Tensor, Tensor]:
    """A corpus, and its topics [2·side, side²]."""
    lines = torch.eye(side, dtype=torch.float64) / side
    topics = torch.cat([lines.repeat_interleave(side, 1), lines.repeat(1, side)])
    shares = Dirichlet(torch.full((2 * side,), ALPHA, dtype=torch.float64)).sample((documents,))
    return (shares @ topics).multinomial(tokens, replacement=True), topics


def expected_log(concentration: Tensor) -> Tensor:
    return concentration.digamma() - concentration.sum(1, keepdim=True).digamma()


def variational_em(
    corpus: Tensor, K: int, V: int, steps: int = 300
) -> tuple[Tensor, Tensor, list[float]]:
    """q's Dirichlet parameters for the documents [D, K] and topics [K, V], and each step's ELBO."""
    counts, history = F.one_hot(corpus, V).sum(1).double(), []
    shares, topics = counts.new_ones(len(corpus), K), 1 + torch.rand(K, V).double()
    for _ in range(steps):
        # q(a token of word v in document d has topic k) = a[d, k] b[k, v] / (ab)[d, v].
        a, b = expected_log(shares).exp(), expected_log(topics).exp()
        divergence = sum(
            kl_divergence(Dirichlet(q), Dirichlet(torch.full_like(q, prior))).sum()
            for q, prior in ((shares, ALPHA), (topics, ETA))
        )
        history.append(((counts * (a @ b).log()).sum() - divergence).item())
        # Each Dirichlet is its prior plus the expected counts.
        weights = counts / (a @ b)
        shares, topics = ALPHA + a * (weights @ b.T), ETA + b * (a.T @ weights)
    return shares, topics, history


def best_of(starts: int, corpus: Tensor, K: int, V: int) -> tuple[Tensor, Tensor, list[float]]:
    """EM stops at a local optimum, where two topics may have merged. The ELBO tells."""
    return max((variational_em(corpus, K, V) for _ in range(starts)), key=lambda fit: fit[2][-1])


def collapsed_gibbs(corpus: Tensor, K: int, V: int, chains: int = 1, sweeps: int = 60) -> Tensor:
    """Draws [chains, sweeps, D, tokens] of the tokens' topics, with all else integrated out.

    Counting the other tokens, p(topic k) ∝ (n[document, k] + α) (n[word, k] + η) / (n[k] + Vη).
    """
    words, identity = F.one_hot(corpus, V).double().numpy(), np.eye(K)

    def sweep(values: dict[str, Tensor], generator: Generator) -> Tensor:
        z = values["z"].numpy()  # on arrays this small, NumPy's calls are quicker
        chosen = identity[z]
        by_document = ALPHA + chosen.sum(2).swapaxes(0, 1)
        by_word = ETA + np.einsum("dtv,cdtk->vck", words, chosen)
        totals = by_word.sum(0)
        # The largest of p / E, with E exponential, is a draw from p.
        races = torch.empty(chosen.shape).exponential_(generator=generator).numpy()
        for (d, t), word in np.ndenumerate(corpus.numpy()):
            tallies = by_document[d], by_word[word], totals
            for tally in tallies:
                tally -= chosen[:, d, t]
            z[:, d, t] = (tallies[0] * tallies[1] / totals / races[:, d, t]).argmax(1)
            for tally in tallies:
                tally += identity[z[:, d, t]]
        return values["z"]

    start = {"z": torch.randint(K, (chains, *corpus.shape))}
    return samplers.gibbs({"z": sweep}, start, num_warmup=sweeps, num_draws=sweeps).draws["z"]


def topic_counts(corpus: Tensor, z: Tensor, K: int, V: int) -> Tensor:
    """The mean counts [K, V] over one chain's draws. Chains number their topics differently."""
    return (z * V + corpus).flatten().bincount(minlength=K * V).view(K, V).double() / len(z)


def main(side: int = 4, documents: int = 150, tokens: int = 40, sweeps: int = 60) -> Figure:
    torch.manual_seed(0)
    corpus, truth = make_corpus(side, documents, tokens)
    K, V = truth.shape
    z = collapsed_gibbs(corpus, K, V, sweeps=sweeps)[0]
    found = {
        "truth": truth,
        "variational EM": best_of(5, corpus, K, V)[1],
        "collapsed Gibbs": ETA + topic_counts(corpus, z, K, V),
    }
    figure, axes = plt.subplots(3, K, figsize=(1.4 * K, 4.4), layout="constrained")
    for row, (label, topics) in zip(axes, found.items(), strict=True):
        topics = F.normalize(topics, p=1)
        order = (topics @ truth.T).argmax(1).argsort()
        for ax, topic in zip(row, topics[order], strict=True):
            ax.imshow(topic.view(side, side), "gray_r", vmin=0, vmax=1.2 / side)
            ax.set(xticks=[], yticks=[])
        row[0].set_ylabel(label)
    return figure


if __name__ == "__main__":
    main().savefig("lda.png")
