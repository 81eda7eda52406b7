// Draws the module tree, with each node before and after. A module is filled in when it opens.

const LONGEST_LISTING = 14;

const repeatCounts = Map.groupBy(report.nodes, (node) => node.repeats);
const isWrong = (node) => node.fates.some((each) => each.wrong);

/** Why a node is folded away, or null if it is not. The text form decides alike. */
function foldedAs(node) {
  if (!state.fold || isWrong(node) || node === state.selected) return null;
  const isSame = () => String(codeOf(node, state.before)) === String(codeOf(node, state.after));
  const isUnchanged = node.fates.every((each) => each.plain) || isSame();
  if (isUnchanged && !state.rewrite) return "unchanged";
  return node.repeats === null ? null : "repeated";
}

function matchingNodes() {
  const words = state.search.toLowerCase().split(/\s+/).filter(Boolean);
  const patterns = words.map(
    (word) => new RegExp(word.replace(/[.+?^${}()|[\]\\]/g, "\\$&").replace(/\*+/g, ".*"), "i"),
  );
  return report.nodes.filter((node) => {
    const rewrites = node.fates.flatMap((each) => each.rewrites);
    if (state.rewrite && !rewrites.includes(state.rewrite)) return false;
    if (!patterns.length) return true;
    const code = [state.before, state.after].flatMap((side) => codeOf(node, side));
    const texts = [node.module, node.name, node.op, node.source, ...rewrites, ...code];
    return patterns.every((pattern) => texts.some((text) => pattern.test(text)));
  });
}

/** Each module lists its own nodes and its submodules in the order in which they first run. */
function moduleTree(nodes) {
  const blank = (name, path) => ({ name, path, items: [], children: new Map(), nodes: [] });
  const root = blank("", "");
  for (const node of nodes) {
    let module = root;
    for (const name of node.module ? node.module.split(".") : []) {
      if (!module.children.has(name)) {
        module.children.set(name, blank(name, `${module.path}.${name}`));
        module.items.push(module.children.get(name));
      }
      module = module.children.get(name);
      module.nodes.push(node);
    }
    module.items.push(node);
  }
  return root;
}

function drawTree() {
  const nodes = matchingNodes();
  const isNarrow = Boolean(state.search || state.rewrite) && nodes.length <= 400;
  const items = drawItems(moduleTree(nodes).items, isNarrow);
  const nothing = html("p", { class: "empty muted" }, "No node passes the filters.");
  byId("tree").replaceChildren(...(items.length ? items : [nothing]));
  const all = plural(report.nodes.length, "node");
  byId("count").textContent =
    nodes.length < report.nodes.length ? `${nodes.length} of ${all}` : all;
}

function drawItems(items, isNarrow) {
  const drawn = [];
  let run = [];
  const endRun = () => {
    if (run.length) drawn.push(drawFold(run));
    run = [];
  };
  for (const item of items) {
    if (!item.items && foldedAs(item)) {
      run.push(item);
    } else {
      endRun();
      drawn.push(item.items ? drawModule(item, isNarrow) : drawNode(item));
    }
  }
  endRun();
  return drawn;
}

function collapsible(attributes, summary, content) {
  const details = html("details", attributes, html("summary", {}, summary));
  const make = () => {
    if (details.open && details.children.length === 1) details.append(html("div", {}, content()));
  };
  details.addEventListener("toggle", make);
  make();
  return details;
}

function drawModule(module, isNarrow) {
  let name = module.name;
  while (module.items.length === 1 && module.items[0].items) {
    module = module.items[0];
    name += `.${module.name}`;
  }
  const reports = module.nodes.map((node) => reportOf(node));
  const rewrites = new Set(reports.filter((r) => !r.plain).flatMap((r) => r.rewrites));
  const received = reports.reduce((sum, each) => sum + each.bytes_received[state.after.rank], 0);
  const isChanged = module.nodes.some((node) => !foldedAs(node));
  const holdsSelected = module.nodes.includes(state.selected);
  const open = state.open.get(module.path) ?? state.all ?? (isNarrow || holdsSelected);
  const details = collapsible(
    { class: `module${isChanged ? "" : " quiet"}`, "data-path": module.path.slice(1), open },
    [
      html("span", { class: "name code" }, name),
      module.nodes.some(isWrong) && badge("wrong"),
      [...rewrites].map(badge),
      html("span", { class: "figure" }, received > 0 && inBytes(received)),
      html("span", { class: "figure" }, plural(module.nodes.length, "node")),
    ],
    () => drawItems(module.items, isNarrow),
  );
  details.firstChild.addEventListener("click", () => state.open.set(module.path, !details.open));
  return details;
}

function drawFold(run) {
  const counts = [...Map.groupBy(run, foldedAs)].map(([why, nodes]) => `${nodes.length} ${why}`);
  const ops = [...new Set(run.map((node) => node.op.replace(/^aten\./, "")))];
  const summary = html(
    "span",
    {},
    `${counts.join(", ")}: `,
    html("span", { class: "code" }, ops.join(", ")),
  );
  const isFew = run.length <= 3 && run.every((node) => node.repeats === null);
  const open = Boolean(state.search) && isFew;
  return collapsible({ class: "fold", open }, summary, () => run.map(drawNode));
}

function drawNode(node) {
  const { before, after } = state;
  const [old, now] = [before, after].map((side) => codeOf(node, side));
  const isPair = before.variant !== after.variant || before.rank !== after.rank;
  const copies = state.fold ? repeatCounts.get(node.index)?.length : 0;
  const notes = [
    node.source,
    node.call > 1 && `call ${node.call}`,
    copies && `runs ${copies + 1}×`,
  ];
  const choose = () => select(node);
  return html(
    "article",
    {
      class: `node${node === state.selected ? " selected" : ""}`,
      id: `node-${node.index}`,
      tabindex: 0,
      onclick: choose,
      onfocus: choose,
    },
    html(
      "div",
      { class: "head" },
      html("strong", { class: "code" }, node.name),
      html("span", { class: "muted" }, notes.filter(Boolean).join(" · ")),
      !isPair && drawRewrites(node, after),
    ),
    !isPair && drawReasons(node, after),
    html(
      "div",
      { class: "sides" },
      [
        [before, old, now, "removed"],
        [after, now, old, "added"],
      ].map(([side, lines, others, kind]) =>
        html(
          "div",
          { class: kind },
          html(
            "div",
            {},
            isPair && [
              html("div", { class: "head" }, drawRewrites(node, side)),
              drawReasons(node, side),
            ],
          ),
          drawCode(lines, new Set(others)),
        ),
      ),
    ),
  );
}

function drawRewrites(node, side) {
  const own = reportOf(node, side);
  const received = `receives ${inBytes(own.bytes_received[side.rank])}`;
  const error = `error ${own.error === null ? "infinite" : own.error && own.error.toExponential(1)}`;
  return [
    own.wrong && badge("wrong"),
    own.rewrites.map(badge),
    html(
      "span",
      { class: "figure" },
      [(own.wrong || own.error !== null) && error, own.collectives.length && received]
        .filter(Boolean)
        .join(" · "),
    ),
  ];
}

function drawReasons(node, side) {
  const { reasons, layouts } = reportOf(node, side);
  const why = reasons.join("; ");
  return html(
    "div",
    { class: "why" },
    why &&
      html("p", {}, why.replace(/^[a-z](?=[a-z]* )/, (c) => c.toUpperCase()).replace(/\.?$/, ".")),
    layouts.length > 0 && html("p", { class: "muted" }, `${node.type}: ${layouts.join("; ")}`),
  );
}

function drawCode(lines, others) {
  const drawLine = (line) => {
    const [, name, type, body, comment] = line.match(/^(?:(\S+?)(: .*?)?(?= = ))?(.*?)(  # .*)?$/s);
    return html(
      "div",
      { class: `line${others.has(line) ? "" : " changed"}` },
      name && html("b", {}, name),
      type && html("span", { class: "type" }, type),
      body,
      comment && html("span", { class: "comment" }, comment),
    );
  };
  if (!lines.length) return html("div", { class: "listing none muted" }, "no code of its own");
  const listing = html("div", { class: "listing code" });
  const showAll = () => listing.replaceChildren(...lines.map(drawLine));
  if (lines.length <= LONGEST_LISTING) {
    showAll();
  } else {
    const more = html(
      "button",
      { type: "button", onclick: showAll },
      `⋯ ${lines.length - 10} more lines`,
    );
    listing.append(...lines.slice(0, 5).map(drawLine), more, ...lines.slice(-5).map(drawLine));
  }
  return listing;
}
