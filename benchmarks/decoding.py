"""How long a decoding step of GPT-2 takes in `generate`, plain and fitted, on one core.

python benchmarks/decoding.py
"""

import statistics
import time
from itertools import pairwise

import torch
from transformers import GPT2Config, GPT2LMHeadModel

import snugfit

ROUNDS, TOKENS = 10, 12


class Steps(list):
    """A streamer that notes when each token came."""

    def put(self, tokens):
        self.append(time.thread_time())

    def end(self):
        pass


def step_seconds(model, prompt):
    options = {"min_new_tokens": TOKENS, "max_new_tokens": TOKENS, "do_sample": False, "pad_token_id": 0}
    model.generate(prompt, streamer=(steps := Steps()), **options)
    return [end - start for start, end in pairwise(steps[1:])]  # The first step reads the whole prompt.


@torch.no_grad()
def main():
    torch.set_num_threads(1)
    plain, prompt = GPT2LMHeadModel(GPT2Config()).eval(), torch.randint(1, 50_000, (1, 64))
    models = {"plain": plain, "fitted": snugfit.fit(plain, "256MiB")}
    seconds = {name: [] for name in models}
    for name, model in models.items():
        began = time.thread_time()
        step_seconds(model, prompt)
        print(f"{name}: the first generate took {time.thread_time() - began:.1f} s")
    for _ in range(ROUNDS):  # In turns, so that other work on the machine slows both alike.
        for name, model in models.items():
            seconds[name] += step_seconds(model, prompt)
    for name, each in seconds.items():
        print(f"{name}: a median step of {statistics.median(each) * 1e3:.1f} ms")


if __name__ == "__main__":
    main()
