import re
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers

ROOT = Path(__file__).parents[2]


def example(name):
    return SimpleNamespace(**runpy.run_path(str(ROOT / "examples" / f"{name}.py")))


@pytest.fixture(autouse=True)
def _own_randomness():
    with torch.random.fork_rng():
        yield


def test_the_manual_has_a_command_for_each_example():
    listed = re.findall(r"examples/(\w+\.py)", (ROOT / "docs" / "examples.md").read_text())
    assert set(listed) == {path.name for path in ROOT.glob("examples/*.py")}


def test_calibration_lowers_the_nll_and_keeps_the_accuracy():
    scores = example("calibrate_classifier").main(epochs=40, inducing=20)
    plain_accuracy, plain_nll, plain_ece, plain_when_wrong = scores["plain"]
    for accuracy, nll, ece, when_wrong in scores["Laplace"], scores["VaLLA"]:
        assert accuracy > plain_accuracy - 0.01 > 0.85
        assert nll < 0.9 * plain_nll
        assert ece < plain_ece
        assert when_wrong < plain_when_wrong - 0.05


def test_adapters_are_factored_and_doubt_what_they_were_not_tuned_on():
    lora = example("lora")
    words = re.findall(r"\w+|\.", " ".join(lora.BAD + lora.GOOD + lora.NO_OPINION).lower())
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *sorted(set(words))]
    tokenizer = transformers.DistilBertTokenizer(vocab={t: i for i, t in enumerate(tokens)})
    config = transformers.DistilBertConfig(
        vocab_size=len(tokens), dim=32, hidden_dim=32, n_layers=1, n_heads=2, initializer_range=0.3
    )
    torch.manual_seed(0)
    model = transformers.DistilBertForSequenceClassification(config).eval()
    confidence, routes = lora.run(model, tokenizer, steps=60, lr=1e-2)
    assert routes == {"factored": 4}
    doubt = {name: plain - laplace for name, (plain, laplace) in confidence.items()}
    assert 0.001 < doubt["trained on"] < 0.005  # what the tuning allows
    assert doubt["no opinion"] > 5 * doubt["trained on"]


def test_the_posterior_flags_noise_that_the_network_takes_for_digits():
    found = example("foreign_inputs").main()
    (plain_digits, _), _, (_, plain_flagged) = found["plain entropy"]
    assert found["posterior entropy"][0][0] > plain_digits
    for name in "posterior entropy", "mutual information":
        auc, flagged = found[name][2]
        assert auc > 0.99
        assert flagged > max(0.95, plain_flagged + 0.1)


def test_bayesian_optimisation_beats_random_search():
    regret, baseline = example("bayesian_optimisation").main()
    assert regret[0] == baseline[0]
    assert 0 <= regret[-1] < baseline[-1] / 3


def test_the_marginal_likelihood_picks_the_better_model_and_finds_the_noise():
    selection = example("model_selection")
    small, large = selection.main(("2 tanh units", "20 tanh units"), epochs=600).values()
    (evidence, noise, nll), (small_evidence, _, small_nll) = large, small
    assert evidence > small_evidence + 20
    assert nll < small_nll - 0.3
    assert noise == pytest.approx(selection.NOISE, rel=0.25)


def test_the_posterior_keeps_tasks_that_plain_training_forgets():
    accuracies = example("continual_learning").main(count=3, steps=100)
    assert accuracies["plain"][-1] > 0.9
    assert accuracies["Laplace"][0] > accuracies["plain"][0] + 0.3
    assert min(accuracies["Laplace"]) > 0.8
