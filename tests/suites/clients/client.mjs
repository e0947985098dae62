// The npm package's calls, over TCP with a token.
import assert from "node:assert/strict";

import { Sandbox } from "turnpoint";

const reason = (reason) => ({ name: "TurnpointError", reason });
await assert.rejects(Sandbox.open("x", { stateDir: "/nowhere" }), reason("UNAVAILABLE"));
await assert.rejects(Sandbox.open("x", { token: "" }), reason("UNAUTHENTICATED"));
await assert.rejects(Sandbox.open("x"), reason("NOT_FOUND"));

const box = await Sandbox.create({ image: "demo", labels: { by: "js" } });
const large = Buffer.alloc(3 << 20, "é");
await box.write("/large", large);
assert.deepEqual(await box.read("/large"), large);
const ran = await box.exec("echo $A; echo err >&2; exit 3", { env: { A: "$(x) é" } });
assert.deepEqual(ran, {
  code: 3,
  stdout: "$(x) é\n",
  stderr: "err\n",
  timedOut: false,
  truncated: false,
});
assert.equal((await box.exec(["sleep", "99"], { timeoutMs: 50 })).timedOut, true);
await assert.rejects(box.exec("sleep 999", { signal: AbortSignal.timeout(200) }), {
  name: "TimeoutError",
});
assert.ok((await box.start("sleep 999")) > 0);
assert.equal(await box.endTurn(large), 1);
assert.equal((await box.beginTurn()).verdict, "full");

console.log("restart the daemon");
assert.equal(
  (await box.exec("echo a; until test -e /go; do sleep 0.05; done; echo b")).stdout,
  "a\nb\n",
);
await box.kill();
await assert.rejects(box.exec("true"), reason("REWOUND"));
const back = await box.restore();
assert.deepEqual([back.turn, back.state, back.lost.length], [1, large, 2]);
const fork = await box.fork(undefined, { from: 0 });
await assert.rejects(fork.read("/large"), reason("NOT_FOUND"));
await Promise.all([fork.remove(), box.remove()]);
