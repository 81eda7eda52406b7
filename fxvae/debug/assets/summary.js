// Draws what stands above the tree: the numeric check, the totals, each rank's costs, the legend.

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
          culprit && button(false, () => reveal(culprit), {}, "Show the node"),
        ),
        variant.divergence && heatMap(variant.divergence),
      );
    }),
  );
}

function drawLegend() {
  const entries = REWRITES.flatMap((name) => [
    html("dt", {}, badge(name)),
    html("dd", {}, report.legend[name]),
  ]);
  byId("legend").lastChild.replaceChildren(...entries);
}

const drawSummary = following(["before", "after", "rewrite"], () => {
  byId("summary").replaceChildren(...report.variants.map(drawVariant));
});

function drawVariant(variant, number) {
  const total = (value, meaning) =>
    html("div", { class: "total muted" }, html("b", {}, value), meaning);
  const chip = ([name, counts], place) =>
    button(
      `chip-${number}-${place}`,
      () => filterBy({ rewrite: view.rewrite === name ? "" : name }),
      {
        class: `badge ${kindOf(name)}`,
        "aria-pressed": String(view.rewrite === name),
        title: `${report.legend[name]} ${plural(counts.collectives, "collective")}.`,
      },
      `${name} `,
      html("b", {}, counts.nodes),
      largest(counts.bytes_received) > 0 && ` · ${inBytes(largest(counts.bytes_received))}`,
    );
  const unsplit = inBytes(variant.unsplit_peak_memory);
  return html(
    "div",
    { class: "card variant" },
    html(
      "div",
      {},
      report.variants.length > 1 && html("h2", {}, variant.label),
      html(
        "div",
        { class: "totals" },
        total(variant.grid.join(" × "), `grid of ${plural(variant.world_size, "rank")}`),
        total(variant.work_share.toFixed(3), "even shares of work, on the busiest rank"),
        total(variant.collectives.toLocaleString("en"), "collectives on each rank"),
        total(inBytes(largest(variant.peak_memory)), `predicted peak; unsplit ${unsplit}`),
      ),
      html("div", { class: "chips" }, Object.entries(variant.rewrites).map(chip)),
      variant.notes.map((note) => html("p", { class: "note muted" }, note)),
      variant.warnings.map((warning) => html("p", { class: "warning" }, warning)),
    ),
    drawRanks(variant, number),
  );
}

function drawRanks(variant, number) {
  const allWork = variant.work.reduce((sum, work) => sum + work) || 1;
  const bytes = (numbers) => largest(numbers) > 0 && numbers.map(inBytes);
  const columns = [
    ["work", variant.work.map((work) => `${((100 * work) / allWork).toFixed(1)}%`)],
    ["received", variant.bytes_received.map(inBytes)],
    ["peak", variant.peak_memory.map(inBytes)],
    ["prepared", bytes(variant.prepared_weights)],
    ["left sharded", bytes(variant.sharded_state)],
  ].filter(([, cells]) => cells);
  const row = (_, rank) => {
    const sides = shownSides().filter(
      (name) => view[name].variant === number && view[name].rank === rank,
    );
    const show = () => change(sidesShowing(number, rank));
    const compare = () => change(sidesComparing(number, rank));
    const other = shownRank(number);
    const state = { title: `Compare rank ${rank} with rank ${other}`, disabled: rank === other };
    return html(
      "tr",
      { class: sides.join(" ") },
      html("th", { scope: "row" }, button(`show-${number}-${rank}`, show, {}, `rank ${rank}`)),
      columns.map(([, cells]) => html("td", {}, cells[rank])),
      html("td", {}, button(`compare-${number}-${rank}`, compare, state, "compare")),
    );
  };
  const titles = ["", ...columns.map(([title]) => title), ""];
  const head = html("tr", {}, titles.map((title) => html("th", { scope: "col" }, title)));
  const table = html("table", { "aria-label": "Costs by rank" }, head, variant.work.map(row));
  return html("div", { class: "ranks" }, table);
}
