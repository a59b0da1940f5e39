"""What the tests of `snugfit.fit` on a mesh share."""

import torch

import snugfit
from sharding_models import whole


def language_model(width=16, layers=2, seed=0, **options):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(seed)
    sizes = {"hidden_size": width, "intermediate_size": 2 * width + 6, "num_hidden_layers": layers}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    settings = {"vocab_size": 53, "tie_word_embeddings": True, "initializer_range": 0.2, "eos_token_id": None}
    return LlamaForCausalLM(LlamaConfig(**(sizes | heads | settings | options)))


def tokens_for(length, seed=0, rows=1):
    return torch.randint(53, (rows, length), generator=torch.Generator().manual_seed(seed))


def state_of(model):
    return {name: whole(each) for name, each in model.state_dict().items()}


def smallest_budget(run):
    """The state is refused first, and then the call."""
    budget = 1
    for _ in range(2):
        try:
            run(budget)
        except snugfit.BudgetError as refusal:
            budget = refusal.minimum_bytes
    return budget
