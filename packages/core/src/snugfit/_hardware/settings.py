"""The settings of torch that decide which kernel an operator runs, and so what it allocates."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch

from snugfit._hardware.cards import Card, assumed_card
from snugfit._torch_private import attention_priority, uses_tf32


class Settings(NamedTuple):
    """Every cache of traces, prices, plans or compiled code has this in its key.

    It is a tuple because each call of a fitted model makes one and hashes it.
    """

    threads: int
    default_dtype: torch.dtype
    deterministic: bool
    cuda_is_initialised: bool
    """Once it is, torch is asked which kernel it will choose."""
    assumed_card: Card | None
    attention_backends: tuple[bool, bool, bool, bool]
    """Whether flash, memory-efficient, cuDNN and math attention are enabled."""
    attention_priority: tuple[int, ...]
    narrow_math_attention: bool
    matmul_tf32: bool
    fp16_accumulation: bool
    convolution_tf32: bool
    cudnn: bool
    cudnn_deterministic: bool
    onednn: bool
    onednn_precisions: tuple[str, str]
    """Of float32 products and convolutions."""

    @classmethod
    def now(cls) -> Settings:
        cuda, cudnn, onednn = torch.backends.cuda, torch.backends.cudnn, torch.backends.mkldnn
        backends: tuple[Callable[[], bool], ...] = (
            cuda.flash_sdp_enabled,
            cuda.mem_efficient_sdp_enabled,
            cuda.cudnn_sdp_enabled,
            cuda.math_sdp_enabled,
        )
        flash, efficient, by_cudnn, math = (is_enabled() for is_enabled in backends)
        return cls(
            torch.get_num_threads(),
            torch.get_default_dtype(),
            torch.are_deterministic_algorithms_enabled(),
            torch.cuda.is_initialized(),
            assumed_card(),
            (flash, efficient, by_cudnn, math),
            attention_priority(),
            cuda.fp16_bf16_reduction_math_sdp_allowed(),
            uses_tf32("matmul"),
            cuda.matmul.allow_fp16_accumulation,
            uses_tf32("convolution"),
            cudnn.enabled,
            cudnn.deterministic,
            bool(onednn.enabled),
            (onednn.matmul.fp32_precision, onednn.conv.fp32_precision),  # type: ignore[attr-defined]
        )
