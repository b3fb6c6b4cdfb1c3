"""Compile what the Triton forms launch, without a GPU, and describe the machine code.

The forms run on CPU tensors against a driver that only names its target, so each kernel gets the
signature, constants and warps that it would on that card. `python kernel_compile.py 90` prints a
JSON report.
"""

import json
import re
import subprocess
import sys
from functools import partial
from importlib import import_module
from pathlib import Path
from tempfile import NamedTemporaryFile
from types import SimpleNamespace

import kernel_cases as cases
import torch
import triton
from kernel_checks import F32, F64, LAYOUTS, as_tuple
from triton.backends.compiler import GPUTarget

from pylla import kernels
from pylla.kernels import _autotune
from pylla.kernels.nuts_step.layout import Trees

BF16 = torch.bfloat16
_LAYERS = [(1, 785, 200), (1, 201, 200), (1, 201, 10), (1, 0, 72)]
_RESNET = {"channels": 32, "O": 32, "size": (18, 18), "kernel": (3, 3)}
_TOKENS = {"channels": 768, "O": 768, "size": (128,), "kernel": (1,)}
_DEPTHWISE = {"channels": 64, "O": 64, "size": (9, 9), "kernel": (3, 3), "groups": 64}


def _run_case(make_case, dtype, products, layout, differentiates, N):
    case = make_case(N)
    inputs = [x.to(dtype) for x in case.draw(torch.randn)]
    inputs[:2] = [LAYOUTS[name](x) for name, x in zip(layout, inputs, strict=False)]
    outputs = case.op(*(x.requires_grad_(differentiates) for x in inputs), dtype=products)
    if differentiates:
        sum(y.square().sum() for y in as_tuple(outputs)).backward()


def _define_problem(make_case, dtype=F32, products=F64, is_channels_last=False, backward=False):
    """A function of the batch size N that calls an op."""
    layout = ("channels_last", "outputs_last") if is_channels_last else ("contiguous",) * 2
    return partial(_run_case, make_case, dtype, products, layout, backward)


def _run_sampler_steps(dtype, width, N):
    x, key = torch.ones(N, width, dtype=dtype), torch.tensor(1)
    kernels.langevin_step("sgld", x, x, None, key, 0.1, scale=x[0])
    kernels.langevin_step("psgld" if dtype == F32 else "sghmc", x, x, x, key, 0.1, 0.5)
    kernels.nuts_step(x, x[:, 0], x, Trees.start(x, torch.ones(N), 1, 1), key)


# At the sizes of real layers, in both memory formats.
PROBLEMS = [
    _define_problem(lambda N: cases.cross_gram((N, 10), (100, 1), _LAYERS)),
    _define_problem(lambda N: cases.cross_gram((N, 1), None, _LAYERS)),
    _define_problem(lambda N: cases.cross_gram((N, 10), (100, 1), _LAYERS), BF16, F32),
    _define_problem(lambda N: cases.self_gram(N, 10, _LAYERS), backward=True),
    _define_problem(lambda N: cases.self_gram(N, 1, _LAYERS, True), BF16, F32, backward=True),
    _define_problem(partial(cases.form_block, C=9, **_RESNET), backward=True),
    _define_problem(partial(cases.form_block, C=2, **_DEPTHWISE), is_channels_last=True),
    _define_problem(partial(cases.squared_sum, C=9, **_RESNET), is_channels_last=True),
    _define_problem(partial(cases.squared_sum, C=1, **_TOKENS), BF16, is_channels_last=True),
    _define_problem(partial(cases.weighted_squares, C=10, **_RESNET), is_channels_last=True),
    _define_problem(partial(cases.squared_norms, C=1, **_TOKENS), is_channels_last=True),
    _define_problem(partial(cases.squared_norms, C=1, **_TOKENS), BF16, is_channels_last=True),
    _define_problem(lambda N: cases.factor_moments(N, 32, (18, 18), (3, 3))),
    _define_problem(lambda N: cases.factor_moments(N, 32, (16, 16), (1, 1)), is_channels_last=True),
    _define_problem(lambda N: cases.gp_posterior(N, 1, 300, diagonal=True), F64),
    _define_problem(lambda _: cases.decoupled_kl(100), F64),
    partial(_run_sampler_steps, F32, 300),
    partial(_run_sampler_steps, F64, 1),
]


def _get_name(kernel):
    return f"{kernel.fn.__module__}.{kernel.fn.__name__}"


def list_kernels():
    """Every Triton function in the package that no other one calls."""
    root, functions = Path(kernels.__file__).parent, {}
    for path in root.rglob("*triton*.py"):
        name = ".".join(path.relative_to(root).with_suffix("").parts)
        values = vars(import_module(f"pylla.kernels.{name}")).values()
        functions |= {_get_name(f): f for f in values if isinstance(f, triton.JITFunction)}
    called = set(re.findall(r"(?<!def )\b(\w+)\(", "".join(f.src for f in functions.values())))
    return sorted(name for name, f in functions.items() if f.fn.__name__ not in called)


def _disassemble(compiled):
    with NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-sass", "-res-usage", cubin.name]
        return subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL)


def _find_matrix_loops(sass):
    """The opcodes of each innermost loop that holds a tensor-core instruction."""
    lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\d\s+)?(\S+)([^;]*);", sass)
    opcodes = {int(address, 16): opcode for address, opcode, _ in lines}
    branches = [
        range(int(re.search(r"0x\w+", operands)[0], 16), int(address, 16) + 1, 16)
        for address, opcode, operands in lines
        if opcode.startswith("BRA")
    ]
    products = {address for address, opcode in opcodes.items() if re.match(r"[DH]G?MMA", opcode)}
    loops = [loop for loop in branches if not products.isdisjoint(loop)]
    innermost = (
        loop
        for loop in loops
        if not any(other != loop and other[0] in loop and other[-1] in loop for other in loops)
    )
    return [[opcodes[address] for address in loop] for loop in innermost]


def _describe(kernel, compiled):
    sass, dots = _disassemble(compiled), re.findall(r"tt\.dot .*", compiled.asm["ttir"])
    description = {
        "kernel": _get_name(kernel),
        "constants": list(map(str, compiled.src.constants.values())),
        "warp_count": compiled.metadata.num_warps,
        "shared_bytes": compiled.metadata.shared,
        "register_count": int(re.search(r"REG:(\d+)", sass)[1]),
        "stack_bytes": int(re.search(r"STACK:(\d+)", sass)[1]),
        "has_atomics": bool(re.search(r"\b(atom|red)\.", compiled.asm["ptx"])),
        "dots": dots,
        "loops": _find_matrix_loops(sass),
    }
    if dots:
        pattern = r"tensor<(\d+)x(\d+)x(\w+)> \* tensor<\d+x(\d+)x"
        rows, depth, dtype, columns = re.search(pattern, dots[0]).groups()
        description |= {"dtype": dtype, "tile": [int(rows), int(columns), int(depth)]}
    return description


def compile_problems(capability, problems):
    """Describe each problem's kernels in every tiling, and name those that another N adds."""
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: capability,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
        )
    )
    run, launched = triton.JITFunction.run, {}

    def compile_only(kernel, *args, warmup, **options):
        launched[run(kernel, *args, warmup=True, **options)] = kernel

    def run_every_candidate(key, candidates, run, device):
        for candidate in candidates:
            run(candidate)
        return candidates[0]

    triton.JITFunction.run = compile_only
    _autotune._can_time, _autotune._load_or_measure = lambda device: True, run_every_candidate
    recompiled = []
    with kernels.use("triton"):
        for problem in problems:
            problem(3)
            known = set(launched)
            for N in (1, 16, 33):
                problem(N)
            recompiled += [_get_name(launched[compiled]) for compiled in launched.keys() - known]
    return [_describe(kernel, compiled) for compiled, kernel in launched.items()], recompiled


if __name__ == "__main__":
    descriptions, recompiled = compile_problems(int(sys.argv[1]), PROBLEMS)
    print(
        json.dumps({"kernels": list_kernels(), "variants": descriptions, "recompiled": recompiled})
    )
