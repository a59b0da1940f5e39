"""How `from_pretrained` would turn a checkpoint's tensors into a model's: it renames, stacks and splits."""

import copy
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

Conversion = Callable[[Sequence[torch.Tensor]], Mapping[str, torch.Tensor]]
# Older releases saved these buffers.
_ONCE_SAVED = (r"rotary_emb\.inv_freq", r"(^|\.)position_ids$")


def conversions(model: Any, keys: Sequence[str]) -> dict[tuple[str, ...], Conversion]:
    rules, names = get_model_conversion_mapping(model), model.state_dict(keep_vars=True)
    renamings = [each for each in rules if isinstance(each, WeightRenaming)]
    converters = [each for each in rules if isinstance(each, WeightConverter)]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    ignored = [*_ONCE_SAVED, *(model._keys_to_ignore_on_load_unexpected or ())]
    found: dict[tuple[str, ...], Conversion] = {}
    groups: dict[str, dict[str, str]] = defaultdict(dict)
    for key in sorted(keys, key=dot_natural_key):  # Experts are stacked in this order.
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, names)
        if name not in names and key in names:
            name, pattern = key, None
        if name in names and pattern is not None:
            groups[name][key] = pattern
        elif name in names:
            found[key,] = partial(_renamed, name)
        elif any(re.search(each, name) for each in ignored):
            found[key,] = lambda _: {}
    for name, group in groups.items():
        converter = by_pattern[next(iter(group.values()))]
        found[tuple(group)] = partial(_converted, model, converter, name, group)
    return found


def _renamed(name: str, tensors: Sequence[torch.Tensor]) -> dict[str, torch.Tensor]:
    return {name: tensors[0]}


def _converted(
    model: Any, converter: Any, name: str, patterns: Mapping[str, str], tensors: Sequence[torch.Tensor]
) -> dict[str, torch.Tensor]:
    converter = copy.deepcopy(converter)  # It collects what it is given.
    for (key, pattern), tensor in zip(patterns.items(), tensors, strict=True):
        converter.add_tensor(name, key, pattern, tensor)
    made = converter.convert(name, model=model, config=model.config)
    return {key: each[0] if isinstance(each, list) else each for key, each in made.items()}
