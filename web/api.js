// The API's messages as JSON: fields have the names in `turnpoint.proto`, and enums their numbers.

/**
 * @typedef {{name: string, state: number, head: number, epoch: number, image: string, created_unix_ms: number,
 *   not_recovered: string}} Sandbox
 * @typedef {{turn: number, state: number, verdict: number, reason: string, parent: number | null, agent: string,
 *   ended_unix_ms: number, checkpoint_ms: number, frozen_ms: number, exposed_ms: number, left_behind: boolean,
 *   files_only: boolean, file_bytes: number, process_bytes: number, label: string, collected: boolean}} Turn
 * @typedef {{paths: {kind: number, path: string}[], paths_omitted: number,
 *   processes: {kind: number, pid: number, name: string}[]}} Diff
 * @typedef {{id: number, kind: number, key: string, arguments: string, state: string, owed: boolean,
 *   unix_ms: number}} Effect
 * @typedef {{sandbox: string, id: number, why: string, findings: string[], choices: number[],
 *   effects: number[]}} Escalation
 * @typedef {{position: number, unix_ms: number, kind: string, detail_json: string}} Entry
 */

export const STATES = ["", "creating", "running", "crashed", "recovering", "asleep"];
export const VERDICTS = ["", "none", "filesystem", "process", "full"];
export const TURN_STATES = ["", "pending", "durable", "failed"];
export const PATH_CHANGES = ["", "added", "modified", "removed"];
export const PROCESS_CHANGES = ["", "started", "ran", "reached", "ended"];
export const EFFECT_KINDS = ["", "read", "idempotent", "compensable", "irreversible", "guarded"];
export const DECISIONS = [
  "",
  "Done",
  "Not done",
  "Send it",
  "It is a retry",
  "Refuse it",
  "Try again",
  "Let it stand",
];
export const ROUTES = ["refuse to go back", "replay them", "accept them", "compensate them"];

/**
 * @param {string} method
 * @param {object} request
 * @returns {Promise<any>}
 */
export async function call(method, request = {}) {
  const response = await fetch(`api/${method}`, {
    method: "POST",
    body: JSON.stringify(request),
  }).catch(() => {
    throw new Error("The daemon does not answer.");
  });
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}

/** What the page needs of a sandbox's journal. It reads each entry once. */
export class Journal {
  position = 0;
  /** @type {Map<number, number>} How long each turn's agent then waited for its model, in ms. */
  waits = new Map();
  /** @type {Map<number, string[]>} The restores that came after each turn. */
  restores = new Map();
  /** @type {{unix_ms: number, what: string}[]} */
  sent = [];
  /** @type {Map<string, {turn: number, unix_ms: number}>} By agent. */
  #waiting = new Map();
  #lastTurn = 0;

  /** @param {string} sandbox */
  async catchUp(sandbox) {
    for (;;) {
      /** @type {{entries: Entry[]}} */
      const { entries } = await call("ReadJournal", { sandbox, after: this.position });
      if (!entries.length) return;
      for (const entry of entries) if (entry.position > this.position) this.#take(entry);
    }
  }

  /** @param {Entry} entry */
  #take({ position, unix_ms, kind, detail_json }) {
    const detail = JSON.parse(detail_json);
    const agent = detail.agent ?? detail.intent?.agent;
    const waiting = this.#waiting.get(agent);
    this.position = position;
    if (
      waiting &&
      ["command_started", "gate_held", "model_answered", "effect_began", "turn_ended"].includes(
        kind,
      )
    ) {
      this.waits.set(waiting.turn, unix_ms - waiting.unix_ms);
      this.#waiting.delete(agent);
    }
    if (kind === "turn_ended") {
      this.#waiting.set(agent, { turn: detail.turn, unix_ms });
      this.#lastTurn = detail.turn;
    } else if (kind === "restored") {
      const what = detail.by === null ? "recovered at" : "rewound to";
      this.#lastTurn = detail.left_behind ?? this.#lastTurn;
      this.restores.set(this.#lastTurn, [
        `${what} turn ${detail.turn}`,
        ...(this.restores.get(this.#lastTurn) ?? []),
      ]);
      this.#waiting.clear();
    } else if (kind === "sent") {
      const { request, opaque } = detail.traffic;
      const what = request
        ? `${request.method} ${request.url}`
        : (opaque?.target ?? "more traffic");
      this.sent = [...this.sent.slice(-99), { unix_ms: detail.unix_ms, what }];
    }
  }
}
