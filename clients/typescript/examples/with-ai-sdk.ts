// node with-ai-sdk.ts SANDBOX [stream]
//
// A scripted model starts a server that counts in its memory, and asks it for three numbers. It adds
// each to `/log`, and then waits for as long as `/hold/N` exists, which is the time to kill something.
import {
  generateText,
  isStepCount,
  simulateStreamingMiddleware,
  streamText,
  wrapLanguageModel,
} from "ai";
import { MockLanguageModelV4 } from "ai/test";
import { Sandbox } from "turnpoint";
import { sandboxMiddleware, shellTool } from "turnpoint/ai";

const START =
  "mkfifo /ask /answer; (n=0; while read _ </ask; do echo $((n += 1)) >/answer; done) >&- 2>&- &";
const NEXT =
  "echo >/ask; cat /answer | tee -a /log; while test -e /hold/$(wc -l </log); do sleep 0.05; done";

const scripted = new MockLanguageModelV4({
  doGenerate({ prompt }) {
    const parts = prompt.flatMap((it) => (it.role === "tool" ? it.content : []));
    const results = parts.map((it) =>
      it.type === "tool-result" && it.output.type === "text" ? it.output.value : "?",
    );
    const command = [START, NEXT, NEXT, NEXT].at(results.length);
    const call = {
      toolCallId: `call-${results.length}`,
      toolName: "shell",
      input: JSON.stringify({ command }),
    };
    return Promise.resolve({
      content: [
        command
          ? { type: "tool-call", ...call }
          : { type: "text", text: `counted ${results.slice(1).join(", ")}` },
      ],
      finishReason: { unified: command ? "tool-calls" : "stop", raw: undefined },
      usage: {
        inputTokens: { total: 0, noCache: 0, cacheRead: 0, cacheWrite: 0 },
        outputTokens: { total: 0, text: 0, reasoning: 0 },
      },
      warnings: [],
    });
  },
});
const model = wrapLanguageModel({ model: scripted, middleware: simulateStreamingMiddleware() });

const box = await Sandbox.open(process.argv[2]);
const middleware = sandboxMiddleware(box);
const run = {
  model: wrapLanguageModel({ model, middleware }),
  tools: { shell: shellTool(box) },
  messages: await middleware.resume("Start a counter, and log three of its numbers."),
  stopWhen: isStepCount(10),
};
console.log(
  process.argv[3] === "stream" ? await streamText(run).text : (await generateText(run)).text,
);
box.close();
