"""All that snugfit's own packages may use of this one, besides its public names."""

from snugfit_kernels._checksums.sums import ALIGNMENT_BYTES, BYTES_EACH, checksums
from snugfit_kernels._common.launcher import Launch, Launcher
from snugfit_kernels._common.switch import UnlessItFails, assumed_capability, uses_triton
from snugfit_kernels._gradients.add_product import cublas_widens, widening_workspace
from snugfit_kernels._gradients.channel_norms import widens_to_sum
from snugfit_kernels._gradients.keyed_mask import keyed_mask_workspace
from snugfit_kernels._gradients.recomputed import ATTENTION_GRADIENTS, RECURRENT_GRADIENTS, takes_turns
from snugfit_kernels._gradients.scale import scale_
from snugfit_kernels._gradients.windows import (
    averages_channels_last,
    framed,
    is_thin_volume,
    works_channels_last,
)
from snugfit_kernels._optimizers.steps import optimizer_step
from snugfit_kernels._optimizers.twins import Adam, Sgd
from snugfit_kernels._padded_linear.operator import padded_linear_workspace
from snugfit_kernels._torch_private import attention_to_differentiate
