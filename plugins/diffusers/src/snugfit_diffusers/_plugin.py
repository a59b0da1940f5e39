"""The hooks that this package answers."""

import sys
from collections.abc import Mapping
from typing import Any

from snugfit.plugin import hookimpl


@hookimpl
def snugfit_fit_object(target: object, options: Mapping[str, Any]) -> Any:
    pipelines = sys.modules.get("diffusers.pipelines.pipeline_utils")
    if not isinstance(target, getattr(pipelines, "DiffusionPipeline", ())):
        return None
    from snugfit_diffusers._pipeline import fit_pipeline

    return fit_pipeline(target, options)
