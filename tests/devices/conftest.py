import pytest
import torch
from emulated_device import emulate_device


@pytest.fixture(params=["emulated", "cuda"] if torch.cuda.is_available() else ["emulated"])
def accelerator(request):
    """A device other than the host: the emulated one, and CUDA where there is a GPU."""
    if request.param == "cuda":
        yield torch.device("cuda")
    else:
        with emulate_device() as device:
            yield device
