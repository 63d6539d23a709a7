"""Times whole models beside eager and Inductor: python -m bench.models [WORKLOAD ...]"""

import argparse

import torch

from bench.contenders import CONTENDERS
from bench.settings import describe_machine, keep_freed_memory
from bench.timing import Timing, measure
from bench.workloads import WORKLOADS

MOST_ERROR = 1.25
"""How much of eager autocast's own error against fp32 is allowed to fxcast."""


def time_workload(
    name: str, contenders: list[str], device: str, pretrained: bool = True
) -> tuple[dict[str, Timing], dict[str, float]]:
    """Each contender's time for a step, and its relative L2 error against eager in fp32."""
    torch.compiler.reset()
    torch.manual_seed(0)
    workload = WORKLOADS[name](device, pretrained)
    with torch.set_grad_enabled(workload.trains):
        exact = workload.step(workload.model)
    steps = {
        label: CONTENDERS[label].stepper(workload, device)
        for label in contenders
        if CONTENDERS[label].trains or not workload.trains
    }
    # The contenders share the model's code, and so its budget of compilations.
    with torch._dynamo.config.patch(recompile_limit=64, fail_on_recompile_limit_hit=True):
        errors = {
            label: ((step().float() - exact).norm() / exact.norm()).item()
            for label, step in steps.items()
        }
        if {"fxcast", "eager"} <= errors.keys() and errors["fxcast"] > MOST_ERROR * errors["eager"]:
            raise AssertionError(f"{name}: fxcast is less accurate than eager: {errors}")
        return measure(steps, budget=10, warm_up=False), errors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", choices=[[], *WORKLOADS], metavar="WORKLOAD")
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--random-weights", action="store_true", help="download nothing")
    arguments = parser.parse_args()
    keep_freed_memory()
    print(describe_machine(arguments.device))
    for name in arguments.workloads or WORKLOADS:
        print(WORKLOADS[name].__doc__, flush=True)
        timings, errors = time_workload(
            name, arguments.contenders, arguments.device, not arguments.random_weights
        )
        for label, timing in timings.items():
            print(f"  {label:11}{timing!s:>18}   error {errors[label]:.2e}", flush=True)


if __name__ == "__main__":
    main()
