"""Ctrl-C anywhere in pylla leaves a whole fit, and the model and torch's settings unchanged.

CPython handles a signal on entry to a function, among other points. The tests raise
KeyboardInterrupt there, in every module of the package that a scenario reaches.
"""

import copy
import sys
import warnings
from collections import Counter
from contextlib import contextmanager
from contextvars import Context
from dis import opname
from functools import cache, partial
from itertools import count
from pathlib import Path

import pytest
import torch
from float32_settings import get_settings, use_settings
from reference_cases import SquaredExponential, create_generator, create_problem
from torch.utils import checkpoint

import pylla
from pylla._utils import checks
from pylla.kernels import _precision
from pylla.linearize.model import settings

PACKAGE_DIRECTORY = f"{Path(pylla.__file__).parent}/"

# Where an interrupt leaves a change to the model or to torch's globals behind, and why.
UNSAFE_ON_ENTRY = dict.fromkeys(
    [
        "kernels/_precision.py:_IeeeBlock.__exit__",
        "kernels/_precision.py:_Override.add",
        "kernels/_precision.py:_Override._restore",
    ],
    "the override of TF32 is released by these calls alone, and nothing repeats them",
)
UNSAFE_BETWEEN_LINES = {
    "linearize/model/settings.py:shared": "it patches torch.utils.checkpoint before its `try`",
    "linearize/model/weights.py:setting": "it restores the model's flags in a loop",
    "linearize/model/weights.py:substituted": "it restores the model's weights in a loop",
}


class Scenario:
    """A posterior with an earlier fit, and an operation on it to interrupt."""

    def __init__(self, create_posterior, likelihood, operation, **fit_options):
        self.problem = problem = create_problem(likelihood, torch.float64)
        self.model, self._operation, self._fit_options = problem.model, operation, fit_options
        self._is_gp = create_posterior in (create_exact_gp, create_sparse_gp)
        self.posterior, self.interrupt_count = create_posterior(problem.model, likelihood), 0
        self.fit(self.posterior, problem.validation_data)

    def fit(self, posterior, data=None):
        data = data or self.problem.train_data
        with warnings.catch_warnings(action="ignore"):  # fits this short do not converge
            posterior.fit(*(data if self._is_gp else [data]), **self._fit_options)

    def predict(self, posterior):
        posterior(self.problem.x_test)

    def predict_by_sampling(self, posterior):
        x, generator = self.problem.x_test, create_generator()
        posterior(x, "nn", link_approx="mc", n_samples=2, generator=generator)

    def tune(self, posterior):
        posterior.optimize_hyperparameters(self.problem.validation_data, [(0.1, 0.3), (9.0, 0.2)])

    def get_outputs(self, posterior):
        covariance = posterior.predictive_moments(self.problem.x_test)[1]
        return covariance.tolist(), float(posterior.sigma_noise), getattr(posterior, "n_data", None)

    def run(self, trace):
        """A copy of the posterior after the operation, which runs under the function `trace`."""
        posterior = copy.deepcopy(self.posterior, {id(self.model): self.model})
        previous_trace = sys.gettrace()
        try:
            sys.settrace(trace)
            getattr(self, self._operation)(posterior)
        except KeyboardInterrupt:
            self.interrupt_count += 1
        finally:
            sys.settrace(previous_trace)
        return posterior


def create_laplace(subset, structure, **options):
    return partial(pylla.Laplace, subset_of_weights=subset, hessian_structure=structure, **options)


def create_exact_gp(model, likelihood):
    return pylla.gp.GPRegressor(SquaredExponential())


def create_sparse_gp(model, likelihood):
    return pylla.gp.SparseGP(SquaredExponential(), likelihood, 3)


SCENARIOS = {
    "last_layer-predict": (create_laplace("last_layer", "diag"), "classification", "predict"),
    "diag-predict": (create_laplace("all", "diag"), "regression", "predict"),
    "diag-sample": (create_laplace("all", "diag"), "regression", "predict_by_sampling"),
    "kron-fit": (create_laplace("all", "kron"), "classification", "fit"),
    "full-tune": (create_laplace("all", "full"), "regression", "tune"),
    "functional-fit": (create_laplace("all", "gp", n_subset=6), "classification", "fit"),
    "ella-fit": (partial(pylla.ELLA, subsample_size=4, n_eigenvalues=2), "regression", "fit"),
    "valla-fit": (partial(pylla.VaLLA, num_inducing=3), "classification", "fit"),
    "mean_field-fit": (
        partial(pylla.variational.MeanField, prior_precision=1),
        "regression",
        "fit",
    ),
    "exact_gp-fit": (create_exact_gp, "regression", "fit"),
    "sparse_gp-fit": (create_sparse_gp, "regression", "fit"),
}
FIT_OPTIONS = {
    "valla-fit": {"iterations": 1},
    "mean_field-fit": {"iterations": 1},
    "exact_gp-fit": {"max_iterations": 1},
    "sparse_gp-fit": {"iterations": 1},
}


def get_function_name(frame):
    """The name of the function of pylla that `frame` enters, or None.

    A generator counts only at its start, since it is also resumed to be closed.
    """
    code = frame.f_code
    if not code.co_filename.startswith(PACKAGE_DIRECTORY) or "<" in code.co_name:
        return None
    operation, argument = code.co_code[frame.f_lasti : frame.f_lasti + 2]
    if opname[operation] != "RESUME" or argument & 3:
        return None
    return f"{code.co_filename.removeprefix(PACKAGE_DIRECTORY)}:{code.co_qualname}"


def record_calls(scenario):
    """The calls of pylla's functions in order, each as (name, occurrence counted from 1)."""
    calls, call_counts = [], Counter()

    def record(frame, *_):
        if name := get_function_name(frame):
            call_counts[name] += 1
            calls.append((name, call_counts[name]))

    scenario.run(record)
    return calls


def create_interrupt(function_name, occurrence, line_event_index=None):
    """A trace function that raises in that call: on entry, or at that one of its line events."""
    qualified_name, occurrences, line_events = function_name.partition(":")[2], count(1), count()

    def trace_line(frame, event, _):
        if event == "line" and next(line_events) == line_event_index:
            raise KeyboardInterrupt
        return trace_line

    def trace_call(frame, *_):
        if frame.f_code.co_qualname != qualified_name:
            return None
        if get_function_name(frame) != function_name:
            return frame.f_trace  # a generator that resumes
        if next(occurrences) != occurrence:
            return None
        if line_event_index is None:
            raise KeyboardInterrupt
        return trace_line

    return trace_call


def get_global_state(model):
    return {
        "training flags": [module.training for module in model.modules()],
        "parameters": [(id(p), p.requires_grad, p.grad, p.tolist()) for p in model.parameters()],
        "gradient mode": torch.is_grad_enabled(),
        "function modes": torch._C._len_torch_function_stack(),
        "attention's fast path": torch.backends.mha.get_fastpath_enabled(),
        "CheckpointFunction": checkpoint.CheckpointFunction,
        "TF32 settings": get_settings(),
        "deferral of checks": checks.defers(torch.zeros(())),
    }


@contextmanager
def isolate_global_state():
    """Enable TF32, so that pylla overrides it, and keep a fault from reaching other tests."""
    with use_settings("high"):
        try:
            yield
        finally:
            for stack, _ in settings._held.values():
                stack.close()
            settings._held.clear()
            _precision._override.add(-_precision._override.count)
            _precision._thread.depth = 0


@cache
def get_scenario(name):
    """The scenario, its calls, and its outputs before and after the operation."""
    scenario = Scenario(*SCENARIOS[name], **FIT_OPTIONS.get(name, {}))
    with isolate_global_state():
        outputs = list(map(scenario.get_outputs, [scenario.posterior, scenario.run(None)]))
        return scenario, record_calls(scenario), outputs


def find_faults(prepared, trace):
    """What is wrong after a run that `trace` interrupts, given a result of `get_scenario`."""
    scenario, _, expected_outputs = prepared

    def run_and_compare():
        expected_state = get_global_state(scenario.model)
        posterior = scenario.run(trace)
        actual_state = get_global_state(scenario.model)
        faults = [key for key, value in actual_state.items() if value != expected_state[key]]
        try:
            return faults + ["fit"] * (scenario.get_outputs(posterior) not in expected_outputs)
        except Exception as error:
            return [*faults, repr(error)]

    with isolate_global_state():
        return Context().run(run_and_compare)


def select_calls(name):
    """The calls to interrupt: the final ones, which store the result, and the last call into each
    module that no earlier scenario reaches. The first scenario is fast, and takes each function."""
    earlier_names = list(SCENARIOS)[: list(SCENARIOS).index(name)]

    def get_key(call):
        return call[0].partition(":")[0] if earlier_names else call[0]

    covered = {get_key(call) for earlier in earlier_names for call in get_scenario(earlier)[1]}
    calls = get_scenario(name)[1]
    last_calls = {get_key(call): call for call in calls if get_key(call) not in covered}
    # The calls that release the TF32 override, which end most operations, have their own test.
    final_calls = [call for call in calls if not call[0].startswith("kernels/_precision")][-8:]
    return sorted({*last_calls.values(), *final_calls})


@pytest.mark.parametrize("name", SCENARIOS)
def test_an_interrupt_on_entry_to_a_function_is_safe(name):
    calls = [call for call in select_calls(name) if call[0] not in UNSAFE_ON_ENTRY]
    faults = {call: find_faults(get_scenario(name), create_interrupt(*call)) for call in calls}
    assert not {call: fault for call, fault in faults.items() if fault}
    assert get_scenario(name)[0].interrupt_count >= len(calls) > 0


def mark_as_failing(causes):
    mark = partial(pytest.mark.xfail, strict=True, raises=AssertionError)
    return [pytest.param(function, marks=mark(reason=cause)) for function, cause in causes.items()]


@pytest.mark.parametrize("function", mark_as_failing(UNSAFE_ON_ENTRY))
def test_an_interrupt_on_entry_to_a_cleanup_is_safe(function):
    prepared = get_scenario("last_layer-predict")
    assert not find_faults(prepared, create_interrupt(function, dict(prepared[1])[function]))


@pytest.mark.parametrize("function", mark_as_failing(UNSAFE_BETWEEN_LINES))
def test_an_interrupt_between_the_lines_of_a_context_manager_is_safe(function):
    prepared = get_scenario.__wrapped__("diag-sample")  # not shared, since a fault corrupts it
    for index in range(100):
        trace = create_interrupt(function, dict(prepared[1])[function], index)
        assert not find_faults(prepared, trace)
