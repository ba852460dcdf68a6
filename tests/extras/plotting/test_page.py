"""The page, in a real browser without a network."""

import math
from pathlib import Path

import numpy as np
import pytest

import stepsignal as ss
from plotted_runs import EVENTS, write_eventful_run, write_run
from stepsignal.cli.main import main

MARKUP = '</script><img src=x onerror="window.hit=1"><b>$a$</b> &amp; %{y} <!--'


@pytest.fixture
def show(browser):
    """Writes the page and opens it. An error or a request of the page fails the test."""
    context = browser.new_context(offline=True, viewport={"width": 1200, "height": 900})
    faults = []

    def open_page(*arguments):
        assert main(["plot", *arguments, "-o", "runs.html"]) == 0
        page, url = context.new_page(), Path("runs.html").absolute().as_uri()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda message: faults.append(message.text))
        page.on("request", lambda request: request.url == url or faults.append(request.url))
        page.goto(url)
        return settled(page)

    yield open_page
    context.close()
    assert faults == []


def settled(page):
    page.wait_for_selector("body[aria-busy=false]")
    return page


def chart(page, expression, panel=0):
    return settled(page).locator(".chart").nth(panel).evaluate(f"chart => chart.{expression}")


def lines(page, panel=0):
    return settled(page).locator(".chart").nth(panel).locator("path.js-line").count()


def move_to(page, x, y):
    """Move the mouse to a point of the first panel."""
    box = page.locator(".nsewdrag").first.bounding_box()
    (left, right), (low, high) = (chart(page, f"layout.{axis}axis.range") for axis in "xy")
    across, down = (x - left) / (right - left), (high - y) / (high - low)
    page.mouse.move(box["x"] + across * box["width"], box["y"] + down * box["height"], steps=3)


def hover_text(page, x, y):
    move_to(page, x, y)
    # Plotly answers the last move within 50 ms, and the page runs its timers in order.
    page.evaluate("() => new Promise((done) => setTimeout(done, 60))")
    return page.locator(".hovertext").text_content()


def table(page):
    return [row.locator("th, td").all_text_contents()[1:] for row in page.locator("tr").all()]


def write_sweep():
    for name, rate in (("slow", 1), ("fast", 2)):
        rows = [{"loss": 300 - rate * step, "grad/norm": step} for step in range(1, 101)]
        write_run(f"runs/{name}", rows, {"lr": rate, "same": 0, "hf_token": name})


def test_the_table_ranks_the_runs_and_a_box_hides_one(show):
    write_sweep()
    page = show("runs")
    assert table(page) == [
        ["#", "run", "lowest loss", "at step", "lr", "status"],
        ["1", "fast", "100", "100", "2", "finished"],
        ["2", "slow", "200", "100", "1", "finished"],
    ]
    assert page.locator("h2, h3").all_text_contents() == ["loss", "grad", "grad/norm"]
    assert (lines(page), lines(page, 1)) == (2, 2)
    assert hover_text(page, 50, 200) == "200 at step 50lr=2"
    page.get_by_label("Show fast").uncheck()
    assert (lines(page), lines(page, 1), chart(page, "data[0].y.at(-1)")) == (1, 1, 200)
    page.get_by_label("Show all runs").uncheck()
    assert lines(page) == 0
    page.get_by_label("Show all runs").check()
    assert lines(page) == 2


@pytest.mark.parametrize("reset", ["button", "double click"])
def test_dragging_zooms_all_panels_until_it_is_reset(show, reset):
    write_sweep()
    page = show("runs")
    move_to(page, 20, 200)
    page.mouse.down()
    move_to(page, 40, 200)
    page.mouse.up()
    page.wait_for_selector("#reset:enabled")
    page.get_by_label("Show slow").uncheck()  # which keeps the zoom
    for panel in (0, 1):
        assert chart(page, "layout.xaxis.range", panel) == pytest.approx([20, 40], abs=1)
    assert chart(page, "layout.yaxis.range", 1) == pytest.approx([20, 40], abs=4)
    if reset == "button":
        page.click("#reset")
    else:
        move_to(page, 30, 240)
        page.wait_for_timeout(400)  # or the drag would count as the first click
        for _ in range(2):
            page.mouse.down()
            page.mouse.up()
    page.wait_for_selector("#reset:disabled")
    assert chart(page, "layout.xaxis.range", 1) == pytest.approx([1, 100], abs=1)


def test_the_controls_smooth_and_change_both_axes(show):
    with ss.Tracker([ss.JsonLines("run.jsonl"), ss.Total("tokens")]) as tracker:
        for loss in (8, 2, math.nan, 6, 1):
            tracker.record(loss=loss, tokens=100)
    page = show("run.jsonl")
    assert chart(page, "data.map(trace => trace.x)") == [[1, 2, 4, 5], [3]]
    page.locator("#smooth").fill("1")
    assert chart(page, "data.map(trace => trace.y)")[:2] == [[8, 2, 6, 1], [8, 5, 4, 3.5]]
    page.get_by_label("Log scale").check()
    assert chart(page, "_fullLayout.yaxis.type") == "log"
    page.get_by_label("x-axis").select_option("tokens/total")
    assert chart(page, "data[0].x") == [100, 200, 400, 500]
    page.get_by_label("x-axis").select_option("seconds since the first row")
    times = ss.read_run("run.jsonl").times
    assert chart(page, "data[0].x") == pytest.approx((times - times[0])[[0, 1, 3, 4]], rel=1e-4)


def test_a_thinned_curve_is_smoothed_from_all_its_values_and_not_from_its_extremes(show):
    write_run("a", [10.0 * (step % 8 == 3) for step in range(20_000)])
    page = show("a", "--smooth", "96")
    assert chart(page, "data[0].y.length") < 8000
    assert set(chart(page, "data[1].y")) == {1.25}
    page.locator("#smooth").fill("1")
    assert settled(page).locator("h3").text_content() == "loss mean of about 8"


def test_events_are_marked_on_the_curve_and_can_be_hidden(show):
    write_eventful_run("a")
    page = show("a", "--name", "loss")
    assert sorted(chart(page, "data[1].x")) == [step for step, _ in EVENTS]
    assert hover_text(page, 35, 5000).startswith("rolled back to step 30 at step 35")
    assert hover_text(page, 20, 80).startswith("saved, resumed at step 20")
    page.get_by_label("Events").uncheck()
    assert chart(page, "data.length") == 1


def test_images_and_texts_are_stepped_through(show):
    for name, count in (("a", 3), ("b", 2)):
        rows = [
            {"sample": ss.Image(np.zeros((5, 5 + step))), "note": ss.Text(f"{name}\n{step}")}
            for step in range(1, count + 1)
        ]
        write_run(f"runs/{name}", rows)
    page = show("runs")
    assert page.locator("pre").all_text_contents() == ["a\n3", "b\n2"]
    for slider in page.locator(".stepper input").all():
        slider.fill("0")
    page.get_by_label("Show a", exact=True).uncheck()
    assert page.locator("pre").all_text_contents() == ["b\n1"]
    assert (
        page.locator("img").evaluate("image => image.decode().then(() => image.naturalWidth)") == 6
    )


def test_markup_is_shown_as_it_is(show):
    folder = MARKUP.replace("/", "")
    for name, value in ((folder, "<i>"), ("plain", MARKUP)):
        path = f"runs/{name}/run.jsonl"
        with ss.Tracker([ss.JsonLines(path)], config={MARKUP: value}) as tracker:
            for step in (1, 2, 3):
                tracker.record({"loss": step * len(name), MARKUP: step})
            tracker.report({f"{MARKUP}!": ss.Text(f"{MARKUP}\ud800")})
            tracker.request_stop(MARKUP)
    Path(f"runs/{folder}.jsonl").write_text('{"step":1,"epoch":0,"phase":"<b>","time":1}\n')
    page = show("runs", "--x", MARKUP)
    head, first, second = table(page)
    assert (head[4], first[4:], second[1]) == (MARKUP, [MARKUP, f"finished ({MARKUP})"], folder)
    assert page.locator("h3").all_text_contents() == ["loss", MARKUP]
    assert page.locator("pre").all_text_contents() == [f"{MARKUP}\\ud800"] * 2
    assert page.locator(".xtitle").first.text_content() == MARKUP
    assert folder in page.locator(".problem").text_content()
    assert hover_text(page, 2, 2 * len(folder)).endswith(f"{MARKUP}=<i>")
    assert (page.locator("img, b, i").count(), page.evaluate("window.hit")) == (0, None)


def test_a_narrow_window_does_not_scroll_sideways(show):
    for name in "ab":
        config = {f"setting{key}": name * 40 for key in range(9)}
        write_run(f"runs/{name}", [{"loss": 1, "long" * 40: 2, "text": "word" * 99}], config)
    page = show("runs")
    page.set_viewport_size({"width": 360, "height": 700})
    page.wait_for_function("() => document.documentElement.scrollWidth <= 360")
    assert chart(page, "_fullLayout.width") < 360
