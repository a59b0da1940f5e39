"""The stages of a save and of a load, in order."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from snugfit import SnugfitError
from snugfit.internal.devices import CPU
from snugfit.internal.planning import unwrapped
from snugfit_elixir_chunk._checkpoint import flat, folder, objects
from snugfit_elixir_chunk._checkpoint.chunked import LiveChunks
from snugfit_elixir_chunk._checkpoint.live import Live
from snugfit_elixir_chunk._checkpoint.manifest import FileEntry, Manifest
from snugfit_elixir_chunk._checkpoint.rows import LiveRows, is_on_a_mesh
from snugfit_elixir_chunk._checkpoint.together import Together
from snugfit_elixir_chunk._offload.owner import runtime_of
from snugfit_elixir_chunk._runtime.ranks import Ranks


def save_training_state(
    path: str | os.PathLike[str], model: nn.Module, optimizer: torch.optim.Optimizer, extra: Any = None
) -> None:
    """Saves a model and its optimizer, to resume on any world size, mesh, budget and dtype.

    Every rank must call it. A save that fails or is killed leaves the previous one in `path` whole.

    Args:
        path: A folder that all ranks share. It is made if need be, and other files in it are left alone.
        model: As `snugfit.fit` or `snugfit.offload` returned it.
        optimizer: The one that they were given.
        extra: What else the run needs, such as a scheduler's `state_dict()`. Rank 0's is stored, and
            `torch.load(weights_only=True)` must be able to open it.

    Raises:
        SnugfitError: On all ranks, if any could not do its part.
    """
    with _meeting(model, optimizer, "save_training_state()") as (ranks, look):
        together = Together(ranks, f"The training state was not saved to {path}.")
        root, live = together.run(lambda: (folder.locate(path), look()))
        others = together.run(lambda: live.objects(extra))
        encoded = together.run(lambda: objects.encode(others) if ranks.rank == 0 else b"")
        generation = root / together.on_first(lambda: folder.start_generation(root))
        try:
            manifest = _fill(generation, live, encoded, together)
        except BaseException:
            if ranks.rank == 0:
                folder.remove(generation)
            raise
        together.on_first(lambda: folder.commit(root, manifest))


def load_training_state(
    path: str | os.PathLike[str], model: nn.Module, optimizer: torch.optim.Optimizer
) -> Any:
    """Loads what `save_training_state` stored, clears the gradients, and returns the `extra` of that save.

    Every rank must call it. Tensors in `extra` come back on the CPU.

    Raises:
        SnugfitError: On all ranks, with nothing changed, if the checkpoint is damaged, has a newer format,
            or is of another model or optimizer.
    """
    with _meeting(model, optimizer, "load_training_state()") as (ranks, look):
        together = Together(ranks, f"The training state in {path} was not loaded, and nothing has changed.")
        root, live = together.run(lambda: (folder.locate(path), look()))
        manifest = _verified(root, together)
        generation, saved = root / manifest.generation, manifest.state
        others = together.run(lambda: objects.read(generation / folder.OBJECTS))
        together.run(lambda: live.check(saved, others))
        reading = together.run(
            lambda: flat.FlatReading(
                generation, manifest.files, live.parts(saved, is_saving=False, with_buffers=True)
            )
        )
        # A module may refuse its extra state, so that goes in while all can still be undone.
        undo = together.run(live.extra_state_undo)
        try:
            together.run(lambda: live.set_extra_states(others.extra_states))
        except BaseException:
            undo()
            raise

        def overwrite() -> None:
            live.before_reading()
            reading.run()
            live.after_reading(saved, others)

        Together(ranks, f"The training state in {path} was loaded only in part: load again.").run(overwrite)
        return others.extra


@contextmanager
def _meeting(
    model: nn.Module, optimizer: torch.optim.Optimizer, purpose: str
) -> Iterator[tuple[Ranks, Callable[[], Live]]]:
    with torch.inference_mode(False), torch.no_grad():
        if is_on_a_mesh(model):
            (ranks := Ranks(CPU)).meet(purpose)
            yield ranks, partial(LiveRows, unwrapped(model)[0], optimizer)
            return
    runtime = runtime_of(model)
    with runtime.engine.lock, torch.inference_mode(False), torch.no_grad():
        runtime.engine.meet(purpose)
        yield runtime.engine.ranks, partial(LiveChunks, runtime, optimizer)


def _fill(generation: Path, live: Live, encoded: bytes, together: Together) -> Manifest:
    ranks, contents = together.ranks, together.run(live.contents)
    is_first = ranks.rank == 0

    def prepare() -> dict[str, flat.FlatPart]:
        if not generation.is_dir():
            raise SnugfitError("Rank 0 writes elsewhere. Give all ranks one folder on a shared file system.")
        if is_first:
            folder.write(generation / folder.OBJECTS, encoded)
        return live.parts(contents, is_saving=True, with_buffers=is_first)

    def describe() -> dict[str, FileEntry]:
        names = [folder.data_file(ranks.rank), *(folder.METADATA, folder.OBJECTS) * is_first]
        return {name: folder.describe(generation / name) for name in names}

    def check() -> None:
        """The previous checkpoint must not make way for one that does not open."""
        folder.verify(generation.parent, manifest, summed=())
        flat.read_metadata(generation, files)

    parts = together.run(prepare)
    together.run(lambda: flat.write(generation, parts, ranks))
    files = {name: entry for each in ranks.collect(together.run(describe)) for name, entry in each.items()}
    manifest = Manifest(generation.name, files, contents)
    together.on_first(check)
    return manifest


def _verified(root: Path, together: Together) -> Manifest:
    """The ranks share the reading."""
    ranks, manifest = together.ranks, together.run(lambda: folder.read_manifest(root))
    if len(set(ranks.collect(manifest.generation))) > 1:
        raise SnugfitError(f"{together.failure} The ranks see different checkpoints. Give all the same one.")
    together.run(lambda: folder.verify(root, manifest, sorted(manifest.files)[ranks.rank :: ranks.size]))
    return manifest
