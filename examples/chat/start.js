// Starts the chat, and a Tailwater for it unless TAILWATER_URL names one: node examples/chat/start.js
import { execSync } from "node:child_process";
import { existsSync } from "node:fs";
import { startLocalTailwater } from "./server/local-tailwater.js";
import { scriptedModel } from "./server/scripted-model.js";

// For a real model, change this line: to "anthropic/claude-sonnet-4.5", say, with AI_GATEWAY_API_KEY set.
const model = scriptedModel;

const port = Number(process.env.PORT || 3000);
const { TAILWATER_URL: url, TAILWATER_JWT_SECRET: secret = "" } = process.env;
if (url && !secret) {
  console.error("With TAILWATER_URL, also set TAILWATER_JWT_SECRET to the secret that this server checks tokens with.");
  process.exit(1);
}

// npm writes this file last, so an install that was cut short is repeated.
if (!existsSync(new URL("node_modules/.package-lock.json", import.meta.url))) {
  execSync("npm ci --ignore-scripts", { cwd: import.meta.dirname, stdio: "inherit" });
}
const { serveChat } = await import("./server/routes.js");

const tailwater = url ? { url: url.replace(/\/+$/, ""), secret } : await startLocalTailwater(port === 0 ? 0 : port + 1);
console.log(`The chat is at ${await serveChat({ model, tailwater, port })}, and its streams are at ${tailwater.url}`);
