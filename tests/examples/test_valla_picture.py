import re
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call, jacrev

SCRIPT = Path(__file__).parents[2] / "examples" / "valla_picture.py"


@pytest.mark.filterwarnings("ignore::pylla.samplers.SamplingWarning")
def test_the_bands_and_their_divergences_from_dense_linearised_laplace(tmp_path):
    example = SimpleNamespace(**runpy.run_path(str(SCRIPT)))
    torch.manual_seed(0)
    data, grid = example.make_data(30), torch.linspace(-2.5, 2.5, 21).double()[:, None]
    model = example.train(*data, width=8, steps=200)
    bands = example.predict(model, data, grid, sizes=(3, 6, 30), steps=20, draws=4, leaps=4)

    def jacobian(x):
        parts = jacrev(lambda weights: functional_call(model, weights, x))(model.state_dict())
        return torch.cat([part.flatten(1) for part in parts.values()], 1)

    J, at = jacobian(data[0]), jacobian(grid)
    precision = J.T @ J / example.NOISE**2 + example.PRIOR * torch.eye(J.shape[1])
    variance = (at @ precision.inverse() @ at.T).diagonal() + example.NOISE**2
    torch.testing.assert_close(bands[example.EXACT].y.variance, variance, rtol=1e-4, atol=0)

    kl, ratio = example.divergences(bands), bands["ELLA, M = 3"].y.variance / variance
    assert kl["ELLA, M = 3"] == pytest.approx(0.5 * (ratio - 1 - ratio.log()).mean().item(), 1e-3)
    assert (ratio < 1).all()
    assert kl["VaLLA, M = 30"] < 0.01 < kl["VaLLA, M = 3"] < kl["Laplace, weights sampled"]

    figure = example.draw(data, grid, bands)
    figure.savefig(tmp_path / "valla.png", dpi=30)
    assert [ax.get_title("left") for ax in figure.axes] == list(bands)
    assert "R-hat" in figure.axes[2].texts[0].get_text()


@pytest.mark.filterwarnings("ignore::pylla.samplers.SamplingWarning")
def test_the_hmc_band_of_a_linear_model_is_exact_and_its_note_tells_whether_chains_mix():
    example = SimpleNamespace(**runpy.run_path(str(SCRIPT)))
    torch.manual_seed(0)
    (x, y), grid = example.make_data(6), torch.tensor([[-9.0], [0.0], [9.0]]).double()
    model = nn.Sequential(nn.Linear(1, 1)).double()
    X, at = (F.pad(inputs, (0, 1), value=1) for inputs in (x, grid))
    covariance = (X.T @ X / example.NOISE**2 + example.PRIOR * torch.eye(2)).inverse()
    mean = at @ covariance @ X.T @ y[:, 0] / example.NOISE**2
    scale = ((at @ covariance @ at.T).diagonal() + example.NOISE**2).sqrt()

    def rhat(band):
        return float(re.search(r"R-hat ([^,]+)", band.note)[1])

    band = example.hmc(model, (x, y), grid, draws=450, leaps=3)
    assert ((band.y.mean - mean).abs() < 0.15 * scale).all()
    torch.testing.assert_close(band.y.stddev, scale, rtol=0.12, atol=0)
    assert rhat(band) < 1.05
    assert rhat(example.hmc(model, (x, y), grid, draws=6, leaps=1)) > 1.5
