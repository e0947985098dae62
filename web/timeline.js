// A sandbox's turns, newest first: their branches, and each checkpoint inside the wait that hides it.
import { TURN_STATES, VERDICTS } from "./api.js";
import { chip, code, draw, duration, make } from "./dom.js";

/** @import {Journal, Turn} from "./api.js" */

const [LANE, ROW, MAX_LANES] = [16, 30, 12];

/**
 * @param {Turn[]} turns Newest first.
 * @param {number} head
 * @param {Journal} journal
 * @param {number | undefined} chosen
 * @param {(turn: number) => string} linkTo
 */
export function timeline(turns, head, journal, chosen, linkTo) {
  const rows = turns.flatMap((turn) => [...(journal.restores.get(turn.turn) ?? []), turn]);
  const spans = turns.map((it) =>
    it.parent === null ? 0 : (journal.waits.get(it.turn) ?? 0) + it.exposed_ms,
  );
  // One long pause must not flatten all the rest.
  const usual = spans.toSorted((a, b) => a - b)[Math.floor(spans.length * 0.9)] ?? 0;
  const scale = Math.max(usual, ...turns.map((it) => (it.parent === null ? 1 : it.checkpoint_ms)));
  const lines = rows.map((row) => {
    if (typeof row === "string") return make("li", { className: "restore" }, `↩ ${row}`);
    const outcome = VERDICTS[row.verdict] || TURN_STATES[row.state];
    const tags = [
      row.turn === head && "head",
      row.label,
      row.left_behind && "unsaved work",
      row.files_only && "files only",
      row.collected && "collected",
    ];
    const link = make(
      "a",
      {
        href: linkTo(row.turn),
        ariaCurrent: `${row.turn === chosen}`,
        ariaLabel: `Turn ${row.turn}, ${outcome}`,
      },
      make("b", {}, `${row.turn}`),
      chip(outcome),
      bar(row, journal.waits.get(row.turn), scale),
      make(
        "span",
        { className: "tags" },
        ...tags.map((it) => it && chip(it, "tag")),
        row.agent && code(row.agent),
      ),
    );
    return make("li", {}, link);
  });
  const legend = [
    ["wait", "waiting for the model"],
    ["saving", "checkpoint"],
    ["exposed", "held at the gate"],
  ];
  return [
    make(
      "h2",
      {},
      "Turns",
      make(
        "span",
        { className: "legend" },
        ...legend.flatMap(([kind, text]) => [make("i", { className: kind }), text]),
      ),
    ),
    make("div", { className: "turns" }, branches(rows, head), make("ol", {}, ...lines)),
  ];
}

/**
 * @param {Turn} turn
 * @param {number | undefined} wait
 * @param {number} scale
 */
function bar(turn, wait, scale) {
  if (turn.parent === null || turn.left_behind) return make("span");
  const part = (
    /** @type {string} */ kind,
    /** @type {number} */ from,
    /** @type {number} */ ms,
  ) => {
    const piece = make("i", { className: kind });
    piece.style.left = `${Math.min(100, (100 * from) / scale)}%`;
    piece.style.width = `${(100 * Math.min(ms, scale - from)) / scale}%`;
    return ms > 0 && piece;
  };
  const { checkpoint_ms: saving, exposed_ms: exposed } = turn;
  const parts = [
    part("wait", 0, wait ?? 0),
    part("saving", 0, saving),
    part("exposed", wait ?? 0, exposed),
  ];
  const text = duration(saving) + (wait === undefined ? "" : ` in ${duration(wait)}`);
  return make(
    "span",
    { className: "times" },
    make("span", { className: "bar" }, ...parts),
    make("small", {}, text),
  );
}

/**
 * The head's ancestors keep to the first lane. Any other branch has a lane until it meets its parent.
 * @param {(Turn | string)[]} rows
 * @param {number} head
 */
function branches(rows, head) {
  /** @type {(number | null)[]} The turn that each lane leads to. */
  const lanes = [head];
  /** @type {Map<number, {x: number, y: number, turn: Turn, isKept: boolean}>} */
  const dots = new Map();
  for (const [index, turn] of rows.entries()) {
    if (typeof turn === "string") continue;
    const free = lanes.indexOf(null, 1) < 0 ? lanes.length : lanes.indexOf(null, 1);
    const lane = lanes.includes(turn.turn) ? lanes.indexOf(turn.turn) : free;
    lanes.forEach((next, other) => (lanes[other] = next === turn.turn ? null : next));
    lanes[lane] = turn.parent;
    dots.set(turn.turn, {
      x: LANE * (Math.min(lane, MAX_LANES) + 0.5),
      y: ROW * (index + 0.5),
      turn,
      isKept: lane === 0,
    });
  }
  const [all, height] = [[...dots.values()], ROW * rows.length];
  const edges = all.flatMap(({ x, y, turn, isKept }) => {
    if (turn.parent === null) return [];
    const to = dots.get(turn.parent) ?? { x, y: height + ROW };
    const d = `M${x},${y} V${to.y - ROW} C${x},${to.y - ROW / 2} ${to.x},${to.y - ROW / 2} ${to.x},${to.y}`;
    return [draw("path", { d, class: isKept ? "kept" : "" })];
  });
  const marks = all.map(({ x, y, turn }) =>
    draw("circle", {
      cx: x,
      cy: y,
      r: turn.turn === head ? 6 : 4.5,
      class: VERDICTS[turn.verdict],
    }),
  );
  const width = Math.max(LANE, ...all.map((it) => it.x + LANE / 2));
  return draw("svg", { width, height, "aria-hidden": "true" }, ...edges, ...marks);
}
