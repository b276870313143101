// The example's back end, with a model that says each word only when the parent process tells it to.
// So an answer stays unfinished for as long as a test needs, however slow the machine is.
import { EventEmitter, on } from "node:events";
import { serveChat } from "../../../examples/chat/server/routes.js";
import { modelFromScript } from "../../../examples/chat/server/scripted-model.js";

const orders = new EventEmitter();
process.on("message", ({ question, ...order }) => orders.emit(question, order));
process.on("disconnect", () => process.exit());

const puppet = modelFromScript(async function* (question, signal) {
  const told = on(orders, question, { signal });
  process.send({ asked: question });
  try {
    for await (const [{ word, end }] of told) {
      if (end === "finish") return;
      if (end === "fail") throw new Error("told to fail");
      yield word;
    }
  } finally {
    if (signal.aborted) process.send({ aborted: question });
  }
});

function doStream(options) {
  process.send({ prompt: options.prompt.map(({ role, content }) => `${role}: ${content[0].text}`) });
  return puppet.doStream(options);
}

const tailwater = { url: process.env.TAILWATER_URL, secret: process.env.TAILWATER_JWT_SECRET };
process.send({ url: await serveChat({ model: { ...puppet, doStream }, tailwater, port: Number(process.argv[2]) }) });
