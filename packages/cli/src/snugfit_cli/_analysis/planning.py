"""Traces and plans of a workload for its device, made with no weights and no activations."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from snugfit import SnugfitError
from snugfit.internal.planning import Plan, Selecting, Trace
from snugfit.plugin import Call
from snugfit_cli._terminal.failures import describe
from snugfit_cli._workloads.inputs import Arguments, tensors_of
from snugfit_cli._workloads.workload import Workload, dtype_name


def trace_of(
    workload: Workload, outputs: Sequence[str] | None, sizes: Mapping[str, int] | None = None
) -> Trace:
    """A call that fails, or that tracing cannot resume, is an error that names the model's line."""
    arguments = workload.stand_ins(sizes)
    function = workload.model if outputs is None else Selecting(workload.model, outputs)
    with workload.grad_mode():
        try:
            trace = Trace(Call(function, *arguments), workload.device)
        except SnugfitError as error:
            raise with_labels_hint(error, workload) from None
        gap = trace.capture.gap
        cause = None if gap is None else _failure(workload.model, arguments)
    if gap is not None and (cause or not gap.resumable):
        problem = f"failed with {cause}" if cause else f"stopped: {gap}."
        advice = "Check the inputs. If they are right, `snugfit run` can measure what cannot be traced."
        if "'indices'" in problem and any(each.dtype is None for each in workload.request.inputs):
            advice = "An --input is float32 unless it says otherwise. Give ids a dtype, as in 1x512:int64."
        raise SnugfitError(f"Tracing {workload.request.model} on {shapes_of(arguments)} {problem}\n{advice}")
    if workload.request.train and workload.wants_gradients and gap is None and not trace.differentiable:
        raise SnugfitError(
            f"--train needs a result with a gradient, and {workload.request.model} gives none."
        )
    return trace


def with_labels_hint(error: SnugfitError, workload: Workload) -> SnugfitError:
    if "asks for 'loss'" not in str(error) or workload.has_labels:
        return error
    return SnugfitError(
        f"{error} If the model needs labels for a loss, give them after its other inputs: "
        "--input SHAPE --input labels=SHAPE:int64."
    )


def plan_data(plan: Plan) -> dict[str, Any]:
    fields = ("peak_bytes", "eager_peak_bytes", "seconds", "verified", "code")
    return {name: getattr(plan, name) for name in fields}


def fit_call(budget: str | None, outputs: Sequence[str] | None, *others: str, of: str = "model") -> str:
    options = [*[f'budget="{budget}"'] * bool(budget), *others]
    options += [f"outputs={tuple(outputs)!r}".replace("'", '"')] if outputs else []
    return f"snugfit.fit({', '.join([of, *options])})"


def shapes_of(arguments: Arguments) -> str:
    shapes = ", ".join(
        f"{f'{key}=' * isinstance(key, str)}{dtype_name(each.dtype)}{list(each.shape)}"
        for key, each in tensors_of(arguments)
    )
    return shapes or "no tensors"


def _failure(model: Callable[..., Any], arguments: Arguments) -> str | None:
    """A capture drops its error's traceback, so the call is traced once more to read it on the way out."""

    def reading(*args: Any, **kwargs: Any) -> Any:
        try:
            return model(*args, **kwargs)
        except Exception as failure:
            raise _Described(describe(failure)) from None
        except BaseException as stop:
            # Tracing stops alike at an operator that needs data and at one that refuses its arguments.
            error = stop.__context__
            if isinstance(error, RuntimeError | IndexError | ValueError) and not _needs_data(error):
                raise _Described(describe(error, stop)) from None
            raise

    try:
        Trace(Call(reading, *arguments))
    except _Described as described:
        return str(described)
    return None


def _needs_data(error: Exception) -> bool:
    return isinstance(error, NotImplementedError) or bool(
        re.search(r"(?i)meta|fake|data.(in)?dep", str(error))
    )


class _Described(SnugfitError):
    """Being ours, it passes through a capture."""
