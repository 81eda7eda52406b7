// Draws the grid with its cuts and halos, memory over time, and the heat map of errors.

const MARGIN = { left: 34, top: 20, right: 14, bottom: 4 };

/** A frame for a plane of rows and columns, with its cuts labelled. Extreme shapes are stretched. */
function frame(plane, label) {
  const [rows, columns] = plane.cuts.map((cuts) => cuts.at(-1));
  const ratio = Math.min(Math.max(rows / columns, 0.35), 2);
  const width = Math.min(330, 250 / ratio);
  const height = width * ratio;
  const left = MARGIN.left + (330 - width) / 2;
  const x = (column) => left + (column / columns) * width;
  const y = (row) => MARGIN.top + (row / rows) * height;

  const legible = (cuts, place, room) => {
    let last = -Infinity;
    const fits = (cut) => place(cut) - last >= room && place(cuts.at(-1)) - place(cut) >= room;
    return [...new Set(cuts)].filter((cut) => {
      if (cut !== cuts.at(-1) && !fits(cut)) return false;
      last = place(cut);
      return true;
    });
  };
  const viewBox = [0, 0, MARGIN.left + 330 + MARGIN.right, y(rows) + MARGIN.bottom].join(" ");
  const figure = svg(
    "svg",
    { viewBox, role: "img", "aria-label": label },
    legible(plane.cuts[0], y, 11).map((cut) =>
      svg("text", { class: "tick end", x: left - 5, y: y(cut) + 3 }, cut),
    ),
    legible(plane.cuts[1], x, 26).map((cut) =>
      svg("text", { class: "tick middle", x: x(cut), y: MARGIN.top - 6 }, cut),
    ),
  );
  const box = ([top, bottom, first, last]) => ({
    x: x(first),
    y: y(top),
    width: x(last) - x(first),
    height: y(bottom) - y(top),
  });
  const cutLines = () => [
    ...plane.cuts[0]
      .slice(1, -1)
      .map((cut) =>
        svg("line", { class: "cut", x1: x(0), x2: x(columns), y1: y(cut), y2: y(cut) }),
      ),
    ...plane.cuts[1]
      .slice(1, -1)
      .map((cut) => svg("line", { class: "cut", x1: x(cut), x2: x(cut), y1: y(0), y2: y(rows) })),
  ];
  return { figure, box, cutLines, rows, columns };
}

const spanText = ([top, bottom, left, right]) => `rows ${top}:${bottom}, columns ${left}:${right}`;

/** One row of a thousand would be invisible, so a thin halo grows away from the rank's shard. */
function thickened(halo, shard) {
  const shape = { ...halo };
  for (const [start, size] of [
    ["x", "width"],
    ["y", "height"],
  ]) {
    const missing = Math.max(7 - shape[size], 0);
    if (shard && shape[start] < shard[start]) shape[start] -= missing;
    shape[size] += missing;
  }
  return shape;
}

function drawGrid() {
  const node = state.selected;
  const nodeReport = reportOf(node);
  const map = report.pictures[nodeReport.picture];
  const shape = map ? ` [${map.shape}]` : "";
  byId("grid-title").replaceChildren(titleOf(node), html("span", { class: "muted" }, shape));
  if (!map) {
    byId("grid").replaceChildren();
    byId("grid-note").textContent = "This node has no tensor of its own once the graph is sharded.";
    return;
  }
  const rank = state.after.rank;
  const { figure, box, cutLines } = frame(map, "The shards of all ranks");
  const owners = Map.groupBy(map.tiles.keys(), (each) => String(map.tiles[each]));
  const labels = [];
  for (const ranks of owners.values()) {
    const shard = map.tiles[ranks[0]];
    if (!shard) continue;
    const shape = box(shard);
    const isOwn = ranks.includes(rank);
    const name = ranks.length > 1 && owners.size === 1 ? "every rank" : ranks.join(" ");
    const attributes = { class: `shard${isOwn ? " own" : ""}`, "data-rank": ranks[0], ...shape };
    const tip = svg("title", {}, `Rank ${ranks.join(", ")}: ${spanText(shard)}`);
    figure.append(svg("rect", { ...attributes, onclick: () => chooseRank(ranks[0]) }, tip));
    const centre = { x: shape.x + shape.width / 2, y: shape.y + shape.height / 2 + 4 };
    if (Math.min(shape.width, shape.height) > 11) {
      labels.push(svg("text", { class: `owner middle${isOwn ? " own" : ""}`, ...centre }, name));
    }
  }
  const own = map.tiles[rank];
  const halosOf = (each, attributes) =>
    map.halos[each].map((halo) => {
      const shard = map.tiles[each];
      return svg("rect", { ...attributes, ...thickened(box(halo.box), shard && box(shard)) });
    });
  // Those of the other ranks are drawn faintly, unless they would cover this rank's shard.
  const isGather = map.halos.flat().some((halo) => String(halo.box) === String(own));
  const elsewhere = isGather ? [] : map.tiles.map((_, each) => halosOf(each, {}));
  figure.append(
    svg("g", { class: "elsewhere" }, elsewhere),
    ...halosOf(rank, { class: "halo" }),
    ...cutLines(),
    ...labels,
  );
  byId("grid").replaceChildren(figure);

  const senders = [...new Set(map.halos[rank].map((halo) => halo.from))];
  const key = (kind) => html("span", { class: `key ${kind}` });
  byId("grid-note").replaceChildren(
    key("own"),
    `Rank ${rank} owns ${own ? spanText(own) : "nothing"}.`,
    ...(senders.length
      ? [
          html("br"),
          key("halo"),
          `It reads from ${senders.length > 1 ? "ranks" : "rank"} `,
          `${senders.join(", ")}: ${inBytes(nodeReport.bytes_received[rank])} in all.`,
        ]
      : []),
  );
}

function drawMemory() {
  const [left, top, width, height] = [56, 8, 314, 110];
  const { before, after } = state;
  const isPair = before.variant !== after.variant || before.rank !== after.rank;
  const curves = (isPair ? [before, after] : [after]).map((side) =>
    report.nodes.map((node) => reportOf(node, side).memory[side.rank]),
  );
  const peak = largest(curves.flat()) || 1;
  const x = (index) => left + (index / report.nodes.length) * width;
  const y = (bytes) => top + height - (bytes / peak) * height;
  const outline = (curve) =>
    `M${left},${y(0)}${curve.map((bytes, i) => `V${y(bytes)}H${x(i + 1)}`).join("")}V${y(0)}`;

  const own = curves.at(-1);
  const nodeAt = (event) => {
    const bounds = event.currentTarget.getBoundingClientRect();
    const index = Math.floor(((event.clientX - bounds.left) / bounds.width) * own.length);
    return report.nodes[Math.min(Math.max(index, 0), own.length - 1)];
  };
  const say = (what, node) => {
    byId("memory-note").textContent = `${what} ${inBytes(own[node.index])} in ${titleOf(node)}`;
  };
  const sayPeak = () => say(`Rank ${after.rank} peaks at`, report.nodes[own.indexOf(largest(own))]);
  const marker = x(state.selected.index + 0.5);
  byId("memory").replaceChildren(
    svg(
      "svg",
      { viewBox: `0 0 378 ${top + height + 18}`, role: "img", "aria-label": "Memory over time" },
      [0, peak / 2, peak].map((bytes) => [
        svg("line", { class: "rule", x1: left, x2: left + width, y1: y(bytes), y2: y(bytes) }),
        svg("text", { class: "tick end", x: left - 5, y: y(bytes) + 3 }, inBytes(bytes)),
      ]),
      isPair && svg("path", { class: "curve before", d: outline(curves[0]) }),
      svg("path", { class: "curve", d: outline(own) }),
      svg("line", { class: "marker", x1: marker, x2: marker, y1: top, y2: y(0) }),
      svg("text", { class: "tick", x: left, y: y(0) + 14 }, "first node"),
      svg("text", { class: "tick end", x: left + width, y: y(0) + 14 }, "last node"),
      svg("rect", {
        class: "sensor",
        x: left,
        y: top,
        width,
        height,
        onmousemove: (event) => say(`Rank ${after.rank} holds`, nodeAt(event)),
        onmouseleave: sayPeak,
        onclick: (event) => reveal(nodeAt(event)),
      }),
    ),
  );
  sayPeak();
}

/** Errors past the tolerance, on a scale from yellow to red that is logarithmic. */
function heatMap({ heat, tolerance }) {
  const { figure, box, cutLines, rows, columns } = frame(heat, "Heat map of the errors");
  const worst = largest(heat.errors.flat().filter((error) => error !== null));
  const floor = tolerance || worst / 1000;
  const colour = (error) => {
    if (error === null) return "hsl(290 70% 45%)";
    const level = Math.max(Math.log(error / floor) / Math.log(worst / floor), 0);
    return `hsl(${50 * (1 - level)} 90% ${62 - 16 * level}%)`;
  };
  figure.append(svg("rect", { class: "clean", ...box([0, rows, 0, columns]) }));
  const [tall, wide] = heat.cell;
  heat.errors.forEach((line, i) =>
    line.forEach((error, j) => {
      if (error !== null && error <= tolerance) return;
      const span = [
        i * tall,
        Math.min((i + 1) * tall, rows),
        j * wide,
        Math.min((j + 1) * wide, columns),
      ];
      const tip = svg("title", {}, `${spanText(span)}: ${error ?? "NaN or infinite"}`);
      figure.append(svg("rect", { class: "hot", fill: colour(error), ...box(span) }, tip));
    }),
  );
  figure.append(...cutLines());
  const scale = [floor.toExponential(0), html("span", { class: "scale" }), worst.toExponential(1)];
  const hasInfinite = heat.errors.flat().includes(null);
  return html(
    "figure",
    { class: "heat" },
    figure,
    html(
      "figcaption",
      { class: "muted" },
      worst > 0 && scale,
      hasInfinite && " Purple is NaN or infinite.",
    ),
  );
}
