"""Labels with which a model returns its own loss, by the task that transformers files its class under."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from transformers.models.auto import modeling_auto

Inputs = dict[str, Any]


def _same_tokens(config: Any, inputs: Inputs) -> Inputs:
    return {"labels": inputs.get("decoder_input_ids", inputs.get("input_ids"))}


def _for_each_token(config: Any, inputs: Inputs) -> Inputs:
    return {"labels": torch.randint(config.num_labels, inputs["input_ids"].shape)}


def _for_each_example(config: Any, inputs: Inputs) -> Inputs:
    batch = len(next(iter(inputs.values())))
    if config.num_labels == 1 or config.problem_type in ("regression", "multi_label_classification"):
        return {"labels": torch.rand(batch, config.num_labels)}
    return {"labels": torch.randint(config.num_labels, (batch,))}


def _span(config: Any, inputs: Inputs) -> Inputs:
    batch, tokens = inputs["input_ids"].shape
    return {name: torch.randint(tokens, (batch,)) for name in ("start_positions", "end_positions")}


_TASKS = {
    "CAUSAL_LM": _same_tokens,
    "MASKED_LM": _same_tokens,
    "SEQ_TO_SEQ_CAUSAL_LM": _same_tokens,
    "SPEECH_SEQ_2_SEQ": _same_tokens,
    "IMAGE_TEXT_TO_TEXT": _same_tokens,
    "TOKEN_CLASSIFICATION": _for_each_token,
    "SEQUENCE_CLASSIFICATION": _for_each_example,
    "IMAGE_CLASSIFICATION": _for_each_example,
    "AUDIO_CLASSIFICATION": _for_each_example,
    "QUESTION_ANSWERING": _span,
}


def labels_for(cls: Any, config: Any) -> Callable[[tuple[Any, ...], Inputs], Inputs] | None:
    """None for a model with no head, or with a task whose labels are not known here."""
    make = next((make for task, make in _TASKS.items() if _does(cls, config, task)), None)
    if make is None:
        return None
    # Nothing is decoded after a loss, and a cache would count against the plain model alone.
    no_cache = {"use_cache": False} if "use_cache" in inspect.signature(cls.forward).parameters else {}
    return lambda args, kwargs: {**make(config, kwargs), **no_cache}


def _does(cls: Any, config: Any, task: str) -> bool:
    names = getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES", {}).values()
    if any(cls.__name__ in ((each,) if isinstance(each, str) else each) for each in names):
        return True
    own_code = getattr(config, "auto_map", None) or {}
    return any(
        key.lower() == f"automodelfor{task.replace('_', '').lower()}" and each.endswith(f".{cls.__name__}")
        for key, each in own_code.items()
    )
