"""Fits each architecture in half of its plain measured peak, in inference and in a training step, on the CPU.

python -m benchmarks.architectures.sweep [--only llama bert] [--processes 4]

It fails if any result is wrong, over its budget or a crash, or if under 95 in 100 are verified both ways.
"""

import argparse
import os
import sys
import time
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import torch
from benchmarks.architectures.zoo import ZOO

import snugfit

# Of a result's norm. In float32, rounding flips a deep network's ReLUs and maxima, which moves its gradients.
# So a step that is further off than this is taken again in float64, where that hardly ever happens.
TOLERANCES, IN_FLOAT64 = {False: 1e-4, True: 1e-2}, 1e-7
FAULTS = ("wrong", "over budget", "crashed")


def measured(call, model, trains):
    model.zero_grad()
    torch.manual_seed(1)
    with torch.set_grad_enabled(trains), snugfit.watch() as usage:
        result = call()
        if trains:
            result.backward()
    gradients = [weight.grad for weight in model.parameters() if weight.grad is not None]
    return [result.detach(), *gradients], usage.peak_bytes


def error_of(found, expected):
    """Each tensor's, by its norm. The largest gradient sets a floor, as one that is nearly zero is noise."""
    floor = 1e-3 * max((each.norm() for each in expected[1:]), default=0) + 1e-30
    pairs = zip(found, expected, strict=True)
    return max(((a - b).norm() / (b.norm() + floor)).nan_to_num(1).item() for a, b in pairs)


def outcome(name, trains, dtype=torch.float32):
    torch.set_default_dtype(dtype)
    torch.manual_seed(0)
    model, forward = ZOO[name]()
    model.train(trains)
    for weight in model.parameters():  # A layer that starts at zero hides errors.
        weight.data += 0.02 * torch.randn_like(weight)
    call = (lambda: forward().sin().mean()) if trains else forward
    measured(call, model, trains)  # It may fill caches.
    expected, plain = measured(call, model, trains)
    fitted, is_narrow = snugfit.fit(call, plain // 2), dtype is torch.float32
    try:
        for _ in range(2):
            found, peak = measured(fitted, model, trains)
            if (error := error_of(found, expected)) > (TOLERANCES[trains] if is_narrow else IN_FLOAT64):
                if trains and is_narrow:
                    verdict, detail = outcome(name, trains, torch.float64)
                    return verdict, f"in float64 {detail}"
                return "wrong", f"by {error:.1e}"
            if peak > plain // 2:
                return "over budget", f"{peak / plain:.2f} of the plain peak"
        model.zero_grad()
        with torch.set_grad_enabled(trains):
            plan = fitted.plan()
    except snugfit.BudgetError as error:
        return "refused", f"needs {error.minimum_bytes / plain:.2f} of the plain peak"
    except Exception as error:
        return "crashed", repr(error)[:300]
    doubts = (line for line in str(plan).splitlines() if line.startswith("Unverified"))
    return ("verified", "") if plan.verified else ("unverified", next(doubts))


def both_ways(name):
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    warnings.filterwarnings("error", "snugfit failed")  # It must not pass for a plain run.
    began, found = time.perf_counter(), [outcome(name, trains) for trains in (False, True)]
    print(
        name,
        *(" ".join(each) for each in found),
        f"{time.perf_counter() - began:.0f} s",
        sep=" | ",
        flush=True,
    )
    return [verdict for verdict, _ in found]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", nargs="+", default=[""], help="parts of names")
    parser.add_argument("--processes", type=int, default=os.cpu_count())
    options = parser.parse_args()
    os.environ["SNUGFIT_DISABLE_CACHE"] = "1"
    names = [name for name in ZOO if any(part in name for part in options.only)]
    with ProcessPoolExecutor(options.processes, get_context("spawn")) as pool:
        verdicts = list(pool.map(both_ways, names))
    verified = verdicts.count(["verified"] * 2)
    counts = Counter(each for pair in verdicts for each in pair)
    print(f"{verified} of {len(names)} are verified both ways. Of all the calls: {dict(counts)}.")
    return any(map(counts.get, FAULTS)) or verified < 0.95 * len(names)


if __name__ == "__main__":
    sys.exit(main())
