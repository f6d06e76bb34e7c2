import re

import attrs
import pytest
import torch
from pipelines import Refusing, Stack
from torch import nn

import aitune.torch as ait
from aitune._builtin.cli import main
from aitune._builtin.jit.switch import reset, save_report
from aitune.torch import jit
from aitune.torch.jit.config import JITMode
from aitune.torch.tune_strategy import FastestStrategy
from quality_support import Classifier, Offers, quantizations_of, within
from support import Clock, Costly, Paced, Snapshot, mlp, tuned

pytestmark = pytest.mark.slow

X = torch.randn(2, 8)
MARKUP = "</script><i>x</i><!--{a}"
SELECTED = '[aria-selected="true"]'


def inspection(model, name="Model"):
    jit.start(JITMode.INSPECT)
    try:
        model(X)
        return save_report("inspection.html", name)
    finally:
        jit.stop()
        reset()
        ait.jit_config.__init__()


def report(name="Doubler"):
    clock = Clock()
    backends = [
        Paced("fast", clock, lambda size: 1 + size),
        Paced("slow", clock, lambda size: 20),
        Snapshot(lambda result: -result, "wrong"),
        Refusing("Costly"),
    ]
    strategy = FastestStrategy(backends, profiling_config=clock.config())
    return ait.tune(ait.Module(Costly(clock, lambda size: 8), name, strategy), X)


def test_the_inspection_tree_works_by_keyboard_and_by_mouse(visit):
    page = visit(inspection(Stack()))
    assert "100.0%" in page.inner_text(SELECTED) and page.locator(".row").count() == 10
    for key in ("Tab", "Tab", "ArrowDown", "ArrowLeft"):
        page.keyboard.press(key)
    assert page.inner_text("h2") == "Stack.blocks.0" and page.get_attribute(SELECTED, "aria-expanded") == "false"
    for key in ("ArrowRight", "ArrowRight"):
        page.keyboard.press(key)
    details = page.inner_text("#details")
    assert all(part in details for part in ("blocks.0.norm", "LayerNorm", "float32", "[2, 8]", "Batch axes"))
    page.get_by_role("treeitem").last.click()
    assert page.inner_text("h2") == "Stack.blocks.2.linear"
    page.keyboard.type("/layernorm")
    assert page.inner_text("#count") == "3 of 10 modules" and page.locator(".row").count() == 7
    page.keyboard.type("s")
    page.keyboard.press("Enter")
    page.keyboard.press("ArrowDown")
    assert page.locator(".row").count() == 0


def test_the_tuning_report_draws_each_candidate(visit):
    page = visit(report().save_html("out/report.html"))
    assert "4.00×" in page.inner_text("#summary") and page.inner_text("#count") == "1 graph"
    details = page.inner_text("#details")
    assert all(part in details for part in ("selected", "slower", "inaccurate", "refused", "tuning time went"))

    def place(chart, title):
        return page.get_by_role("img", name=chart).locator(".point", has_text=title).bounding_box()

    fast, eager, slow = (place("Latency against throughput", f"{name}, batch 2") for name in ("fast", "eager", "slow"))
    assert fast["x"] < eager["x"] < slow["x"] and fast["y"] < eager["y"] < slow["y"]
    assert place("Speed-up against error", "fast")["y"] < place("Speed-up against error", "slow")["y"]


@pytest.mark.parametrize("kind", ["inspection", "tuning"])
def test_names_stay_text_and_pages_suit_light_dark_and_narrow_screens(kind, visit):
    named = type(MARKUP, (Stack,), {})()
    page = visit(inspection(named, MARKUP) if kind == "inspection" else report(MARKUP).save_html("report.html"))
    assert MARKUP in page.inner_text("h2") and page.locator("i").count() == 0
    assert kind == "tuning" or MARKUP in page.title()

    def brightness(scheme):
        page.emulate_media(color_scheme=scheme)
        colours = page.evaluate("[getComputedStyle(document.body)].flatMap((s) => [s.backgroundColor, s.color])")
        return [int(re.search(r"\d+", colour)[0]) > 128 for colour in colours]

    assert (brightness("light"), brightness("dark")) == ([True, False], [False, True])
    page.set_viewport_size({"width": 380, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 380


@pytest.mark.parametrize("kind", ["inspection", "tuning"])
def test_5000_modules_are_reachable_while_few_are_drawn(kind, visit):
    if kind == "inspection":
        path = inspection(nn.Sequential(*(nn.Identity() for _ in range(5000))))
    else:
        one = report()
        modules = [attrs.evolve(one.modules[0], name=f"Sequential.{index}") for index in range(5000)]
        path = attrs.evolve(one, modules=modules).save_html("report.html")
    page = visit(path)
    page.press("#tree", "End")
    assert "Sequential.4999" in page.inner_text("h2") and page.locator("*").count() < 1500
    page.fill("#search", "sequential.1234")
    assert "Sequential.1234" in page.inner_text("h2") and page.inner_text("#count").startswith("1 of 5,00")


def test_the_report_draws_speed_against_quality_and_the_worst_picture(visit, register):
    class Painter(Classifier):
        def forward(self, x):
            return super().forward(x)[:, :3, None, None].sigmoid().expand(-1, -1, 16, 16).clone()

    def closeness(reference, result):
        return -(reference - result).abs().max()

    closeness.__name__, clock = MARKUP, Clock()
    register(Offers(2, 8, ms={2: 2, 8: 5}))
    with quantizations_of("quality_support"):
        fast, quality = within(ait.Quality(closeness, -0.01), Painter(clock), torch.randn(40, 32), clock)
    page = visit(ait.get_report(fast).save_html("report.html"))
    text = page.inner_text("#quality")
    assert MARKUP in text and "on 30 samples" in text and "inaccurate" in text and page.locator("i").count() == 0
    chart = page.get_by_role("img", name="Speed against quality")
    exact, int8, int2 = (
        chart.locator(".point", has_text=f"{name}:").bounding_box() for name in ("exact", "int8", "int2")
    )
    assert int2["x"] < chart.locator(".bound").bounding_box()["x"] < int8["x"] + int8["width"] / 2
    assert int2["y"] < int8["y"] < exact["y"]
    assert page.evaluate("[...document.images].map((image) => image.naturalWidth)") == [16, 16]
    assert quality.pictures[0] != quality.pictures[1]
    assert visit(report().save_html("exact.html")).locator("#quality").is_hidden()


def test_empty_reports_say_so(visit):
    assert "No module has run" in visit(inspection(lambda x: x)).inner_text("#details")
    assert "reached no module" in visit(ait.TuningReport().save_html("report.html")).inner_text("#details")


def test_show_draws_a_checkpoint(visit, tmp_path, capsys):
    ait.save(tuned(mlp(), X), tmp_path / "model.ait")
    assert main(["show", "model.ait", "--html"]) == 0
    assert "TorchEagerBackend" in visit(tmp_path / "model.html").inner_text("#details")
    assert main(["show", "model.ait", "--html", "model.ait"]) == 1
    assert "would overwrite" in capsys.readouterr().err
