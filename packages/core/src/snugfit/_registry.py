"""Finds the installed plugins and calls their hooks."""

import threading
import warnings
from importlib.metadata import EntryPoint, entry_points
from typing import Any

import pluggy

from snugfit._errors import SnugfitError, SnugfitWarning

_GROUP = "snugfit"
# The distribution that answers each hook, and its folder in the repository.
_PROVIDERS = {
    "snugfit_capture": ("snugfit-fx-tracing", "packages/fx-tracing"),
    "snugfit_analyse": ("snugfit-meta-prop", "packages/meta-prop"),
    "snugfit_fit_graph": ("snugfit-autochunk", "packages/autochunk"),
    "snugfit_offload": ("snugfit-elixir-chunk", "packages/elixir-chunk"),
    "snugfit_plan_sharding": ("snugfit-autoparallel", "packages/autoparallel"),
    "snugfit_shard": ("snugfit-autoparallel", "packages/autoparallel"),
    "snugfit_lazy_values": ("snugfit-fx-tracing", "packages/fx-tracing"),
    "snugfit_meter": ("snugfit-monitor", "packages/monitor"),
    "snugfit_model_source": ("snugfit-models", "plugins/models"),
}
_BUILT_IN = {distribution for distribution, _ in _PROVIDERS.values()} | {"snugfit-cli"}

_lock = threading.RLock()
_manager: pluggy.PluginManager | None = None
_failures: dict[str, str] = {}


def manager() -> pluggy.PluginManager:
    """The plugin manager, with every plugin of the `snugfit` entry-point group that loads."""
    global _manager
    with _lock:
        if _manager is not None:
            return _manager
        from snugfit import _hookspecs

        plugins = pluggy.PluginManager(_GROUP)
        plugins.add_hookspecs(_hookspecs)
        # Set before loading, so that a plugin that calls snugfit as it is imported does not load again.
        _manager = plugins
        try:
            problems = _load_all(plugins)
        except BaseException:
            _manager = None
            raise
    for problem in problems:
        warnings.warn(problem, SnugfitWarning, stacklevel=2)
    return plugins


def ask(hook_name: str, **kwargs: object) -> Any:
    """The first answer to a firstresult hook. With no answer, the error says what to install."""
    answer = getattr(manager().hook, hook_name)(**kwargs)
    if answer is None:
        raise SnugfitError(_no_answer(hook_name, kwargs))
    return answer


def _load_all(plugins: pluggy.PluginManager) -> list[str]:
    _failures.clear()
    problems = []
    # pluggy calls the last registered first, so built-ins go first. Names make the order repeatable.
    for entry in sorted(entry_points(group=_GROUP), key=lambda e: (_owner(e) not in _BUILT_IN, _owner(e))):
        if cause := _load(plugins, entry):
            _failures[_owner(entry)] = cause
            problems.append(f"The snugfit plugin {entry.name!r} of {_owner(entry)} was not loaded: {cause}")
    return problems


def _load(plugins: pluggy.PluginManager, entry: EntryPoint) -> str | None:
    """Registers one plugin, or says why not."""
    if plugins.has_plugin(entry.name):
        return "another plugin has the same name. Uninstall or rename one of them."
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
    return entry.dist.name.lower().replace("_", "-") if entry.dist else entry.module


def _no_answer(hook_name: str, kwargs: dict[str, object]) -> str:
    if hook_name not in _PROVIDERS:
        return f"No installed plugin answers {hook_name}."
    distribution, folder = _PROVIDERS[hook_name]
    if distribution in _failures:
        return f"{hook_name} needs {distribution}, which failed to load: {_failures[distribution]}"
    hooks = getattr(manager().hook, hook_name).get_hookimpls()
    if any(impl.plugin_name == distribution for impl in hooks):
        # With more arguments, one is a model or a graph: too long to print.
        asked = "".join(f" for {key}={value!r}" for key, value in kwargs.items()) if len(kwargs) == 1 else ""
        return f"No installed plugin answers {hook_name}{asked}: {distribution} does not support it."
    return (
        f"No installed plugin answers {hook_name}. Install {distribution}: it is not on a package index, "
        f"so run `pip install ./{folder}` in a clone of the snugfit repository."
    )
