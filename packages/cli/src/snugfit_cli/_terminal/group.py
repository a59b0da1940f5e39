"""What all commands share: errors become messages and exit codes, and plugins add commands."""

import json
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import typer
from typer.core import TyperGroup

from snugfit import BudgetError, SnugfitError
from snugfit.internal.plugins import manager
from snugfit.internal.text import SnugfitWarning
from snugfit_cli._terminal.failures import describe, is_out_of_memory
from snugfit_cli._terminal.output import Exit

# Newer releases of typer carry their own click, and export no name for this class.
_UsageError: Any = next(cls for cls in typer.BadParameter.__mro__ if cls.__name__ == "UsageError")
_JSON, _TRACEBACK = "--json", "--traceback"


class Commands(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """`--traceback` may stand anywhere before a `--`, so that every command has it, a plugin's too."""
        end = args.index("--") if "--" in args else len(args)
        ctx.meta.update({flag: flag in args[:end] for flag in (_JSON, _TRACEBACK)})
        kept = [each for each in args[:end] if each != _TRACEBACK]
        with _errors_as_messages(ctx):
            return super().parse_args(ctx, [*kept, *args[end:]])

    def invoke(self, ctx: Any) -> Any:
        with _plain_warnings(), _errors_as_messages(ctx):
            return super().invoke(ctx)

    def list_commands(self, ctx: Any) -> list[str]:
        return [*super().list_commands(ctx), *self._of_plugins]

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        return super().get_command(ctx, cmd_name) or self._of_plugins.get(cmd_name)

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        if args[0] not in self.commands and args[0] in self._of_plugins:
            return args[0], self._of_plugins[args[0]], args[1:]
        return super().resolve_command(ctx, args)

    @cached_property
    def _of_plugins(self) -> dict[str, Any]:
        """Each plugin is asked apart, so that a broken one costs only its own commands."""
        found: dict[str, Any] = {}
        with _plain_warnings():
            for plugin in reversed(manager().hook.snugfit_commands.get_hookimpls()):
                try:
                    offered: Any = plugin.function() or {}
                    commands = {name: _command(name, function) for name, function in offered.items()}
                except Exception as error:
                    _warn(
                        f"The commands of the plugin {plugin.plugin_name!r} were not added: {describe(error)}"
                    )
                    continue
                for name, command in commands.items():
                    if name in self.commands or name in found:
                        _warn(f"The plugin {plugin.plugin_name!r} cannot add {name!r}: that command exists.")
                    else:
                        found[name] = command
        return found


def _command(name: str, function: Callable[..., Any]) -> Any:
    alone = typer.Typer(add_completion=False, rich_markup_mode=None)
    alone.command(name)(function)
    return typer.main.get_command(alone)


def _warn(message: str) -> None:
    warnings.warn(message, SnugfitWarning, stacklevel=2)


@contextmanager
def _plain_warnings() -> Iterator[None]:
    """One line each. Where in our code a warning is raised is of no use to someone at a shell."""
    before = warnings.showwarning
    warnings.showwarning = lambda message, *_, **__: typer.echo(f"Warning: {message}", err=True)
    try:
        yield
    finally:
        warnings.showwarning = before


@contextmanager
def _errors_as_messages(ctx: Any) -> Iterator[None]:
    try:
        yield
    except (typer.Exit, typer.Abort, BrokenPipeError):
        raise
    except Exception as error:
        is_typers = hasattr(error, "format_message") or hasattr(error, "exit_code")
        if is_typers and not (ctx.meta[_JSON] and isinstance(error, _UsageError)):
            raise
        if ctx.meta[_TRACEBACK]:
            import traceback

            traceback.print_exception(error)
        code, message = _explain(error)
        if ctx.meta[_JSON]:
            more = {"minimum_bytes": error.minimum_bytes} if isinstance(error, BudgetError) else {}
            typer.echo(json.dumps({"error": message, "exit_code": code, **more}, indent=2))
        else:
            typer.echo(f"Error: {message}", err=True)
        raise typer.Exit(int(code)) from None


def _explain(error: Any) -> tuple[Exit, str]:
    if isinstance(error, _UsageError):
        return Exit.MISTAKE, error.format_message()
    if isinstance(error, SnugfitError):
        return Exit.OVER_BUDGET if isinstance(error, BudgetError) else Exit.MISTAKE, str(error)
    if is_out_of_memory(error):
        return Exit.MISTAKE, f"The device ran out of memory. Try smaller sizes. {describe(error)}"
    advice = "This is a fault in snugfit or a plugin. Run again with --traceback, and report what it prints."
    return Exit.OUR_FAULT, f"{describe(error)}\n{advice}"
