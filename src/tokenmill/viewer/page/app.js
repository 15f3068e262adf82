// The list of what was given, the address of each view, and the theme.
"use strict";

const POLL_MILLISECONDS = 2000;
const [main, nav, theme] = ["main", "nav", "#theme"].map((selector) => document.querySelector(selector));

function route() {
  const [, name, rest] = location.hash.match(/^#\/(\w*)\??(.*)$/s) ?? [];
  if (name) return [name, new URLSearchParams(rest)];
  const { runs, corpora: [corpus], curations: [curation] } = state.items;
  if (runs.length) return ["runs", query({})];
  return corpus ? ["corpus", query({ corpus })] : curation ? ["curation", query({ curation })] : ["", query({})];
}

// The keyboard stays where it was, if that is still there.
function keepingFocus(change) {
  const id = document.activeElement?.id;
  change();
  const again = id && document.getElementById(id);
  if (again) again.focus({ preventScroll: true });
  return again;
}

function showList() {
  const [view, params] = route();
  const ticked = view === "runs" ? chosenRuns(params) : params.getAll("run").filter(() => view === "step");
  const kept = () => Object.fromEntries(["axis", "scale", "low", "high"].map((key) => [key, route()[1].get(key)]));
  const tick = (name) => {
    const run = ticked.includes(name) ? ticked.filter((each) => each !== name) : [...ticked, name].sort();
    go("runs", { run, none: run.length ? null : 1, ...kept() });
  };
  const runs = state.items.runs.map(({ name, step }) => h(".item",
    h("input", { type: "checkbox", id: `tick ${name}`, checked: ticked.includes(name), "aria-label": `Compare ${name}`, style: `accent-color: ${colourOf(name)}`, onchange: () => tick(name) }),
    link(name, "runs", { run: name }, `run ${name}`),
    h("span.soft.small", { title: "Its last step" }, whole(step))));
  const others = (kind, names) => names.map((name) => h(params.get(kind) === name ? ".item.here" : ".item", { title: name },
    link(name.startsWith("/") ? baseName(name) : name, kind, { [kind]: name }, `${kind} ${name}`)));
  const groups = { Runs: runs, Corpora: others("corpus", state.items.corpora), Curations: others("curation", state.items.curations) };
  fill(nav, Object.entries(groups).map(([title, items]) => items.length > 0 && [h("h2", title), items]),
    state.items.refused.map((text) => h("p.note.small", text)));
}

function show() {
  const [view, params] = route();
  state.poll = null;
  for (const chart of main.querySelectorAll(".js-plotly-plot")) Plotly.purge(chart);
  const stayed = keepingFocus(() => {
    showList();
    if (Object.hasOwn(views, view)) fill(main, views[view](params));
    else if (view) fill(main, failed("There is no such view. Choose from the list."));
    else fill(main, h("h1", "Nothing here yet"), empty("No run, corpus or curation was found. One that is made there will appear."));
  });
  document.title = `${main.querySelector("h1")?.textContent ?? "Viewer"} · tokenmill`;
  return stayed;
}

async function poll() {
  try {
    const before = state.items;
    if (!document.hidden || !before) state.items = await ask("items");
    document.querySelector("#stopped")?.remove();
    const names = (items) => JSON.stringify([items.runs.map((run) => run.name), items.corpora, items.curations]);
    if (!before || (location.hash.length < 3 && names(before) !== names(state.items))) show();
    else if (JSON.stringify(before) !== JSON.stringify(state.items)) keepingFocus(showList);
    state.poll?.();
  } catch (error) {
    if (!document.querySelector("#stopped")) main.prepend(h("div", { id: "stopped" }, failed(error.message)));
  }
  setTimeout(poll, POLL_MILLISECONDS);
}

function setTheme(name) {
  document.documentElement.dataset.theme = name;
  fill(theme, name === "dark" ? "Light" : "Dark");
  if (state.items) show();
}

const prefersDark = matchMedia("(prefers-color-scheme: dark)");
const ownTheme = () => setTheme(localStorage.getItem("theme") ?? (prefersDark.matches ? "dark" : "light"));
prefersDark.onchange = ownTheme;
theme.onclick = () => {
  localStorage.setItem("theme", document.documentElement.dataset.theme === "dark" ? "light" : "dark");
  ownTheme();
};
document.querySelector("#skip").onclick = () => main.focus();
addEventListener("hashchange", () => {
  if (state.items && !show()) {
    main.focus({ preventScroll: true });
    scrollTo(0, 0);
  }
});
ownTheme();
poll();
