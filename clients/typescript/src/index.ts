export type { Address } from "./connection.js";
export { Connection } from "./connection.js";
export type { Reason } from "./errors.js";
export { TurnpointError } from "./errors.js";
export type { CommandOptions, CreateOptions, Restored, Result, Route, Turn } from "./sandbox.js";
export { Sandbox } from "./sandbox.js";
