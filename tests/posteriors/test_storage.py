import json
import os
from functools import reduce
from operator import getitem
from pathlib import Path

import numpy as np
import pytest
import saved
import torch
from safetensors.torch import save_file

import pylla
from pylla.io import files
from pylla.io.posteriors import decode_posterior, encode_posterior
from pylla.posteriors.state import KINDS

FIXTURES = Path(__file__).parent / "format1"
every_kind = pytest.mark.parametrize("name", saved.BUILDERS)


@pytest.fixture
def path(tmp_path):
    saved.fit("kron").save(tmp_path / "posterior.safetensors")
    return tmp_path / "posterior.safetensors"


def test_each_kind_of_posterior_has_a_file_of_format_1():
    assert {files.read_state(file)["kind"] for file in FIXTURES.glob("*.safetensors")} == set(KINDS)


@pytest.mark.parametrize("name", [*saved.BUILDERS, *saved.SAMPLED])
def test_files_of_format_1_still_open(name):
    """Never write these files again: they stand for what users have saved."""
    expected = json.loads((FIXTURES / "answers.json").read_text())[name]
    posterior = pylla.load(FIXTURES / f"{name}.safetensors", saved.model())
    assert saved.answers(posterior) == pytest.approx(expected, rel=1e-8, abs=1e-12)


def convert_to_json(state):
    return json.loads(json.dumps(state, default=lambda t: [str(t.dtype), t.shape, t.tolist()]))


@pytest.mark.parametrize("name", [*saved.BUILDERS, *saved.SAMPLED])
def test_a_file_of_format_1_is_saved_again_with_the_same_keys_and_values(name, tmp_path):
    pylla.load(FIXTURES / f"{name}.safetensors", saved.model()).save(tmp_path / "file")
    expected = files.read_state(FIXTURES / f"{name}.safetensors")
    if name == "valla":  # these two files predate an entry
        expected["fit"]["more_locations"] = []
    if name == "kron":
        for moments in expected["fit"]["curvature"]["moments"].values():
            moments.append(False)
    assert convert_to_json(files.read_state(tmp_path / "file")) == convert_to_json(expected)


@pytest.mark.parametrize(
    ("likelihood", "options"),
    [
        (pylla.GaussianLikelihood, {"sigma_noise": torch.tensor([1.0, 2.0])}),
        (pylla.HeteroscedasticGaussianLikelihood, {"eps": 1e-3, "full": True}),
        (pylla.BernoulliLikelihood, {"weight": None, "pos_weight": torch.tensor([1.0, 2.0])}),
        (
            pylla.BradleyTerryLikelihood,
            {"weight": None, "ignore_index": -1, "label_smoothing": 0.1},
        ),
    ],
)
def test_the_options_of_each_likelihood_are_saved_by_name(likelihood, options):
    record = decode_posterior(files.read_state(FIXTURES / "diag.safetensors"))
    state = encode_posterior(record._replace(likelihood=likelihood(**options)))
    assert list(state["likelihood"]["options"]) == list(options)
    assert decode_posterior(state).likelihood == likelihood(**options)


@pytest.mark.parametrize(
    ("keys", "value", "message"),
    [
        (["kind"], "FMGP", "kind of posterior.*'FMGP'"),
        (["arguments", "link"], "mc", r"unknown keys \['link'\].*upgrade"),
        (["likelihood", "name"], "poisson", "saved likelihood.*'poisson'"),
        (["likelihood", "options", "degrees"], 3, r"unknown keys \['degrees'\]"),
        (["fit", "curvature"], {"bands": []}, r"no curvature.*\['bands'\]"),
    ],
)
def test_an_unknown_entry_raises_and_is_named(keys, value, message, tmp_path):
    state = files.read_state(FIXTURES / "diag.safetensors")
    reduce(getitem, keys[:-1], state)[keys[-1]] = value
    files.write_state(state, tmp_path / "file")
    with pytest.raises(ValueError, match=message):
        pylla.load(tmp_path / "file", saved.model())


@every_kind
def test_a_round_trip_through_a_file_and_onward_fitting(name, tmp_path):
    posterior = saved.fit(name)
    posterior.save(tmp_path / "file")
    model = saved.model().requires_grad_(False)
    with torch.inference_mode():
        loaded = pylla.load(str(tmp_path / "file"), model)
    assert saved.answers(loaded) == pytest.approx(saved.answers(posterior), rel=1e-12)
    assert not any(p.requires_grad for p in model.parameters())
    if isinstance(posterior, pylla.ParametricLaplace | pylla.VaLLA):
        y = saved.TARGETS if posterior.likelihood.name == "regression" else saved.LABELS
        for either in (posterior, loaded):
            either.fit(
                (-saved.X, y), override=False, **({"iterations": 2} if name == "valla" else {})
            )
        assert saved.answers(loaded) == pytest.approx(saved.answers(posterior), rel=1e-9)


@every_kind
def test_a_round_trip_through_a_state_dict(name, tmp_path):
    posterior, other = saved.fit(name), saved.BUILDERS[name](saved.model())
    torch.save(posterior.state_dict(), tmp_path / "state")
    other.load_state_dict(torch.load(tmp_path / "state", weights_only=True))
    assert saved.answers(other) == pytest.approx(saved.answers(posterior), rel=1e-12)


def test_options_given_as_enums_and_mapping_inputs_are_saved_as_plain_values(tmp_path):
    class Keyed(torch.nn.Sequential):
        def forward(self, x):
            return super().forward(x["x"])

    model, data = Keyed(*saved.model()), {"x": saved.X, "labels": saved.LABELS}
    for structure in (pylla.HessianStructure.GP, pylla.HessianStructure.DIAG):
        posterior = pylla.Laplace(model, "classification", pylla.SubsetOfWeights.ALL, structure)
        posterior.fit(data)
        torch.save(posterior.state_dict(), tmp_path / "state")
        assert torch.load(tmp_path / "state", weights_only=True)["format"] == 1
        posterior.save(tmp_path / "file")
        torch.testing.assert_close(pylla.load(tmp_path / "file", model)(data), posterior(data))


@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
def test_a_failed_save_leaves_the_old_file_whole(path, monkeypatch, error):
    def fail(tensors, target, metadata):
        Path(target).write_bytes(b"half")
        raise error

    before = path.read_bytes()
    monkeypatch.setattr(files, "save_file", fail)
    with pytest.raises(error):
        saved.fit("diag").save(path)
    assert path.read_bytes() == before
    assert os.listdir(path.parent) == [path.name]


def test_saving_again_keeps_the_files_permissions(path):
    path.chmod(0o640)
    saved.fit("diag").save(path)
    assert path.stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize("kept", [0, 4, 100, -1])
def test_a_cut_file_is_refused(path, kept):
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(ValueError, match="cut short"):
        pylla.load(path, saved.model())


def test_a_flipped_bit_is_refused(path):
    content = bytearray(path.read_bytes())
    content[-3] ^= 1
    path.write_bytes(content)
    with pytest.raises(ValueError, match="damaged"):
        pylla.load(path, saved.model())


def test_other_files_are_refused(path):
    files.write_state(saved.fit("diag").state_dict() | {"format": 2}, path)
    with pytest.raises(ValueError, match=r"format 2.*upgrade"):
        pylla.load(path, saved.model())
    save_file({"weight": torch.ones(2)}, path)
    with pytest.raises(ValueError, match="not a pylla posterior"):
        pylla.load(path, saved.model())
    torch.save({"format": 1}, path)
    with pytest.raises(ValueError, match="not a pylla posterior"):
        pylla.load(path, saved.model())


def test_another_models_posterior_is_refused(path):
    model = saved.model()
    model[0].bias.data[0] += 1e-9
    other_layers = saved.model()
    other_layers[1] = torch.nn.ReLU()
    for other in (model, other_layers):
        with pytest.raises(ValueError, match="another model"):
            pylla.load(path, other)


def test_what_is_saved_is_what_was_fitted(path):
    indices, likelihood = np.array([20, 1, 7]), pylla.CategoricalLikelihood(None, np.int64(-1))
    posterior = pylla.Laplace(saved.model(), likelihood, "subnetwork", "full", indices)
    posterior.fit((saved.X, saved.LABELS))
    indices += 1
    posterior.save(path)
    assert saved.answers(pylla.load(path, saved.model())) == saved.answers(posterior)


def test_another_kinds_state_is_refused_and_changes_nothing():
    posterior = saved.fit("diag")
    before = saved.answers(posterior)
    for name in ("lowrank", "ella"):
        with pytest.raises(ValueError, match="but this one is"):
            posterior.load_state_dict(saved.fit(name).state_dict())
    assert saved.answers(posterior) == before
