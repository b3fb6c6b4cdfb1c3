"""Small networks, each with something that a Jacobian can get wrong."""

from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint


class Net(nn.Module):
    """A module from a function and its parts; a tuple stands for a parameter of that shape."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, nn.Parameter(torch.randn(part)) if type(part) is tuple else part)

    def forward(self, x):
        return self.function(self, x)


def mlp(*widths, activation=nn.Tanh):
    layers = []
    for inputs, outputs in pairwise(widths):
        layers += [nn.Linear(inputs, outputs), activation()]
    return nn.Sequential(*layers[:-1])


def flat(*layers):
    return nn.Sequential(*layers, nn.Tanh(), nn.Flatten(), nn.LazyLinear(3))


def tied():
    model = mlp(4, 4, 4, 3)
    model[2].weight = model[0].weight
    return model


def frozen():
    model = mlp(4, 5, 5, 3)
    model[0].requires_grad_(False)
    model[2].weight.requires_grad_(False)
    model[4].bias.requires_grad_(False)
    return model


def batch_norm():
    norm = nn.BatchNorm2d(3)
    norm.running_mean.normal_()
    norm.running_var.uniform_(0.5, 2)
    return flat(nn.Conv2d(2, 3, 3), norm, nn.ReLU(inplace=True), nn.Dropout())


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x * weight

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad * weight, (grad * x).sum(0)


def residual_in_place(m, x):
    h = m.first(x)
    h += m.second(h.tanh())
    return m.head(F.relu(h, inplace=True)).sum(1)


def sorted_rows(m, x):
    order = x[:, 0].argsort()
    return m.body(x[order])[order.argsort()]


def routed(m, x):
    out, chosen = x.new_zeros(len(x), 3), x[:, 0] > 0
    out[chosen], out[~chosen] = m.one(x[chosen]), m.other(x[~chosen])
    return out


def time_folded(m, x):
    rows = m.body(x.transpose(0, 1).flatten(0, 1))
    return (rows.unflatten(0, (3, -1)) * torch.arange(1, 4).to(x)[:, None, None]).sum(0)


class Conv1D(nn.Module):
    """A linear layer as GPT-2 has it."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(inputs, outputs) / inputs**0.5)
        self.bias = nn.Parameter(torch.randn(outputs))

    def forward(self, x):
        return torch.addmm(self.bias, x.flatten(0, -2), self.weight).view(*x.shape[:-1], -1)


def positions(combine):
    def forward(m, x):
        return m.head(combine(m.at(torch.arange(x.shape[1], device=x.device)), m.embed(x)))

    return Net(forward, embed=nn.Embedding(9, 2), at=nn.Embedding(8, 2), head=flat())


def attention(operands, **options):
    def forward(m, x):
        return m.head(m.attend(*operands(x.transpose(0, 1)))[0].transpose(0, 1))

    return Net(forward, attend=nn.MultiheadAttention(4, 2, **options), head=flat())


class Case(NamedTuple):
    make: object
    shape: tuple
    dense: tuple = ()  # prefixes of the parameters that no rule should take
    tokens: int = 0

    def build(self, rows=5, dtype=torch.float64, device="cpu"):
        torch.manual_seed(0)
        model = self.make().eval()
        model(self.inputs(2, torch.float32))
        for parameter in model.parameters():  # norms start at one and zero, which hides mistakes
            parameter.data += 0.2 * torch.randn_like(parameter)
        return model.to(device, dtype).train(), self.inputs(rows, dtype).to(device)

    def inputs(self, rows, dtype=torch.float64):
        if self.tokens:
            return torch.randint(self.tokens, (rows, *self.shape))
        return torch.randn(rows, *self.shape, dtype=dtype)


L = nn.Linear
CASES = {
    "mlp": Case(lambda: mlp(4, 6, 5, 3), (4,)),
    "one output": Case(lambda: Net(lambda m, x: m.body(x).squeeze(), body=mlp(4, 5, 1)), (4,)),
    "frozen": Case(frozen, (4,)),
    "unused": Case(lambda: Net(lambda m, x: m.used(x), spare=L(2, 2), used=L(4, 3)), (4,)),
    "discarded": Case(lambda: Net(lambda m, x: (m.a(x), m.b(x))[1], a=L(4, 2), b=L(4, 3)), (4,)),
    "tied": Case(tied, (4,)),
    "twice": Case(lambda: Net(lambda m, x: m.f(m.f(x).tanh())[:, :3], f=L(4, 4)), (4,)),
    "many times": Case(lambda: flat(*[L(2, 2), nn.Tanh()] * 4), (2,)),
    "tied transposed": Case(
        lambda: Net(lambda m, x: F.linear(m.f(x).tanh(), m.f.weight.T), f=L(3, 5)),
        (3,),
    ),
    "in-place input": Case(lambda: nn.Sequential(nn.ELU(inplace=True), mlp(4, 5, 3)), (4,)),
    "in-place tokens": Case(lambda: flat(L(4, 5), nn.ReLU(inplace=True)), (2, 4)),
    "in-place residual": Case(
        lambda: Net(residual_in_place, first=L(4, 5), second=L(5, 5), head=L(5, 3)), (3, 4)
    ),
    "long tokens": Case(lambda: flat(L(3, 4)), (7, 3)),
    "time first": Case(
        lambda: Net(lambda m, x: m.body(x.transpose(0, 1))[1:].sum(0), body=mlp(6, 5, 3)), (3, 6)
    ),
    "time folded": Case(lambda: Net(time_folded, body=mlp(6, 5, 3)), (3, 6)),
    "frames": Case(
        lambda: Net(
            lambda m, x: m.body(x.flatten(0, 1)).unflatten(0, (-1, 2)).prod(1),
            body=flat(nn.Conv2d(1, 2, 2), nn.GroupNorm(1, 2)),
        ),
        (2, 1, 4, 4),
    ),
    "conv1d": Case(lambda: flat(nn.Conv1d(2, 3, 3, stride=2, padding=2, dilation=2)), (2, 9)),
    "conv2d": Case(
        lambda: flat(nn.Conv2d(2, 4, (3, 2), (2, 1), (1, 0)), nn.ReLU(True), nn.MaxPool2d(2)),
        (2, 7, 6),
    ),
    "wide residual": Case(
        lambda: Net(
            lambda m, x: m.head((m.block(h := m.stem(x)) + h).relu().mean((2, 3))),
            stem=nn.Conv2d(1, 16, 2),
            block=nn.Sequential(nn.Conv2d(16, 16, 1, groups=8), nn.BatchNorm2d(16), nn.SiLU()),
            head=L(16, 3),
        ),
        (1, 3, 4),
    ),
    "wide, and viewed": Case(
        lambda: Net(
            lambda m, x: m.head(F.max_pool2d(m.conv(x), 2, 1).view(len(x), -1)),
            **{"conv": nn.Conv2d(16, 2, 1), "head": flat()},
        ),
        (16, 3, 3),
    ),
    "conv3d": Case(lambda: flat(nn.Conv3d(1, 2, 2, padding=(1, 0, 1))), (1, 3, 4, 3)),
    "conv same": Case(lambda: flat(nn.Conv2d(2, 2, (2, 3), padding="same")), (2, 4, 5)),
    "conv reflect": Case(lambda: flat(nn.Conv1d(2, 2, 3, 1, 1, padding_mode="reflect")), (2, 5)),
    "conv groups": Case(lambda: flat(nn.Conv2d(4, 6, 2, groups=2, bias=False)), (4, 3, 3)),
    "conv few positions": Case(lambda: flat(nn.Conv2d(3, 4, 3, padding="valid")), (3, 3, 4)),
    "conv twice": Case(lambda: flat(*[nn.Conv1d(2, 2, 2), nn.Tanh()] * 2), (2, 6)),
    "batch norm": Case(batch_norm, (2, 5, 5)),
    "flat batch norm": Case(lambda: flat(L(4, 5), nn.BatchNorm1d(5)), (4,)),
    "layer norm": Case(lambda: flat(L(4, 5), nn.LayerNorm((2, 5)), nn.RMSNorm(5)), (3, 2, 4)),
    "instance norm": Case(
        lambda: flat(nn.Conv1d(2, 3, 2), nn.InstanceNorm1d(3, affine=True)), (2, 6)
    ),
    "bare scale and bias": Case(
        lambda: Net(
            lambda m, x: m.head((m.scale * x + m.bias) * m.gain + m.shift),
            **{"scale": (4,), "bias": (1, 2, 4), "gain": (), "shift": (2, 1), "head": flat()},
        ),
        (2, 4),
    ),
    "broadcast": Case(
        lambda: Net(lambda m, x: m.head(x + m.f(m.table)), table=(3, 2), f=L(2, 4), head=flat()),
        (3, 4),
        ("table", "f."),
    ),
    "prelu": Case(lambda: mlp(4, 5, 3, activation=nn.PReLU), (4,), ("1.",)),
    "weight norm": Case(
        lambda: flat(nn.utils.parametrizations.weight_norm(L(4, 5))), (4,), ("0.param",)
    ),
    "transposed conv": Case(lambda: flat(nn.ConvTranspose1d(2, 2, 3)), (2, 4)),
    "transposed conv on frames": Case(
        lambda: Net(
            lambda m, x: m.body(x.flatten(0, 1)).unflatten(0, (-1, 2)).prod(1),
            body=flat(nn.ConvTranspose2d(4, 2, (2, 3), (2, 1), (0, 1), (1, 1), 2, dilation=(1, 2))),
        ),
        (2, 4, 2, 2),
    ),
    "channels and time mixed": Case(
        lambda: Net(
            lambda m, x: m.head(m.conv(x) + m.f(x)),
            **{"conv": nn.Conv1d(2, 2, 3, padding=1), "f": L(3, 3), "head": flat()},
        ),
        (2, 3),
    ),
    "embedding tied to head": Case(
        lambda: Net(
            lambda m, x: F.linear(m.f(m.embed(x)).tanh().mean(1), m.embed.weight),
            **{"embed": nn.Embedding(4, 3), "f": L(3, 3)},
        ),
        (5,),
        tokens=4,
    ),
    "embedding": Case(lambda: flat(nn.Embedding(11, 3, padding_idx=2)), (4,), tokens=4),
    "small embedding": Case(lambda: flat(nn.Embedding(3, 2, sparse=True)), (5,), tokens=3),
    "positions": Case(lambda: positions(lambda e, h: h + e[None]), (3,), tokens=9),
    "positions in place": Case(lambda: positions(lambda e, h: h.add_(e)), (3,), tokens=9),
    "positions expanded": Case(
        lambda: positions(lambda e, h: torch.cat([e.expand_as(h), h], 2)), (3,), tokens=9
    ),
    "positions time first": Case(
        lambda: positions(lambda e, h: (h.transpose(0, 1) * e[:, None]).transpose(0, 1)),
        (3,),
        tokens=9,
    ),
    "positions scaled": Case(lambda: positions(lambda e, h: h + 2 * e), (3,), ("at.",), tokens=9),
    "class token": Case(
        lambda: Net(
            lambda m, x: m.head(torch.cat([m.cls.expand(len(x), -1, -1), x], 1) + m.at[:, :4]),
            **{"cls": (1, 1, 2), "at": (1, 6, 2), "head": flat()},
        ),
        (3, 2),
    ),
    "functions of vectors": Case(
        lambda: Net(
            lambda m, x: m.head(x * (1 + m.w) + m.t[m.at].exp()) * m.s.sigmoid(),
            **{"w": (4,), "t": (3,), "s": (1, 1), "head": flat()},
            at=nn.Buffer(torch.tensor([0, 2, 2, 1])),
        ),
        (4,),
    ),
    "standardised weight": Case(
        lambda: Net(lambda m, x: F.linear(x, m.w / m.w.norm(dim=1, keepdim=True)), w=(3, 4)), (4,)
    ),
    "channel scale": Case(
        lambda: Net(lambda m, x: m.head(x / m.s.view(-1, 1, 1)), s=(2,), head=flat()), (2, 3, 2)
    ),
    "addmm": Case(lambda: nn.Sequential(Conv1D(4, 5), nn.Tanh(), Conv1D(5, 3)), (4,)),
    "addmm on tokens": Case(lambda: flat(Conv1D(5, 4)), (2, 5)),
    "matmul": Case(
        lambda: Net(lambda m, x: m.head((x @ m.w).tanh() @ m.v.T), w=(3, 4), v=(2, 4), head=flat()),
        (5, 3),
    ),
    "weight slices": Case(
        lambda: Net(
            lambda m, x: F.linear(x, m.w[1:4, 2:], m.b[:3]) * F.linear(x, m.w[::2, :3], m.b[::2]),
            w=(6, 5),
            b=(6,),
        ),
        (3,),
    ),
    "transformer": Case(
        lambda: flat(nn.TransformerEncoderLayer(4, 2, 6, batch_first=True)), (3, 4)
    ),
    "attention time first": Case(lambda: attention(lambda x: (x, x, x)), (3, 4)),
    "cross attention": Case(lambda: attention(lambda x: (x[:1], *[x.tanh()] * 2)), (3, 4)),
    "attention of three": Case(
        lambda: attention(lambda x: (x, x[..., :3], x[..., 2:]), kdim=3, vdim=2, add_bias_kv=True),
        (3, 4),
    ),
    "gru": Case(
        lambda: Net(
            lambda m, x: m.head(m.rnn(x.transpose(0, 1))[0][-1]),
            **{"rnn": nn.GRU(2, 2, bidirectional=True), "head": L(4, 3)},
        ),
        (3, 2),
        ("rnn.",),
    ),
    "lstm": Case(
        lambda: Net(
            lambda m, x: m.head(m.rnn(x)[0][:, -1]),
            **{"rnn": nn.LSTM(2, 3, batch_first=True), "head": L(3, 3)},
        ),
        (4, 2),
        ("rnn.",),
    ),
    "custom function": Case(
        lambda: Net(lambda m, x: m.head(Scale.apply(x, m.scale)), scale=(4,), head=L(4, 3)),
        (4,),
        ("scale",),
    ),
    "checkpoint": Case(
        lambda: Net(lambda m, x: checkpoint(m.body, x, use_reentrant=False), body=mlp(4, 5, 3)),
        (4,),
        ("body.",),
    ),
    "flipped": Case(
        lambda: Net(lambda m, x: m.body(x.flip(0)).flip(0), body=mlp(4, 5, 3)), (4,), ("body.",)
    ),
    "sorted": Case(lambda: Net(sorted_rows, body=mlp(4, 5, 3)), (4,), ("body.",)),
    "routed": Case(lambda: Net(routed, one=L(4, 3), other=L(4, 3)), (4,), ("one.", "other.")),
}
