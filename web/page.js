// Keeps the page up to date. The address's fragment is `SANDBOX` or `SANDBOX/TURN`.
import { call, Journal, STATES } from "./api.js";
import { chip, code, make, show } from "./dom.js";
import { details, effects, escalation } from "./panels.js";
import { timeline } from "./timeline.js";

/** @import {Diff, Effect, Escalation, Sandbox, Turn} from "./api.js" */

const [PERIOD_MS, PAGE_TURNS, CREATING] = [1000, 200, 1];
let open = {
  id: "",
  journal: new Journal(),
  limit: PAGE_TURNS,
  diffs: /** @type {Map<number, Diff>} */ (new Map()),
};
let wake = () => {};

async function refresh() {
  /** @type {[{sandboxes: Sandbox[]}, {escalations: Escalation[]}]} */
  const [{ sandboxes }, { escalations }] = await Promise.all([
    call("ListSandboxes"),
    call("ListEscalations"),
  ]);
  const [name, number] = location.hash.slice(1).split("/");
  const box = name ? sandboxes.find((it) => it.name === name) : sandboxes.at(0);
  const listed = sandboxes.map(({ name, state }) => ({
    name,
    state,
    isAsking: escalations.some((it) => it.sandbox === name),
  }));
  show("sandboxes", [listed, box?.name], () =>
    listed.map(({ name, state, isAsking }) => {
      const standing = isAsking ? chip("needs you", "failed") : chip(STATES[state]);
      return make(
        "a",
        { href: `#${name}`, ariaCurrent: `${name === box?.name}` },
        make("span", {}, name),
        standing,
      );
    }),
  );
  const asked = escalations.filter((it) => it.sandbox === box?.name);
  show("escalations", asked, () => asked.map(escalation));
  if (box && box.state !== CREATING) return showSandbox(box, number ? Number(number) : box.head);
  const why = box
    ? "It is being created."
    : name
      ? "There is no such sandbox."
      : "There are no sandboxes yet.";
  show("summary", why, () => [make("p", {}, why)]);
  for (const id of ["timeline", "turn", "effects"]) show(id, null, () => []);
}

/**
 * @param {Sandbox} box
 * @param {number} chosen
 */
async function showSandbox(box, chosen) {
  const [sandbox, id] = [box.name, `${box.name} ${box.created_unix_ms}`];
  if (open.id !== id) open = { id, journal: new Journal(), limit: PAGE_TURNS, diffs: new Map() };
  const { journal, diffs, limit } = open;
  await journal.catchUp(sandbox);
  /** @type {Turn[]} */
  const turns = (await call("ListTurns", { sandbox, include_left_behind: true })).turns.reverse();
  const ledger = await allEffects(sandbox);
  const turn = turns.find((it) => it.turn === chosen);
  if (turn?.verdict && !turn.collected && !diffs.has(chosen))
    diffs.set(chosen, await call("Diff", { sandbox, turn: chosen }));

  const facts = `${turns.length} turns · at turn ${box.head} · ${box.epoch - 1} restores`;
  show("summary", [box, facts], () => [
    make("h2", {}, sandbox),
    chip(STATES[box.state]),
    make("span", {}, facts),
    code(box.not_recovered || box.image),
  ]);
  const older = make(
    "button",
    { onclick: () => ((open.limit += PAGE_TURNS), wake()) },
    "Older turns",
  );
  const latest = turns.slice(0, limit);
  show("timeline", [id, latest, box.head, chosen, journal.waits.size, box.epoch], () => [
    ...timeline(latest, box.head, journal, chosen, (number) => `#${sandbox}/${number}`),
    turns.length > limit && older,
  ]);
  show("turn", [id, turn], () => (turn ? details(sandbox, turn, diffs.get(chosen)) : []));
  show("effects", [ledger, journal.sent], () => effects(ledger, journal.sent));
}

/** @param {string} sandbox */
async function allEffects(sandbox) {
  /** @type {Effect[]} */
  const all = [];
  for (;;) {
    const page = (await call("ListEffects", { sandbox, after: all.at(-1)?.id ?? 0 })).effects;
    if (!page.length) return all;
    all.push(...page);
  }
}

addEventListener("hashchange", () => wake());
document.querySelector("dialog")?.addEventListener("close", () => wake());
for (;;) {
  const woken = new Promise((resolve) => (wake = () => resolve(null)));
  const trouble = document.hidden
    ? ""
    : await refresh().then(
        () => "",
        (error) => error.message,
      );
  show("trouble", trouble, () => [trouble]);
  await Promise.race([woken, new Promise((resolve) => setTimeout(resolve, PERIOD_MS))]);
}
