"""Runs the passes with no code generation: quick, and each op keeps eager's exact result."""

import torch
from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
from torch._dynamo.backends.common import aot_autograd
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.fx_passes.post_grad import view_to_reshape

from fxcast.passes import pipeline
from fxcast.passes.pipeline import Level, Settings
from fxcast.record import GraphRecord


def passes_backend(settings, records):
    """A `torch.compile` backend that runs the pipeline and then interprets the graphs."""

    def backend(module, inputs):
        record = GraphRecord()
        records.append(record)

        def run(level, phase, module):
            if level is Level.SPLIT:
                view_to_reshape(module)  # as Inductor does at this point
            record.add(phase, "input", module.graph, [])
            for name, decisions in pipeline.run(module.graph, level, settings):
                module.graph.lint()
                record.add(phase, name, module.graph, decisions)
            module.recompile()
            return module

        def split(phase):
            return lambda module, _: make_boxed_func(run(Level.SPLIT, phase, module).forward)

        def inference(module, inputs):
            return split("forward")(run(Level.JOINT, "joint", module), inputs)

        def partition(module, inputs, **options):
            joint = run(Level.JOINT, "joint", module)
            return min_cut_rematerialization_partition(joint, inputs, **options)

        compiler = aot_autograd(
            fw_compiler=split("forward"),
            bw_compiler=split("backward"),
            inference_compiler=inference,
            partition_fn=partition,
            decompositions=select_decomp_table(),
            keep_inference_input_mutations=True,
        )
        with torch._functorch.config.patch(
            backward_pass_autocast="off",
            force_non_lazy_backward_lowering=True,
            enable_autograd_cache=False,
        ):
            return compiler(run(Level.DYNAMO, "dynamo", module), inputs)

    return backend


class Traced:
    """One call of `function` through the passes."""

    def __init__(self, function, *args, dynamic=False, **settings):
        records = []
        backend = passes_backend(Settings(**settings), records)
        torch.compiler.reset()
        compiled = torch.compile(function, backend=backend, fullgraph=True, dynamic=dynamic)
        self.result = compiled(*args)
        (self.record,) = records

    def stage(self, name, phase=None):
        stages = [one for one in self.record.stages if one.name == name]
        phase = phase or stages[-1].phase.replace("backward", "forward")
        return next(one for one in stages if one.phase == phase)

    def after(self, name, phase=None):
        """The graph after a pass, and that pass's decisions."""
        stage = self.stage(name, phase)
        return "\n".join([stage.graph, *(f"# {one.what}: {one.why}" for one in stage.decisions)])
