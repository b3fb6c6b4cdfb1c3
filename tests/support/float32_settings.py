"""Reading and changing torch's process-wide float32 precision settings."""

from contextlib import contextmanager
from functools import partial

import torch

_get, _set = torch._C._get_fp32_precision_getter, torch._C._set_fp32_precision_setter
_OPERATORS = "matmul", "conv", "rnn"

CONFIGURATIONS = {
    "legacy-default": [],
    "high": [partial(torch.set_float32_matmul_precision, "high")],
    "medium": [partial(torch.set_float32_matmul_precision, "medium")],
    "cublas-allow-tf32": [partial(torch._C._set_cublas_allow_tf32, True)],
    "cudnn-forbid-tf32": [partial(torch._C._set_cudnn_allow_tf32, False)],
    "generic-tf32": [partial(_set, "generic", "all", "tf32")],
    "generic-bf16": [partial(_set, "generic", "all", "bf16")],
    "cuda-tf32": [partial(_set, "cuda", "all", "tf32"), partial(_set, "cuda", "rnn", "ieee")],
    "mixed-apis": [
        partial(torch.set_float32_matmul_precision, "high"),
        partial(_set, "cuda", "matmul", "ieee"),
        partial(_set, "cuda", "conv", "none"),
        partial(_set, "mkldnn", "all", "bf16"),
    ],
}


def get_operator_precisions(backend):
    return [_get(backend, operator) for operator in _OPERATORS]


def get_settings():
    """All observable settings: each getter's value or error, under each generic precision."""
    generic, settings = _get("generic", "all"), []
    for precision in ("none", "ieee", "tf32", generic):
        _set("generic", "all", precision)
        for backend in ("cuda", "mkldnn"):
            settings += [precision, _get(backend, "all"), *get_operator_precisions(backend)]
        for get_legacy_setting in (
            torch.get_float32_matmul_precision,
            torch._C._get_cublas_allow_tf32,
            torch._C._get_cudnn_allow_tf32,
        ):
            try:
                settings.append(get_legacy_setting())
            except RuntimeError:
                settings.append("error")
    return settings


def _reset_settings():
    torch.set_float32_matmul_precision("highest")
    _set("generic", "all", "none")
    for backend in ("cuda", "mkldnn"):
        for operator in ("all", *_OPERATORS):
            _set(backend, operator, "none")
    torch._C._set_cudnn_allow_tf32(True)


@contextmanager
def use_settings(name):
    """One of `CONFIGURATIONS` within the block, and torch's defaults after it."""
    _reset_settings()
    try:
        for configure in CONFIGURATIONS[name]:
            configure()
        yield
    finally:
        _reset_settings()
