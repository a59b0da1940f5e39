"""Finds the installed plugins and calls their hooks."""

import os
import re
import threading
from dataclasses import dataclass, field
from importlib.metadata import EntryPoint, entry_points
from typing import Any, Literal

import pluggy

from snugfit._errors import SnugfitError
from snugfit._text.warning import warn

_GROUP = "snugfit"
OFF_VARIABLE = "SNUGFIT_DISABLE_PLUGINS"
"""The plugins not to load, by their own names or their distributions', between commas or spaces."""
# The distribution that answers each hook, and its folder in the repository.
_PROVIDERS = {
    "snugfit_capture": ("snugfit-fx-tracing", "packages/fx-tracing"),
    "snugfit_analyse": ("snugfit-meta-prop", "packages/meta-prop"),
    "snugfit_fit_graph": ("snugfit-autochunk", "packages/autochunk"),
    "snugfit_offload": ("snugfit-elixir-chunk", "packages/elixir-chunk"),
    "snugfit_fit_device": ("snugfit-elixir-chunk", "packages/elixir-chunk"),
    "snugfit_plan_sharding": ("snugfit-autoparallel", "packages/autoparallel"),
    "snugfit_shard": ("snugfit-autoparallel", "packages/autoparallel"),
    "snugfit_lazy_values": ("snugfit-fx-tracing", "packages/fx-tracing"),
    "snugfit_load_safetensors": ("snugfit-fx-tracing", "packages/fx-tracing"),
    "snugfit_meter": ("snugfit-monitor", "packages/monitor"),
    "snugfit_watch_command": ("snugfit-monitor", "packages/monitor"),
    "snugfit_model_source": ("snugfit-models", "plugins/models"),
}
_BUILT_IN = {distribution for distribution, _ in _PROVIDERS.values()} | {
    "snugfit-accelerate",
    "snugfit-bitsandbytes",
    "snugfit-cli",
    "snugfit-diffusers",
    "snugfit-kernels",
    "snugfit-lightning",
    "snugfit-transformers",
}


@dataclass(frozen=True)
class Installed:
    """One entry point, and what became of it."""

    name: str
    distribution: str
    version: str | None
    module: str
    status: Literal["loaded", "failed", "off"]
    hooks: tuple[str, ...]
    reason: str | None
    """Why it is not loaded."""


@dataclass
class Inventory:
    plugins: list[Installed] = field(default_factory=list)
    """In the order of loading, which is the reverse of the order of asking."""
    misspelt: list[str] = field(default_factory=list)
    """A sentence for each name in `OFF_VARIABLE` that is no plugin's."""


_lock = threading.RLock()
_manager: pluggy.PluginManager | None = None
_inventory = Inventory()


def manager() -> pluggy.PluginManager:
    """The plugin manager, with every plugin of the `snugfit` entry-point group that loads."""
    global _manager, _inventory
    with _lock:
        if _manager is not None:
            return _manager
        from snugfit import _hookspecs

        plugins = pluggy.PluginManager(_GROUP)
        plugins.add_hookspecs(_hookspecs)
        # Set before loading, so that a plugin that calls snugfit as it is imported does not load again.
        _manager, _inventory = plugins, Inventory()
        try:
            _load_all(plugins, _inventory)
        except BaseException:
            _manager = None
            raise
    for problem in _problems(_inventory):
        warn(problem)
    return plugins


def inventory() -> Inventory:
    manager()
    return _inventory


def first_answer(hook_name: str, **kwargs: object) -> Any:
    """To a firstresult hook; None if no plugin has one."""
    return getattr(manager().hook, hook_name)(**kwargs)


def ask(hook_name: str, **kwargs: object) -> Any:
    """The first answer to a firstresult hook. With no answer, the error says what to install."""
    answer = first_answer(hook_name, **kwargs)
    if answer is None:
        raise SnugfitError(_no_answer(hook_name, kwargs))
    return answer


def _load_all(plugins: pluggy.PluginManager, found: Inventory) -> None:
    off = {_normal(name): name for name in os.environ.get(OFF_VARIABLE, "").replace(",", " ").split()}
    # pluggy calls the last registered first, so built-ins go first. Names make the order repeatable.
    for entry in sorted(entry_points(group=_GROUP), key=lambda e: (_owner(e) not in _BUILT_IN, _owner(e))):
        about = entry.name, _owner(entry), entry.dist.version if entry.dist else None, entry.value
        if off.keys() & {_normal(entry.name), _owner(entry)}:
            found.plugins.append(Installed(*about, "off", (), f"{OFF_VARIABLE} names it."))
        elif cause := _load(plugins, entry):
            found.plugins.append(Installed(*about, "failed", (), cause))
        else:
            hooks = plugins.get_hookcallers(plugins.get_plugin(entry.name)) or ()
            names = tuple(sorted({hook.name for hook in hooks if hook.has_spec()}))
            found.plugins.append(Installed(*about, "loaded", names, None))
    known = sorted({_normal(name) for each in found.plugins for name in (each.name, each.distribution)})
    found.misspelt += [_misspelt(typed, known) for name, typed in off.items() if name not in known]


def _misspelt(name: str, known: list[str]) -> str:
    from difflib import get_close_matches

    close = get_close_matches(_normal(name), known, n=1)
    advice = f"Did you mean {close[0]!r}?" if close else f"Those installed are: {', '.join(known) or 'none'}."
    return f"{OFF_VARIABLE} names {name!r}, but no installed plugin has that name. {advice}"


def _problems(found: Inventory) -> list[str]:
    return [
        f"The snugfit plugin {each.name!r} of {each.distribution} was not loaded: {each.reason}"
        + f" (Reinstall it, or set {OFF_VARIABLE}={each.name} to do without it.)"
        * (OFF_VARIABLE not in (each.reason or ""))
        for each in found.plugins
        if each.status == "failed"
    ] + found.misspelt


def _load(plugins: pluggy.PluginManager, entry: EntryPoint) -> str | None:
    """Registers one plugin, or says why not."""
    if plugins.has_plugin(entry.name):
        first = next(e for e in _inventory.plugins if e.name == entry.name and e.status == "loaded")
        return (
            f"a plugin of {first.distribution} has the same name. Uninstall one of them, "
            f"or put its distribution in {OFF_VARIABLE}."
        )
    try:
        plugin = entry.load()
        if plugins.is_registered(plugin):
            return f"{entry.value} is already loaded as {plugins.get_name(plugin)!r}."
        plugins.register(plugin, name=entry.name)
        _check_hook_names(plugins, plugin)
    except (Exception, SystemExit) as error:
        if plugins.has_plugin(entry.name):  # A failed registration leaves its earlier hooks behind.
            plugins.unregister(name=entry.name)
        return f"{type(error).__name__}: {error}"
    return None


def _check_hook_names(plugins: pluggy.PluginManager, plugin: object) -> None:
    for hook in plugins.get_hookcallers(plugin) or ():
        required = any(impl.plugin is plugin and not impl.optionalhook for impl in hook.get_hookimpls())
        if required and not hook.has_spec():
            raise SnugfitError(f"there is no hook named {hook.name!r}.")


def _owner(entry: EntryPoint) -> str:
    return _normal(entry.dist.name if entry.dist else entry.module)


def _normal(name: str) -> str:
    """As pip compares names."""
    return re.sub(r"[-_.]+", "-", name).lower()


def absent_note() -> str:
    """Sentences to end an error with, where a plugin that is not loaded might have answered."""
    states = {"off": f"is turned off by {OFF_VARIABLE}", "failed": "failed to load"}
    absent = (each for each in inventory().plugins if each.status != "loaded")
    return "".join(f" The plugin {each.name} {states[each.status]}." for each in absent)


def _no_answer(hook_name: str, kwargs: dict[str, object]) -> str:
    if hook_name not in _PROVIDERS:
        return f"No installed plugin answers {hook_name}."
    distribution, folder = _PROVIDERS[hook_name]
    for each in (each for each in _inventory.plugins if each.distribution == distribution):
        if each.status == "failed":
            return f"{hook_name} needs {distribution}, which failed to load: {each.reason}"
        if each.status == "off":
            return f"{hook_name} needs {distribution}, which is turned off. Take it out of {OFF_VARIABLE}."
    hooks = getattr(manager().hook, hook_name).get_hookimpls()
    if any(impl.plugin_name == distribution for impl in hooks):
        # With more arguments, one is a model or a graph: too long to print.
        asked = "".join(f" for {key}={value!r}" for key, value in kwargs.items()) if len(kwargs) == 1 else ""
        declined = f"No installed plugin answers {hook_name}{asked}: {distribution} does not support it."
        return declined + absent_note()
    return (
        f"No installed plugin answers {hook_name}. Install {distribution}: it is not on a package index, "
        f"so run `pip install ./{folder}` in a clone of the snugfit repository."
    )
