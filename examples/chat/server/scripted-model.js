// A scripted model, not an AI. It has the AI SDK's interface for models, so a real one can take its place.
import { setTimeout as sleep } from "node:timers/promises";

const MS_PER_WORD = 80;
/** Longer than an answer's idle close. */
const THINKING_MS = 20_000;

const SCRIPT = `This answer comes from a script, one word at a time, so that you have time to disturb it.

Refresh the page, or open it in a second tab: the answer goes on, with no word lost or doubled. \
Press Stop, and the model stops too. Kill the back end, and the answer is marked as interrupted.

Say "think" and I am silent for twenty seconds before I answer. Say "fail" and I break down halfway.`;

/** @typedef {Extract<import("ai").LanguageModel, { specificationVersion: "v3" }>} Model */

const NO_USAGE = {
  inputTokens: { total: undefined, noCache: undefined, cacheRead: undefined, cacheWrite: undefined },
  outputTokens: { total: undefined, text: undefined, reasoning: undefined },
};

/**
 * A model that says what `speak` yields.
 * @param {(question: string, signal?: AbortSignal) => AsyncIterable<string>} speak
 * @returns {Model}
 */
export function modelFromScript(speak) {
  return {
    specificationVersion: "v3",
    provider: "example",
    modelId: "scripted, not an AI",
    supportedUrls: {},
    doGenerate: () => Promise.reject(new Error("The scripted model only streams.")),
    doStream: async ({ prompt, abortSignal }) => {
      const parts = prompt.findLast((message) => message.role === "user")?.content ?? [];
      const question = parts.map((part) => (part.type === "text" ? part.text : "")).join("");
      return {
        stream: new ReadableStream({
          async start(controller) {
            controller.enqueue({ type: "text-start", id: "text" });
            try {
              for await (const delta of speak(question, abortSignal)) controller.enqueue({ type: "text-delta", id: "text", delta });
              controller.enqueue({ type: "text-end", id: "text" });
              controller.enqueue({ type: "finish", finishReason: { unified: "stop", raw: undefined }, usage: NO_USAGE });
            } catch (error) {
              if (abortSignal?.aborted) console.log("The scripted model was stopped.");
              else controller.enqueue({ type: "error", error });
            }
            controller.close();
          },
        }),
      };
    },
  };
}

export const scriptedModel = modelFromScript(async function* (question, signal) {
  if (/\bthink\b/i.test(question)) await sleep(THINKING_MS, undefined, { signal });
  const words = SCRIPT.split(/(?= )/);
  for (const [index, word] of words.entries()) {
    if (/\bfail\b/i.test(question) && index > words.length / 2) throw new Error("The script failed, as it was asked to.");
    await sleep(MS_PER_WORD, undefined, { signal });
    yield word;
  }
});
