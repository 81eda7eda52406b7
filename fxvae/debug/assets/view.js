// The view: all that the reader has chosen. It lives in the URL, and the page is drawn from it.

const FIRST_VIEW = {
  before: report.view.before,
  after: report.view.after,
  search: report.view.module ?? "",
  rewrite: report.view.rewrite ?? "",
  fold: report.view.fold,
  /** The index of the node that the figures are about. */
  node: null,
  /** Whether modules are open, by path, and folded runs, by the index of their first node. */
  open: {},
  /** The same for all other modules. With null, a filter opens those that have few hits. */
  all: null,
};
const REWRITES = [
  ...new Set([report.view.rewrite, ...report.variants.flatMap((v) => Object.keys(v.rewrites))]),
].filter(Boolean);

let view;

const isSide = (side) =>
  STAGES.includes(side?.stage) &&
  [side.variant, side.rank].every((number) => Number.isInteger(number) && number >= 0) &&
  side.rank < report.variants[side.variant]?.world_size;

/** A link may be edited, or be that of another report, so only what fits this one is taken. */
const FITS = {
  before: isSide,
  after: isSide,
  search: (text) => typeof text === "string",
  rewrite: (name) => name === "" || REWRITES.includes(name),
  fold: (flag) => typeof flag === "boolean",
  node: (index) => Number.isInteger(index) && index in report.nodes,
  open: (table) => table?.constructor === Object,
  all: (flag) => typeof flag === "boolean",
};

function viewInUrl() {
  const found = { ...FIRST_VIEW };
  const fields = new URLSearchParams(location.hash.slice(1));
  for (const [name, fits] of Object.entries(FITS)) {
    try {
      const value = JSON.parse(fields.get(name));
      if (fits(value)) found[name] = value;
    } catch {
      // That part of the link is damaged.
    }
  }
  return found;
}

function urlOfView() {
  const fields = Object.entries(view).map(([name, value]) => [name, JSON.stringify(value)]);
  const own = fields.filter(([name, text]) => text !== JSON.stringify(FIRST_VIEW[name]));
  return `#${new URLSearchParams(own)}`;
}

/** Returns `compute`, which runs again only when one of these fields of the view has changed. */
function following(fields, compute) {
  let key, value;
  return () => {
    const now = JSON.stringify(fields.map((name) => view[name]));
    if (now !== key) [key, value] = [now, compute()];
    return value;
  };
}

const selected = () => report.nodes[view.node];
/** Whether the sides are two ranks or two plans, and not just two stages of one. */
const isPair = () =>
  view.before.variant !== view.after.variant || view.before.rank !== view.after.rank;
const shownSides = () => (isPair() ? SIDES : ["after"]);
const differs = (node) => String(codeOf(node, view.before)) !== String(codeOf(node, view.after));

/** Why a node is folded away, or null if it is not. The text form decides alike. */
function foldedAs(node) {
  if (!view.fold || isWrong(node)) return null;
  const isUnchanged = node.fates.every((each) => each.plain) || !differs(node);
  if (isUnchanged && !view.rewrite) return "unchanged";
  return node.repeats === null ? null : "repeated";
}

const matchingNodes = following(["before", "after", "search", "rewrite"], () => {
  const words = view.search.split(/\s+/).filter(Boolean);
  const patterns = words.map((word) => word.toLowerCase().split("*"));
  const matches = (text, parts) => {
    let at = 0;
    return parts.every((part) => {
      const found = text.indexOf(part, at);
      at = found + part.length;
      return found >= 0;
    });
  };
  return report.nodes.filter((node) => {
    const rewrites = node.fates.flatMap((each) => each.rewrites);
    if (view.rewrite && !rewrites.includes(view.rewrite)) return false;
    if (!patterns.length) return true;
    const own = SIDES.flatMap((name) => [
      ...codeOf(node, view[name]),
      ...factsOf(node, view[name]),
    ]);
    const texts = [node.module, node.name, node.op, node.source, ...rewrites, ...own];
    return patterns.every((parts) => texts.some((text) => matches(text.toLowerCase(), parts)));
  });
});

/** What the compiler makes of a node on one side. */
function factsOf(node, side) {
  const own = reportOf(node, side);
  return [
    own.algorithm && `${own.algorithm} convolution`,
    own.winograd_error && `its form rounds by ${own.winograd_error.toExponential(1)}`,
    ...own.compiled[side.rank],
    own.stays_sharded && "stays sharded",
  ].filter(Boolean);
}

/** The first hit of a filter; or else the first wrong node, or change that moves data. */
function firstOfInterest() {
  const nodes = matchingNodes();
  if (view.search || view.rewrite) return nodes[0];
  const changed = nodes.filter((node) => !foldedAs(node));
  const moves = (node) => reportOf(node, view.after).collectives.length > 0;
  return nodes.find(isWrong) ?? changed.find(moves) ?? changed[0] ?? nodes[0];
}

/** Both sides as they are once one has changed. They stay on one rank if they differ otherwise. */
function sidesAfter(name, changes) {
  const sides = { before: { ...view.before }, after: { ...view.after } };
  const { before, after } = sides;
  const hadOneRank = before.rank === after.rank;
  const [areTwoPlans, areTwoStages] = ["variant", "stage"].map((key) => before[key] !== after[key]);
  Object.assign(sides[name], changes);
  if ("rank" in changes && hadOneRank && (areTwoPlans || (areTwoStages && name === "after"))) {
    before.rank = after.rank = changes.rank;
  } else if ("rank" in changes && name === "before" && !isPerRank(before)) {
    before.stage = after.stage = isPerRank(after) ? after.stage : "planned";
  }
  if (!isPerRank(before)) before.rank = after.rank;
  for (const side of [before, after]) {
    side.rank = Math.min(side.rank, report.variants[side.variant].world_size - 1);
  }
  return sides;
}
