// Draws the grid with its cuts and halos, memory over time, and the heat map of errors.

const MARGIN = { left: 34, top: 20, right: 14, bottom: 4 };

/** A frame for a plane, with its cuts labelled. Extreme shapes are stretched. */
function frame(plane, label, tallest = 250) {
  const [rows, columns] = plane.cuts.map((cuts) => cuts.at(-1));
  const ratio = Math.min(Math.max(rows / columns, 0.35), 2);
  const width = Math.min(330, tallest / ratio);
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
    { viewBox, role: "group", "aria-label": label },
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

const sideText = (name) => (isPair() ? `${name}, rank ` : "Rank ") + view[name].rank;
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
  const node = matchingNodes().includes(selected()) && selected();
  const mapOf = (name) => node && report.pictures[reportOf(node, view[name]).picture];
  const titled = mapOf("after") ?? mapOf("before");
  const shape = html("span", { class: "muted" }, titled && ` [${titled.shape}]`);
  byId("grid-title").replaceChildren(node ? titleOf(node) : "No node is selected.", shape);
  const drawSide = (name) =>
    html(
      "figure",
      { class: name },
      mapOf(name) && shardMap(mapOf(name), name),
      html("figcaption", { class: "muted" }, shardCaption(node, mapOf(name), name)),
    );
  byId("grid").replaceChildren(...(node ? shownSides().map(drawSide) : []));
}

function shardCaption(node, map, name) {
  const side = view[name];
  const { rank } = side;
  const { senders, bytes_received: received } = reportOf(node, side);
  const line = (kind, text) => html("span", {}, html("span", { class: `key ${kind}` }), text);
  const own = map?.tiles[rank];
  const owns = `${sideText(name)} owns ${own ? spanText(own) : "nothing"}.`;
  const receives = `It receives ${inBytes(received[rank])} from ${ranksText(senders[rank])}.`;
  return [
    map ? line("own", owns) : `${sideText(name)} has no tensor for this node.`,
    senders[rank].length ? line("halo", receives) : "",
  ];
}

function shardMap(map, name) {
  const { rank } = view[name];
  const { figure, box, cutLines } = frame(map, "The shards of all ranks", isPair() ? 150 : 250);
  const owners = Map.groupBy(map.tiles.keys(), (each) => String(map.tiles[each]));
  const labels = [];
  for (const ranks of owners.values()) {
    const shard = map.tiles[ranks[0]];
    if (!shard) continue;
    const shape = box(shard);
    const isOwn = ranks.includes(rank);
    const label = ranks.length > 1 && owners.size === 1 ? "every rank" : ranks.join(" ");
    const attributes = { class: `shard${isOwn ? " own" : ""}`, "data-rank": ranks[0], ...shape };
    const tip = svg("title", {}, `Rank ${ranks.join(", ")}: ${spanText(shard)}`);
    const choose = () => change(sidesAfter(name, { rank: ranks[0] }));
    const asButton = { role: "button", ...pressable(`shard-${name}-${ranks[0]}`, choose) };
    figure.append(svg("rect", { ...attributes, ...asButton }, tip));
    const centre = { x: shape.x + shape.width / 2, y: shape.y + shape.height / 2 + 4 };
    if (Math.min(shape.width, shape.height) > 11) {
      labels.push(svg("text", { class: `owner middle${isOwn ? " own" : ""}`, ...centre }, label));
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
  return figure;
}

const PLOT = { left: 56, top: 8, width: 314, height: 110 };
/** A click on the curve takes the highest node within this many pixels. */
const REACH = 4;
/** How far outside the plot a click still counts. The peak touches its top, and often its end. */
const OVERHANG = 8;

/** For each side that is shown, the bytes that its rank holds at each node. */
const memoryCurves = following(SIDES, () =>
  shownSides().map((name) => {
    const curve = report.nodes.map((node) => reportOf(node, view[name]).memory[view[name].rank]);
    return { name, curve, peak: report.nodes[curve.indexOf(largest(curve))] };
  }),
);

function highestNear({ currentTarget, clientX }) {
  const bounds = currentTarget.getBoundingClientRect();
  const scale = bounds.width / (PLOT.width + 2 * OVERHANG);
  const [left, width] = [bounds.left + OVERHANG * scale, PLOT.width * scale];
  const count = report.nodes.length;
  const [first, middle, last] = [-REACH, 0, REACH].map((offset) =>
    Math.min(Math.max(Math.floor(((clientX + offset - left) / width) * count), 0), count - 1),
  );
  const height = ({ index }) => largest(memoryCurves().map(({ curve }) => curve[index]));
  const isPeak = (node) => memoryCurves().some(({ peak }) => peak === node);
  const isBetter = (a, b) => height(a) > height(b) || (height(a) === height(b) && isPeak(a));
  const near = report.nodes.slice(first, last + 1);
  return near.reduce((best, node) => (isBetter(node, best) ? node : best), report.nodes[middle]);
}

function stepAlongCurve(event) {
  const last = report.nodes.length - 1;
  const index = {
    ArrowLeft: Math.max(view.node - 1, 0),
    ArrowRight: Math.min(view.node + 1, last),
    Home: 0,
    End: last,
    Enter: memoryCurves().at(-1).peak.index,
  }[event.key];
  if (index === undefined) return;
  event.preventDefault();
  reveal(report.nodes[index], isFirstKey());
}

function sayMemoryAt(node) {
  const held = memoryCurves().map(
    ({ name, curve }) => inBytes(curve[node.index]) + (isPair() ? ` ${name}` : ""),
  );
  byId("memory-here").textContent = `${held.join(", ")} at ${node.name}`;
}

function drawMemory() {
  drawCurves();
  const node = selected() ?? report.nodes[0];
  const x = PLOT.left + ((node.index + 0.5) / report.nodes.length) * PLOT.width;
  fill(byId("memory-marker"), { x1: x, x2: x }, []);
  fill(byId("memory-sensor"), { "aria-valuenow": node.index, "aria-valuetext": node.name }, []);
  sayMemoryAt(node);
}

const drawCurves = following(SIDES, () => {
  const { left, top, width, height } = PLOT;
  const curves = memoryCurves();
  const most = largest(curves.map(({ curve }) => largest(curve))) || 1;
  const x = (index) => left + (index / report.nodes.length) * width;
  const y = (bytes) => top + height - (bytes / most) * height;
  const outline = (curve) =>
    `M${left},${y(0)}${curve.map((bytes, i) => `V${y(bytes)}H${x(i + 1)}`).join("")}V${y(0)}`;
  byId("memory").replaceChildren(
    svg(
      "svg",
      { viewBox: `0 0 378 ${top + height + 18}` },
      [0, most / 2, most].map((bytes) => [
        svg("line", { class: "rule", x1: left, x2: left + width, y1: y(bytes), y2: y(bytes) }),
        svg("text", { class: "tick end", x: left - 5, y: y(bytes) + 3 }, inBytes(bytes)),
      ]),
      curves.map(({ name, curve }) => svg("path", { class: `curve ${name}`, d: outline(curve) })),
      svg("line", { id: "memory-marker", class: "marker", y1: top, y2: y(0) }),
      svg("text", { class: "tick", x: left, y: y(0) + 14 }, "first node"),
      svg("text", { class: "tick end", x: left + width, y: y(0) + 14 }, "last node"),
      svg("rect", {
        ...{ id: "memory-sensor", class: "sensor", y: top - OVERHANG, height: height + 2 * OVERHANG },
        ...{ x: left - OVERHANG, width: width + 2 * OVERHANG },
        ...{ tabindex: 0, role: "slider", "aria-valuemax": report.nodes.length - 1 },
        "aria-label": "Memory over time. Arrows move along it, and Enter goes to the peak.",
        onmousemove: (event) => sayMemoryAt(highestNear(event)),
        onmouseleave: drawMemory,
        onclick: (event) => reveal(highestNear(event)),
        onkeydown: stepAlongCurve,
      }),
    ),
  );
  const caption = ({ name, curve, peak }) =>
    html(
      "p",
      {},
      html("span", { class: `key ${name}` }),
      `${sideText(name)} peaks at ${inBytes(curve[peak.index])} in `,
      button(`peak-${name}`, () => reveal(peak), { class: "link" }, titleOf(peak)),
    );
  byId("memory-note").replaceChildren(...curves.map(caption));
});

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
