// What all views are made of. Users' text only ever becomes a text node.
"use strict";

const TOKEN = new URLSearchParams(location.search).get("token");
const COLOURS = ["#3b74e8", "#e8833b", "#2aa876", "#a862d6", "#19a5b8", "#c9a100", "#d65c9a", "#7c8798"];
const views = {};
const state = { items: null, poll: null };

function h(selector, ...content) {
  const [tag, ...classes] = selector.split(".");
  const node = document.createElement(tag || "div");
  node.classList.add(...classes);
  if (content[0]?.constructor === Object) {
    for (const [name, value] of Object.entries(content.shift())) {
      if (name.startsWith("on")) node[name] = value;
      else if (value !== false && value != null) node.setAttribute(name, value);
    }
  }
  return fill(node, content);
}

function fill(node, ...content) {
  node.replaceChildren(...content.flat(Infinity).filter((each) => each != null && each !== false));
  return node;
}

function query(values) {
  const pairs = Object.entries(values).flatMap(([key, value]) => [value].flat().map((x) => [key, x]));
  return new URLSearchParams(pairs.filter(([, value]) => value != null && value !== ""));
}

const address = (view, values = {}) => `#/${view}?${query(values)}`;
const link = (text, view, values, id) => h("a", { href: address(view, values), id }, text);
const go = (view, values) => (location.hash = address(view, values));

async function ask(name, values = {}) {
  const response = await fetch(`api/${name}?${query({ ...values, token: TOKEN })}`).catch(() => {
    throw new Error("The viewer has stopped. Start `tokenmill view` again, and open its new address.");
  });
  if (response.status === 403) throw new Error(await response.text());
  const answer = await response.json();
  if (!response.ok) throw new Error(answer.error);
  return answer;
}

const sentence = (text) => text.replace(/^(the|there|only|this)\b/, (x) => x[0].toUpperCase() + x.slice(1));
const empty = (...text) => h(".note", ...text);
const loading = (text = "Loading…") => h(".note.loading", { role: "status" }, text);
const failed = (text) => h(".note.failed", { role: "alert" }, sentence(text));

// A place that waits for `promise`, and then shows what `render` makes of it, or why it failed.
function later(promise, render, text) {
  const place = h(".stack", loading(text));
  promise
    .then((answer) => fill(place, render(answer)))
    .catch((error) => fill(place, failed(error.message)));
  return place;
}

const whole = (value) => value.toLocaleString("en-US");
const short = (value) => (value == null ? "–" : Number(value.toPrecision(4)).toLocaleString("en-US", { maximumFractionDigits: 8 }));
const counted = (count, one, more = `${one}s`) => `${whole(count)} ${count === 1 ? one : more}`;
const percent = (part, all) => `${((100 * part) / (all || 1)).toFixed(1)}%`;
const baseName = (path) => path.split("/").filter(Boolean).pop() ?? path;
const card = (title, ...content) => h("section.card", title && h("h2", title), ...content);
const facts = (pairs) => h(".facts", pairs.map(([name, value]) => h(".card", h("span.soft.small", name), h("b", value))));

function size(bytes) {
  const power = Math.min(Math.floor(Math.log10(bytes || 1) / 3), 4);
  return `${Number((bytes / 1000 ** power).toPrecision(3))} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

function table(heads, rows) {
  const head = h("tr", heads.map((text) => h("th", { scope: "col" }, text)));
  return h(".scroll", h("table", head, rows.map((cells) => h("tr", cells.map((cell) => h("td", [cell]))))));
}

// Links, of which the one for `chosen` is lit. `values(key)` gives the query of each.
function choice(label, names, chosen, view, values) {
  const links = Object.entries(names).map(([key, text]) =>
    h("a", { href: address(view, values(key)), id: `${label}-${key}`, "aria-current": key === chosen && "true" }, text));
  return h(".switch", { role: "group", "aria-label": label }, links);
}

function pager(page, pages, view, values) {
  if (pages < 2) return null;
  return h(".bar",
    page > 0 && link("← Previous page", view, { ...values, page: page - 1 }, "page-before"),
    h("span.soft", `Page ${whole(page + 1)} of ${whole(pages)}`),
    page + 1 < pages && link("Next page →", view, { ...values, page: page + 1 }, "page-after"));
}

function field(label, attributes, submit, button = "Go") {
  const input = h("input", { id: label, "aria-label": label, placeholder: label, required: true, ...attributes });
  const onsubmit = (event) => { event.preventDefault(); submit(input.value); };
  return h(attributes.type === "search" ? "form.bar.grow" : "form.bar", { onsubmit }, input, h("button", button));
}

const themed = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
// plotly reads some HTML in its labels.
const literal = (text) => text.replace(/[&<>%]/g, (x) => `&#${x.charCodeAt(0)};`);

let plotly;
function loadPlotly() {
  return (plotly ??= new Promise((onload, reject) => {
    const onerror = () => reject(new Error("The charts could not be loaded. Reload the page."));
    document.head.append(h("script", { src: `plotly.js?token=${TOKEN}`, onload, onerror }));
  }));
}

// Charts are drawn one at a time, so the first is on screen before the last is begun.
let drawing = Promise.resolve();
function draw(node, traces, layout = {}) {
  const axis = { gridcolor: themed("line"), linecolor: themed("line"), zeroline: false, automargin: true, exponentformat: "SI" };
  const settings = {
    margin: { l: 44, r: 10, t: 8, b: 28 },
    paper_bgcolor: "transparent",
    plot_bgcolor: "transparent",
    font: { color: themed("soft"), size: 11, family: "system-ui, sans-serif" },
    showlegend: false,
    hovermode: "closest",
    ...layout,
    xaxis: { ...axis, ...layout.xaxis },
    yaxis: { ...axis, fixedrange: true, ...layout.yaxis },
  };
  const turn = async () => {
    await loadPlotly();
    await new Promise((resolve) => setTimeout(resolve));
    if (node.isConnected) await Plotly.react(node, traces, settings, { displayModeBar: false, responsive: true, showTips: false });
  };
  return (drawing = drawing.then(turn).catch((error) => fill(node, failed(error.message))));
}

function chart(label, traces, layout, more = "") {
  const node = h(`.chart${more}`, { role: "img", "aria-label": label });
  draw(node, traces, layout);
  return node;
}
