// Draws the module tree, with each node before and after. Only what is open is drawn.

const LONGEST_LISTING = 14;
/** A filter with no more hits than this opens their modules. */
const FEW_HITS = 400;
const LISTED = [...FILTERED, "fold"];

const repeatCounts = Map.groupBy(report.nodes, (node) => node.repeats);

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

/** A module's items, with each run of folded nodes as one. */
function withRuns(items) {
  const joined = [];
  for (const item of items) {
    if (item.items || !foldedAs(item)) joined.push(item);
    else if (joined.at(-1)?.run) joined.at(-1).run.push(item);
    else joined.push({ run: [item] });
  }
  return joined;
}

const listedTree = following(LISTED, () => moduleTree(matchingNodes()));

/** `view.open`, with the modules around a node and the run that it is folded into. */
function openedFor(node) {
  const open = { ...view.open };
  let module = listedTree();
  for (const name of node.module ? node.module.split(".") : []) {
    module = module.children.get(name);
    if (!isOpen(module)) open[module.path] = true;
  }
  const folded = withRuns(module.items).find((item) => item.run?.includes(node));
  if (folded) open[folded.run[0].index] = true;
  return open;
}

function isOpen(module) {
  const hasFewHits = Boolean(view.search || view.rewrite) && matchingNodes().length <= FEW_HITS;
  return Boolean(view.open[module.path] ?? view.all ?? hasFewHits);
}

const differingText = (nodes) =>
  isPair() ? `, ${nodes.filter(differs).length.toLocaleString("en")} changed` : "";

const drawTree = following([...LISTED, "open", "all"], () => {
  const nodes = matchingNodes();
  const items = drawItems(listedTree().items);
  const nothing = html("p", { class: "empty muted" }, "No node passes the filters.");
  byId("tree").replaceChildren(html("div", {}, items.length ? items : nothing));
  const all = plural(report.nodes.length, "node");
  const listed = nodes.length < report.nodes.length ? `${nodes.length} of ${all}` : all;
  byId("count").textContent = listed + differingText(nodes);
});

function drawSelection() {
  document.querySelector(".node.selected")?.classList.remove("selected");
  byId(`node-${view.node}`)?.classList.add("selected");
}

const drawItems = (items) =>
  withRuns(items).map((item) => {
    if (item.run) return drawFold(item.run);
    return item.items ? drawModule(item) : drawNode(item);
  });

/** `key` is its entry in `view.open`. */
function collapsible(key, attributes, summary, content) {
  const id = `toggle-${key}`;
  const toggle = (event) => {
    event.preventDefault();
    commit({ open: { ...view.open, [key]: !attributes.open } }, { anchor: id });
  };
  return html(
    "details",
    attributes,
    html("summary", { id, onclick: toggle }, summary),
    attributes.open && html("div", {}, content()),
  );
}

function drawModule(module) {
  let name = module.name;
  while (module.items.length === 1 && module.items[0].items) {
    module = module.items[0];
    name += `.${module.name}`;
  }
  const isChanged = module.nodes.some((node) => !foldedAs(node));
  const count = plural(module.nodes.length, "node") + differingText(module.nodes);
  const costs = (side) => {
    const reports = module.nodes.map((node) => reportOf(node, view[side]));
    const rewrites = new Set(reports.filter((r) => !r.plain).flatMap((r) => r.rewrites));
    const received = reports.reduce(
      (sum, each, i) => sum + module.nodes[i].runs * each.bytes_received[view[side].rank],
      0,
    );
    return html(
      "span",
      { class: `costs ${side}` },
      isPair() && (rewrites.size > 0 || received > 0) && html("b", {}, side),
      [...rewrites].map(badge),
      received > 0 && html("span", { class: "muted" }, inBytes(received)),
    );
  };
  return collapsible(
    module.path,
    {
      class: `module${isChanged ? "" : " quiet"}`,
      "data-path": module.path.slice(1),
      open: isOpen(module),
    },
    [
      html("span", { class: "name code" }, name),
      module.nodes.some(isWrong) && badge("wrong"),
      shownSides().map(costs),
      html("span", { class: "figure" }, count),
    ],
    () => drawItems(module.items),
  );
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
  const open = Boolean(view.open[run[0].index] ?? (view.search && isFew));
  return collapsible(run[0].index, { class: "fold", open }, summary, () => run.map(drawNode));
}

function drawNode(node) {
  const [old, now] = SIDES.map((name) => codeOf(node, view[name]));
  const copies = (view.fold && repeatCounts.get(node.index)) || [];
  const runs = copies.reduce((sum, each) => sum + each.runs, node.runs);
  const notes = [
    node.source,
    node.call > 1 && `call ${node.call}`,
    runs > 1 && `runs ${runs}×`,
  ];
  const side = (name, kind, lines, others) =>
    html(
      "div",
      { class: kind },
      html(
        "div",
        {},
        isPair() && [
          html("div", { class: `head ${name}` }, html("b", {}, name), drawCosts(node, view[name])),
          drawReasons(node, view[name]),
        ],
      ),
      drawCode(lines, new Set(others)),
    );
  const choose = () => commit({ node: node.index }, { isStep: true });
  return html(
    "article",
    { class: "node", ...pressable(`node-${node.index}`, choose) },
    html(
      "div",
      { class: "head" },
      html("strong", { class: "code" }, node.name),
      html("span", { class: "muted" }, notes.filter(Boolean).join(" · ")),
      !isPair() && drawCosts(node, view.after),
    ),
    !isPair() && drawReasons(node, view.after),
    html("div", { class: "sides" }, [
      side("before", "removed", old, now),
      side("after", "added", now, old),
    ]),
  );
}

function drawCosts(node, side) {
  const own = reportOf(node, side);
  const senders = own.senders[side.rank];
  const error = own.error === null ? "infinite" : own.error && own.error.toExponential(1);
  const figures = [
    (own.wrong || own.error !== null) && `error ${error}`,
    senders.length && `receives ${inBytes(own.bytes_received[side.rank])}`,
    `holds ${inBytes(own.memory[side.rank])}`,
  ];
  return [
    own.wrong && badge("wrong"),
    own.rewrites.map(badge),
    html("span", { class: "figure" }, figures.filter(Boolean).join(" · ")),
  ];
}

function drawReasons(node, side) {
  const { reasons, layouts } = reportOf(node, side);
  const why = reasons.join("; ");
  const facts = factsOf(node, side).join("; ");
  return html(
    "div",
    { class: "why" },
    why &&
      html("p", {}, why.replace(/^[a-z](?=[a-z]* )/, (c) => c.toUpperCase()).replace(/\.?$/, ".")),
    facts && html("p", { class: "facts" }, facts),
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
    const unfold = () => {
      listing.closest(".node").focus({ preventScroll: true });
      showAll();
    };
    const more = button(false, unfold, {}, `⋯ ${lines.length - 10} more lines`);
    listing.append(...lines.slice(0, 5).map(drawLine), more, ...lines.slice(-5).map(drawLine));
  }
  return listing;
}
