"""Breaks each pass in a plausible way, for a test to catch: python -m tests.mutants [PASS ...]

A mutant meets its pass's own tests, unless it names others.
"""

import subprocess
import sys
from typing import NamedTuple

from tests.edited import edited_copy


class Mutant(NamedTuple):
    name: str
    """The pass, whose file is changed unless `file` names another."""
    mistake: str
    right: str
    wrong: str
    tests: str = ""
    file: str = ""

    @property
    def path(self):
        return f"passes/{self.file or self.name}.py"


RANDOM = "tests/differential/test_differential.py::test_the_passes_change_no_bit"

MUTANTS = [
    Mutant(
        "fold", "a disabled region stays on", "dtype is not None, False)", "True, False)", RANDOM
    ),
    Mutant("lower", "a user's cast passes for autocast's", "if origin.may_cast:", "if False:"),
    Mutant(
        "reuse",
        "any input counts as a weight",
        "and compat.is_parameter(weight)",
        "and weight.op == 'placeholder'",
    ),
    Mutant(
        "simplify",
        "a rounding step is skipped",
        "if not nodes.widens(step):",
        "if not nodes.is_cast(step):",
        RANDOM,
    ),
    Mutant(
        "simplify",
        "casts to different dtypes are shared",
        "operand(cast), dtype_of(cast), _section",
        "operand(cast), _section",
        RANDOM,
    ),
    Mutant(
        "pin",
        "fp16 is forgotten",
        "(torch.float16, torch.bfloat16, torch.float32)",
        "(torch.bfloat16, torch.float32)",
    ),
    Mutant("narrow", "a cast crosses a sum", "one.name in MOVES and ", ""),
    Mutant(
        "collectives",
        "an average becomes a sum",
        "return 1 / self.ranks if",
        "return 1.0 if",
        "tests/passes/test_collectives.py tests/fxcast/distributed/test_compiled.py",
    ),
    Mutant("transport", "fp8 is summed as bytes", "if transfer.name in MOVES:", "if True:"),
    Mutant(
        "scalars",
        "the operands' order is ignored",
        "operands.insert(position,",
        "operands.insert(1,",
    ),
    Mutant("product", "the bias is dropped", "if node.target is aten.addmm.default:", "if False:"),
    Mutant("widen", "an operand is not rounded", "if base.target is compat.CONVERT:", "if False:"),
    Mutant(
        "fuse",
        "a chain rounds only at its end",
        "result = Round(result, dtype_of(cast))",
        "result = result if cast is not root else Round(result, dtype_of(cast))",
        RANDOM,
        "chain",
    ),
    Mutant(
        "group",
        "results change places",
        "item.args = (merged, position)",
        "item.args = (merged, len(calls) - 1 - position)",
    ),
]


def catching_test(mutant):
    """The first test that fails with the mutant in place, or None."""
    with edited_copy([(mutant.path, mutant.right, mutant.wrong)]) as copy:
        tests = (mutant.tests or f"tests/passes/test_{mutant.name}.py").split()
        command = [sys.executable, "-m", "pytest", "-q", "-x", "--tb=no", *tests]
        printed = subprocess.run(command, cwd=copy, capture_output=True, text=True).stdout
    return next(
        (line.split()[1] for line in printed.splitlines() if line.startswith("FAILED")), None
    )


if __name__ == "__main__":
    survivors = 0
    for mutant in MUTANTS:
        if mutant.name in sys.argv[1:] or not sys.argv[1:]:
            test = catching_test(mutant)
            print(f"{mutant.name}, {mutant.mistake}: {test or 'NOT CAUGHT'}", flush=True)
            survivors += test is None
    sys.exit(survivors)
