"""`snugfit plugins`: what is installed, and what became of it."""

import json
import warnings
from dataclasses import asdict
from typing import Annotated

import typer

from snugfit.internal.plugins import OFF_VARIABLE, Installed, inventory
from snugfit.internal.text import SnugfitWarning, table


def plugins(as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False) -> None:
    """List the plugins: their versions and hooks, what failed and why, and what is turned off."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", SnugfitWarning)  # The listing says the same.
        found = inventory()
    asked = found.plugins[::-1]
    if as_json:
        report = {"plugins": [asdict(each) for each in asked], "warnings": found.misspelt}
        typer.echo(json.dumps(report, indent=2))
        return
    rows = [
        (_title(each), each.version or "unknown", each.status, ", ".join(_short(each)) or "-")
        for each in asked
    ]
    lines = ["Plugins, in the order that they are asked", *table([_HEADINGS, *rows], "<<<<")]
    problems = [f"{_title(each)} failed: {each.reason}" for each in asked if each.status == "failed"]
    if problems or found.misspelt:
        lines += ["", *problems, *found.misspelt]
    typer.echo("\n".join([*lines, "", f"To turn plugins off, set {OFF_VARIABLE}=NAME,NAME."]))


_HEADINGS = ("plugin", "version", "status", "hooks (snugfit_*)")


def _title(plugin: Installed) -> str:
    return plugin.name if plugin.name == plugin.distribution else f"{plugin.name} of {plugin.distribution}"


def _short(plugin: Installed) -> list[str]:
    return [hook.removeprefix("snugfit_") for hook in plugin.hooks]
