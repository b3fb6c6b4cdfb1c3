"""The samplers' ops in every form, against oracles in plain Python and float64."""

from math import cos, exp, inf, isfinite, log, pi, sin, sqrt

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from kernel_checks import AT_FULL_SPEED, CPP, F32, F64, FORMS, LAYOUTS, assert_close, normal
from scipy import stats

from pylla import kernels
from pylla.kernels.nuts_step.layout import Statistics, Trees

KEY = 0x7234_5678_9ABC_DEF1
WORD = 2**32
# The noise is drawn in float32 whatever the dtype.
TOLERANCE = 3e-6


def philox(key, counter):
    (k1, k0), (c0, c1, c2, c3) = divmod(key % 2**64, WORD), counter
    for _ in range(10):
        (h0, l0), (h1, l1) = divmod(0xD2511F53 * c0, WORD), divmod(0xCD9E8D57 * c2, WORD)
        c0, c1, c2, c3 = h1 ^ c1 ^ k0, l1, h0 ^ c3 ^ k1, l0
        k0, k1 = (k0 + 0x9E3779B9) % WORD, (k1 + 0xBB67AE85) % WORD
    return c0, c1, c2, c3


def normals(key, count, chain=0, tick=0):
    def entry(i):
        words = philox(key, (i // 64 * 16 + i % 16, 0, chain, tick))
        first, second = words[2:] if i & 32 else words[:2]
        radius = sqrt(-2 * log(np.float32(first // 2 + 0.5) / 2**31))
        angle = (second - WORD * (second >= 2**31)) // 2 * pi / 2**31
        return radius * (sin(angle) if i & 16 else cos(angle) * (-1) ** (second % 2))

    return np.array([entry(i) for i in range(count)])


def test_the_oracle_gives_the_published_words_of_philox():
    assert philox(0, (0, 0, 0, 0)) == (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)
    digits = 0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344
    assert philox(0x299F31D0_A4093822, digits) == (0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1)


def check_langevin(form, scheme, dtype, chains, D, scaled, layout="contiguous", key=KEY):
    randn, h, a, T = normal(0), 0.3, 0.8, 1.7
    x, g, m = (randn(chains, D).to(dtype).double() for _ in range(3))
    s = randn(D).exp().to(dtype).double() if scaled else 1.0
    noise, given = torch.tensor(normals(key, chains * D)).view(chains, D), g
    g = g - (precision := 0.7) * x
    if scheme == "sgld":
        m, expected = None, (x + h * s**2 * g + sqrt(2 * h * T) * s * noise,)
    elif scheme == "psgld":
        m = m.abs()
        v = a * m + (1 - a) * (s * g) ** 2
        G = s**2 / (v.sqrt() + 1e-5)
        expected = x + h * G * g + (2 * h * T * G).sqrt() * noise, v
    else:
        kicked = m + h * s * g
        p = a * kicked + sqrt(T * (1 - a * a)) * noise
        expected = x + h / 2 * s * kicked + h / 2 * s * p, p

    def place(t):
        return LAYOUTS[layout](t.to(form.device, dtype)) if torch.is_tensor(t) else None

    with form.use():
        key = torch.tensor(key, device=form.device)
        found = kernels.langevin_step(
            scheme, *map(place, (x, given, m)), key, h, a, T, place(s), precision
        )
    assert (found[1] is None) == (m is None)
    assert found[0].dtype == dtype
    assert_close(found[: len(expected)], expected, TOLERANCE)


@pytest.mark.parametrize("form", FORMS, ids=str)
@pytest.mark.parametrize("scheme", ["sgld", "psgld", "sghmc"])
def test_langevin_step(form, scheme):
    check_langevin(form, scheme, F32, 3, 367, scaled=True)
    check_langevin(form, scheme, F64, 2, 7, scaled=False, layout="sliced")


@given(
    st.sampled_from(AT_FULL_SPEED),
    st.sampled_from(["sgld", "psgld", "sghmc"]),
    st.sampled_from([F32, F64]),
    st.integers(1, 9),
    st.integers(1, 150),
    st.booleans(),
    st.sampled_from(["contiguous", "transposed", "padded"]),
    st.integers(-(2**63), 2**63 - 1),
)
def test_langevin_step_on_any_shape_and_key(form, scheme, dtype, chains, D, scaled, layout, key):
    check_langevin(form, scheme, dtype, chains, D, scaled, layout, key)


def pure_noise(count, key):
    zeros = torch.zeros(1, count)
    return kernels.langevin_step("sgld", zeros, zeros, None, torch.tensor(key), 0.5)[0][0]


def test_the_noise_is_standard_normal_and_independent():
    noise = torch.stack([pure_noise(2**18, 1), pure_noise(2**18, 2)]).double()
    assert stats.kstest(noise[0], "norm").pvalue > 1e-3
    assert abs(noise.pow(4).mean() - 3) < 0.06
    # Entries 16 apart share a radius, and entries 32 apart a counter.
    columns = noise.view(2, -1, 4, 16).transpose(1, 2).reshape(8, -1)
    for x in (columns, columns.square()):
        assert (x.corrcoef() - torch.eye(8)).abs().max() < 4 / sqrt(x.shape[1])


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def test_threads_change_no_bit(threads):
    def run(count):
        threads(count)
        trees = grow(CPP[0], normal(0)(200, 3).tanh(), torch.full((200,), 0.5), calls=12)
        return pure_noise(100_003, 1), trees.draws, trees.scalars

    assert all(map(torch.equal, run(1), run(3)))


def density(x):
    """An uneven well between a cliff and a wall, in torch or NumPy: its values and gradient."""
    stiffness = 1 + 3 * ((x * 0 + 1).cumsum(-1) % 2 == 0)
    values = -(stiffness * x**2 / 2 + x**4 / 20).sum(-1)
    return values - 1e4 * (x[..., 0] > 1.2) - 1 / (x[..., 0] > -1.5), -stiffness * x - x**3 / 5


class RecursiveNuts:
    """One chain as the papers write it, with the op's random numbers."""

    def __init__(self, x, chain, step, max_depth, target):
        self.x, self.chain, self.max_depth, self.target = x, chain, max_depth, target
        self.step, self.centre, self.shortfalls, self.tick = step, log(step), [], 0

    def uniform(self, which):
        return (philox(KEY, (0, WORD - 1, self.chain, self.tick))[which] + 0.5) / WORD

    @staticmethod
    def turned(a, b):
        spans = a + b, [*a, b[0]], [a[-1], *b]
        return any(sum(span) @ span[end] <= 0 for span in spans for end in (0, -1))

    def build(self, x, p, h, depth):
        """The momenta of 2^depth more leaves and the last position, or None if they are refused."""
        if depth:
            first = self.build(x, p, h, depth - 1)
            second = first and self.build(first[1], first[0][-1], h, depth - 1)
            if not second or self.turned(first[0], second[0]):
                return None
            return first[0] + second[0], second[1]
        self.tick += 1
        p = p + h / 2 * density(x)[1]
        value, gradient = density(x := x + h * p)
        p = p + h / 2 * gradient
        energy = p @ p / 2 - value
        self.nonfinite, self.divergent = not isfinite(energy), not energy - self.energy <= 1000
        self.accepts.append(0 if self.divergent else exp(min(0, self.energy - energy)))
        if self.divergent:
            return None
        self.subtree += exp(self.energy - energy)
        if self.uniform(0) * self.subtree < exp(self.energy - energy):
            self.candidate = x, value, energy
        return [p], x

    def transition(self):
        p, value = normals(KEY, len(self.x), self.chain, self.tick), density(self.x)[0]
        self.energy, self.accepts = p @ p / 2 - value, []
        pick, weight, momenta, ends = (self.x, value, self.energy), 1, [p], {1: self.x, -1: self.x}
        for depth in range(self.max_depth):
            way, self.subtree = -1 if self.uniform(2) < 0.5 else 1, 0
            old = momenta[::way]
            if not (new := self.build(ends[way], old[-1], way * self.step, depth)):
                break
            pick = self.candidate if self.uniform(1) * weight < self.subtree else pick
            weight, momenta, ends[way] = weight + self.subtree, (old + new[0])[::way], new[1]
            if self.turned(old, new[0]):
                break
        self.x, acceptance = pick[0], np.mean(self.accepts)
        if self.target:
            self.shortfalls.append(self.target - acceptance)
            t = len(self.shortfalls)
            self.step = exp(self.centre - sqrt(t) / 0.05 * sum(self.shortfalls) / (t + 10))
        return [*pick[0], *pick[1:], acceptance, self.divergent, self.nonfinite, len(self.accepts)]


def grow(form, x, steps, calls, max_depth=4, slots=4, thin=1, target=0.0):
    x, key = x.to(form.device), torch.tensor(KEY, device=form.device)
    trees = Trees.start(x, steps, max_depth, slots, gain=1 / 0.05)
    trees.vectors.fill_(torch.nan)
    with form.use():
        for _ in range(calls):
            x = kernels.nuts_step(x, *density(x), trees, key, thin, target)
    return Trees(*(tensor.cpu() for tensor in trees))


def check_nuts(form, dtype, D, steps, calls, max_depth=4, slots=4, thin=1, target=0.0):
    x, steps = (normal(1)(len(steps), D).tanh()).to(dtype), torch.tensor(steps, dtype=F64)
    trees = grow(form, x, steps, calls, max_depth, slots, thin, target)
    for chain, (start, step) in enumerate(zip(x.double().numpy(), steps.tolist(), strict=True)):
        oracle, count = RecursiveNuts(start, chain, step, max_depth, target), 0
        expected = np.zeros((slots, D + len(Statistics._fields)))
        while count < (inf if target else slots * thin):
            with np.errstate(divide="ignore"):
                row = np.array(oracle.transition())
            if oracle.tick >= calls:
                break
            slot, count = expected[count // thin % slots], count + 1
            slot[: D + 2] = row[: D + 2]
            slot[D + 2 :] += row[D + 2 :] / [thin, 1, 1, 1]
        assert trees.columns().transitions[chain] == count
        found = torch.cat([trees.draws[chain], trees.statistics[chain]], 1)
        assert_close(found, torch.tensor(expected), 1e-3 if target else 1e-4)
    return Statistics(*trees.statistics.unbind(2))


@pytest.mark.parametrize("form", [form for form in FORMS if not form.interpreted], ids=str)
def test_nuts_step_builds_the_trees_of_the_recursion(form):
    steps = [0.02, *np.linspace(0.1, 0.9, 40), 1.2, 2.0, 5.0]
    found = check_nuts(form, F64, 3, steps, calls=50, max_depth=5, slots=10)
    assert (found.nonfinite > 0).any()
    assert (found.divergent > found.nonfinite).any()
    # Trees that stop at a doubling, at the depth limit, and at a U-turn within a subtree.
    assert {0, 1, 3, 7, 15, 31} < set(found.num_steps[found.divergent == 0].tolist())
    check_nuts(form, F32, 67, [0.3, 0.6], calls=30, slots=2, thin=2)
    check_nuts(form, F64, 2, [0.3, 0.6, 2.0], calls=20, slots=2, target=0.8)


@pytest.mark.parametrize("form", [form for form in FORMS if form.interpreted], ids=str)
def test_nuts_step_in_the_interpreter(form):
    found = check_nuts(form, F64, 3, [0.25, 0.8, 2.0], calls=12, max_depth=3, slots=3)
    assert found.divergent.any()
    assert (found.num_steps == 7).any()
    check_nuts(form, F32, 67, [0.5], calls=9, max_depth=2, slots=1, thin=2)
    check_nuts(form, F64, 2, [0.9], calls=8, max_depth=2, slots=2, target=0.8)


@given(
    st.sampled_from(AT_FULL_SPEED),
    st.integers(1, 40),
    st.lists(st.floats(0.05, 1.0), min_size=1, max_size=3),
    st.integers(1, 5),
    st.integers(1, 3),
)
def test_nuts_step_on_any_shape(form, D, steps, max_depth, thin):
    check_nuts(form, F64, D, steps, calls=30, max_depth=max_depth, slots=2, thin=thin)


def test_the_ops_keep_their_schemas():
    x, key, checks = normal(0)(2, 3).tanh(), torch.tensor(KEY), ("test_schema", "test_faketensor")
    trees = Trees.start(x, torch.ones(2), 3, 2)
    trees.vectors.zero_()
    nuts, langevin = (
        (x, *density(x), *trees, key, 1, 0.0),
        (x, x, x, x[0], key, 2, 0.1, 0.5, 1.0, 0.3),
    )
    for op, args in ((torch.ops.pylla.nuts_step, nuts), (torch.ops.pylla.langevin_step, langevin)):
        assert set(torch.library.opcheck(op, args, test_utils=checks).values()) == {"SUCCESS"}


def test_the_ops_refuse_what_they_cannot_index():
    x, key = torch.zeros(2, 3), torch.tensor(1)
    with pytest.raises(ValueError, match=r"one shape \[chains, D\]"):
        kernels.langevin_step("sghmc", x, x, None, key, 0.1)
    with pytest.raises(ValueError, match=r"scale \[D\]"):
        kernels.langevin_step("sgld", x, x, None, key, 0.1, scale=torch.ones(2))
    with pytest.raises(ValueError, match="one int64"):
        kernels.langevin_step("sgld", x, x, None, key.int(), 0.1)
    with pytest.raises(ValueError, match=r"Trees\.start"):
        kernels.nuts_step(x, x[:, 0], x, Trees.start(x[:1], torch.ones(1), 3, 2), key)
    with pytest.raises(ValueError, match=r"log_prob \[chains\]"):
        kernels.nuts_step(x, x, x, Trees.start(x, torch.ones(2), 3, 2), key)
