/** Middleware and a shell tool for the Vercel AI SDK. */
import { createHash } from "node:crypto";

import { jsonSchema, type LanguageModelMiddleware, type ModelMessage, type Tool, tool } from "ai";

import type { Sandbox } from "./sandbox.js";

const SHOWN_CHARACTERS = 30_000;

export interface SandboxMiddleware extends LanguageModelMiddleware {
  /** The `messages` to go on with: the saved conversation if it is about this task, or the task. */
  resume(task: string | ModelMessage[]): Promise<ModelMessage[]>;
}

/** Saves the sandbox and the conversation together, while the model thinks. */
export function sandboxMiddleware(sandbox: Sandbox): SandboxMiddleware {
  let about = "";
  const save = (prompt: { role: string }[]) => {
    // The caller gives its instructions again.
    const messages = prompt.filter((it) => it.role !== "system");
    return sandbox.endTurn(Buffer.from(JSON.stringify({ about, messages }, encoded)));
  };
  return {
    async resume(task) {
      about = createHash("sha256").update(JSON.stringify(task, encoded)).digest("hex");
      const state = (await sandbox.resume((it) => it.includes(about)))?.state;
      const saved = JSON.parse(state ? Buffer.from(state).toString() : "{}", decoded) as {
        about?: string;
        messages: ModelMessage[];
      };
      if (saved.about === about) return saved.messages;
      return typeof task === "string" ? [{ role: "user", content: task }] : task;
    },
    async wrapGenerate({ doGenerate, params }) {
      await save(params.prompt);
      const result = await doGenerate();
      await sandbox.beginTurn();
      return result;
    },
    async wrapStream({ doStream, params }) {
      await save(params.prompt);
      const { stream, ...rest } = await doStream();
      const gate = new TransformStream<{ type: string }, never>({
        async transform(part, out) {
          if (part.type === "tool-call" || part.type === "finish") await sandbox.beginTurn();
          out.enqueue(part as never);
        },
      });
      return { ...rest, stream: stream.pipeThrough(gate) };
    },
  };
}

/** After a crash the middleware ends the run, before the model hears of this tool's failure. */
export function shellTool(
  sandbox: Sandbox,
  { timeoutMs = 600_000 } = {},
): Tool<{ command: string }, string> {
  return tool({
    description:
      "Run a shell command. Its directory, variables and background processes carry over.",
    inputSchema: jsonSchema<{ command: string }>({
      type: "object",
      properties: { command: { type: "string" } },
      required: ["command"],
      additionalProperties: false,
    }),
    async execute({ command }, { abortSignal: signal }) {
      const { stdout, stderr, code, timedOut } = await sandbox.exec([command], {
        session: "shell",
        timeoutMs,
        signal,
      });
      const [text, half] = [stdout + stderr, SHOWN_CHARACTERS / 2];
      const gap = `\n[${text.length - SHOWN_CHARACTERS} characters are left out]\n`;
      const shown =
        text.length > SHOWN_CHARACTERS ? text.slice(0, half) + gap + text.slice(-half) : text;
      return `${shown.trimEnd()}\n${timedOut ? "[timed out]" : code ? `[exit code ${code}]` : ""}`.trim();
    },
  });
}

function encoded(this: Record<string, unknown>, key: string, value: unknown): unknown {
  const own = this[key];
  if (own instanceof Uint8Array) return { "turnpoint:bytes": Buffer.from(own).toString("base64") };
  return own instanceof URL ? { "turnpoint:url": own.href } : value;
}

function decoded(_: string, value: unknown): unknown {
  const { "turnpoint:bytes": bytes, "turnpoint:url": url } = (value ?? {}) as Record<
    string,
    unknown
  >;
  if (typeof bytes === "string") return new Uint8Array(Buffer.from(bytes, "base64"));
  return typeof url === "string" && URL.canParse(url) ? new URL(url) : value;
}
