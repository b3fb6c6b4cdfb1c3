"""Every posterior reproduces its recorded outputs. Other tests show that those are correct."""

import json

import pytest
import torch
from reference_cases import CASES, FIXTURE_PATH, compute_outputs

RECORDED_OUTPUTS = json.loads(FIXTURE_PATH.read_text())


def get_tolerance(case):
    """The error allowed in an entry, relative to the largest entry of its output."""
    if case.startswith("sparse_gp") and "regression" not in case:
        return 1e-5  # its data term draws float32 noise, which depends on the instruction set
    return 1e-4 if case.endswith("float32") else 1e-6


@pytest.mark.parametrize("case", CASES)
def test_outputs_match_the_recorded_ones(case):
    actual_outputs = compute_outputs(case)
    assert actual_outputs.keys() == RECORDED_OUTPUTS[case].keys()
    for name, actual in actual_outputs.items():
        expected = torch.tensor(RECORDED_OUTPUTS[case][name], dtype=torch.float64)
        # A prior precision may be orders of magnitude above the noise beside it.
        is_entrywise = name.startswith(("tuned", "hyperparameters"))
        scale = expected.abs() if is_entrywise else expected.abs().max()
        assert actual.shape == expected.shape, name
        assert ((actual - expected).abs() <= get_tolerance(case) * scale).all(), (
            f"{name}: expected {expected.tolist()}, got {actual.tolist()}"
        )
