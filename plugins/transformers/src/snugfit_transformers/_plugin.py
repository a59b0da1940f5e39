"""The hooks that this package answers."""

from snugfit.plugin import ModelSource, hookimpl

_PREFIX = "hf:"


@hookimpl
def snugfit_model_source(name: str) -> ModelSource | None:
    if not name.startswith(_PREFIX):
        return None
    from snugfit_transformers._source import source_for

    return source_for(name.removeprefix(_PREFIX))
