"""Counts the graphs that `torch.compile` captures, without generating code for them."""

from contextlib import ExitStack
from unittest import mock

import torch
from torch._dynamo.backends.common import aot_autograd


class GraphCounter:
    """Replaces Inductor, which takes most of a minute, by a backend that counts forward graphs."""

    def __init__(self):
        self.count = 0

    def __enter__(self):
        torch.compiler.reset()
        torch._dynamo.utils.counters.clear()
        compile = torch.compile
        compile_graph = aot_autograd(fw_compiler=self.count_graph, bw_compiler=lambda g, _: g)

        def backend(*graph):  # once imported, Lightning deep-copies a backend that is an object
            return compile_graph(*graph)

        self.patches = ExitStack()
        replacements = {
            "torch.compile": lambda f, mode=None, backend=backend: compile(f, backend=backend),
            "nexus.training.compilation.compile_with_inductor": lambda _, *graph: backend(*graph),
        }
        for name, replacement in replacements.items():
            self.patches.enter_context(mock.patch(name, replacement))
        return self

    def __exit__(self, *_):
        self.patches.close()

    def count_graph(self, graph, _):
        self.count += 1
        return graph
