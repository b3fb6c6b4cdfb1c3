import pytest
import torch
from zoo import mlp

from pylla import subnetwork


@pytest.mark.parametrize(
    "options",
    [
        {"subset_of_weights": "last_layer"},
        {"subset_of_weights": "subnetwork", "subnetwork_names": ["2"]},
    ],
)
def test_variances_of_a_subset_are_refused_since_their_indices_would_be_its_own(options):
    data = torch.ones(5, 2), torch.ones(5, 1)
    with pytest.raises(ValueError, match='must be "all"'):
        subnetwork.by_variance(mlp(2, 3, 1), "regression", data, 2, **options)
