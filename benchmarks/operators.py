"""The cost model's predicted time beside the measured one, for each kind of operator on a GPU.

python benchmarks/operators.py
"""

from functools import partial

import torch
import torch.nn.functional as F
from triton.testing import do_bench

from snugfit_fx_tracing import symbolic_trace
from snugfit_kernels import attention
from snugfit_meta_prop import MetaInfoProp


def cases(r):
    pair, wide = r(100, 800, 128), r(128, 800, 800)
    heads = r(100, 800, 4, 32).transpose(1, 2)
    image = r(1, 128, 130, 2048)
    return {
        "add": (torch.add, pair, r(100, 800, 128)),
        "add, one turned": (torch.add, pair, r(800, 100, 128).transpose(0, 1)),
        "add, broadcast": (torch.add, pair, r(128)),
        "sigmoid": (torch.sigmoid, pair),
        "cast": (torch.Tensor.double, pair),
        "copy, transposing": (torch.Tensor.contiguous, r(800, 800, 128).permute(2, 0, 1)),
        "copy, transposing back": (torch.Tensor.contiguous, wide.permute(1, 2, 0)),
        "copy, short runs": (torch.Tensor.contiguous, r(100, 32, 800, 32).transpose(1, 2)),
        "layer norm, 128": (partial(F.layer_norm, normalized_shape=[128]), pair),
        "layer norm, 1024": (partial(F.layer_norm, normalized_shape=[1024]), r(20000, 1024)),
        "softmax": (partial(F.softmax, dim=-1), wide),
        "mean": (partial(torch.mean, dim=-1), r(20000, 2048)),
        "linear, 128 to 128": (F.linear, pair, r(128, 128), r(128)),
        "linear, 128 to 4": (F.linear, pair, r(4, 128)),
        "linear, 256 to 1024": (F.linear, r(80000, 256), r(1024, 256), r(1024)),
        "linear, 1024 to 128": (F.linear, r(80000, 1024), r(128, 1024), r(128)),
        "linear, large": (F.linear, r(8192, 2048), r(8192, 2048)),
        "linear, few rows": (F.linear, r(64, 2048), r(8192, 2048)),
        "product, short inner axis": (torch.matmul, r(300, 3200).T, r(300, 25600)),
        "product, batched": (torch.matmul, wide, wide.mT),
        "fused attention": (lambda x, b: attention(x, x, x, [b], None, 0.0, 0.2), heads, r(4, 800, 800)),
        "sdpa, causal": (
            lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True),
            r(1, 32, 8192, 64),
        ),
        "convolution": (partial(F.conv2d, padding=1), image, r(128, 128, 3, 3)),
    }


@torch.no_grad()
def main():
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}; microseconds, predicted / measured")
    for dtype in (torch.float32, torch.bfloat16):
        for name, (function, *args) in cases(
            lambda *s, dtype=dtype: torch.randn(s, device="cuda", dtype=dtype)
        ).items():
            module = symbolic_trace(lambda tensors, function=function: function(*tensors), {"tensors": args})
            predicted = MetaInfoProp(module).run().seconds * 1e6
            measured = do_bench(partial(function, *args), warmup=5, rep=20, return_mode="median") * 1e3
            print(f"{str(dtype)[6:]:9} {name:28}{predicted:9.0f} /{measured:7.0f}")


if __name__ == "__main__":
    main()
