// Lays out the page that page.py writes, and tells Plotly what to draw.
// Users' text enters the page only through `element` and `literal`, so it is never read as markup.
"use strict";

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const PALETTE = ["#1f77b4", "#ff7f0e", "#2ca02c", "#d62728", "#9467bd", "#8c564b", "#e377c2", "#7f7f7f", "#bcbd22", "#17becf"];
// For each kind of event: Plotly's symbol, the character that looks like it, and its size.
// Later ones are drawn on top.
const MARKS = {
  "saved": ["line-ns", "|", 8],
  "stopped": ["square", "■", 11],
  "resumed": ["triangle-right", "▷", 10],
  "rolled back": ["triangle-left", "◁", 10],
};
const KINDS = Object.keys(MARKS);
const SMOOTHING = [...new Set([1, 2, 5, 10, 20, 50, 100, 200, 500, 1000, 5000, data.options.smooth])].sort((a, b) => a - b);
const CONFIG = { responsive: true, displayModeBar: false, showTips: false, doubleClick: "autosize" };

const stale = new Set(); // the panels that must be drawn again
let zoom = null; // the range of the x-axis, which all panels share

function element(parent, tag, properties = {}) {
  return parent.appendChild(Object.assign(document.createElement(tag), properties));
}

// Plotly reads tags, entities, %{fields} and $formulas$ in a text.
const literal = (text) => text.replace(/[&<>%$]/g, (sign) => `&#${sign.charCodeAt(0)};`);
const colorOf = (index) => PALETTE[index] ?? `hsl(${Math.round(index * 137.5) % 360}, 60%, ${35 + (index % 3) * 10}%)`;
const swatch = (parent, run) => element(parent, "span", { className: "swatch", style: `background: ${run.color}` });

// The curves

/** Return the indices of the points at which a curve has a moving mean, and those means. */
function smoothed(curve, wanted) {
  const countAt = (index) => curve.counts?.[index] ?? Number(curve.values[index] !== null);
  const indices = [...curve.values.keys()].filter(countAt);
  const means = curve.means ?? indices.map((index) => curve.values[index]);
  return [indices, means.map((_, last) => {
    let sum = 0, count = 0;
    for (let at = last; at >= 0 && count < wanted; at--) {
      const weight = Math.min(countAt(indices[at]), wanted - count);
      sum += means[at] * weight;
      count += weight;
    }
    return sum / count;
  })];
}

function heightAt(step, steps, values) {
  const next = steps.findIndex((own) => own >= step);
  if (next <= 0) return values.at(next);
  const share = (step - steps[next - 1]) / (steps[next] - steps[next - 1]);
  return values[next - 1] + share * (values[next] - values[next - 1]);
}

function tracesOf(curve, smooth, withRaw) {
  const run = data.runs[curve.run];
  const axis = run.axes[byId("axis").selectedIndex];
  if (!run.box.checked || axis < 0) return [];
  const [steps, xs] = [curve.places[0], curve.places[axis]];
  const meta = literal(curve.phase ? `${run.label} (${curve.phase})` : run.label);
  // Without the points outside the zoom, the y-axis fits those that are inside.
  const isNear = (x, at) => !zoom || [-1, 1].some((side) => {
    const other = x[at + side] ?? x[at];
    return Math.max(x[at], other) >= zoom[0] && Math.min(x[at], other) <= zoom[1];
  });
  const line = (indices, values, more) => {
    const x = indices.map((index) => xs[index]);
    const near = (list) => list.filter((_, at) => isNear(x, at));
    return {
      x: near(x), y: near(values), customdata: near(indices.map((index) => steps[index])), meta,
      mode: near(x).length < 50 ? "lines+markers" : "lines", marker: { size: 4 },
      line: { color: run.color, width: 1.3, dash: curve.phase === "report" ? "dot" : "solid" },
      hovertemplate: "<b>%{y:.6~g}</b> at step %{customdata:,d}<br>%{meta}<extra></extra>", ...more,
    };
  };
  const finite = [...curve.values.keys()].filter((index) => curve.values[index] !== null);
  const raw = [finite, finite.map((index) => curve.values[index])];
  const [indices, values] = smooth > 1 ? smoothed(curve, smooth) : raw;
  const traces = [line(indices, values)];
  if (smooth > 1 && withRaw) traces.unshift(line(...raw, { opacity: 0.15, hoverinfo: "skip", hovertemplate: "" }));

  const others = [...curve.values.keys()].filter((index) => curve.values[index] === null);
  if (others.length) {
    traces.push(line(others, others.map(() => 0.97), {
      yaxis: "y2", mode: "markers", marker: { symbol: "x", color: run.color },
      hovertemplate: "<b>not finite</b> at step %{customdata:,d}<br>%{meta}<extra></extra>",
    }));
  }
  if (values.length && byId("events").checked) {
    traces.push(...marksOf(run, axis, steps, indices.map((index) => steps[index]), values));
  }
  return traces;
}

/** Return the traces that mark a run's events within a curve's steps. Its line goes through `drawnSteps`. */
function marksOf(run, axis, steps, drawnSteps, values) {
  const within = run.events.filter(({ places }) => places[0] >= steps[0] && places[0] <= steps.at(-1));
  const events = within.filter(({ places }) => !zoom || (places[axis] >= zoom[0] && places[axis] <= zoom[1]));
  events.sort((a, b) => KINDS.indexOf(a.kind) - KINDS.indexOf(b.kind));
  const textAt = (step) => events.filter(({ places }) => places[0] === step).map(({ text }) => literal(text)).join(", ");
  const x = events.map(({ places }) => places[axis]);
  const y = events.map(({ places }) => heightAt(places[0], drawnSteps, values));
  const [symbol, size] = [0, 2].map((field) => events.map(({ kind }) => MARKS[kind][field]));
  const color = events.map(({ kind }) => (kind === "stopped" ? run.color : "white"));
  const marker = { symbol, size, color, opacity: 1, line: { color: "black", width: 1 } };
  const text = events.map(({ places }) => `<b>${textAt(places[0])}</b> at step ${places[0].toLocaleString("en")}<br>${literal(run.label)}`);
  // Under the mouse, Plotly prefers a curve's point to a larger mark. So a small, unseen one has the text.
  return events.length ? [
    { x, y, mode: "markers", marker, hoverinfo: "skip" },
    { x, y, mode: "markers", marker: { color: run.color, opacity: 0 }, hoverinfo: "text", text },
  ] : [];
}

function draw(panel) {
  const wanted = SMOOTHING[byId("smooth").value];
  const smooth = panel.curves.some((curve) => curve.count >= wanted) ? wanted : 1;
  const withRaw = panel.curves.filter((curve) => data.runs[curve.run].box.checked).length <= 6;
  const traces = [...panel.curves].reverse().flatMap((curve) => tracesOf(curve, smooth, withRaw)); // the best on top
  const isLog = byId("log").checked && traces.some((trace) => !trace.yaxis && trace.y.some((y) => y > 0));
  const style = { gridcolor: "#eceef2", zeroline: false, automargin: true, exponentformat: "e", minorloglabels: "complete" };
  const title = { text: literal(data.axes[byId("axis").selectedIndex]), standoff: 6 };
  const isNew = !panel.chart.data;
  // A thinned curve is smoothed in whole buckets.
  const bucket = Math.max(0, ...panel.curves.map((curve) => curve.counts?.reduce((a, b) => Math.max(a, b)) ?? 0));
  panel.remark.textContent = smooth > 1 ? ` mean of ${bucket ? `about ${Math.max(smooth, bucket)}` : smooth}` : "";
  Plotly.react(panel.chart, traces.sort((a, b) => (a.mode === "markers") - (b.mode === "markers")), {
    xaxis: { ...style, title, type: "linear", exponentformat: "SI", range: zoom?.slice(), autorange: !zoom },
    yaxis: { ...style, nticks: isLog ? 4 : 7, type: isLog ? "log" : "linear", range: panel.yRange?.slice(), autorange: !panel.yRange },
    yaxis2: { overlaying: "y", range: [0, 1], fixedrange: true, visible: false },
    margin: { l: 52, r: 14, t: 8, b: 40 }, showlegend: false, hovermode: "closest",
    font: { family: "system-ui, sans-serif", size: 11 }, hoverlabel: { bgcolor: "white", font: { color: "#1f2430" } },
  }, CONFIG);
  if (isNew) panel.chart.on("plotly_relayout", (change) => noteZoom(panel, change));
}

function noteZoom(panel, change) {
  if (change["xaxis.autorange"]) return resetZoom();
  const [x, y] = ["x", "y"].map((axis) => Object.keys(change).some((key) => key.startsWith(`${axis}axis.range`)));
  if (x) zoom = panel.chart.layout.xaxis.range.slice();
  if (y) panel.yRange = panel.chart.layout.yaxis.range.slice();
  if (x || y) refresh();
}

function resetZoom() {
  zoom = null;
  for (const panel of data.panels) panel.yRange = null;
  refresh();
}

/** Bring the page in line with its controls. Panels are drawn one by one, so that it stays usable. */
function refresh() {
  const smooth = SMOOTHING[byId("smooth").value];
  byId("smoothing").textContent = smooth > 1 ? `mean of ${smooth}` : "off";
  byId("reset").disabled = !zoom && !data.panels.some((panel) => panel.yRange);
  for (const run of data.runs) run.row.className = run.box.checked ? "" : "hidden";
  data.galleries.forEach(showSlides);
  if (!stale.size) setTimeout(drawNext);
  for (const panel of data.panels) stale.add(panel);
  document.body.ariaBusy = "true";
}

function drawNext() {
  const distance = (panel) => Math.abs(panel.chart.getBoundingClientRect().top - innerHeight / 4);
  const [nearest] = [...stale].sort((a, b) => distance(a) - distance(b));
  stale.delete(nearest);
  if (stale.size) setTimeout(drawNext);
  if (nearest) draw(nearest);
  document.body.ariaBusy = String(stale.size > 0);
}

// The images and texts

/** Show for each visible run what it had last recorded at the chosen step. */
function showSlides(gallery) {
  const step = gallery.steps[gallery.slider.value];
  gallery.position.textContent = `step ${step.toLocaleString("en")}`;
  gallery.shelf.replaceChildren();
  data.runs.forEach((run, index) => {
    const own = gallery.slides.filter((slide) => slide.run === index && slide.step <= step && run.box.checked);
    for (const slide of own.filter((slide) => slide.step === own.at(-1).step)) {
      const figure = element(gallery.shelf, "figure");
      const caption = element(figure, "figcaption", { title: run.label });
      swatch(caption, run);
      caption.append(`step ${slide.step.toLocaleString("en")}: ${run.label}`);
      if (!slide.image) element(figure, "pre", { textContent: slide.text });
      else element(figure, "img", { src: slide.image, alt: gallery.name, onload() { this.className = this.naturalWidth < 260 ? "small" : ""; } });
    }
  });
}

// Building the page

function addTable() {
  const head = element(document.querySelector("thead"), "tr");
  const all = element(element(head, "th"), "input", { type: "checkbox", checked: true, ariaLabel: "Show all runs" });
  all.onchange = () => {
    for (const run of data.runs) run.box.checked = all.checked;
    refresh();
  };
  for (const name of ["#", "run", ...data.columns.map(([name]) => name)]) element(head, "th", { textContent: name });
  data.runs.forEach((run, index) => {
    run.color = colorOf(index);
    run.row = element(document.querySelector("tbody"), "tr");
    run.box = element(element(run.row, "td"), "input", { type: "checkbox", checked: true, ariaLabel: `Show ${run.name}`, onchange: refresh });
    element(run.row, "td", { textContent: index + 1 });
    const cell = element(run.row, "td", { title: run.name, onclick: () => run.box.click() });
    swatch(cell, run);
    cell.append(run.name);
    for (const [, cells] of data.columns) element(run.row, "td", { textContent: cells[index], title: cells[index] });
  });
}

function addControls() {
  data.axes.forEach((axis) => element(byId("axis"), "option", { textContent: axis }));
  Object.assign(byId("axis"), { selectedIndex: data.options.axis, onchange: resetZoom });
  Object.assign(byId("smooth"), { max: SMOOTHING.length - 1, value: SMOOTHING.indexOf(data.options.smooth), oninput: refresh });
  Object.assign(byId("log"), { checked: data.options.log, onchange() {
    for (const panel of data.panels) panel.yRange = null;
    refresh();
  } });
  byId("events").onchange = refresh;
  byId("reset").onclick = resetZoom;
  const key = Object.entries(MARKS).filter(([kind]) => data.runs.some((run) => run.events.some((event) => event.kind === kind)));
  for (const [kind, [, sign]] of key) element(byId("key"), "span", { textContent: `${sign} ${kind}` });
  if (data.panels.some((panel) => panel.curves.some((curve) => curve.values.includes(null)))) {
    element(byId("key"), "span", { textContent: "× not finite" });
  }
}

function addPanels(main) {
  const groups = [...new Set(data.panels.map((panel) => panel.group))];
  for (const group of groups.sort((a, b) => Boolean(a) - Boolean(b))) {
    const section = element(main, "section");
    if (group) element(section, "h2", { textContent: group });
    const grid = element(section, "div", { className: "panels" });
    for (const panel of data.panels.filter((panel) => panel.group === group)) {
      const box = element(grid, "div", { className: "panel" });
      panel.remark = element(element(box, "h3", { textContent: panel.name }), "small");
      panel.chart = element(box, "div", { className: "chart" });
    }
  }
}

function addGallery(main, gallery) {
  gallery.slides.sort((a, b) => a.order - b.order);
  gallery.steps = [...new Set(gallery.slides.map((slide) => slide.step))].sort((a, b) => a - b);
  const section = element(main, "section", { className: "gallery" });
  element(section, "h2", { textContent: gallery.name });
  const stepper = element(section, "label", { className: "stepper" });
  const last = gallery.steps.length - 1;
  gallery.slider = element(stepper, "input", { type: "range", max: last, value: last, disabled: !last, oninput: () => showSlides(gallery) });
  gallery.position = element(stepper, "output");
  gallery.shelf = element(section, "div", { className: "slides" });
}

document.title = document.querySelector("h1").textContent = data.title || "Runs";
for (const note of data.notes) element(byId("notes"), "p", { textContent: note });
for (const problem of data.problems) element(byId("notes"), "p", { textContent: problem, className: "problem" });
addTable();
addControls();
addPanels(document.querySelector("main"));
for (const gallery of data.galleries) addGallery(document.querySelector("main"), gallery);
refresh();
