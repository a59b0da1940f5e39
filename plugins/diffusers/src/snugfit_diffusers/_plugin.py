"""The hooks that this package answers."""

import sys
from collections.abc import Mapping
from typing import Any

from snugfit.plugin import ModelSource, hookimpl


@hookimpl
def snugfit_fit_object(target: object, options: Mapping[str, Any]) -> Any:
    pipelines = sys.modules.get("diffusers.pipelines.pipeline_utils")
    if not isinstance(target, getattr(pipelines, "DiffusionPipeline", ())):
        return None
    from snugfit_diffusers._pipeline import fit_pipeline

    return fit_pipeline(target, options)


@hookimpl
def snugfit_model_source(name: str) -> ModelSource | None:
    if not name.startswith("diffusers:"):
        return None
    from snugfit_diffusers._source import source_for

    return source_for(name.removeprefix("diffusers:"))
