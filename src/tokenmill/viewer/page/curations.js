// A curation: its funnel, its rules and its duplicates.
"use strict";

views.curation = (params) => {
  const curation = params.get("curation");
  return [h("h1", curation), later(ask("curation", { curation }), (found) => {
    const [kept, ...taken] = found.funnel;
    const total = (key) => found.funnel.reduce((sum, row) => sum + row[key], 0);
    const rules = new Set(found.rules.map((rule) => rule.name));
    const line = (row) => [
      row === kept ? "" : row.step,
      rules.has(`${row.step}.${row.reason}`) ? link(row.reason, "rule", { curation, rule: `${row.step}.${row.reason}` })
        : row.reason.endsWith("_duplicate") ? link(row.reason, "clusters", { curation }) : row.reason,
      whole(row.documents),
      percent(row.documents, total("documents")),
      size(row.bytes),
      h(row === kept ? ".meter.kept" : ".meter", { style: `width: ${percent(row.documents, total("documents"))}` }),
    ];
    const sampled = found.measured < total("documents") ? `, over ${whole(found.measured)} of the documents` : "";
    return [
      facts([
        ["Read", whole(total("documents"))],
        ["Kept", `${whole(kept.documents)} (${percent(kept.documents, total("documents"))})`],
        ["Text read", size(total("bytes"))],
        ["Text kept", size(kept.bytes)],
      ]),
      found.warnings.map((text) => empty(text)),
      card(null,
        h(".bar", h("h2.grow", "What each step took"), link("Clusters of duplicates →", "clusters", { curation })),
        table(["Step", "Reason", "Documents", "Share", "Size", ""], [kept, ...taken.filter((row) => row.documents)].map(line))),
      found.rules.length ? h("p.soft", `Each rule by itself${sampled}. Red would go by it. Open one for its samples.`) : empty("This curation has no quality rules."),
      h(".grid", found.rules.toSorted((a, b) => b.failing - a.failing).map((rule) => card(null,
        h(".bar", h("h2.grow", link(rule.name, "rule", { curation, rule: rule.name })), h("span.soft.small", `${whole(rule.failing)} fail`)),
        histogram(rule)))),
    ];
  })];
};

function histogram(rule, more) {
  const bars = (counts, colour) => ({
    type: "bar", y: counts, x: counts.map((_, n) => n * rule.width), width: rule.width, offset: 0,
    marker: { color: colour }, hovertemplate: "from %{x:.3g}: %{y:,} documents<extra></extra>",
  });
  const at = rule.threshold === 0.5 && rule.width === 1 ? 1 : rule.threshold;
  const threshold = { type: "line", x0: at, x1: at, yref: "paper", y0: 0, y1: 1, line: { color: themed("ink"), width: 1.5, dash: "dot" } };
  const traces = [bars(rule.passing_bins, COLOURS[0]), bars(rule.failing_bins, themed("bad"))];
  return chart(rule.subject, traces, { barmode: "stack", shapes: [threshold], xaxis: { fixedrange: true } }, more);
}

function sample(found, note, shared) {
  const words = (text) => text.split(/(\s+)/).map((word) => (shared.has(word) || !word.trim() ? word : h("mark", word)));
  return card(null,
    h(".bar",
      h("span.origin.small.grow", { title: found.path }, originOf(found)),
      note && h("span.small", note),
      h(found.verdict === "kept" ? "span.chip.good" : "span.chip.bad", found.verdict)),
    found.problem ? empty(found.problem) : h(".text.scroll", { tabindex: 0, style: "max-height: 300px" },
      shared ? words(visible(found.text)) : visible(found.text),
      found.more > 0 && h("span.idle", `\n… and ${whole(found.more)} more characters`)));
}

views.rule = (params) => {
  const { curation, rule } = Object.fromEntries(params);
  const side = (title, samples) => h(".stack", h("h2", title),
    samples.length ? samples.map((each) => sample(each, short(each.value))) : empty("No document is on this side."));
  return [
    h("h1", link(curation, "curation", { curation }), ` › ${rule}`),
    later(ask("rule", { curation, rule }), (found) => [
      card(found.subject,
        h("p.soft", `A document fails ${found.side} ${found.threshold}`, found.key ? ` (--set ${found.key})` : "", `, as ${whole(found.failing)} do. The last bar also holds all higher values.`),
        histogram(found)),
      h(".sides", side("Passes this rule, the nearest first", found.passes), side("Fails it, the nearest first", found.fails)),
    ]),
  ];
};

views.clusters = (params) => {
  const curation = params.get("curation");
  const copies = (documents) => {
    const shared = documents[0]?.text && new Set(visible(documents[0].text).split(/\s+/));
    return h(".sides", documents.map((each, n) =>
      sample(each, each.similarity && `similarity ${each.similarity.toFixed(2)}`, n > 0 && shared)));
  };
  return [
    h("h1", link(curation, "curation", { curation }), " › duplicates"),
    later(ask("clusters", { curation }), (clusters) => {
      if (!clusters.length) return empty("No document was dropped as a duplicate.");
      const chosen = clusters.find((each) => each.cluster === params.get("cluster")) ?? clusters[0];
      const [place, line] = chosen.cluster.split(":");
      return [
        h("p.soft", `${originOf(chosen)} stays, and ${counted(chosen.copies, "copy", "copies")} of it went. The least similar are beside it, with their own words marked.`),
        later(ask("cluster", { curation, place, line }), copies),
        card("The largest clusters", table(["The copy that stays", "Copies dropped"], clusters.map((each) =>
          [link(`${each.path}:${each.line}`, "clusters", { curation, cluster: each.cluster }, each.cluster), whole(each.copies)]))),
      ];
    }),
  ];
};
