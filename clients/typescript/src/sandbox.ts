import { randomUUID } from "node:crypto";
import { resolve } from "node:path";
import { Readable } from "node:stream";

import type { MessageInitShape } from "@bufbuild/protobuf";

import { type Address, Connection } from "./connection.js";
import { is, TurnpointError } from "./errors.js";
import * as v1 from "./generated/turnpoint/v1/turnpoint_pb.js";

/** The fields of the API's `CreateRequest`. */
export type CreateOptions = Omit<
  Exclude<MessageInitShape<typeof v1.CreateRequestSchema>, v1.CreateRequest>,
  "requestId"
>;

export interface CommandOptions {
  cwd?: string;
  env?: Record<string, string>;
  /** Variables for this command alone, which the daemon never stores. */
  secrets?: Record<string, string>;
  user?: string;
  /** The name of a shell whose directory, variables and functions carry on between commands. */
  session?: string;
  timeoutMs?: number;
  /** It kills the command. */
  signal?: AbortSignal;
}

/** All of a command's output is untrusted. */
export interface Result {
  /** As a shell reports it; 124 after a timeout. */
  code: number;
  stdout: string;
  stderr: string;
  timedOut: boolean;
  /** Some of its output is missing. */
  truncated: boolean;
}

export interface Turn {
  number: number;
  /** Only if it is durable. */
  verdict?: "none" | "filesystem" | "process" | "full";
  reason: string;
  parent?: number;
  /** Its checkpoint is in the remote store, and so outlives the host. */
  remote: boolean;
}

export interface Restored {
  turn: number;
  /** What this agent last gave to `endTurn`, as of that turn. */
  state?: Uint8Array;
  /** The commands that were undone. */
  lost: string[];
  /** What was done to the world meanwhile, and was not. */
  effects: v1.Effect[];
  sent: string[];
}

/** What to do about the declared and guarded effects that a restore or a fork goes back past. */
export type Route = "replay" | "accept" | "compensate";

const ROUTES = {
  replay: v1.EffectRoute.REPLAY,
  accept: v1.EffectRoute.ACCEPT,
  compensate: v1.EffectRoute.COMPENSATE,
};
const VERDICTS = [undefined, "none", "filesystem", "process", "full"] as const;
const CHUNK_BYTES = 1 << 20;
const KEPT_BYTES = 64 << 20;
const SIGKILL = 9;

/** One agent's handle on a sandbox. After a crash its calls fail with `REWOUND`, until `restore`. */
export class Sandbox {
  readonly name: string;
  readonly connection: Connection;
  readonly #address: Address;
  readonly #who: { sandbox: string; agent: string };

  private constructor(name: string, address: Address) {
    this.name = name;
    this.connection = new Connection(address);
    this.#address = address;
    this.#who = { sandbox: name, agent: address.agent ?? "" };
  }

  /** Starts a sandbox from an `image` or a `rootfs`. With no name, one is made up. */
  static async create(options: CreateOptions, address: Address = {}): Promise<Sandbox> {
    const box = new Sandbox(options.name ?? madeUpName(), address);
    const rootfs = options.rootfs && resolve(options.rootfs);
    const request = { ...options, rootfs, name: box.name, requestId: randomUUID() };
    await box.#call((api) => api.create(request));
    return box;
  }

  /** Finds a sandbox that exists. */
  static async open(name: string, address: Address = {}): Promise<Sandbox> {
    const box = new Sandbox(name, address);
    await box.info();
    return box;
  }

  info(): Promise<v1.Sandbox> {
    return this.#call((api) => api.getSandbox({ sandbox: this.name }));
  }

  /** Passes the gate and runs a command: a string with the shell, or an array as it is. */
  async exec(command: string | string[], options: CommandOptions = {}): Promise<Result> {
    options.signal?.throwIfAborted();
    const request = this.#order(command, options);
    const streams = { stdout: [] as Uint8Array[], stderr: [] as Uint8Array[] };
    let [id, offset, truncated] = [0n, 0n, false];
    const kill = () => {
      // Whatever stops this also ends the command's own stream, which says why.
      if (id)
        this.#call((api) => api.signal({ ...this.#who, command: id, signal: SIGKILL })).catch(
          () => {},
        );
    };
    options.signal?.addEventListener("abort", kill);
    const follow = this.#call(async (api) => {
      const rejoin = { sandbox: this.name, command: id, offset, follow: true };
      let exit: v1.Exit | undefined;
      for await (const { event } of id ? api.attach(rejoin) : api.exec(request)) {
        if (event.case === "exit") exit = event.value;
        if (event.case === "started") {
          id = event.value.command;
          if (options.signal?.aborted) kill();
        }
        if (event.case !== "output") continue;
        truncated ||= event.value.offset !== offset || offset >= KEPT_BYTES;
        const stream = event.value.stream === v1.Stream.STDOUT ? streams.stdout : streams.stderr;
        if (offset < KEPT_BYTES) stream.push(event.value.data);
        offset = event.value.offset + BigInt(event.value.data.length);
      }
      if (!exit) throw new TurnpointError("UNAVAILABLE", "the command's stream ended early");
      return exit;
    });
    const { code, timedOut } = await follow.finally(() =>
      options.signal?.removeEventListener("abort", kill),
    );
    options.signal?.throwIfAborted();
    const [stdout, stderr] = [streams.stdout, streams.stderr].map((it) =>
      Buffer.concat(it).toString(),
    );
    return { code, stdout, stderr, timedOut, truncated };
  }

  /** Starts a background job, and returns its number. */
  async start(
    command: string | string[],
    options: Omit<CommandOptions, "signal"> = {},
  ): Promise<number> {
    const request = { ...this.#order(command, options), background: true };
    const [{ event }] = await this.#call((api) => all(api.exec(request)));
    return event.case === "started" ? Number(event.value.command) : 0;
  }

  /** Writes one file, whole or not at all. */
  async write(path: string, content: string | Uint8Array, mode?: number): Promise<void> {
    const data = typeof content === "string" ? Buffer.from(content) : content;
    const pieces: MessageInitShape<typeof v1.UploadRequestSchema>[] = [
      { ...this.#who, path, mode, requestId: randomUUID() },
    ];
    for (let start = 0; start < data.length; start += CHUNK_BYTES) {
      pieces.push({ data: data.subarray(start, start + CHUNK_BYTES) });
    }
    await this.#call((api) => api.upload(Readable.from([...pieces, { last: true }])));
  }

  read(path: string): Promise<Buffer> {
    return this.#call((api) => joined(api.download({ ...this.#who, path })));
  }

  /** Starts the checkpoint, and returns the turn's number. Call it just before the model. */
  async endTurn(agentState?: Uint8Array): Promise<number> {
    const request = { ...this.#who, agentState, requestId: randomUUID() };
    return Number((await this.#call((api) => api.endTurn(request))).turn);
  }

  /** Waits until this agent's last turn is durable. With `waive`, it goes on even if that failed. */
  async beginTurn({ waive = false } = {}): Promise<Turn | undefined> {
    const { last } = await this.#call((api) => api.beginTurn({ ...this.#who, waive }));
    return last && turnOf(last);
  }

  async turns(): Promise<Turn[]> {
    return (await this.#call((api) => api.listTurns({ sandbox: this.name }))).turns.map(turnOf);
  }

  /** Goes back to a turn or a label, or to the head; or acknowledges that it is back there. */
  async restore(
    to?: number | string,
    options: { effects?: Route; filesOnly?: boolean } = {},
  ): Promise<Restored> {
    const request = { ...this.#who, ...placeOf(to, options), requestId: randomUUID() };
    const { turn, agentState, agentStateBytes, lost, effects, sent } = await this.#call((api) =>
      api.restore(request),
    );
    const number = turn?.turn ?? 0n;
    const state =
      agentState ?? (agentStateBytes === undefined ? undefined : await this.#stateAt(number));
    return { turn: Number(number), state, lost: lost.map((it) => it.summary), effects, sent };
  }

  /**
   * For an agent that starts, perhaps after a crash: goes back to its last turn. If it has no state, or
   * `onlyIf` turns that down, the sandbox is left as it is.
   */
  async resume(onlyIf: (state: Buffer) => boolean = () => true): Promise<Restored | undefined> {
    await this.beginTurn({ waive: true }).catch(unless("REWOUND", "NOT_RUNNING", "NOT_RECOVERED"));
    const { head, state } = await this.info();
    const saved = await this.#stateAt(head).catch(unless("NOT_FOUND"));
    if (saved && onlyIf(saved)) return this.restore(undefined, { effects: "replay" });
    if (state === v1.SandboxState.CRASHED) await this.restore();
    await this.#call((api) => api.acknowledge(this.#who));
  }

  /** Makes a second, independent sandbox from a turn, or from the head. */
  async fork(
    name = madeUpName(),
    options: {
      from?: number | string;
      effects?: Route;
      denyEffects?: boolean;
      filesOnly?: boolean;
    } = {},
  ): Promise<Sandbox> {
    const { from, denyEffects } = options;
    const request = {
      ...this.#who,
      ...placeOf(from, options),
      name,
      denyEffects,
      requestId: randomUUID(),
    };
    await this.#call((api) => api.fork(request));
    // Nobody has taken the fork over.
    return Sandbox.open(name, { ...this.#address, agent: this.#who.agent.replace(/~\d+$/, "") });
  }

  /** Destroys the running instance, as a crash would. */
  async kill(): Promise<void> {
    const request = { sandbox: this.name, requestId: randomUUID() };
    await this.#call((api) => api.kill(request));
  }

  /** Removes the sandbox and its checkpoints, and closes this handle. */
  async remove(): Promise<void> {
    const request = { sandbox: this.name, requestId: randomUUID() };
    await this.#call((api) => api.remove(request));
    this.close();
  }

  /** Lets go of the daemon, and leaves the sandbox as it is. */
  close(): void {
    this.connection.close();
  }

  #call<T>(attempt: (api: Connection["sandboxes"]) => Promise<T>): Promise<T> {
    return this.connection.insist(() => attempt(this.connection.sandboxes));
  }

  #stateAt(turn: bigint): Promise<Buffer> {
    return this.#call((api) => joined(api.readAgentState({ ...this.#who, turn })));
  }

  #order(
    command: string | string[],
    { cwd, env, secrets, user, session, timeoutMs = 0 }: CommandOptions,
  ) {
    if (!(timeoutMs >= 0 && timeoutMs <= Number.MAX_SAFE_INTEGER)) {
      throw new TurnpointError(
        "INVALID",
        `a timeout is a number of milliseconds, not ${timeoutMs}`,
      );
    }
    const argv = typeof command === "string" ? ["/bin/sh", "-c", command] : command;
    const given = { argv, directory: cwd, environment: env, secrets, user, session };
    return {
      ...this.#who,
      ...given,
      timeoutMs: BigInt(Math.ceil(timeoutMs)),
      requestId: randomUUID(),
    };
  }
}

function madeUpName(): string {
  return `js-${randomUUID().slice(-12)}`;
}

function placeOf(
  turn: number | string | undefined,
  { effects, filesOnly }: { effects?: Route; filesOnly?: boolean },
) {
  if (turn === "") throw new TurnpointError("INVALID", "a label cannot be empty");
  const named = typeof turn === "number" ? { turn: BigInt(turn) } : { label: turn };
  return { ...named, filesOnly, effects: effects && ROUTES[effects] };
}

function turnOf({ turn, verdict, reason, parent, remote }: v1.Turn): Turn {
  return {
    number: Number(turn),
    verdict: VERDICTS[verdict],
    reason,
    parent: parent === undefined ? parent : Number(parent),
    remote,
  };
}

function unless(...reasons: TurnpointError["reason"][]) {
  return (error: unknown): undefined => {
    if (!is(error, ...reasons)) throw error;
  };
}

async function all<T>(stream: AsyncIterable<T>): Promise<T[]> {
  const items = [];
  for await (const item of stream) items.push(item);
  return items;
}

async function joined(pieces: AsyncIterable<v1.DownloadResponse>): Promise<Buffer> {
  return Buffer.concat((await all(pieces)).map((it) => it.data));
}
