// The curves of several runs, their marks and their configs.
"use strict";

const AXES = { step: "Step", tokens: "Tokens", seconds: "Time" };
const TITLES = { lr: "Learning rate", grad_norm: "Gradient norm", tokens_per_second: "Tokens per second", mfu: "MFU" };
const SYMBOLS = { spike: "circle-open", skipped: "x", resume: "triangle-right", mixture: "diamond" };
const UNPLOTTED = /(perplexity|stderr|: count|: tokens|: bytes)$/;
const SHOWN_MARKS = 24;
// The new range, in shares of the one that is shown.
const ZOOM_KEYS = { "+": [0.25, 0.75], "=": [0.25, 0.75], "-": [-0.5, 1.5], ArrowLeft: [-0.25, 0.75], ArrowRight: [0.25, 1.25] };

const colourOf = (run) => COLOURS[Math.max(state.items.runs.findIndex((x) => x.name === run), 0) % COLOURS.length];
const dot = (run) => h("span.dot", { style: `background: ${colourOf(run)}` });

function chosenRuns(params) {
  if (params.has("run") || params.has("none")) return params.getAll("run");
  const newest = state.items.runs.toSorted((a, b) => b.changed - a.changed);
  return newest.slice(0, COLOURS.length).map((run) => run.name).sort();
}

views.runs = (params) => {
  const runs = chosenRuns(params);
  if (!runs.length) return [h("h1", "Runs"), empty("Tick a run in the list to see its curves.")];
  const values = { run: runs, axis: params.get("axis") ?? "step", scale: params.get("scale") ?? "linear" };
  const zoom = { low: params.get("low"), high: params.get("high") };
  const loss = h(".chart.large.clickable", { role: "img", "aria-label": "The training loss", id: "loss", tabindex: 0, onkeydown: zoomByKey });
  const [status, problems, marks, others] = [h(".stack", loading()), h(".stack"), h(".stack"), h(".grid")];
  const charts = new Map();
  const scaleChoice = () => choice("scale", { linear: "Linear", log: "Log" }, values.scale, "runs", (scale) => ({ ...values, ...zoom, scale }));
  const scales = h("div", scaleChoice());
  let asked = 0;

  async function update() {
    const turn = ++asked;
    loadPlotly().catch(() => {});
    const found = await Promise.all(runs.map((run) =>
      ask("curves", { run, axis: values.axis, ...zoom }).then(
        (answer) => ({ run, ...answer }),
        (error) => ({ run, curves: {}, marks: [], problems: [error.message] }))));
    if (turn !== asked) return;
    for (const each of zoom.low === null ? [] : found) each.marks = each.marks.filter(({ x }) => x >= zoom.low && x <= zoom.high);
    fill(problems, found.map(({ run, problems }) => problems.map((text) => failed(`${run}: ${text}`))));
    const hasLoss = found.some((each) => each.curves.loss);
    fill(status, !hasLoss && !problems.children.length && empty("No step has been logged yet. The curves appear with the first."));
    loss.hidden = !hasLoss;
    const xaxis = { ticksuffix: values.axis === "seconds" ? " s" : "", range: zoom.low === null ? undefined : [+zoom.low, +zoom.high] };
    const layout = () => ({ xaxis: { ...xaxis }, yaxis: { type: values.scale }, hoverdistance: 40 });
    if (hasLoss) draw(loss, [...lines(found, "loss"), ...lines(found, "valid: loss", true), ...markers(found)], layout()).then(listen);
    const listed = JSON.stringify(found.map((each) => each.marks));
    if (listed !== marks.listed) keepingFocus(() => fill(marks, found.map(markList)));
    marks.listed = listed;
    for (const [name, node] of charts) if (!found.some((each) => each.curves[name])) draw(node, []);
    const names = [...new Set(found.flatMap((each) => Object.keys(each.curves)))];
    for (const name of names.sort((a, b) => b.includes(": ") - a.includes(": "))) {
      if (name === "loss" || UNPLOTTED.test(name)) continue;
      if (!charts.has(name)) {
        charts.set(name, h(".chart", { role: "img", "aria-label": name }));
        others.append(card(TITLES[name] ?? name, charts.get(name)));
      }
      draw(charts.get(name), lines(found, name), { xaxis: { ...xaxis, fixedrange: true } });
    }
  }

  function listen() {
    if (!loss.on || loss.listening) return;
    loss.listening = true;
    loss.on("plotly_click", ({ points: [point] }) => go("step", { run: point.data.meta, step: point.customdata }));
    loss.on("plotly_relayout", (change) => {
      if (!("xaxis.range[0]" in change || "xaxis.autorange" in change)) return;
      Object.assign(zoom, { low: change["xaxis.range[0]"] ?? null, high: change["xaxis.range[1]"] ?? null });
      history.replaceState(null, "", address("runs", { ...values, ...zoom }));
      fill(scales, scaleChoice());
      allSteps.hidden = zoom.low === null;
      update();
    });
  }

  // A double click, plotly's own way back, would open a step.
  const allSteps = h("button", { hidden: zoom.low === null, onclick: () => go("runs", values) }, "Show all steps");
  const stamps = () => JSON.stringify(state.items.runs.filter((run) => runs.includes(run.name)));
  let seen = stamps();
  state.poll = () => { if (seen !== (seen = stamps())) update(); };
  update();
  return [
    h(".bar",
      h("h1.grow", runs.length === 1 ? runs[0] : counted(runs.length, "run")),
      choice("axis", AXES, values.axis, "runs", (axis) => ({ ...values, axis })),
      scales),
    problems,
    h("section.card",
      h(".bar",
        h("h2", "Loss"),
        h("span.soft.small.grow", "Click a point to read that step's text. Drag to zoom, or use + − ← →. Dashes are validation."),
        allSteps,
        runs.length > 1 ? runs.map((run) => h("span.small", dot(run), link(run, "runs", { ...values, run })))
          : field("Step", { type: "number", min: 1 }, (step) => go("step", { run: runs[0], step }), "Open")),
      status, loss, marks),
    others,
    configs(runs),
  ];
};

function zoomByKey({ key, currentTarget: chart, ctrlKey, metaKey, altKey }) {
  if (!(key in ZOOM_KEYS) || !chart.layout || ctrlKey || metaKey || altKey) return true;
  const [low, high] = chart.layout.xaxis.range;
  const [from, to] = ZOOM_KEYS[key].map((share) => low + share * (high - low));
  Plotly.relayout(chart, { "xaxis.range[0]": from, "xaxis.range[1]": to });
  return false;
}

function lines(found, name, dashed = false) {
  return found.filter((each) => each.curves[name]).map(({ run, curves: { [name]: curve } }) => ({
    x: curve.x,
    y: curve.y,
    customdata: curve.step,
    meta: run,
    mode: name.includes(": ") && curve.x.length < 60 || curve.x.length < 3 ? "lines+markers" : "lines",
    line: { color: colourOf(run), width: name.includes(": ") ? 2 : 1.2, dash: dashed ? "dash" : "solid" },
    marker: { size: 5 },
    hovertemplate: `${literal(run)}<br>step %{customdata:,}: %{y:.5g}<extra></extra>`,
  }));
}

function markers(found) {
  return found.map(({ run, marks, curves }) => {
    const bottom = Math.min(...(curves.loss?.y ?? [0]));
    return {
      x: marks.map((mark) => mark.x),
      y: marks.map((mark) => mark.loss ?? bottom),
      customdata: marks.map((mark) => mark.step),
      text: marks.map((mark) => literal(mark.text)),
      meta: run,
      mode: "markers",
      cliponaxis: false,
      marker: {
        size: marks.map((mark) => (mark.kind === "spike" ? 14 : 10)),
        symbol: marks.map((mark) => SYMBOLS[mark.kind]),
        color: marks.map((mark) => themed(mark.kind === "spike" || mark.kind === "skipped" ? "bad" : "ink")),
        line: { width: marks.map((mark) => (mark.kind === "spike" ? 2 : 0)) },
      },
      hovertemplate: `${literal(run)}<br>step %{customdata:,}: %{text}<extra></extra>`,
    };
  });
}

// The marks again, as links that a keyboard reaches. Of many, the smallest spikes are folded away.
function markList({ run, marks }, _, all) {
  if (!marks.length) return null;
  const words = { spike: "Spike at", skipped: "Skipped", resume: "Resumed at", mixture: "New data at" };
  const rank = (mark) => mark.rise ?? (mark.kind === "skipped" ? 0 : Number.MAX_VALUE);
  const ranked = marks.toSorted((a, b) => rank(b) - rank(a));
  const chips = (some) => some.sort((a, b) => a.step - b.step).map((mark) => h(`a.chip.${mark.kind}`,
    { href: address("step", { run, step: mark.step }), title: mark.text, id: `${run} ${mark.kind} ${mark.step}` },
    `${words[mark.kind]} ${whole(mark.step)}`));
  const [rest, id] = [ranked.slice(SHOWN_MARKS), `${run} more`];
  return h(".bar", all.length > 1 && h("span.small", dot(run), run), chips(ranked.slice(0, SHOWN_MARKS)),
    rest.length > 0 && h("details", { id, open: document.getElementById(id)?.open },
      h("summary.small", `${rest.length} more`), h(".bar", chips(rest))));
}

function configs(runs) {
  const asked = Promise.allSettled(runs.map((run) => ask("config", { run })));
  return later(asked, (results) => {
    const known = runs.map((run, n) => [run, results[n].value]).filter(([, config]) => config);
    const cells = (key) => known.map(([, config]) => JSON.stringify(config[key] ?? null));
    const keys = [...new Set(known.flatMap(([, config]) => Object.keys(config)))].sort();
    const shown = known.length > 1 ? keys.filter((key) => new Set(cells(key)).size > 1) : keys;
    const rows = table(["Key", ...known.map(([run]) => [dot(run), run])], shown.map((key) => [key, ...cells(key)]));
    if (known.length < 2) return known.length > 0 && card("Config", rows);
    return card("How the configs differ", shown.length ? rows : h("p.soft", "They are the same."));
  });
}
