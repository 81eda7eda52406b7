// Draws the summary and the controls, and handles the reader's input.

function drawVerdicts() {
  const checked = report.variants.filter((variant) => variant.verdict);
  byId("verdicts").replaceChildren(
    ...checked.map((variant) => {
      const [first, ...rest] = variant.verdict.split("\n");
      const culprit = report.nodes.find(
        (node) => node.fates[report.variants.indexOf(variant)].wrong,
      );
      return html(
        "div",
        { class: `card verdict ${variant.divergence ? "bad" : "good"}` },
        html(
          "div",
          {},
          html(
            "h2",
            {},
            "Numeric check ",
            checked.length > 1 && html("span", { class: "muted" }, variant.label),
          ),
          html("p", {}, html("strong", {}, first)),
          rest.map((line) => html("p", {}, line)),
          culprit &&
            html("button", { type: "button", onclick: () => reveal(culprit) }, "Show the node"),
        ),
        variant.divergence && heatMap(variant.divergence),
      );
    }),
  );
}

function drawSummary() {
  byId("summary").replaceChildren(
    ...report.variants.map((variant) => {
      const figure = (value, meaning) =>
        html(
          "div",
          { class: "total" },
          html("b", {}, value),
          html("span", { class: "muted" }, meaning),
        );
      const chip = ([name, counts]) =>
        html(
          "button",
          {
            type: "button",
            class: `badge ${kindOf(name)}`,
            "aria-pressed": String(state.rewrite === name),
            title: `${plural(counts.collectives, "collective")}. Click to filter.`,
            onclick: () => update({ rewrite: state.rewrite === name ? "" : name }),
          },
          `${name} `,
          html("b", {}, counts.nodes),
          counts.collectives > 0 && ` · ${inBytes(largest(counts.bytes_received))}`,
        );
      return html(
        "div",
        { class: "card" },
        report.variants.length > 1 && html("h2", {}, variant.label),
        html(
          "div",
          { class: "totals" },
          figure(variant.grid.join(" × "), `grid of ${plural(variant.world_size, "rank")}`),
          figure(variant.work_share.toFixed(3), "of an even share of work"),
          figure(variant.collectives.toLocaleString("en"), "collectives"),
          figure(inBytes(largest(variant.bytes_received)), "most received"),
          figure(
            inBytes(largest(variant.peak_memory)),
            `predicted peak (unsplit: ${inBytes(variant.unsplit_peak_memory)})`,
          ),
        ),
        html("div", { class: "chips" }, Object.entries(variant.rewrites).map(chip)),
        variant.warnings.map((warning) => html("p", { class: "warning" }, warning)),
      );
    }),
  );
}

function drawSide(name) {
  const side = state[name];
  const picker = (key, choices, disabled = false) =>
    html(
      "select",
      {
        id: `${name}-${key}`,
        "aria-label": `${key} ${name}`,
        disabled,
        onchange: (event) => {
          changeSide(name, { [key]: choices[event.target.selectedIndex][0] });
          byId(`${name}-${key}`).focus();
        },
      },
      choices.map(([value, label]) =>
        html("option", { value, selected: value === side[key] }, label),
      ),
    );
  const ranks = [...Array(report.variants[side.variant].world_size).keys()];
  const variants = report.variants.map((variant, number) => [number, variant.label]);
  byId(name).replaceChildren(
    html("b", {}, name),
    picker(
      "stage",
      STAGES.map((stage) => [stage, stage]),
    ),
    ...(name === "after" || isPerRank(side)
      ? [
          picker(
            "rank",
            ranks.map((r) => [r, `rank ${r}`]),
          ),
        ]
      : []),
    ...(variants.length > 1 ? [picker("variant", variants)] : []),
  );
}

function changeSide(name, changes) {
  const { before, after } = state;
  const wasOneRank = before.rank === after.rank && before.stage !== after.stage;
  Object.assign(state[name], changes);
  // Two stages of one rank stay on one rank, as does a stage that has no rank.
  if (!isPerRank(before) || (wasOneRank && name === "after")) before.rank = after.rank;
  for (const side of [before, after]) {
    side.rank = Math.min(side.rank, report.variants[side.variant].world_size - 1);
  }
  update({});
}

const chooseRank = (rank) => changeSide("after", { rank });

/** Make a node the subject of the figures. */
function select(node) {
  document.querySelector(".node.selected")?.classList.remove("selected");
  byId(`node-${node.index}`)?.classList.add("selected");
  for (const module of document.querySelectorAll(".module[open]")) {
    state.open.set(`.${module.dataset.path}`, true);
  }
  state.selected = node;
  drawGrid();
  drawMemory();
}

/** Select a node wherever it is: open its modules, and drop filters that hide it. */
function reveal(node) {
  let path = "";
  for (const name of node.module.split(".")) state.open.set((path += `.${name}`), true);
  update({
    selected: node,
    ...(matchingNodes().includes(node) ? {} : { search: "", rewrite: "" }),
  });
  byId(`node-${node.index}`).scrollIntoView({ block: "center" });
}

function update(changes) {
  Object.assign(state, changes);
  byId("search").value = state.search;
  byId("rewrite").value = state.rewrite;
  byId("fold").checked = state.fold;
  drawSummary();
  drawSide("before");
  drawSide("after");
  drawTree();
  drawGrid();
  drawMemory();
}

/** The page opens at the first wrong node, or else at the first change that moves data. */
function firstOfInterest() {
  const nodes = matchingNodes();
  const changed = nodes.filter((node) => !foldedAs(node));
  const moves = (node) => reportOf(node).collectives.length > 0;
  return nodes.find(isWrong) ?? changed.find(moves) ?? changed[0] ?? nodes[0] ?? report.nodes[0];
}

function start() {
  const { variants, inputs, nodes } = report;
  const graphs = nodes.at(-1).graph + 1;
  const facts = [
    inputs,
    variants.length === 1 && variants[0].label,
    graphs > 1 && `${graphs} graphs`,
  ];
  byId("subtitle").textContent = facts.filter(Boolean).join(" · ");
  const rewrites = new Set(variants.flatMap((variant) => Object.keys(variant.rewrites)));
  if (state.rewrite) rewrites.add(state.rewrite);
  byId("rewrite").append(
    html("option", { value: "" }, "All rewrites"),
    ...[...rewrites].map((name) => html("option", { value: name }, name)),
  );

  const on = (id, event, changes) =>
    byId(id).addEventListener(event, ({ target }) => update(changes(target)));
  on("search", "input", (box) => ({ search: box.value, open: new Map(), all: null }));
  on("rewrite", "change", (list) => ({ rewrite: list.value, open: new Map(), all: null }));
  on("fold", "change", (box) => ({ fold: box.checked }));
  on("expand", "click", () => ({ open: new Map(), all: true }));
  on("collapse", "click", () => ({ open: new Map(), all: false }));
  document.addEventListener("keydown", (event) => {
    if (event.key !== "/" || event.target === byId("search")) return;
    event.preventDefault();
    byId("search").focus();
  });

  drawVerdicts();
  update({ selected: firstOfInterest() });
}

start();
