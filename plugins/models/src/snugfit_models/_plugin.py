"""The hooks that this package answers."""

from snugfit.plugin import ModelSource, hookimpl


@hookimpl
def snugfit_model_source(name: str) -> ModelSource | None:
    if name == "evoformer":
        from snugfit_models._evoformer import Evoformer, example_inputs

        sizes = {"sequences": 32, "residues": 64}
        return ModelSource(build=Evoformer, sizes=sizes, make_inputs=example_inputs, length="residues")
    library, colon, model = name.partition(":")
    if not colon or library not in ("timm", "torchvision"):
        return None
    from snugfit_models import _vision

    return _vision.from_timm(model) if library == "timm" else _vision.from_torchvision(model)
