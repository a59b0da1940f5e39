"""`snugfit cache`: where plans are kept, and how to forget them."""

import json
from typing import Annotated

import typer

from snugfit import SnugfitError
from snugfit.internal.cache import store
from snugfit.internal.text import format_size
from snugfit_cli._terminal.options import Json


def cache(
    clear: Annotated[bool, typer.Option("--clear", help="Remove the stored plans.")] = False,
    as_json: Json = False,
) -> None:
    """Show or clear the plans that are kept between runs."""
    try:
        for path, _ in store.files() if clear else ():
            path.unlink(missing_ok=True)
        sizes = [size for _, size in store.files()]
    except OSError as error:
        raise SnugfitError(f"{store.folder()} cannot be {'cleared' if clear else 'read'}: {error}") from None
    if as_json:
        report = {
            "folder": str(store.folder()),
            "entries": len(sizes),
            "bytes": sum(sizes),
            "on": store.is_on(),
        }
        typer.echo(json.dumps(report, indent=2))
        return
    used = f"{format_size(sum(sizes))} of at most {format_size(store.MOST_BYTES)}"
    typer.echo(f"{store.folder()} holds {len(sizes)} {'entry' if len(sizes) == 1 else 'entries'}, in {used}.")
    switch = (
        f"set {store.OFF_VARIABLE}=1 to turn it off"
        if store.is_on()
        else f"{store.OFF_VARIABLE} turns it off"
    )
    typer.echo(f"Set {store.FOLDER_VARIABLE} to move the cache; {switch}.")
