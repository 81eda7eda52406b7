// Draws the controls, and turns the reader's input into a new view.

function drawControls() {
  if (byId("search").value !== view.search) byId("search").value = view.search;
  byId("rewrite").value = view.rewrite;
  byId("fold").checked = view.fold;
  byId("hits").textContent = view.search.trim() && hitsText();
  drawPickers();
}

function hitsText() {
  const place = hits().indexOf(selected());
  return (place >= 0 ? `${place + 1} of ` : "") + plural(hits().length, "hit");
}

const drawPickers = following(SIDES, () => {
  for (const name of SIDES) {
    const side = view[name];
    const picker = (key, labels, values = [...labels.keys()]) =>
      html(
        "select",
        {
          id: `${name}-${key}`,
          "aria-label": `${key} ${name}`,
          onchange: ({ target }) =>
            change(sidesAfter(name, { [key]: values[target.selectedIndex] })),
        },
        values.map((value, place) =>
          html("option", { value, selected: value === side[key] }, labels[place]),
        ),
      );
    const ranks = report.variants[side.variant].work.map((_, rank) => `rank ${rank}`);
    const variants = report.variants.map((variant) => variant.label);
    byId(name).replaceChildren(
      html("b", {}, name),
      picker("stage", STAGES, STAGES),
      picker("rank", ranks),
      variants.length > 1 ? picker("variant", variants) : "",
    );
  }
});

/** Draw the page from the view. Whatever had the focus keeps it, by its id. */
function draw() {
  const focused = document.activeElement?.id;
  drawSummary();
  drawControls();
  drawTree();
  drawSelection();
  drawGrid();
  drawMemory();
  if (focused) byId(focused)?.focus({ preventScroll: true });
}

/** Change the view. The element `anchor` stays where it is on the screen. */
function commit(changes, { anchor, isStep = false } = {}) {
  const top = () => byId(anchor)?.getBoundingClientRect().top;
  const before = top();
  view = { ...view, ...changes };
  draw();
  scrollBy(0, top() - before || 0);
  const url = urlOfView();
  if (isStep && url !== location.hash) history.pushState(null, "", url);
  else history.replaceState(null, "", url);
}

let hasTyped = false;

/** The keys that one control gets in a row make one step, which the first of them begins. */
function isFirstKey() {
  const isFirst = !hasTyped;
  hasTyped = true;
  return isFirst;
}

/** Change what is shown, as a step that Back undoes. The selected node stays in view. */
function change(changes, { isStep = true, isNewFilter = false } = {}) {
  view = { ...view, ...changes };
  const isListed = !isNewFilter && matchingNodes().includes(selected());
  const node = isListed ? selected() : firstOfInterest();
  const anchor = `node-${node?.index}`;
  commit(node ? { node: node.index, open: openedFor(node) } : {}, { anchor, isStep });
  bringIntoView(byId(anchor));
}

function bringIntoView(element) {
  if (!element) return;
  const controls = byId("controls").getBoundingClientRect();
  element.style.scrollMarginTop = `${controls.height + 8}px`;
  const below = parseFloat(getComputedStyle(element).scrollMarginBottom);
  const isTall = element.offsetHeight > innerHeight - controls.height - below;
  element.scrollIntoView({ block: isTall ? "start" : "nearest" });
}

function filterBy(filters, isStep = true) {
  const { search, rewrite } = { ...view, ...filters };
  change({ ...filters, open: {}, all: null }, { isStep, isNewFilter: Boolean(search || rewrite) });
}

/** Select a node wherever it is, and drop filters that hide it. */
function reveal(node, isStep = true) {
  const filters = matchingNodes().includes(node) ? {} : { search: "", rewrite: "" };
  change({ ...filters, node: node.index }, { isStep });
}

function followUrl() {
  view = viewInUrl();
  if (view.node === null) {
    const node = firstOfInterest();
    commit(node ? { node: node.index, open: openedFor(node) } : {});
  } else {
    draw();
    bringIntoView(byId(`node-${view.node}`));
  }
}

function listen() {
  byId("search").oninput = ({ target }) => filterBy({ search: target.value }, isFirstKey());
  byId("search").onkeydown = (event) => {
    if (event.key !== "Enter" || !hits().length) return;
    const next = hits().indexOf(selected()) + (event.shiftKey ? -1 : 1);
    reveal(hits().at(next % hits().length), isFirstKey());
  };
  byId("rewrite").onchange = ({ target }) => filterBy({ rewrite: target.value });
  byId("fold").onchange = ({ target }) => change({ fold: target.checked });
  byId("expand").onclick = () => change({ open: {}, all: true });
  byId("collapse").onclick = () => commit({ open: {}, all: false }, { isStep: true });
  addEventListener("keydown", (event) => {
    if (event.key !== "/" || event.target === byId("search")) return;
    event.preventDefault();
    byId("search").focus();
  });
  // The browser would leave what Tab reaches under the controls, which stay at the top.
  addEventListener("keyup", ({ key, target }) => {
    if (key === "Tab" && byId("tree").contains(target)) bringIntoView(target);
  });
  for (const type of ["focusout", "popstate"]) addEventListener(type, () => (hasTyped = false));
  addEventListener("popstate", followUrl);
}

function start() {
  const { variants, inputs, result } = report;
  const runsOf = (role) =>
    report.graphs.reduce((sum, each) => sum + (each.role === role ? each.runs : 0), 0);
  const [graphs, chunks] = ["graph", "chunk"].map(runsOf);
  const facts = [
    result ? `${inputs} → ${result}` : inputs,
    variants.length === 1 && variants[0].label,
    graphs > 1 && `${graphs} graphs`,
    chunks > 0 && `${chunks} chunks`,
  ];
  byId("subtitle").textContent = facts.filter(Boolean).join(" · ");
  byId("rewrite").append(
    html("option", { value: "" }, "All rewrites"),
    ...REWRITES.map((name) => html("option", { value: name }, name)),
  );
  history.scrollRestoration = "manual";
  drawVerdicts();
  drawLegend();
  listen();
  followUrl();
}

start();
