import os

import pytest
import torch
from hypothesis import settings

# Triton reads this when it is first imported. Its interpreter runs kernels on CPU tensors.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

settings.register_profile("pylla", derandomize=True, database=None, deadline=None, max_examples=25)
settings.load_profile("pylla")

pytest.register_assert_rewrite("kernel_checks")


@pytest.fixture(params=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def device(request):
    return torch.device(request.param)


@pytest.fixture(autouse=True)
def _distributions_validate():
    """As they do by default. torch.compile turns that off for the rest of a process."""
    torch.distributions.Distribution.set_default_validate_args(True)


@pytest.fixture(autouse=True, scope="session")
def _use_temporary_autotune_cache(tmp_path_factory):
    """Tests share the card, so their timings must not become the user's choices."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYLLA_CACHE_DIR", str(tmp_path_factory.mktemp("autotune")))
        yield
