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

/** Whether each word of the search is in one of some texts. A `*` stands for anything. */
const searcher = following(["search"], () => {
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
  return (texts) =>
    patterns.every((parts) => texts.some((text) => matches(text.toLowerCase(), parts)));
});

const FILTERED = [...SIDES, "search", "rewrite"];

/** The nodes that pass the filters, in the order in which they run. */
const matchingNodes = following(FILTERED, () => {
  const isFoundIn = searcher();
  return report.nodes.filter((node) => {
    const rewrites = node.fates.flatMap((each) => each.rewrites);
    if (view.rewrite && !rewrites.includes(view.rewrite)) return false;
    if (!view.search) return true;
    const own = SIDES.flatMap((name) => [
      ...codeOf(node, view[name]),
      ...reportOf(node, view[name]).reasons,
      ...factsOf(node, view[name]),
    ]);
    return isFoundIn([node.module, node.name, node.op, node.source, ...rewrites, ...own]);
  });
});

/** The same, best first: nodes with a rewrite, and within each kind those that the search names. */
const hits = following(FILTERED, () => {
  const isFoundIn = searcher();
  const isPlain = (node) => SIDES.every((name) => reportOf(node, view[name]).plain);
  const place = (node) => (isPlain(node) ? 2 : 0) + (isFoundIn([node.name, node.op]) ? 0 : 1);
  const groups = Map.groupBy(matchingNodes(), place);
  return [0, 1, 2, 3].flatMap((each) => groups.get(each) ?? []);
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
  if (view.search || view.rewrite) return hits()[0];
  const nodes = matchingNodes();
  const changed = nodes.filter((node) => !foldedAs(node));
  const moves = (node) => reportOf(node, view.after).collectives.length > 0;
  return nodes.find(isWrong) ?? changed.find(moves) ?? changed[0] ?? nodes[0];
}

/** A side, with the nearest rank that its plan has. */
const withRank = (side, rank) => ({
  ...side,
  rank: Math.min(rank, report.variants[side.variant].world_size - 1),
});

/** Both sides as they are once one has changed. They stay on one rank if they differ otherwise. */
function sidesAfter(name, changes) {
  const sides = { before: { ...view.before }, after: { ...view.after } };
  const { before, after } = sides;
  const highest = Math.max(before.rank, after.rank);
  const hadOneRank = [before, after].every((side) => side.rank === withRank(side, highest).rank);
  const [areTwoPlans, areTwoStages] = ["variant", "stage"].map((key) => before[key] !== after[key]);
  Object.assign(sides[name], changes);
  if ("rank" in changes && hadOneRank && (areTwoPlans || (areTwoStages && name === "after"))) {
    before.rank = after.rank = changes.rank;
  } else if ("rank" in changes && name === "before" && !isPerRank(before)) {
    before.stage = after.stage = isPerRank(after) ? after.stage : "planned";
  }
  if (!isPerRank(before)) before.rank = after.rank;
  return { before: withRank(before, before.rank), after: withRank(after, after.rank) };
}

/** The name of a side that shows a plan, if either does. */
const sideOf = (variant) => SIDES.findLast((name) => view[name].variant === variant);

/** Both sides once a rank of a plan is chosen. A plan that is not shown comes back on its side. */
function sidesShowing(variant, rank) {
  if (sideOf(variant)) return sidesAfter(sideOf(variant), { rank });
  const [before, after] = SIDES.map((name, own) => withRank({ ...view[name], variant: own }, rank));
  return { before, after };
}

/** The rank of a plan that its other ranks are compared with. */
const shownRank = (variant) =>
  withRank({ variant }, view[sideOf(variant) ?? "after"].rank).rank;

/** Both sides for two ranks of one plan. */
function sidesComparing(variant, rank) {
  const stage = isPerRank(view.after) ? view.after.stage : "planned";
  return { before: { variant, stage, rank }, after: { variant, stage, rank: shownRank(variant) } };
}
