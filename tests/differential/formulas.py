"""Random programs of attention, norms, reductions, constants and decisions, as Python source.

Their last bits depend on the implementation, so each has a twin that computes in fp64. A narrowing
that the program asks for is written «like this»: the twin rounds there too, and widens again.
"""

import random
import re
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from tests.differential.programs import DTYPES, REGIONS
from tests.eager import BF16, FP16, FP32

SIDE = 32
"""Values are square matrices. As (2, 8, 8, 8), they fit attention under any order of the axes."""

ARITHMETIC = [
    "«{a}.to({dtype})»",
    "«{a}.to({dtype})» * 3",
    "{a} * {b} + {c}",
    "{a} / 3.3",
    "{a} - 0.37 * {b}",
    "torch.add({a} @ {b}.type_as({a}) / 4, {c}, alpha=0.5)",
    "torch.add({c}.type_as({a}), {a} @ weight.type_as({a}), alpha=0.5)",
    "F.linear({a}, weight.type_as({a}), {b}[0].type_as({a}))",
    "F.linear({a}, weight.type_as({a})) / 3.3",
    "torch.lerp({a}, {b}.type_as({a}), 0.3)",
    "F.gelu({a})",
    "F.silu({a}) * {b}",
    "{a}.tanh()",
    "torch.cat([{a}[:9], {b}[9:]]).tanh()",
    "torch.cat([{a}, {b}]).split([32, 32])[0] * 1.5",
    "{a}.T",
]
NORMS = [
    "F.layer_norm({a}, (32,))",
    "F.layer_norm({a}, (32,), {b}[0].type_as({a}), {c}[1].type_as({a}))",
    "F.rms_norm({a}, (32,), eps=1e-3)",
    "F.group_norm({a}.reshape(2, 8, 64), 2).reshape(32, 32)",
    "F.batch_norm({a}, None, None, training=True, eps=1e-3)",
    "F.normalize({a}, dim={axis}, eps=1e-2)",
    "{a} * torch.rsqrt({a}.square().mean(-1, keepdim=True) + 1e-2)",
    "({a} * 0.7).softmax({axis})",
    "({a} / ({b}.detach()[:, :1].abs() + 1)).log_softmax({axis})",
]
REDUCTIONS = [
    "{a} + {b}.sum({axis}, keepdim=True) / 8",
    "{a} - {a}.mean({axis}, keepdim=True)",
    "{a} * {b}.var({axis}, keepdim=True)",
    "{a} + {b}.logsumexp({axis}, keepdim=True)",
    "{a}.cumsum({axis}) / 4",
    "{b} + ({a} / 3.3).amax({axis}, keepdim=True)",
    "{b} * ({a} * 1.7).amin({axis})",
    "{b} + ({a} * {c}).max()",
    "(y := {a} * {b}.detach()[:, :1]) - y.amax(-1)",
]
CONSTANTS = [
    "{a} * «torch.tensor(27.7128).to({dtype})».float() / 27",
    "{a}.float() + «torch.full((32,), 27.7128).to({dtype})».float() - 27.7",
    "{a}.float() + «torch.full((32,), 27.7128, dtype={dtype})».float() - 27.7",
    "{a} + «torch.full((32,), 1e5).half()».float().clamp(max=2e5) / 1e5",
    "{a}.float() + «torch.arange(2000, 3024).to({dtype})».float().view(32, 32) / 256 - 9",
    "{a} + ({steps} - «{steps}.to({dtype})».float())",
    "{a}.float() + «torch.arange(300, 332, dtype={dtype})».float() - 316",
    "{a} * «torch.linspace(0.1, 1, 32).to({dtype})»",
    "{a} + «torch.eye(32, dtype={dtype})»",
    "{a} * «torch.ones(32, 32, dtype={dtype})».tril()",
    "{a} + «torch.full((32,), 0.1, dtype={dtype})».float().cumsum(0)",
    "{a} * torch.full((32, 32), 0.9).scatter(1, order[:, None], 0.1)",
]
DECISIONS = [
    "torch.where((y := {a} * {b}) > 0.3, y, {c})",
    "torch.where((y := {a} / 3.3) >= y.amax({axis}, keepdim=True), y, {b})",
    "torch.where((y := «{a}.half()» * 300 * «{b}.half()» * 300).isfinite(), y, 0) / 30000",
    "torch.nan_to_num(«{a}.detach().half()» * 300 * 300, 0, 1, -1) / 30000 + {b}",
    "{a}.masked_fill({b} * 1.1 < {c}, 0.1)",
    "{a} * ({b} > torch.tensor(0.3))",
    "({a} * 1.3 + {b}).relu()",
    "({a} * 1.3).clamp(-1.1, 0.9)",
    "torch.maximum({a} * 1.1, {b})",
    "{b}.gather(1, ({a} * 1.1).argmax(1, keepdim=True).expand(32, 32)) + {c}",
    "({a} * 1.1).sort(dim={axis}, stable=True).values",
    "({a} * 1.1 + {b}).max({axis}, keepdim=True).values * {c}",
    "({a} * 3.3).floor() / 3 + {b}",
]
INTEGERS = [
    "{b} + ({a} * 3.3).clamp(-99, 99).to(torch.int32) / 3",
    "{b} + (({a} * 3.3).clamp(-99, 99).long() % 3 - 1)",
    "{a} + «(order * 1001).to({dtype})».float() / 4096",
    "{a} * ({b} > 0).sum({axis}) / 16",
    "{a} + torch.bmm((i := ({b} > 0).to(torch.int8) * 9)[:, None], i[:, :, None])[:, 0] / 64",
    "torch.ldexp({a}, order % 3 - 1)",
    "torch.ldexp({a}, {b}.detach().tanh())",
]
COMPLEX = [
    "(torch.complex({wide_a}, {wide_b}) * (0.6 + 0.3j)).real",
    "(torch.complex({wide_a}, {wide_b}) + torch.complex({wide_b}, {wide_a}).conj() * 2).imag",
    "torch.view_as_real(torch.view_as_complex({wide_a}.reshape(32, 16, 2).contiguous()) * 1j)"
    ".flatten(1)",
    "torch.fft.irfft(torch.fft.rfft({wide_a}) * 0.5)",
]
WRITES = [
    "«torch.add({a}.detach(), {b}.detach(), out=torch.empty(32, 32, dtype={dtype}))».float() - {a}",
    "«torch.mul({a}.detach(), 1.7, out=torch.empty(32, 32, dtype={dtype}))».float() * {b}",
    "«torch.slice_scatter({a}.to({dtype}), {b}[:16], 0, 8, 24)».float() - {b}",
    "«torch.select_scatter({a}.to({dtype}), {b}[3], 1, 5)».float()",
    "«torch.diagonal_scatter({a}.to({dtype}), {b}[3])».float()",
    "«{a}.to({dtype}, copy=True).add_({b})».float()",
    "{a}.clone().add_({b}.type_as({a}))",
    "torch.slice_scatter({a}, {b}[:16].type_as({a}), 0, 8, 24)",
    "«torch.zeros(32, 32, dtype={dtype}).copy_({a})» - {a} + {b}",
]

# The parts of attention. The first of each list is the usual spelling, and is drawn most often.
LAYOUTS = [
    ("q", "k.transpose(-2, -1)", "v"),
    ("q.permute(0, 2, 1, 3)", "k.permute(0, 2, 1, 3).mT", "v.permute(0, 2, 1, 3)"),
    ("q", "k.permute(0, 2, 3, 1)", "v"),
    ("q", "k.permute(0, 2, 1, 3)", "v"),
    ("q.transpose(1, 2)", "k.transpose(1, 2).mT", "v.mT"),
    ("q.mT", "k.transpose(1, 3).mT", "v.transpose(1, 2)"),
    ("q", "k[:, :1].mT", "v[:, :1]"),
]
SCORES = [
    "{q} @ {k} / 2.83",
    "{q} @ {k} * 0.35",
    "({q} / 2.83) @ {k}",
    "{q} @ {k}",
    "{q} @ {k} * -0.35",
    "{q} @ {k} / (bias[0, 0, 0, 0].abs() + 2)",
    "{q} @ {k} / (bias[0, 0, :, :1, None].abs() + 2)",
    "torch.einsum('bhqd,bhdk->bhqk', {q}, {k}.expand(2, 8, 8, 8)) / 2.83",
]
MASKS = [
    "{s}",
    "{s} + bias",
    "{s} + bias.to(scores.dtype)",
    "torch.add({s}, bias.to(scores.dtype), alpha=3)",
    "{s} + (bias > 0)",
    "{s} + torch.full((8, 8), -torch.inf, dtype=scores.dtype).triu(1)",
    "{s}.masked_fill(torch.ones(8, 8, dtype=torch.bool).triu(1), -torch.inf)",
    "{s}.masked_fill((order[:16].view(2, 8) % 3 == 0).view(2, 1, 1, 8), -torch.inf)",
    # As left padding does, these hide every key from some queries.
    "torch.where(seen, {s}, torch.finfo(scores.dtype).min)",
    "{s} + (~seen * (torch.finfo(scores.dtype).min / 2)).to(scores.dtype)",
]
SOFTMAXES = [
    "{s}.softmax(-1)",
    "{s}.softmax(3)",
    "{s}.softmax(-2)",
    "{s}.softmax(1)",
    "F.softmax({s}, -1, dtype=wide)",
    "F.dropout({s}.softmax(-1), 0.1, training=False)",
]
WHOLE_ATTENTION = [
    "F.scaled_dot_product_attention(q, k, v, is_causal=True)",
    "F.scaled_dot_product_attention(q, k, v, bias.type_as(q), scale=0.2)",
    "torch.bmm(torch.bmm(q.flatten(0, 1), k.flatten(0, 1).mT).softmax(-1), v.flatten(0, 1))",
    "torch.bmm(torch.bmm(q.flatten(0, 1), k.flatten(0, 1).mT).softmax(1), v.flatten(0, 1))",
]

FAMILIES = {
    "arithmetic": ARITHMETIC,
    "norms": NORMS,
    "reductions": REDUCTIONS,
    "constants": CONSTANTS,
    "decisions": DECISIONS,
    "integers": INTEGERS,
    "complex": COMPLEX,
    "writes": WRITES,
}


@dataclass(frozen=True)
class Formula:
    text: str
    dtypes: tuple[torch.dtype, ...]
    """Of the three inputs."""
    ambient: torch.dtype | None
    trains: bool
    numerics: str

    def __str__(self):
        settings = {name: value for name, value in vars(self).items() if name != "text"}
        return f"{self.source(exact=False)}\n# {settings}"

    def source(self, exact):
        if exact:
            text = self.text.replace("»", ").double()").replace(".float()", ".double()")
            return text.replace("«", "(")
        return self.text.replace("«", "").replace("»", "")

    def define(self, exact=False, returning=None):
        source = self.source(exact)
        if returning:
            source = source.replace("    return ", f"    return {returning} # ")
        names = {"torch": torch, "F": F, "wide": torch.float64 if exact else FP32}
        exec(compile(source, "<formula>", "exec"), names)
        return names["program"]

    def has_true_marks(self, dtypes):
        """Whether each «mark» narrows, given the dtypes of eager's variables.

        A 16-bit value that stays in its own dtype is an intermediate, and need not round.
        """
        for marked in re.findall("«(.*?)»", self.text):
            target = FP16 if "float16" in re.findall(r"\w+", marked) or "half" in marked else BF16
            operands = [dtypes[name] for name in re.findall(r"v\d+", marked)]
            if "float32" not in marked and target in operands:
                return False
        return True

    def inputs(self, seed, exact=False):
        """Three values, a weight, and a permutation."""
        generator = torch.Generator().manual_seed(seed)
        values = [torch.randn(SIDE, SIDE, generator=generator).to(one) for one in self.dtypes]
        values.append(torch.randn(SIDE, SIDE, generator=generator) / SIDE**0.5)
        values = [(one.double() if exact else one).requires_grad_(self.trains) for one in values]
        return [*values, torch.randperm(SIDE, generator=generator)]


def _attention(draw):
    """Lines that end in an expression."""

    def part(choices):
        return choices[0] if draw.random() < 0.4 else draw.choice(choices)

    lines = [
        "q, k, v = (x.type_as({a}).reshape(2, 8, 8, 8).clone() for x in ({a}, {b}, {c}))",
        "bias, seen = {c}.detach()[:8, :8][None, None], (order[:8, None] > order[8:16])",
    ]
    if draw.random() < 0.15:
        return [*lines, f"{draw.choice(WHOLE_ATTENTION)}.reshape(32, 32)"]
    q, k, v = part(LAYOUTS)
    weights = part(SOFTMAXES).format(s=f"({part(MASKS).format(s='scores')})")
    scores = part(SCORES).format(q=q, k=k)
    # Outside autocast, a product needs operands of one dtype.
    lines += [f"scores = {scores}", f"p = {weights}"]
    lines.append("p = p if torch.is_autocast_enabled('cpu') else p.type_as(v)")
    return [*lines, f"(p @ {v}).reshape(32, 32)"]


def _formula(draw):
    lines, depth, count = ["def program(v0, v1, v2, weight, order):"], 1, 3
    for _ in range(draw.randint(1, 4)):
        depth = draw.randint(1, depth)
        if draw.random() < 0.25:
            lines.append(f"{'    ' * depth}with torch.autocast({draw.choice(REGIONS)}):")
            depth += 1
        family = draw.choice([*FAMILIES, "attention", "attention", "decisions"])
        *before, step = (
            _attention(draw) if family == "attention" else [draw.choice(FAMILIES[family])]
        )
        a, b, c = (f"v{number}" for number in (count - 1, *draw.sample(range(count - 1), 2)))
        blanks = {"a": a, "b": b, "c": c, "wide_a": f"{a}.float()", "wide_b": f"{b}.float()"}
        blanks |= {
            "dtype": draw.choice(DTYPES[1:] * 2 + DTYPES[:1]),
            "axis": draw.choice([0, 1, -1]),
        }
        blanks["steps"] = "torch.arange(2100, 2132)"
        lines += [
            f"{'    ' * depth}{one.format(**blanks)}" for one in (*before, f"v{count} = {step}")
        ]
        count += 1
    returned = sorted({count - 1, draw.randint(3, count - 1)})
    lines.append(f"    return {', '.join(f'v{number}' for number in returned)},")
    dtypes = draw.choice(
        [(FP32,) * 3, (BF16,) * 3, (FP16,) * 3, (FP32, BF16, BF16), (FP16, FP32, FP32)]
    )
    ambient, trains = draw.choice([None, BF16, BF16, FP16]), draw.random() < 0.4
    numerics = "strict" if draw.random() < 0.2 else "default"
    return Formula("\n".join(lines), dtypes, ambient, trains, numerics)


def generate(seed):
    """Programs without end, the same ones for the same seed."""
    draw = random.Random(seed)
    while True:
        yield _formula(draw)
