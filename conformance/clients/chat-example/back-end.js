// Starts puppet-back-end.js, and pulls its model's strings.
import assert from "node:assert/strict";
import { fork } from "node:child_process";
import { once } from "node:events";
import { eventually } from "../../tests/inspector/browser-kit.js";

export async function startBackEnd(port = 0) {
  const child = fork(new URL("puppet-back-end.js", import.meta.url), [String(port)]);
  const reports = [];
  child.on("message", (report) => reports.push(report));
  /** All that the back end has reported of one kind: `url`, `asked`, `prompt` or `aborted`. */
  const reported = (kind) => reports.filter((report) => kind in report).map((report) => report[kind]);
  const hasReported = (kind, question) => eventually(() => assert.ok(reported(kind).includes(question), `${kind}: ${question}`));
  await eventually(() => assert.equal(reported("url").length, 1));

  /** The model's side of a question, once it has been asked. */
  async function modelFor(question) {
    await hasReported("asked", question);
    const words = [];
    return {
      text: () => words.join(""),
      say(count) {
        for (let left = count; left > 0; left--) {
          words.push(`wörd${words.length} `);
          child.send({ question, word: words.at(-1) });
        }
      },
      sayText(word) {
        words.push(word);
        child.send({ question, word });
      },
      finish: () => child.send({ question, end: "finish" }),
      fail: () => child.send({ question, end: "fail" }),
      isAborted: () => hasReported("aborted", question),
    };
  }

  async function kill() {
    child.kill("SIGKILL");
    await once(child, "exit");
  }

  return { url: reported("url")[0], reported, modelFor, kill };
}
