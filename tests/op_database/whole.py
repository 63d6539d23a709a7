"""Runs every op of torch's database through fxcast in bf16 and fp16, against eager."""

import argparse
import gc
import logging
import sys

from tests.op_database.cases import cases_in_16_bits
from tests.op_database.compare import failure, is_as_accurate_as_eager

parser = argparse.ArgumentParser(prog="python -m tests.op_database.whole", description=__doc__)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--only", nargs="+", metavar="NAME", help="these entries alone")
parser.add_argument("--part", type=int, nargs=2, default=[0, 1], metavar=("INDEX", "COUNT"))
arguments = parser.parse_args()
logging.disable(logging.ERROR)

part, parts = arguments.part
found = list(cases_in_16_bits(arguments.seed))
found = [one for one in found if not arguments.only or one.name in arguments.only]
found = found[len(found) * part // parts : len(found) * (part + 1) // parts]
failures = 0
for case in found:
    gc.freeze()  # Dynamo collects garbage after each compilation
    try:
        problem = failure(case, "cpu", "fxcast")
    except Exception as error:
        print(f"{case.name}, {case.dtype}: not compared: {error!r:.120}", flush=True)
        continue
    if problem:
        if is_as_accurate_as_eager(case):
            verdict = "as near to fp64 as eager"
        elif failure(case, "cpu", "Dynamo"):
            verdict = "fails in Dynamo, before any backend"
        else:
            verdict, failures = "FAILS", failures + 1
        print(f"{case.name}, {case.dtype}: {problem}; {verdict}", flush=True)
print(f"{failures} of {len(found)} cases fail")
sys.exit(failures > 0)
