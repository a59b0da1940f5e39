"""No stale plan, whatever Python state the call reads, and by whatever way.

Each case is a small program that defines `read()` and `change()`. It runs as a module of the user's, beside
a `settings` module and an installed package, `shelf`.
"""

import cProfile
import gc
import importlib
import sys
import warnings

import pytest
import torch
from torch.testing import assert_close

import snugfit

BUDGET = 300_000
PRELUDE = """
import array, collections, configparser, contextvars, ctypes, dataclasses, enum, fractions, functools
import importlib, logging, math, multiprocessing, operator, os, pathlib, queue, sqlite3, sys, threading, time
import types, weakref
import numpy as np, torch
import settings, shelf
SCALE, HERE = 1.0, pathlib.Path(__file__).parent
class Box:
    scale = 1.0
box, table = Box(), {"s": 1.0}
def change():
    global SCALE
    SCALE = box.scale = table["s"] = settings.SCALE = -1.0
"""
SHELF = """
FACTOR, OPTIONS, CALLS = 1.0, {"s": 1.0}, [0]
def helper(): return 1.0
def factor(): return FACTOR * OPTIONS["s"] * helper()
def count():
    CALLS[0] += 1
    return CALLS[0]
def scaler(scale):
    def set_to(new):
        nonlocal scale
        scale = new
    return lambda: scale, set_to
class Layer:
    gain = 1.0
    def method(self): return self.gain
"""
CHANGES = {
    "__code__": "def read(): return 1.0\ndef change(): read.__code__ = (lambda: -1.0).__code__",
    "__defaults__": "def read(s=1.0): return s\ndef change(): read.__defaults__ = (-1.0,)",
    "__kwdefaults__": "def read(*, s=1.0): return s\ndef change(): read.__kwdefaults__['s'] = -1.0",
    "default of __init__": """
class A:
    def __init__(self, s=1.0): self.s = s
read = lambda: A().s
def change(): A.__init__.__defaults__ = (-1.0,)""",
    "__init__": "class A:\n def __init__(self): self.s = SCALE\nread = lambda: A().s",
    "__getitem__": "class A:\n def __getitem__(self, key): return SCALE\na = A()\nread = lambda: a[0]",
    "__enter__": "class A:\n def __enter__(self): return SCALE\n def __exit__(self, *e): pass\n"
    "def read():\n with A() as s: return s",
    "dunder replaced": "class A:\n def __float__(self): return 1.0\nread = lambda: float(A())\n"
    "def change(): A.__float__ = lambda self: -1.0",
    "__post_init__": "@dataclasses.dataclass\nclass A:\n def __post_init__(self): self.s = SCALE\n"
    "read = lambda: A().s",
    "override added": "class A(Box): pass\na = A()\nread = lambda: a.scale\ndef change(): A.scale = -1.0",
    "metaclass": "class M(type): s = 1.0\nclass A(metaclass=M): pass\nread = lambda: A.s\n"
    "def change(): M.s = -1.0",
    "descriptor": "class D:\n def __get__(self, o, c): return SCALE\nclass A: s = D()\nread = lambda: A().s",
    "cached_property": "class A:\n @functools.cached_property\n def s(self): return SCALE\n"
    "read = lambda: A().s",
    "partialmethod": "class A:\n def f(self, s): return s * SCALE\n g = functools.partialmethod(f, 1)\n"
    "read = lambda: A().g()",
    "singledispatch": "@functools.singledispatch\ndef f(v): return SCALE\nread = lambda: f(0)",
    "singledispatch registered": "@functools.singledispatch\ndef f(v): return 1.0\nread = lambda: f(0)\n"
    "def change(): f.register(int, lambda v: -1.0)",
    "closure behind a library": """
def make(s):
    def set_to():
        nonlocal s
        s = -1.0
    return (lambda: s), set_to
inner, change = make(1.0)
read = functools.partial(operator.methodcaller("__call__"), functools.lru_cache(0)(inner))
del inner""",
    "cached object": "get = functools.cache(lambda: Box())\nread = lambda: get().scale\n"
    "def change(): get().scale = -1.0",
    "cached dict": "get = functools.lru_cache(lambda: {'s': 1.0})\nread = lambda: get()['s']\n"
    "def change(): get()['s'] = -1.0",
    "cache cleared": "read = functools.cache(lambda: SCALE)\nread()\nfirst = change\n"
    "def change(): first(), read.cache_clear()",
    "generator": "def scales(): yield SCALE\nread = lambda: next(scales())",
    "eval": "read = lambda: eval('SCALE')",
    "globals()": "name = 'SCALE'\nread = lambda: globals()[name]",
    "global added": "read = lambda: globals().get('LATER', 1.0)\ndef change(): globals()['LATER'] = -1.0",
    "module in an object": "box.cfg = settings\nread = lambda: box.cfg.SCALE\n"
    "def change(): settings.SCALE = -1.0",
    "getattr of a module": "name = 'scale'\nread = lambda: getattr(settings, name.upper())",
    "module attribute added": "read = lambda: getattr(settings, 'LATER', 1.0)\n"
    "def change(): settings.LATER = -1.0",
    "vars of a module": "read = lambda: vars(settings)['SCALE']",
    "local import": "def read():\n from settings import SCALE\n return SCALE",
    "first import": "(HERE / 'later.py').write_text('S = 1.0')\ndef read():\n import later\n return later.S\n"
    "def change(): sys.modules['later'].S = -1.0",
    "import_module": "name = 'settings'\nread = lambda: importlib.import_module(name).SCALE",
    "sys.modules": "read = lambda: sys.modules['settings'].SCALE",
    "reload": "read = lambda: settings.SCALE\ndef change():\n"
    " (HERE / 'settings.py').write_text('SCALE = -1.00')\n importlib.reload(settings)",
    "threading.local": "v = threading.local()\nv.s = 1.0\nread = lambda: v.s\ndef change(): v.s = -1.0",
    "ContextVar": "v = contextvars.ContextVar('v', default=1.0)\nread = lambda: v.get()\n"
    "def change(): v.set(-1.0)",
    "ConfigParser": "ini = configparser.ConfigParser()\nini['a'] = {'s': '1'}\n"
    "read = lambda: ini.getfloat('a', 's')\ndef change(): ini.set('a', 's', '-1')",
    "weakref": "ref = weakref.ref(box)\nread = lambda: ref().scale",
    "weak proxy": "proxy = weakref.proxy(box)\nread = lambda: proxy.scale",
    "WeakValueDictionary": "weak = weakref.WeakValueDictionary(a=box)\nread = lambda: weak['a'].scale",
    "mapping proxy": "frozen = types.MappingProxyType(table)\nread = lambda: frozen['s']",
    "dict view": "values = table.values()\nread = lambda: sum(values)",
    "bound built-in method": "get = table.get\nread = lambda: get('s')",
    "Event": "flag = threading.Event()\nread = lambda: 1 - 2 * flag.is_set()\nchange = flag.set",
    "Queue": "q = queue.Queue()\nread = lambda: 1 - 2 * q.qsize()\ndef change(): q.put(0)",
    "array": "a = array.array('f', [1])\nread = lambda: a[0]\ndef change(): a[0] = -1",
    "bytearray": "a = bytearray(1)\nread = lambda: 1 - a[0]\ndef change(): a[0] = 2",
    "ctypes": "v = ctypes.c_float(1)\nread = lambda: v.value\ndef change(): v.value = -1",
    "shared value": "v = multiprocessing.Value('d', 1)\nread = lambda: v.value\ndef change(): v.value = -1",
    "enum": "class E(enum.Enum): A = [1.0]\nread = lambda: E.A.value[0]\ndef change(): E.A.value[0] = -1.0",
    "long list": "a = [1.0] * 20_000\nread = lambda: a[7]\ndef change(): a[7] = -1.0",
    "log level": "log = logging.Logger('a', 30)\nread = lambda: 1 - 2 * (log.getEffectiveLevel() < 20)\n"
    "def change(): log.setLevel(10)",
    "environment": "read = lambda: float(os.getenv('SNUG_TEST', 1))\n"
    "def change(): patch.setenv('SNUG_TEST', '-1')",
    "environment, a later name": "read = lambda: 1 - 2 * any(n in os.environ for n in ('SNUG_A', 'SNUG_B'))\n"
    "def change(): patch.setenv('SNUG_B', '')",
    "environment, whole": "read = lambda: 1 - 2 * ('SNUG_TEST' in dict(os.environ))\n"
    "def change(): patch.setenv('SNUG_TEST', '')",
    "sys.argv": "read = lambda: 1 - 2 * ('-?' in sys.argv)\ndef change(): patch.setattr(sys, 'argv', ['-?'])",
    "builtins": "read = lambda: SNUG\npatch.setattr('builtins.SNUG', 1.0, raising=False)\n"
    "def change(): patch.setattr('builtins.SNUG', -1.0)",
    "patched standard function": "read = lambda: math.cosh(0)\n"
    "def change(): patch.setattr(math, 'cosh', lambda v: -1.0)",
    "patched torch function": "read = lambda: torch.nn.Softsign()(torch.ones(()))\n"
    "def change(): patch.setattr(torch.nn.functional, 'softsign', torch.neg)",
    "patched tensor method": "read = lambda: torch.ones(()).sinc()\n"
    "def change(): patch.setattr(torch.Tensor, 'sinc', lambda v: -v)",
    "patched operator": "read = lambda: +torch.ones(())\n"
    "def change(): patch.setattr(torch.Tensor, '__pos__', lambda v: -v)",
    "torch's setting": "read = lambda: 1 - 2 * torch.backends.cudnn.benchmark\n"
    "def change(): patch.setattr(torch.backends.cudnn, 'benchmark', True)",
    "package's global": "read = shelf.factor\ndef change(): shelf.FACTOR = -1.0",
    "package's table": "read = shelf.factor\ndef change(): shelf.OPTIONS['s'] = -1.0",
    "package's function": "read = shelf.factor\ndef change(): shelf.helper = lambda: -1.0",
    "package's closure": "read, set_to = shelf.scaler(1.0)\ndef change(): set_to(-1.0)",
    "package's class": "read = shelf.Layer().method\ndef change(): shelf.Layer.gain = -1.0",
    "package's method": "a = shelf.Layer()\nread = lambda: a.method()\n"
    "def change(): shelf.Layer.method = lambda self: -1.0",
    "attribute of a subclass": "class P(torch.nn.Parameter): pass\np = P(torch.ones(1))\np.s = 1.0\n"
    "read = lambda: p.s\ndef change(): p.s = -1.0",
    "container with no length": """
class Odd(list):
    def __len__(self): raise NotImplementedError
    __iter__ = __bool__ = __eq__ = __len__
class Pair(tuple):
    __len__ = __iter__ = Odd.__len__
odd = Pair((Odd([1.0]), Pair()))
read = lambda: odd[0][0]
def change(): odd[0][0] = -1.0""",
}
BLIND = {
    "the file system": "(path := HERE / 's').write_text('1')\nread = lambda: float(path.read_text())\n"
    "def change(): path.write_text('-1')",
    "the clock": "until = [time.time() + 1e6]\nread = lambda: 1 - 2 * (time.time() > until[0])\n"
    "def change(): until[0] = 0",
    "sqlite3.Connection": "db = sqlite3.connect(':memory:')\n"
    "read = lambda: 1 - 2 * db.execute('pragma user_version').fetchone()[0]\n"
    "def change(): db.execute('pragma user_version = 1')",
}
COUNTERS = {
    "in a dunder": "class A:\n def __float__(self):\n  global SCALE\n  SCALE += 1\n  return SCALE\n"
    "read = lambda: float(A())",
    "new class attribute": "def read():\n Box.n = getattr(Box, 'n', 0) + 1\n return Box.n",
    "new module attribute": "def read():\n settings.n = getattr(settings, 'n', 0) + 1\n return settings.n",
    "ContextVar": "v = contextvars.ContextVar('v', default=0)\nread = lambda: v.set(v.get() + 1) and v.get()",
    "threading.local": "v = threading.local()\nv.n = 0\ndef read():\n v.n += 1\n return v.n",
}


@pytest.fixture
def program(tmp_path, monkeypatch):
    """Imports a case, and gives a model that reads it."""
    (packages := tmp_path / "site-packages").mkdir()
    (packages / "shelf.py").write_text(SHELF)
    (tmp_path / "settings.py").write_text("SCALE = 1.0")
    monkeypatch.syspath_prepend(packages)
    monkeypatch.syspath_prepend(tmp_path)
    weight = torch.randn(8, 256) / 10

    def load(source):
        (path := tmp_path / "case.py").write_text(f"{PRELUDE}\n{source}")
        spec = importlib.util.spec_from_file_location("case", path)
        case = sys.modules["case"] = importlib.util.module_from_spec(spec)
        case.patch = monkeypatch
        spec.loader.exec_module(case)
        return case, lambda x: (x @ weight * case.read()).tanh().sum(1)

    yield load
    for name in ("case", "settings", "shelf", "later"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_seen_and_nothing_else_is_traced_again(program, asked, inference, name):
    case, model = program(CHANGES[name])
    fitted, x = snugfit.fit(model, BUDGET), torch.randn(400, 8)
    before, _, traces = fitted(x), fitted(x), asked.captures
    assert_close(fitted(x), model(x))
    assert asked.captures == traces <= 2
    case.change()
    assert not torch.allclose(model(x), before)
    assert_close(fitted(x), model(x))
    assert asked.fits


@pytest.mark.parametrize("what", BLIND)
def test_what_guards_cannot_see_is_traced_again_and_named(program, what):
    case, model = program(BLIND[what])
    fitted, x = torch.no_grad()(snugfit.fit(model, BUDGET)), torch.randn(400, 8)
    with pytest.warns(UserWarning, match=f"traced again on every call.*{what}") as caught:
        before = fitted(x)
        case.change()
        assert_close(fitted(x), -before)
    assert len(caught) == 1


@pytest.mark.parametrize("budget", [BUDGET, "1GiB"])
@pytest.mark.parametrize("name", COUNTERS)
def test_state_that_the_call_changes_moves_once_a_call(program, inference, name, budget):
    case, model = program(COUNTERS[name])
    fitted, start = snugfit.fit(model, budget), case.read()
    for _ in range(3):
        fitted(torch.randn(400, 8))
    assert case.read() == start + 4


def test_a_counter_in_a_package_is_not_replayed(program, inference):
    case, model = program("read = shelf.count")
    fitted, x = snugfit.fit(model, BUDGET), torch.randn(400, 8)
    got = [fitted(x) for _ in range(3)]
    case.shelf.CALLS[0] = 0
    assert_close(got, [model(x) for _ in range(3)])


def test_state_that_the_call_does_not_read_costs_no_trace(program, asked, inference, monkeypatch):
    case, model = program(
        "box.db, box.jobs, settings.step, epoch = sqlite3.connect(':memory:'), queue.Queue(), 0, 0\n"
        "def read():\n logging.getLogger('a').error('called')\n"
        " return box.scale * settings.SCALE * int(os.getenv('SNUG_READ', 1))"
    )
    fitted, x = snugfit.fit(model, BUDGET), torch.randn(400, 8)
    for step in range(3):
        monkeypatch.setenv("SNUG_UNREAD", str(step))
        case.settings.step = case.epoch = step
        case.box.jobs.put(step)
        fitted(x)
    assert asked.captures == 1


def test_the_class_of_an_argument_is_watched(wide, inference):
    class Options:
        scale = 1.0

    fitted, x = snugfit.fit(lambda x, options: wide(x) * options.scale, "1MiB"), torch.randn(1009, 8)
    before, Options.scale = fitted(x, Options()), -1.0
    assert_close(fitted(x, Options()), -before)


def test_a_profiler_keeps_running_through_a_trace(wide):
    def after():
        pass

    with cProfile.Profile() as profile, torch.no_grad(), warnings.catch_warnings(action="error"):
        snugfit.fit(wide, "1GiB")(torch.randn(9, 8))
        after()
    assert after.__code__ in {entry.code for entry in profile.getstats()}


@pytest.mark.parametrize("module", ["__main__", "abc", "types"])
def test_a_class_that_names_a_standard_module_is_still_the_users(module, wide, monkeypatch):
    """As under `python -m cProfile script.py`, or when `ABCMeta` or `types.new_class` makes it."""
    monkeypatch.setitem(sys.modules, "__main__", cProfile)
    model = type("Model", (torch.nn.Sequential,), {"__module__": module})(wide)
    fitted, x = snugfit.fit(model, "1MiB"), torch.randn(1009, 8)
    with torch.no_grad(), warnings.catch_warnings(action="error"):
        before = fitted(x)
        model.append(torch.nn.Tanh())
        assert_close(fitted(x), before.tanh())


def test_a_custom_operator_hides_no_state(asked):
    @torch.library.custom_op("stale_state::doubled", mutates_args=())
    def doubled(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    doubled.register_fake(torch.empty_like)
    fitted, x = snugfit.fit(lambda x: doubled(x), BUDGET), torch.randn(5)
    with pytest.warns(UserWarning, match="workspace") as caught:
        assert_close([fitted(x) for _ in range(4)], [x * 2] * 4)
    assert len(caught) == 1 and asked.captures <= 2


COLLECTIONS = []


def test_a_callback_of_the_collector_is_no_part_of_the_call(asked):
    def model(x):
        gc.collect(0)
        return x * 2

    fitted, x = snugfit.fit(model, BUDGET), torch.randn(5)
    gc.callbacks.append(lambda phase, info: COLLECTIONS.append(phase))
    try:
        assert_close([fitted(x) for _ in range(4)], [x * 2] * 4)
    finally:
        gc.callbacks.pop()
    assert COLLECTIONS and asked.captures == 1


@pytest.mark.parametrize("is_listed", [True, False])
def test_a_package_outside_site_packages_is_known_by_its_record(program, tmp_path, asked, is_listed):
    """As after `pip install --target`. Only the user's code is traced again for reading the clock."""
    (info := tmp_path / "later-1.0.dist-info").mkdir()
    (info / "RECORD").write_text("later.py,,\n" if is_listed else "other.py,,\n")
    (tmp_path / "later.py").write_text("import time\ndef read(): return float(time.time() > 0)")
    importlib.invalidate_caches()
    _, model = program("from later import read")
    fitted, x = torch.no_grad()(snugfit.fit(model, BUDGET)), torch.randn(400, 8)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(3):
            assert_close(fitted(x), model(x))
    assert any("the clock" in str(each.message) for each in caught) != is_listed
    assert asked.captures == (1 if is_listed else 3)


def test_the_notes_of_a_librarys_thread_cause_no_new_trace():
    tqdm = pytest.importorskip("tqdm").tqdm

    def steps(x):
        for _ in tqdm(range(2), disable=True):
            x = (x @ x.T).tanh() @ x
        return x

    x, fitted = torch.randn(512, 4), snugfit.fit(steps, 1 << 18)
    expected = steps(x)
    for _ in range(3):
        torch.testing.assert_close(fitted(x), expected, atol=1e-2, rtol=1e-3)
        tqdm.monitor.woken += 10
    assert snugfit.report(fitted).traces == 1
