"""How long deep models take to plan, on one core. They live on the meta device, so it needs no GPU.

python benchmarks/planning.py [llama|evoformer] [depth]
"""

import os
import sys
import time

import torch
from torch import nn

import snugfit
from snugfit_models import Evoformer


class Stack(nn.ModuleList):
    def forward(self, node, pair):
        for block in self:
            node, pair = block(node, pair)
        return node, pair


def evoformer(depth):
    with torch.device("meta"):
        inputs = {"node": torch.empty(1, 300, 800, 256), "pair": torch.empty(1, 800, 800, 128)}
        return snugfit.fit(Stack(Evoformer() for _ in range(depth)).eval(), "3000MiB"), inputs


def llama(depth):
    from transformers import LlamaConfig, LlamaForCausalLM

    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=depth, max_position_embeddings=32768)).eval()
    tokens = torch.zeros(1, 32768, dtype=torch.long)
    inputs = {"input_ids": tokens, "labels": tokens, "use_cache": False}
    return snugfit.fit(model, "3000MiB", outputs=("loss",)), inputs


@torch.no_grad()
def main(name="evoformer", depth="48"):
    torch.set_num_threads(1)
    fitted, inputs = {"llama": llama, "evoformer": evoformer}[name](int(depth))
    began = time.process_time()
    plan = fitted.plan(**inputs)
    peaks = f"{plan.eager_peak_bytes / 2**20:,.0f} MiB to {plan.peak_bytes / 2**20:,.0f} MiB"
    print(f"{name}, {depth} layers: {time.process_time() - began:.1f} s of processor time, {peaks}")


if __name__ == "__main__":
    os.environ["SNUGFIT_DISABLE_CACHE"] = "1"  # A stored plan would hide the time to plan.
    main(*sys.argv[1:])
