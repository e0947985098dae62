// A turn's details, the effects and the escalations, with what can be done about each.
import { call, DECISIONS, EFFECT_KINDS, PATH_CHANGES, PROCESS_CHANGES, ROUTES } from "./api.js";
import { chip, code, confirm, duration, field, make, size } from "./dom.js";

/** @import {Diff, Effect, Escalation, Journal, Turn} from "./api.js" */

const MAX_ROWS = 500;
const [DONE, SAME] = [1, 4];

/**
 * @param {string} sandbox
 * @param {Turn} turn
 * @param {Diff | undefined} diff
 */
export function details(sandbox, turn, diff) {
  const facts = [
    ["Ended", new Date(turn.ended_unix_ms).toLocaleString()],
    ["Checkpoint", duration(turn.checkpoint_ms)],
    ["Frozen", duration(turn.frozen_ms)],
    ["Held at the gate", duration(turn.exposed_ms)],
    ["Stored", size(turn.file_bytes + turn.process_bytes)],
  ];
  const { paths = [], processes = [], paths_omitted = 0 } = diff ?? {};
  const omitted = paths_omitted + Math.max(0, paths.length - MAX_ROWS);
  const disabled = !turn.verdict || turn.collected;
  return [
    make("h2", {}, `Turn ${turn.turn}`),
    make("p", {}, code(turn.reason)),
    make(
      "dl",
      {},
      ...facts.flatMap(([name, value]) => [make("dt", {}, name), make("dd", {}, value)]),
    ),
    make(
      "p",
      { className: "actions" },
      make("button", { disabled, onclick: () => goBack(sandbox, turn, false) }, "Rewind to here"),
      make("button", { disabled, onclick: () => goBack(sandbox, turn, true) }, "Fork from here"),
    ),
    make(
      "ul",
      { className: "changes" },
      ...processes.map((it) =>
        make("li", {}, chip(PROCESS_CHANGES[it.kind], "process"), code(`${it.name} (${it.pid})`)),
      ),
      ...paths
        .slice(0, MAX_ROWS)
        .map((it) => make("li", {}, chip(PATH_CHANGES[it.kind]), code(it.path))),
      omitted > 0 && make("li", {}, `and ${omitted} more`),
    ),
  ];
}

/**
 * @param {string} sandbox
 * @param {Turn} turn
 * @param {boolean} isFork
 */
function goBack(sandbox, { turn, files_only }, isFork) {
  const name = make("input", { required: true, value: `${sandbox}-${turn}` });
  const route = make(
    "select",
    {},
    ...ROUTES.slice(0, isFork ? 3 : 4).map((it) => make("option", {}, it)),
  );
  const fields = [
    isFork
      ? field("Name", name)
      : make("p", {}, "Later turns and unsaved work stay, as a branch. Its agents are told."),
    files_only && make("p", {}, "This turn has its files, but none of its processes."),
    field("If there have been effects since", route),
  ];
  confirm(
    `${isFork ? "Fork" : "Rewind"} ${sandbox} ${isFork ? "from" : "to"} turn ${turn}`,
    fields,
    async () => {
      // As an agent of its own, so that every other is told.
      const request = { sandbox, turn, files_only, agent: "page", effects: route.selectedIndex };
      await call(isFork ? "Fork" : "Restore", isFork ? { ...request, name: name.value } : request);
      if (isFork) location.hash = name.value;
    },
  );
}

/**
 * @param {Effect[]} ledger
 * @param {Journal["sent"]} sent
 */
export function effects(ledger, sent) {
  const rows = [
    ...ledger.map((it) => ({
      ...it,
      kind: `${it.id} · ${EFFECT_KINDS[it.kind]}`,
      state: it.state.replace("_", " ") + (it.owed ? ", owed" : ""),
      what: `${it.key} ${it.arguments}`,
    })),
    ...sent.map((it) => ({ ...it, kind: "undeclared", state: "sent" })),
  ];
  const newest = rows.toSorted((a, b) => b.unix_ms - a.unix_ms).slice(0, MAX_ROWS);
  const lines = newest.map(({ unix_ms, kind, state, what }) => {
    const cells = [
      new Date(unix_ms).toLocaleTimeString(),
      kind,
      chip(state, /doubt|owed/.test(state) ? "failed" : "tag"),
      code(what),
    ];
    return make("tr", {}, ...cells.map((it) => make("td", {}, it)));
  });
  return rows.length ? [make("h2", {}, "Effects"), make("table", {}, ...lines)] : [];
}

/** @param {Escalation} asked */
export function escalation(asked) {
  const choices = asked.choices.length ? asked.choices : [0];
  const buttons = choices.map((it) =>
    make("button", { onclick: () => answer(asked, it) }, DECISIONS[it] || "Go on"),
  );
  return make(
    "section",
    { className: "escalation" },
    make("h2", {}, `Escalation ${asked.id}`),
    make("p", {}, code(asked.why)),
    make("ul", {}, ...asked.findings.map((it) => make("li", {}, code(it)))),
    make("p", { className: "actions" }, ...buttons),
  );
}

/**
 * @param {Escalation} asked
 * @param {number} decision
 */
function answer({ sandbox, id, choices, effects }, decision) {
  const [note, result, turn] = [
    make("input"),
    make("input"),
    make("input", { type: "number", min: "0" }),
  ];
  const effect = make(
    "select",
    {},
    ...["", ...effects].map((it) =>
      make("option", { value: `${it}` }, `${it || "the oldest that is owed"}`),
    ),
  );
  const fields = [
    !decision && field("From this turn, whatever its evidence (optional)", turn),
    decision === DONE && choices[0] === DONE && field("Its result, for a repeat of it", result),
    decision === SAME && field("Of effect", effect),
    field("A note for the journal", note),
  ];
  const number = (/** @type {string} */ text) => (text ? Number(text) : null);
  confirm(`Escalation ${id}: ${DECISIONS[decision] || "Go on"}`, fields, () => {
    const given = { note: note.value, turn: number(turn.value), effect: number(effect.value) };
    return call("Resolve", {
      sandbox,
      id,
      decision,
      ...given,
      result: [...new TextEncoder().encode(result.value)],
    });
  });
}
