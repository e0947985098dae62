import { Code, ConnectError } from "@connectrpc/connect";

/** The API's reasons. `UNAVAILABLE` is also for `MOVED`, and for when no daemon answers. */
export type Reason =
  | "INVALID"
  | "NOT_FOUND"
  | "EXISTS"
  | "NOT_RUNNING"
  | "NOT_RECOVERED"
  | "REWOUND"
  | "NOT_DURABLE"
  | "NO_SPACE"
  | "DRAINED"
  | "REFUSED"
  | "CORRUPT"
  | "FENCED"
  | "ESCALATED"
  | "UNAUTHENTICATED"
  | "DENIED"
  | "FAILED"
  | "UNAVAILABLE";

export class TurnpointError extends Error {
  override readonly name = "TurnpointError";
  readonly reason: Reason;

  constructor(reason: Reason, message: string) {
    super(message);
    this.reason = reason;
  }
}

export function translated(error: unknown): unknown {
  if (!(error instanceof ConnectError)) return error;
  const reason = error.metadata.get("turnpoint-reason");
  if (reason === "MOVED") return new TurnpointError("UNAVAILABLE", error.rawMessage);
  if (reason) return new TurnpointError(reason as Reason, error.rawMessage);
  if (error.code === Code.OutOfRange) return new TurnpointError("INVALID", error.rawMessage);
  if (error.code === Code.Unimplemented) return new TurnpointError("FAILED", error.message);
  return new TurnpointError("UNAVAILABLE", `cannot reach the daemon: ${error.rawMessage}`);
}

export function is(error: unknown, ...reasons: Reason[]): boolean {
  return error instanceof TurnpointError && reasons.includes(error.reason);
}
