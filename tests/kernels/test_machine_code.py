"""Every Triton kernel, compiled for real cards at the sizes of real layers."""

import json
import os
import re
import subprocess
import sys
from importlib.util import find_spec
from math import prod

import pytest

pytest.importorskip("triton")

# What a block may have on every card since Ampere.
SHARED_MEMORY = 99 * 1024
# A multiprocessor of an H100 can issue about this many beside 1,000 float32 multiply-adds.
MAX_WARP_INSTRUCTIONS = 15


def compile_kernels(capability):
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    command = [sys.executable, find_spec("kernel_compile").origin, str(capability)]
    return json.loads(subprocess.check_output(command, env=environment))


def check_resources(variant):
    assert variant["shared_bytes"] <= SHARED_MEMORY
    assert not variant["has_atomics"]
    # The samplers' trigonometric functions have a small stack frame.
    assert variant["stack_bytes"] <= (128 if "_step." in variant["kernel"] else 0)


def check_precision(variant):
    """Float32 operands meet in three TF32 products, and nothing else is rounded to TF32."""
    tf32_count = sum("tf32" in dot for dot in variant["dots"])
    assert tf32_count == (len(variant["dots"]) if variant["dtype"] == "f32" else 0)
    assert tf32_count % 3 == 0


def check_hopper_loop(variant, opcodes):
    assert variant["tile"][2] >= 32
    # Index tables and the Gram's scales are plain loads. The operands' are asynchronous copies,
    # unless they are widened in registers.
    loads = [op for op in opcodes if op.startswith("LDGSTS")]
    loads = loads or [op for op in opcodes if op.startswith("LDG.")]
    assert loads
    assert all(".128" in op for op in loads)
    assert not [op for op in opcodes if re.match("MUFU|CALL|I2F|LDL|STL", op)]  # division, spills
    assert any(op.startswith("DMMA" if variant["dtype"] == "f64" else "HGMMA") for op in opcodes)
    instruction_count = 1000 * len(opcodes) * variant["warp_count"] / prod(variant["tile"])
    assert instruction_count <= MAX_WARP_INSTRUCTIONS


# One test for each card, so that parallel workers never compile the same kernels.
@pytest.mark.parametrize("capability", [80, 90])
def test_machine_code(capability, subtests):
    report = compile_kernels(capability)
    assert sorted({variant["kernel"] for variant in report["variants"]}) == report["kernels"]
    assert report["recompiled"] == [], "another batch size compiled these kernels again"
    assert {variant.get("dtype") for variant in report["variants"]} == {None, "bf16", "f32", "f64"}
    for variant in report["variants"]:
        with subtests.test(variant["kernel"], constants=variant["constants"]):
            check_resources(variant)
            assert bool(variant["loops"]) == bool(variant["dots"])
            if variant["dots"]:
                check_precision(variant)
            for opcodes in variant["loops"] if capability == 90 else ():
                check_hopper_loop(variant, opcodes)
