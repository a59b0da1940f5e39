"""What the plugin knows of torchmetrics: the state that changes at each step, and what can be traced."""

import sys
from typing import Any

import torch

METHODS = ("forward", "update", "compute", "reset")
# Smaller inputs wait until the step has run: holding them costs little, and any metric then works.
_LARGE_BYTES = 1 << 20
# It has been updated, as far as its own checks go. What a step adds to this is added to the real count.
_COUNT = 1


def _is(module: object, package: str, name: str) -> bool:
    return isinstance(module, getattr(sys.modules.get(package), name, ()))


def is_metric(module: object) -> bool:
    return _is(module, "torchmetrics.metric", "Metric")


def is_collection(module: object) -> bool:
    return _is(module, "torchmetrics.collections", "MetricCollection")


def hide_state(metric: Any) -> dict[str, Any]:
    """Takes out what would make each step a new trace. Sums stay, as only their values change."""
    own = vars(metric)
    lists = [name for name, default in metric._defaults.items() if isinstance(default, list)]
    saved = {name: own[name] for name in ("_update_count", "_computed", "_forward_cache", *lists)}
    own.update(dict.fromkeys(saved), _update_count=_COUNT)
    if lists:  # Logging a metric moves it, which makes these lists anew.
        saved["_defaults"], own["_defaults"] = own["_defaults"], ()
    return saved


def show_state(metric: Any, saved: dict[str, Any]) -> None:
    own = vars(metric)
    if updates := own["_update_count"] - _COUNT:
        saved = saved | {"_update_count": saved["_update_count"] + updates, "_computed": None}
    if own["_forward_cache"] is not None:
        saved = saved | {"_forward_cache": own["_forward_cache"]}
    own.update(saved)


def runs_while_hidden(metric: Any) -> bool:
    """Whether its `forward` and `update` are right without what `hide_state` takes out."""
    if not is_metric(metric) or metric.dist_sync_on_step or sum(map(is_metric, metric.modules())) > 1:
        return False
    by_count = any(getattr(each, "__name__", "") == "dim_zero_mean" for each in metric._reductions.values())
    return not by_count and metric._defaults != ()


def is_worth_tracing(metric: Any, arguments: list[Any]) -> bool:
    """A plan can then make its inputs in pieces. Classification metrics read their data, which is a gap."""
    if any(each.__module__.startswith("torchmetrics.classification") for each in type(metric).__mro__):
        return False
    tensors = (each for each in arguments if issubclass(type(each), torch.Tensor))
    return any(each.numel() * each.itemsize > _LARGE_BYTES for each in tensors)


def with_labels(metric: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Most multiclass metrics begin with an argmax. If the step takes it, the logits need not be whole."""
    if len(args) != 2 or not all(issubclass(type(each), torch.Tensor) for each in args):
        return args
    scores, target = args
    members = list(metric.children()) if is_collection(metric) else [metric]
    are_scores = scores.is_floating_point() and scores.ndim == target.ndim + 1 > 1
    if are_scores and all(_takes_argmax(each) and each.num_classes == scores.shape[1] for each in members):
        return scores.argmax(dim=1), target
    return args


def _takes_argmax(metric: Any) -> bool:
    update = type(metric).update if is_metric(metric) else None
    names = ("MulticlassStatScores.update", "MulticlassConfusionMatrix.update")
    is_known = update is not None and update.__module__.startswith("torchmetrics.")
    return is_known and getattr(update, "__qualname__", "") in names and getattr(metric, "top_k", 1) == 1
