// A step's rows, a corpus and a document.
"use strict";

// What would be invisible, or would turn the text round, is spelled out.
function visible(text) {
  return text.replace(/[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g,
    (x) => `\\u${x.charCodeAt(0).toString(16).padStart(4, "0")}`);
}

const originOf = (x) => (x.path === null ? `document ${whole(x.document)}` : `${baseName(x.path)}:${x.line}`);

function documentLink(piece, values = {}) {
  const { corpus, document, start, stop } = piece;
  const href = address("document", { corpus, document, start, stop, ...values });
  return h("a.origin.small", { href, title: piece.path }, originOf(piece));
}

views.step = (params) => {
  const [run, step, page] = [params.get("run"), +params.get("step"), +params.get("page")];
  const order = params.get("order") ?? "loss";
  const [status, body] = [h(".stack"), h(".stack", loading())];
  const show = (found) => fill(body, stepRows(found, { run, step, order }, page));
  async function load() {
    show(await ask("step", { run, step, page }));
    if (!state.items.has_torch) return fill(status, empty("With torch installed, rows are sorted and tokens coloured by their loss."));
    if (!status.isConnected) return;
    fill(status, loading("Computing each token's loss…"));
    await ask("step", { run, step, page, order, loss: 1 }).then(
      (found) => { fill(status); show(found); },
      (error) => fill(status, failed(`No losses: ${error.message}`)));
  }
  load().catch((error) => fill(body, failed(error.message)));
  const last = state.items.runs.find((each) => each.name === run)?.step ?? step;
  return [
    h(".bar",
      h("h1.grow", link(run, "runs", { run }), ` › step ${whole(step)}`),
      step > 1 && link("← Before", "step", { run, step: step - 1, order }, "before"),
      step < last && link("After →", "step", { run, step: step + 1, order }, "after"),
      field("Step", { type: "number", min: 1, value: step }, (step) => go("step", { run, step, order }))),
    status, body,
  ];
};

function stepRows(found, values, page) {
  const hasLoss = found.checkpoint !== undefined && found.checkpoint !== null;
  const pages = () => pager(page, Math.ceil(found.row_count / found.page_rows), "step", values);
  const logged = `${counted(found.row_count, "row")}. The run logged the loss ${short(found.logged_loss)}.`;
  const late = found.checkpoint >= found.step ? " No earlier one is left, so this one has trained on the step." : "";
  const top = 2.2 * found.loss;
  const legend = hasLoss
    ? h("span.soft.small", "Token loss: low ", h("span.scale"), ` ${short(top)} and more`)
    : h("span.text", h("span.target", "has loss"), " ", h("span.mask", "mask"), " ", h("span.idle", "only read"));
  return [
    card(null,
      h(".bar",
        h("p.grow", logged, hasLoss && ` Under the checkpoint of step ${whole(found.checkpoint)} it is ${short(found.loss)}.${late}`),
        legend,
        hasLoss && choice("order", { loss: "By loss", row: "In order" }, values.order, "step", (order) => ({ ...values, order })))),
    found.rows.map((row) => rowCard(row, found, top, values)),
    !found.rows.length && empty("This step has no rows on this page."),
    pages(),
  ];
}

function rowCard(row, found, top, { run, step }) {
  const others = (found.row_losses ?? []).filter((x) => x !== null).sort((a, b) => a - b);
  const median = others[Math.floor((others.length - 1) / 2)];
  const token = (part, text, n) => {
    const loss = part.loss?.[n];
    if (loss == null) return h(`span.${part.role[n] === "input" ? "idle" : part.role[n]}`, visible(text));
    // Of the tokens of one character, only the last has a text.
    const losses = [loss];
    while (part.text[n - losses.length] === "") losses.unshift(part.loss[n - losses.length] ?? 0);
    const heat = 0.75 * Math.min(Math.max(...losses) / top, 1) ** 2;
    return h("span", { style: `background: rgb(var(--heat) / ${heat.toFixed(2)})`, title: `loss ${losses.join(", ")}` }, visible(text));
  };
  const source = (piece) => documentLink(piece, { run, step });
  return h("section.card.row",
    h(".bar",
      h("h2", `Row ${row.number}`),
      row.loss != null && h(row.loss > 1.25 * median ? "span.chip.bad" : "span.chip", `loss ${short(row.loss)}`),
      h("span.soft.small", row.pieces.length ? counted(row.targets, "target") : "padding",
        row.loss != null && `; the median row has ${short(median)}`),
      row.parts[0]?.piece === null && row.pieces.map(source)),
    h(".scroll.stack", { tabindex: 0 }, row.parts.map((part) => h(".piece",
      part.piece === null ? h(".soft.small", part.title) : source(row.pieces[part.piece]),
      h(".text", stretches(part).map(([text, n]) => token(part, text, n)))))));
}

// Tokens that look alike share a node. Each stretch has its text and its last token's number.
function stretches(part) {
  const found = [];
  part.text.forEach((text, n) => {
    const joins = n > 0 && part.loss?.[n] == null && part.role[n] === part.role[n - 1];
    found.push([(joins ? found.pop()[0] : "") + text, n]);
  });
  return found;
}

function tokensOf(found, start = 0, stop = 0) {
  return h(".text.edges", found.text.map((text, n) => {
    const at = found.first + n;
    const kind = at >= start && at < stop ? ".found" : found.loss_mask?.[n] ? ".target" : "";
    return h(`span${kind}`, { title: `token ${at}, id ${found.ids[n]}` }, visible(text));
  }));
}

views.document = (params) => {
  const { corpus, run, step, start, stop } = Object.fromEntries(params);
  const number = +params.get("document");
  const first = +(params.get("first") ?? Math.max((+start || 0) - 500, 0));
  const here = { corpus, document: number, run, step, start, stop };
  const render = (found) => {
    const origin = found.path === null ? null : `${found.path}:${found.line}`;
    const end = first + found.text.length;
    const copy = (event) => navigator.clipboard.writeText(origin).then(() => fill(event.target, "Copied"));
    setTimeout(() => document.querySelector(".found")?.scrollIntoView({ block: "nearest" }));
    return [
      card("File and line", origin === null
        ? h("p.soft", "This corpus is a bare Megatron pair, which records no origins.")
        : h(".bar", h("b.origin.grow", { id: "origin" }, origin), navigator.clipboard && h("button", { onclick: copy }, "Copy"))),
      card(null,
        h(".bar",
          h("h2.grow", end - first < found.tokens ? `Tokens ${whole(first)} to ${whole(end)} of ${whole(found.tokens)}` : counted(found.tokens, "token")),
          stop && h("span.text.small", h("mark", step ? `read at step ${whole(+step)}` : "the hit")),
          found.loss_mask && h("span.text.small", h("span.target", "has loss")),
          first > 0 && link("← Earlier tokens", "document", { ...here, first: Math.max(first - found.page_tokens, 0) }),
          end < found.tokens && link("Later tokens →", "document", { ...here, first: end })),
        h(".scroll", { tabindex: 0, style: "max-height: 68vh" }, tokensOf(found, +start, +stop))),
    ];
  };
  return [
    h(".bar",
      h("h1.grow", link(baseName(corpus ?? ""), "corpus", { corpus, run }), ` › document ${whole(number)}`),
      step && link(`← Step ${whole(+step)}`, "step", { run, step }),
      field("Document", { type: "number", min: 0, value: number }, (document) => go("document", { corpus, document }))),
    later(ask("document", { corpus, document: number, first }), render),
  ];
};

views.corpus = (params) => {
  const [corpus, text, page] = [params.get("corpus"), params.get("text"), +params.get("page")];
  const runs = state.items.runs.filter((run) => run.corpora.includes(corpus)).map((run) => run.name);
  const run = runs.includes(params.get("run")) ? params.get("run") : runs[0];
  const onchange = (event) => go("corpus", { corpus, text, run: event.target.value });
  return [
    h("h1", corpus),
    h(".bar",
      field("Search for any text", { type: "search", value: text }, (text) => go("corpus", { corpus, text, run }), "Search"),
      runs.length > 0 && h("label.soft", "with the steps of ",
        h("select", { onchange, id: "run" }, runs.map((name) => h("option", { selected: name === run, value: name }, name))))),
    text ? later(ask("search", { corpus, text, run }), (found) => hits(found, corpus, run), "Searching. Without an index, the first search builds one…") : [
      !page && later(ask("corpus", { corpus }), corpusFacts),
      later(ask("documents", { corpus, page }), (found) => [
        found.documents.map((each) => card(null,
          h(".bar", documentLink({ ...each, corpus }), h("span.soft.small", `document ${whole(each.document)}, ${counted(each.tokens, "token")}`)),
          h("div", { style: "max-height: 9em; overflow: hidden" }, tokensOf(each)))),
        !found.documents.length && empty("There are no documents on this page."),
        pager(page, found.pages, "corpus", { corpus, run }),
      ]),
    ],
  ];
};

function corpusFacts(found) {
  const bins = found.lengths.histogram;
  const bars = { type: "bar", x: bins.map((bin) => `${whole(bin.min)}+`), y: bins.map((bin) => bin.documents), marker: { color: COLOURS[0] }, hovertemplate: "%{y:,} documents<extra></extra>" };
  const more = found.input_count - found.inputs.length;
  return [
    facts([
      ["Documents", whole(found.documents)],
      ["Tokens", whole(found.tokens)],
      ["Mean length", short(found.lengths.mean)],
      ["Vocabulary", found.vocab_size ? whole(found.vocab_size) : "unknown"],
      ["On disk", size(found.bytes)],
      ...Object.entries(found.counts).map(([name, count]) => [name.replaceAll("_", " "), whole(count)]),
    ]),
    h(".sides",
      card("Documents by their tokens", chart("The documents' lengths", [bars], { xaxis: { type: "category", fixedrange: true } })),
      card("Inputs",
        table(["File", "Documents"], found.inputs.map((each) => [each.path ?? "unknown", whole(each.documents)])),
        more > 0 && h("p.soft", `and ${whole(more)} more`))),
  ];
}

function hits(found, corpus, run) {
  const back = link("All documents", "corpus", { corpus, run });
  if (!found.count) return empty("This text is not in the corpus. Case and spaces count. ", back);
  const steps = (hit) => [
    h("span.soft.small", hit.step_count ? `Seen in ${counted(hit.step_count, "step")}:` : hit.split === "train" ? "Not trained on yet" : `In the ${hit.split} split`),
    hit.steps.map((step) => h("a.chip", { href: address("step", { run, step }) }, whole(step))),
    hit.step_count > hit.steps.length && "…",
  ];
  return [
    h(".bar", h("h2.grow", counted(found.count, "occurrence"), found.count > found.hits.length && `, of which ${found.hits.length} are shown`), back),
    found.problem && failed(`The steps of ${run} are not shown. ${found.problem}`),
    found.hits.map((hit) => card(null,
      h(".bar", documentLink({ ...hit, corpus }, { run }), run && !found.problem && steps(hit)),
      h(".text", visible(hit.before), h("mark", visible(hit.text)), visible(hit.after)))),
  ];
}
