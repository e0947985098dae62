import { closeSync, openSync } from "node:fs";
import { connect } from "node:net";
import { setTimeout as sleep } from "node:timers/promises";

import { type Client, createClient, type Interceptor, type Transport } from "@connectrpc/connect";
import { createGrpcTransport, Http2SessionManager } from "@connectrpc/connect-node";

import { is, translated, TurnpointError } from "./errors.js";
import { Effects, Oversight, Turnpoint } from "./generated/turnpoint/v1/turnpoint_pb.js";

/** Each has its default in a variable: `TURNPOINT_STATE_DIR`, `_URL`, `_TOKEN` and `_TENANT`. */
export interface Address {
  stateDir?: string;
  /** In place of that folder's socket. Those of several hosts of a fleet have commas between them. */
  url?: string;
  token?: string;
  /** With no token, the tenant to act for. */
  tenant?: string;
  /** Which agent this is, if several share the sandbox. */
  agent?: string;
}

/** A daemon that is restarted or upgraded is back well within this. */
const PATIENCE_MS = 30_000;
/** A host that has died says nothing. */
const PINGS = { pingIntervalMs: 10_000, pingTimeoutMs: 10_000 };
const O_PATH = 0o10000000;

/** The whole API, with its own types. */
export class Connection {
  readonly sandboxes: Client<typeof Turnpoint>;
  readonly oversight: Client<typeof Oversight>;
  readonly effects: Client<typeof Effects>;
  readonly #sessions: Http2SessionManager[];
  /** The one that calls go to. */
  #present = 0;
  #hasAnswered = false;

  constructor(address: Address = {}) {
    const { env } = process;
    const url = address.url ?? (address.stateDir ? "" : env.TURNPOINT_URL);
    const token = (address.token ?? env.TURNPOINT_TOKEN)?.trim();
    const tenant = address.tenant ?? env.TURNPOINT_TENANT;
    const folder = address.stateDir ?? (env.TURNPOINT_STATE_DIR || "/var/lib/turnpoint");
    const urls = url ? url.split(",").map((it) => it.trim()) : [];
    if (
      !urls.every((it) =>
        /^(https:\/\/|http:\/\/(localhost|127(\.\d+){3}|\[::1\])(:\d+)?\/?$)/.test(it),
      )
    ) {
      const why = "the daemon's URL must start with https://, or with http:// for loopback";
      throw new TurnpointError("INVALID", why);
    }
    this.#sessions = url
      ? urls.map((it) => new Http2SessionManager(it, PINGS))
      : [new Http2SessionManager("http://localhost", {}, { createConnection: () => open(folder) })];
    const identify: Interceptor = (next) => (request) => {
      if (token) request.header.set("authorization", `Bearer ${token}`);
      if (tenant) request.header.set("turnpoint-tenant", tenant);
      return next(request);
    };
    const transports = this.#sessions.map((sessionManager) =>
      createGrpcTransport({
        baseUrl: sessionManager.authority,
        sessionManager,
        interceptors: [identify],
      }),
    );
    const present = () => transports[this.#present];
    const transport: Transport = {
      unary: (...call) => present().unary(...call),
      stream: (...call) => present().stream(...call),
    };
    this.sandboxes = createClient(Turnpoint, transport);
    this.oversight = createClient(Oversight, transport);
    this.effects = createClient(Effects, transport);
  }

  /** Rides out a takeover, or a restart of a daemon that has answered before. `attempt` must be safe to repeat. */
  async insist<T>(attempt: () => Promise<T>): Promise<T> {
    let since: number | undefined;
    for (let tries = 1; ; tries++) {
      const [began, called] = [performance.now(), this.#present];
      try {
        const answer = await attempt();
        this.#hasAnswered = true;
        return answer;
      } catch (cause) {
        const [error, now] = [translated(cause), performance.now()];
        // An attempt that lasted had a daemon, so this is a new absence.
        if (since === undefined || now - began > 1000) since = now;
        const hasHope = this.#hasAnswered || tries < this.#sessions.length;
        if (!is(error, "UNAVAILABLE") || !hasHope || now - since > PATIENCE_MS) throw error;
        this.#present = (called + 1) % this.#sessions.length;
        await sleep(100);
      }
    }
  }

  close(): void {
    for (const session of this.#sessions) session.abort();
  }
}

/** A socket's address holds 107 bytes, so the folder is named by a descriptor. */
function open(folder: string) {
  const path = `${folder}/turnpoint.sock`;
  if (Buffer.byteLength(path) < 100) return connect(path);
  const descriptor = openSync(folder, O_PATH);
  const socket = connect(`/proc/self/fd/${descriptor}/turnpoint.sock`);
  return socket.once("close", () => closeSync(descriptor));
}
