import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import distributions

import pytest

from snugfit import SnugfitError, _registry
from snugfit._errors import SnugfitWarning
from snugfit._registry import ask, manager

HEADER = "from snugfit.plugin import hookimpl\n"


def answering(answer):
    return f"{HEADER}@hookimpl\ndef snugfit_model_source(name):\n    return {answer!r}\n"


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Installs plugins as real distributions in a folder that stands for the whole environment."""
    modules = []

    def entry_points(group):
        found = distributions(path=[str(tmp_path)])
        return [entry for dist in found for entry in dist.entry_points.select(group=group)]

    def install(distribution, source, name=None):
        module = f"fake_{distribution.replace('-', '_')}"
        modules.append(module)
        (tmp_path / f"{module}.py").write_text(source)
        info = tmp_path / f"{module}-1.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {distribution}\nVersion: 1\n")
        (info / "entry_points.txt").write_text(f"[snugfit]\n{name or distribution} = {module}\n")

    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(_registry, "entry_points", entry_points)
    monkeypatch.setattr(_registry, "_manager", None)
    monkeypatch.setattr(_registry, "_inventory", _registry.Inventory())
    monkeypatch.delenv(_registry.OFF_VARIABLE, raising=False)
    yield install
    for module in modules:
        sys.modules.pop(module, None)


@pytest.mark.parametrize("third_party", ["aardvark", "zebra"])
def test_a_third_party_answers_before_a_built_in(install, third_party):
    install("snugfit-models", answering("built in"))
    install(third_party, answering("third party"))
    assert ask("snugfit_model_source", name="x") == "third party"


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import no_such_module", "No module named 'no_such_module'"),
        ("raise SystemExit('needs a licence')", "needs a licence"),
        (answering("broken") + "@hookimpl\ndef snugfit_metre(device): ...", "no hook named 'snugfit_metre'"),
        (f"{HEADER}@hookimpl\ndef snugfit_model_source(nme): ...", "nme"),
    ],
)
def test_a_broken_plugin_is_named_and_the_rest_load(install, source, cause):
    install("broken", source)
    install("sound", answering(None))
    install("snugfit-models", answering("built in"))
    with pytest.warns(SnugfitWarning, match=f"(?s)'broken'.*{cause}"):
        assert ask("snugfit_model_source", name="x") == "built in"
    assert {name for name, _ in manager().list_name_plugin()} == {"sound", "snugfit-models"}


def test_a_duplicate_is_named_and_the_first_stays(install):
    install("first", answering("first"), name="same")
    install("second", answering("second"), name="same")
    with pytest.warns(SnugfitWarning, match="'same' of second.*same name"):
        assert ask("snugfit_model_source", name="x") == "first"


def test_a_missing_provider_names_what_to_install(install):
    with pytest.raises(SnugfitError, match=r"Install snugfit-monitor.*pip install \./packages/monitor"):
        ask("snugfit_meter", device="cpu")


def test_a_broken_provider_is_not_called_missing(install):
    install("snugfit-monitor", "raise RuntimeError('bad build')")
    with pytest.warns(SnugfitWarning), pytest.raises(SnugfitError, match=r"failed to load.*bad build"):
        ask("snugfit_meter", device="cpu")


def test_a_provider_that_declines_is_not_called_missing(install):
    install("snugfit-models", answering(None))
    with pytest.raises(SnugfitError, match="name='x': snugfit-models does not support it"):
        ask("snugfit_model_source", name="x")


@pytest.mark.parametrize("value", ["loud", "Noisy_Plugin", " snugfit-cli,loud ", "snugfit-cli loud"])
def test_a_plugin_that_is_off_is_not_even_imported(install, monkeypatch, recwarn, value):
    install("noisy-plugin", answering("noise"), name="loud")
    install("snugfit-cli", "")
    install("snugfit-models", answering("built in"))
    monkeypatch.setenv("SNUGFIT_DISABLE_PLUGINS", value)
    assert ask("snugfit_model_source", name="x") == "built in"
    assert "fake_noisy_plugin" not in sys.modules and not recwarn.list


def test_turning_a_distribution_off_settles_a_duplicate(install, monkeypatch, recwarn):
    install("first", answering("first"), name="same")
    install("second", answering("second"), name="same")
    monkeypatch.setenv("SNUGFIT_DISABLE_PLUGINS", "first")
    assert ask("snugfit_model_source", name="x") == "second"
    assert not recwarn.list


@pytest.mark.parametrize(
    ("typed", "advice"), [("snugfit-modles", "Did you mean 'snugfit-models'"), ("zz", "are: snugfit-models")]
)
def test_a_misspelt_name_is_reported(install, monkeypatch, typed, advice):
    install("snugfit-models", answering("built in"))
    monkeypatch.setenv("SNUGFIT_DISABLE_PLUGINS", typed)
    with pytest.warns(SnugfitWarning, match=f"'{typed}'.*{advice}"):
        assert ask("snugfit_model_source", name="x") == "built in"


def test_a_provider_that_is_off_is_not_called_missing(install, monkeypatch):
    install("snugfit-monitor", "")
    install("snugfit-models", answering(None))
    monkeypatch.setenv("SNUGFIT_DISABLE_PLUGINS", "snugfit-monitor")
    with pytest.raises(SnugfitError, match=r"snugfit-monitor, which is turned off.*SNUGFIT_DISABLE_PLUGINS"):
        ask("snugfit_meter", device="cpu")
    with pytest.raises(SnugfitError, match=r"does not support it.*snugfit-monitor is turned off"):
        ask("snugfit_model_source", name="x")


def test_the_command_lists_every_plugin(install, monkeypatch, capsys, recwarn):
    from snugfit_cli._commands.plugins import plugins

    install("broken", "raise RuntimeError('bad [red]build')")
    install("quiet", answering("quiet"))
    install("sound", answering("sound"))
    install("twin", answering("twin"), name="sound")
    monkeypatch.setenv("SNUGFIT_DISABLE_PLUGINS", "quiet,suond")
    plugins(as_json=True)
    report = json.loads(capsys.readouterr().out)
    assert [(p["distribution"], p["version"], p["status"], p["hooks"]) for p in report["plugins"]] == [
        ("twin", "1", "failed", []),
        ("sound", "1", "loaded", ["snugfit_model_source"]),
        ("quiet", "1", "off", []),
        ("broken", "1", "failed", []),
    ]
    assert "Did you mean 'sound'" in report["warnings"][0]
    plugins()
    text = " ".join(capsys.readouterr().out.split())
    for part in (
        "sound 1 loaded model_source",
        "quiet 1 off",
        "broken failed: RuntimeError: bad [red]build",
        "sound of twin failed: a plugin of sound has the same name",
        "'suond'",
    ):
        assert part in text
    assert not recwarn.list


def test_threads_share_one_fully_loaded_manager(install):
    install("slow", "import time\ntime.sleep(0.1)\n" + answering("slow"))
    with ThreadPoolExecutor(4) as pool:
        seen = set(pool.map(lambda _: (manager(), ask("snugfit_model_source", name="x")), range(4)))
    assert seen == {(manager(), "slow")}


def test_the_installed_plugins_load_without_warnings_or_torch():
    script = "import sys, snugfit._registry as r; r.manager(); assert 'torch' not in sys.modules"
    result = subprocess.run([sys.executable, "-W", "error", "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
