"""Records the plans for the tests' model suite, or compares two such records. Nothing is run but the planner.

python benchmarks/plans.py record before.json [--device cuda] [--only Llama]
python benchmarks/plans.py compare before.json after.json

`compare` fails if a peak or a predicted time has grown by more than 2%, or all the planning by more than 5%.
"""

import argparse
import hashlib
import json
import os
import sys
import time
import warnings
from pathlib import Path

import torch

import snugfit

sys.path.append(str(Path(__file__).parents[1] / "integration_tests" / "support"))
from model_suite import SUITE, build, for_training

MOST_GROWTH, MOST_SLOWDOWN = 1.02, 1.05


def plans(name, device, trains):
    """At a third of the plain peak, and at the minimum."""
    case = build(name, device)
    entry, outputs = (for_training(case)[0], None) if trains else (case.entry(), case.outputs)
    with torch.no_grad():
        args, kwargs = case.arguments()
    with torch.set_grad_enabled(trains):
        eager = snugfit.fit(entry, "1024TiB", outputs=outputs).plan(*args, **kwargs).eager_peak_bytes
        for label, budget in (("a third", eager // 3), ("min", "min")):
            began = time.process_time()
            try:
                plan = snugfit.fit(entry, budget, outputs=outputs).plan(*args, **kwargs)
                figures = {"peak_bytes": plan.peak_bytes, "seconds": plan.seconds}
                figures["code"] = hashlib.sha256(plan.code.encode()).hexdigest()[:12]
            except snugfit.BudgetError as error:
                figures = {"peak_bytes": error.minimum_bytes, "seconds": 0.0, "code": None}
            figures |= {"eager_peak_bytes": eager, "planning_seconds": time.process_time() - began}
            yield f"{name}, {'training' if trains else 'inference'}, {label}", figures


def record(path, device, only):
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    found = {}
    for name in (name for name in SUITE if only in name):
        try:
            found.update(each for trains in (False, True) for each in plans(name, device, trains))
        except ImportError as error:
            print(f"{name} is left out: {error}")
        path.write_text(json.dumps(found, indent=1))


def compare(before, after):
    old, new = (json.loads(path.read_bytes()) for path in (before, after))
    if missing := new.keys() - old.keys():
        sys.exit(f"{before} has no figures for: {'; '.join(sorted(missing))}")
    worse = 0
    for name, figures in new.items():
        for key in ("eager_peak_bytes", "peak_bytes", "seconds"):
            if abs(figures[key] - old[name][key]) > 1e-6 * old[name][key]:
                print(f"{name}: {key} went from {old[name][key]:.6g} to {figures[key]:.6g}")
            worse += figures[key] > MOST_GROWTH * old[name][key]
    same = sum(figures["code"] == old[name]["code"] for name, figures in new.items())
    then, now = (sum(each[name]["planning_seconds"] for name in new) for each in (old, new))
    print(f"{len(new)} plans, {same} with the same code, {worse} figures over 2% worse.")
    print(f"Planning took {then:.1f} s of processor time before, and {now:.1f} s after.")
    sys.exit(worse > 0 or now > MOST_SLOWDOWN * then)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(required=True)
    recording, comparing = commands.add_parser("record"), commands.add_parser("compare")
    recording.add_argument("path", type=Path)
    recording.add_argument("--device", default="cpu")
    recording.add_argument("--only", default="", help="a part of the models' names")
    recording.set_defaults(run=record)
    comparing.add_argument("before", type=Path)
    comparing.add_argument("after", type=Path)
    comparing.set_defaults(run=compare)
    options = vars(parser.parse_args())
    options.pop("run")(**options)


if __name__ == "__main__":
    os.environ["SNUGFIT_DISABLE_CACHE"] = "1"  # A stored plan would hide the time to plan.
    main()
