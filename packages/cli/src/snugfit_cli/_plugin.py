"""The hook that the command answers itself: models in the user's own files and packages."""

from snugfit.plugin import ModelSource, hookimpl


# Last, as `timm:resnet18` has the form of `package:factory` too.
@hookimpl(trylast=True)
def snugfit_model_source(name: str) -> ModelSource | None:
    if ":" not in name and not name.endswith(".py"):
        return None
    from snugfit_cli._workloads.factories import source_for

    return source_for(name)
