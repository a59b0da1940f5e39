"""The hooks that this package answers."""

from snugfit.plugin import ModelSource, hookimpl


@hookimpl
def snugfit_model_source(name: str) -> ModelSource | None:
    if name != "evoformer":
        return None
    from snugfit_models._evoformer import Evoformer, example_inputs

    return ModelSource(build=Evoformer, sizes={"sequences": 32, "residues": 64}, make_inputs=example_inputs)
