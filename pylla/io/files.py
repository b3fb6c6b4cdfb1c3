"""A posterior's state in a safetensors file. Nothing in it is pickled.

The header's metadata holds "format", the version; "state", the state as JSON with each tensor
replaced by {"__tensor__": its key in the file}; and "sha256", which covers both that and the
tensors.
"""

import json
import os
from hashlib import sha256
from pathlib import Path
from typing import Any
from uuid import uuid4

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from .._utils.digest import compute_digest

FORMAT = 1
_TENSOR = "__tensor__"


def check_format(version: Any) -> None:
    if version != FORMAT:
        raise ValueError(
            f"the posterior was saved in format {version}, but this pylla reads format {FORMAT}; "
            "upgrade pylla"
        )


def _compute_checksum(text: str, tensors: dict[str, Tensor]) -> str:
    return sha256((text + compute_digest(tensors)).encode()).hexdigest()


def write_state(state: dict[str, Any], path: str | os.PathLike[str]) -> None:
    """Write `state` atomically: after a failure, a file that was at `path` is unchanged."""
    tensors: dict[str, Tensor] = {}

    def encode_value(value: Any) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        if not isinstance(value, Tensor):
            raise TypeError(f"cannot save a {type(value).__name__} without pickling it")
        # A copy, since safetensors refuses tensors that share memory.
        tensors[key := str(len(tensors))] = value.detach().cpu().contiguous().clone()
        return {_TENSOR: key}

    text = json.dumps(state, default=encode_value)
    metadata = {
        "format": str(state["format"]),
        "state": text,
        "sha256": _compute_checksum(text, tensors),
    }
    target = Path(path).resolve()
    temporary_path = target.with_name(f".pylla-{uuid4().hex}.tmp")
    try:
        # So that a bad path gives an OSError, and the mode follows the umask.
        temporary_path.touch()
        mode = (target if target.exists() else temporary_path).stat().st_mode
        save_file(tensors, temporary_path, metadata)
        with temporary_path.open("rb") as file:
            os.fsync(file.fileno())
        temporary_path.chmod(mode)
        temporary_path.replace(target)
    finally:
        temporary_path.unlink(missing_ok=True)


def read_state(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Return the state at `path`, or raise ValueError if the file is not pylla's, or corrupt."""
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if not {"format", "state"} <= metadata.keys():
                raise ValueError(f"{path} is a safetensors file, but not a pylla posterior")
            check_format(int(metadata["format"]))
            # Copies, so that the posterior outlives changes to the file.
            tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise ValueError(f"{path} is cut short, or is not a pylla posterior: {error}") from None
    if _compute_checksum(metadata["state"], tensors) != metadata.get("sha256"):
        raise ValueError(f"{path} is damaged: its contents do not match its checksum")

    def decode_object(entries: dict[str, Any]) -> Any:
        return tensors[entries[_TENSOR]] if list(entries) == [_TENSOR] else entries

    return json.loads(metadata["state"], object_hook=decode_object)
