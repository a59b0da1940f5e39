"""The picture of an estimate or a plan: its data, its markup, and how a browser shows it."""

import gc
import html
import json
import os
import pickle
import re
import subprocess
import weakref
from dataclasses import replace
from html.parser import HTMLParser

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import fx, nn

import snugfit
from snugfit._picture import page
from snugfit._picture.bars import bars_of
from snugfit._picture.contents import COLUMNS, thinned
from snugfit._text.sizes import format_size

ROWS, WIDE = 2048, 256
HOSTILE = """<script>alert("x")<&amp;'$a$ é"""
TITLE = f"</title>{HOSTILE}</script>"
SOURCE = """\
class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 256), nn.Linear(256, 8)

    def forward(self, x):
        wide = self.up(x).sin()  # </div><img src=x onerror="alert(1)">
        return x + self.down(wide)
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its module, its file and a line of its code have names that are markup."""
    path = tmp_path_factory.mktemp("model") / f"{HOSTILE}.py"
    path.write_text(SOURCE, "utf-8")
    exec(compile(SOURCE, str(path), "exec"), names := {"nn": nn})
    model = nn.Sequential()
    for name in (HOSTILE, "second"):
        model.add_module(name, names["Block"]())
    return model


@pytest.fixture(scope="module")
def x():
    return torch.randn(ROWS, 8)


@pytest.fixture(scope="module")
def plan(model, x):
    with torch.no_grad():
        return snugfit.fit(model, "1MiB").plan(x)


@pytest.fixture(scope="module")
def step(model, x):
    return snugfit.fit(model, "2MiB").plan(x)


class Parsed(HTMLParser):
    def __init__(self, markup):
        super().__init__()
        self.tags, self.attributes, self.text = set(), [], ""
        self.feed(markup)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.attributes += attrs

    def handle_data(self, data):
        self.text += data


@pytest.mark.parametrize("which", ["plan", "step"])
def test_timelines_reach_the_plans_peaks_and_loops_lie_on_them(which, request):
    plan = request.getfixturevalue(which)
    picture = plan._picture
    assert max(picture.eager.columns) == plan.eager_peak_bytes
    assert max(picture.fitted.columns) == plan.peak_bytes <= picture.budget_bytes
    assert len(picture.regions) == plan.code.count("for start") > 0
    for region in picture.regions:
        middle = (region.start_seconds + region.seconds / 2) / plan.seconds
        assert picture.fitted.columns[int(middle * COLUMNS)] == region.peak_bytes
    for timeline in (picture.eager, picture.fitted):
        assert (
            0 < timeline.forward_seconds < timeline.seconds
            if which == "step"
            else not timeline.forward_seconds
        )


def test_the_drawn_peaks_are_the_measured_ones(model, x, plan):
    fitted = snugfit.fit(model, "1MiB")
    for run, timeline in ((model, plan._picture.eager), (fitted, plan._picture.fitted)):
        with torch.no_grad(), snugfit.watch(device="cpu") as usage:
            run(x)
        assert usage.peak_bytes == pytest.approx(max(timeline.columns), rel=0.05)


def test_the_tensors_at_the_peak_have_their_lines(plan):
    picture = plan._picture
    first, second = picture.tensors[:2]
    for tensor in (first, second):
        assert (tensor.nbytes, tensor.dtype, tensor.shape) == (ROWS * WIDE * 4, "float32", (ROWS, WIDE))
        assert tensor.module.startswith("second")
        assert tensor.source.endswith(".py:7")
    assert picture.alike[0] == (first, 2)


@settings(deadline=None, max_examples=15)
@given(
    st.lists(st.tuples(st.sampled_from([0.0, 1e-9, 1e-3, 5.0]), st.integers(0, 99)), min_size=1), st.data()
)
def test_thinning_keeps_a_peak_however_brief(steps, data):
    steps = steps * (3000 // len(steps))
    at = data.draw(st.integers(0, len(steps)))
    steps.insert(at, (0.0, 100))
    columns, total = thinned(steps), sum(seconds for seconds, _ in steps)
    assert len(columns) == COLUMNS and max(columns) == 100
    share = sum(seconds for seconds, _ in steps[:at]) / total if total else at / len(steps)
    assert columns.index(100) == pytest.approx(share * COLUMNS, abs=1.5)


def test_an_estimate_keeps_nothing_alive():
    def count_graphs():
        gc.collect()
        return sum(type(each) is fx.Graph for each in gc.get_objects())

    snugfit.estimate(nn.Linear(3, 5), (torch.randn(2, 3),))  # Fills the caches of operators' derivatives.
    model, x, before = nn.Linear(3, 5), torch.randn(2, 3), count_graphs()
    estimate, held = snugfit.estimate(model, (x,)), [weakref.ref(x), weakref.ref(model.weight)]
    del model, x
    assert count_graphs() <= before and [each() for each in held] == [None, None]
    assert "saved for backward" in estimate._repr_html_()


def test_a_plan_holds_only_numbers_and_text(plan, step):
    class OnlyOurs(pickle.Pickler):
        def reducer_override(self, value):
            assert (value if isinstance(value, type) else type(value)).__module__.startswith("snugfit._")
            return NotImplemented

    with open(os.devnull, "wb") as sink:
        OnlyOurs(sink).dump([plan, step])


def test_a_plan_for_the_whole_device_shows_what_lives_where():
    model = nn.Sequential(*(nn.Linear(256, 256) for _ in range(16)))
    fitted = snugfit.fit(model, device_budget="6MiB", optimizer=torch.optim.AdamW(model.parameters()))
    plan, whole = fitted.plan(torch.randn(8, 256)), fitted.offload_plan
    rows = {each.name: (each.device_bytes, each.host_bytes) for each in plan._picture.placements}
    assert rows["total"] == (whole.device_bytes, whole.host_bytes)
    assert sum(rows["optimizer state"]) == 2 * sum(each.numel() * 4 for each in model.parameters())
    assert [each.nbytes for each in bars_of(plan._picture)] == [whole.device_bytes, whole.host_bytes]
    assert plan._repr_html_().count('"sf-stack"') == whole._repr_html_().count('"sf-stack"') == 2
    cells = re.findall(r'role="cell"><div class="sf-size">([^<]*)', plan._repr_html_())
    assert cells == [format_size(size) for pair in rows.values() for size in pair]
    assert all(
        re.search(f"{name} +{format_size(a)} +{format_size(b)}", repr(plan)) for name, (a, b) in rows.items()
    )


def test_a_step_shows_what_is_saved_and_recomputed_and_its_gradients(model, x, step):
    picture, weights = step._picture, sum(each.nbytes for each in model.parameters())
    for run, track in ((model, picture.eager), (snugfit.fit(model, "2MiB"), picture.fitted)):
        with snugfit.watch(device="cpu") as usage:
            result = run(x)
            torch.empty(1 << 24, dtype=torch.uint8)  # What lies beneath this peak was saved.
        del result
        assert track.kept_bytes == pytest.approx(usage.peak_bytes - (1 << 24), rel=0.05)
        assert track.gradients[0] == 0 and track.gradients[-1] == weights
        assert f"{format_size(track.kept_bytes)} saved" in step._repr_html_()
    turn = int(picture.fitted.forward_seconds / step.seconds * COLUMNS)
    assert not picture.eager.recomputed and not any(picture.fitted.recomputed[:turn])
    assert any(picture.fitted.recomputed[turn:]) and "sf-area sf-again" in step._repr_html_()
    state = weights + x.nbytes
    assert [each.nbytes for each in bars_of(picture)] == [
        state + step.eager_peak_bytes,
        state + step.peak_bytes,
    ]


def test_an_estimate_shows_the_optimizers_state_on_the_device(model, x):
    estimate = snugfit.estimate(model, (x,), optimizer=torch.optim.AdamW)
    (bar,) = bars_of(estimate._picture)
    assert bar.nbytes == estimate.parameter_bytes + estimate.optimizer_bytes + x.nbytes + estimate.peak_bytes
    assert "without any optimizer state" in snugfit.estimate(model, (x,))._repr_html_()


@pytest.mark.usefixtures("cheap_transfers")
def test_activations_on_the_host_have_a_chart():
    def skips(x):
        kept = [x := (x @ x[:64]).sort(0).values.sort(1).values for _ in range(6)]
        for each in reversed(kept):
            x = x.cumsum(0) * each
        return x

    x = torch.randn(512, 64)
    plan = snugfit.fit(skips, "min", host_budget="1GiB").plan(x)
    assert 0 < plan.host_bytes == max(plan._picture.fitted.host) == bars_of(plan._picture)[-1].nbytes
    assert min(plan._picture.fitted.host) == 0 and "sf-area sf-host" in plan._repr_html_()


def test_names_stay_text(plan):
    picture = replace(plan._picture, notes=(TITLE,), device=TITLE, figures=((TITLE, 1),))
    picture = replace(picture, state=((TITLE, 1),))
    markup = page(picture, TITLE)
    parsed = Parsed(markup)
    assert markup.isascii() and HOSTILE in plan.code
    assert not parsed.tags & {"script", "img", "a", "iframe"}
    assert not [name for name, _ in parsed.attributes if name.startswith("on") or name == "src"]
    assert plan.code in parsed.text and f"{HOSTILE}.py:7" in parsed.text
    assert SOURCE.splitlines()[6].strip() in parsed.text
    assert ("title", picture.tensors[0].source) in parsed.attributes
    assert not re.search(r"https?:|url\(|@import", markup)


def test_a_notebooks_styles_are_left_alone(plan):
    markup = plan._repr_html_()
    style = re.sub(r"/\*.*?\*/", "", re.search(r"<style>(.*)</style>", markup, re.DOTALL)[1])
    rules = [each.strip() for each in re.findall(r"([^{}]+)\{", style) if "@" not in each]
    assert len(rules) > 20
    assert all(selector.strip().startswith(".snugfit") for rule in rules for selector in rule.split(","))
    assert "id" not in dict(Parsed(markup).attributes) and not Parsed(markup).tags & {"html", "body"}


@pytest.mark.parametrize("function", [lambda x: x, lambda x: x.t(), lambda x: x[:0] + 1, lambda x: x + 1])
def test_calls_with_little_or_nothing_to_draw(function):
    x = torch.ones(1, 1)
    assert "eager peak" in snugfit.estimate(function, (x,))._repr_html_()
    assert "The model runs as it is." in snugfit.fit(function, "1GiB").plan(x)._repr_html_()


def test_another_plugins_plan_has_no_made_up_timeline(plugin):
    class Planner:
        @snugfit.plugin.hookimpl
        def snugfit_fit_graph(self, graph):
            return snugfit.plugin.FittedGraph(fx.GraphModule(nn.Module(), graph), 64, 0.0)

    plugin(Planner())
    markup = snugfit.fit(lambda x: x.sin().sum(), 100).plan(torch.ones(1000))._repr_html_()
    assert "no timeline" in markup and "sf-area sf-fitted" not in markup


# The page may run no script, so a host page lays it out in frames and reports on them.
PROBE = """<body><script>
const reports = [];
for (const [markup, width] of FRAMES) {
  const frame = Object.assign(document.createElement("iframe"), {srcdoc: markup, width, height: 900});
  frame.onload = () => {
    const inner = frame.contentDocument, all = (selector) => [...inner.querySelectorAll(selector)];
    const box = (each) => each.getBoundingClientRect(), style = (each) => getComputedStyle(each);
    const plot = box(all(".sf-plot")[0]), height = (each) => plot.bottom - box(each).top;
    const host = all(".host")[0], root = all(".snugfit")[0];
    reports.push({
      overflow: inner.documentElement.scrollWidth - inner.documentElement.clientWidth,
      cut: all("svg text").filter((e) => box(e).left < 0 || box(e).right > width).length,
      smallest: Math.min(...all("svg text").map((e) => box(e).height)),
      eager: height(all("path.sf-eager")[0]), fitted: height(all("path.sf-fitted")[0]),
      budget: height(all(".sf-limit")[0]),
      loops: all(".sf-band").filter((e) => root.contains(e) && box(e).width).length,
      injected: all("script, img").length, title: inner.title, code: all(".sf-code")[0].textContent,
      width, paper: style(root).backgroundColor,
      host: host ? [style(host).fontSize, style(host).color] : null,
    });
    document.body.dataset.reports = JSON.stringify(reports);
  };
  document.body.append(frame);
}
</script>"""


@pytest.mark.browser
@pytest.mark.parametrize(("scheme", "paper"), [(1, "rgb(255, 255, 255)"), (0, "rgb(20, 23, 28)")])
def test_in_a_browser(chromium, plan, step, tmp_path, scheme, paper):
    notebook = f'<!doctype html><div class="host sf-title sf-quiet">cell</div>{step._repr_html_()}'
    frames = [(page(each._picture, TITLE), width) for each in (plan, step) for width in (340, 1200)]
    themed = notebook.replace("<div", f'<body data-jp-theme-light="{str(not scheme).lower()}"><div', 1)
    frames += [(notebook, 700), (themed + plan._repr_html_(), 701)]
    probe = tmp_path / "probe.html"
    probe.write_text(PROBE.replace("FRAMES", json.dumps(frames).replace("<", "\\u003c")))
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
    flags += ["--disable-background-networking", "--disable-component-update"]
    flags += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    flags += [f"--user-data-dir={tmp_path / 'profile'}", f"--blink-settings=preferredColorScheme={scheme}"]
    shown = subprocess.run(
        [chromium, *flags, "--dump-dom", probe.as_uri()], capture_output=True, timeout=120, check=True
    )
    reports = json.loads(html.unescape(re.search(r'data-reports="([^"]*)"', shown.stdout.decode())[1]))
    assert len(reports) == 6
    for report in reports:
        (of,) = [each for each in (plan, step) if each.code == report["code"]]
        assert (report["overflow"], report["cut"], report["injected"]) == (0, 0, 0)
        assert report["smallest"] >= 11 and (report["paper"] == paper) == (report["width"] != 701)
        pixels = report["eager"] / of.eager_peak_bytes
        assert report["eager"] > 150
        assert report["fitted"] == pytest.approx(of.peak_bytes * pixels, abs=2)
        assert report["budget"] == pytest.approx(of._picture.budget_bytes * pixels, abs=2)
        assert report["loops"] == len(of._picture.regions)
        assert report["host"] == ["16px", "rgb(0, 0, 0)"] if report["host"] else report["title"] == TITLE
