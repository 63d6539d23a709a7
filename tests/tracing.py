"""Runs the passes with no code generation: quick, and each op keeps eager's exact result."""

import torch

from fxcast.debug.preview import interpret
from fxcast.passes.pipeline import Settings
from fxcast.record import GraphRecord


class Traced:
    """One call of `function` through the passes."""

    def __init__(self, function, *args, dynamic=False, **settings):
        self.record = GraphRecord()

        def backend(module, inputs):
            return interpret(module, inputs, Settings(**settings), self.record)

        torch.compiler.reset()
        compiled = torch.compile(function, backend=backend, fullgraph=True, dynamic=dynamic)
        self.result = compiled(*args)

    def stage(self, name, phase=None):
        stages = [one for one in self.record.stages if one.name == name]
        phase = phase or stages[-1].phase.replace("backward", "forward")
        return next(one for one in stages if one.phase == phase)

    def after(self, name, phase=None):
        """The graph after a pass, and that pass's decisions."""
        stage = self.stage(name, phase)
        return "\n".join([stage.graph, *(f"# {one.what}: {one.why}" for one in stage.decisions)])
