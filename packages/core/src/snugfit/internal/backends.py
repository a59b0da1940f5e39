"""Which of its kernels torch will pick for a call."""

from snugfit._graph.layouts import (
    CONVOLUTIONS,
    attention_backend,
    attention_result,
    convolves_channels_last,
    is_fused_rms_norm,
    uses_cudnn,
    uses_onednn,
)
from snugfit._run.attention import ATTENTION, attention_in_range
