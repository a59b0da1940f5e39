"""How long snugfit's own work takes in a planned call of a 32-layer Llama, on one core.

python benchmarks/overhead.py
"""

import statistics
import time
import timeit

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import snugfit
from snugfit._registry import manager

LOSS = torch.zeros(())


class Instant:
    """Stands in for the operators, so that all the time that is left is snugfit's own."""

    @snugfit.plugin.hookimpl
    def snugfit_fit_graph(self, graph):
        module = torch.fx.GraphModule(torch.nn.Module(), graph)
        module.forward = lambda *inputs: (LOSS,)
        return snugfit.plugin.FittedGraph(module, 0, 0.0)


@torch.no_grad()
def main():
    torch.set_num_threads(1)
    manager().register(Instant())
    sizes = {"vocab_size": 2003, "hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4}
    model, ids = LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=32)), torch.randint(2003, (1, 509))
    fitted = snugfit.fit(model.eval(), "1MiB", outputs=("loss",))

    def call():
        assert fitted(ids, labels=ids, use_cache=False).loss is LOSS

    seconds = timeit.repeat(call, timer=time.thread_time, number=1, repeat=500)
    best, median = min(seconds) * 1e3, statistics.median(seconds) * 1e3
    print(f"best {best:.2f} ms, median {median:.2f} ms; the first call, which traces, {seconds[0]:.1f} s")


if __name__ == "__main__":
    main()
