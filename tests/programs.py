"""Random programs of regions, casts, views and products, as Python source."""

import torch
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

SIDE = 32  # large enough for a product to be widened
DTYPES = ["torch.float32", "torch.bfloat16", "torch.float16"]
REGIONS = [*(f'"cpu", dtype={dtype}' for dtype in DTYPES[1:]), '"cpu", enabled=False']

# Each is an expression of two values and a dtype, and keeps the shape. None of them takes a sum
# or a function whose last bit could depend on the implementation.
STEPS = [
    "{a}.to({dtype})",
    "{a}.to({dtype})",
    "{a}.float()",
    "{a}.to(torch.float8_e5m2).to({dtype})",
    "{a}.type_as({b})",
    "{a}.T",
    "{a}.reshape(-1).view(SIDE, SIDE)",
    "{a}.contiguous()",
    "{a}[:1].expand(SIDE, SIDE)",
    "{a}[ORDER]",
    "torch.cat([{a}, {a}])[3 : SIDE + 3]",
    "torch.cat([{a}[:5].to({dtype}), {b}[5:].to({dtype})])",
    "{a} * 2",
    "{a} * {b}",
    "{a} + {b}",
    "{a}.clamp(-300, 300)",
    "{a}.clone().mul_(0.5)",
    "torch.empty_like({a}, dtype={dtype}).copy_({b})",
    "{a}.float() @ SHUFFLE",
    "checkpoint(lambda x: (x.float() @ SHUFFLE).to({dtype}), {a}, use_reentrant=False)",
]


@st.composite
def programs(draw):
    """The source of `program(v0, v1)`."""
    lines, depth, count = ["def program(v0, v1):"], 1, 2
    for _ in range(draw(st.integers(2, 10))):
        depth = draw(st.integers(1, depth))
        for region in draw(st.lists(st.sampled_from(REGIONS), max_size=2)):
            lines.append(f"{'    ' * depth}with torch.autocast({region}):")
            depth += 1
        a, b = f"v{count - draw(st.integers(1, 2))}", f"v{draw(st.integers(0, count - 1))}"
        step = draw(st.sampled_from(STEPS)).format(a=a, b=b, dtype=draw(st.sampled_from(DTYPES)))
        lines.append(f"{'    ' * depth}v{count} = {step}")
        count += 1
    return "\n".join([*lines, f"    return v{count - 1}, v{draw(st.integers(2, count - 1))}"])


def define(source):
    order = torch.arange(SIDE).roll(7)
    names = {"SIDE": SIDE, "ORDER": order, "SHUFFLE": torch.eye(SIDE)[order]}
    namespace = {"torch": torch, "checkpoint": checkpoint, **names}
    exec(compile(source, "<program>", "exec"), namespace)
    return namespace["program"]


def inputs(dtype, requires_grad):
    """Mostly ordinary values, and in the last row the limits of the formats."""
    x = torch.randn(2, SIDE, SIDE, generator=torch.Generator().manual_seed(0))
    limits = [65504, 65520, 1e5, 57344, 61440, 6e-8, 1e-9, 0, 3e38, torch.inf, torch.nan]
    x[0, -1, : 2 * len(limits)] = torch.tensor(limits + [-limit for limit in limits])
    return [one.clone().requires_grad_(requires_grad) for one in (x[0], x[1].to(dtype))]
