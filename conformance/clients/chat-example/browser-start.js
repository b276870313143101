// The example's one command, with its own server and scripted model, used by keyboard on a phone-sized screen.
import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { once } from "node:events";
import { eventually, shows } from "../../tests/inspector/browser-kit.js";
import { browser, newProfile, openTab, pageErrors, showsTurns, turnsOf } from "./browser-tab.js";

async function start() {
  const env = { ...process.env, PORT: "0", TAILWATER_URL: "" };
  const child = spawn(process.execPath, ["../examples/chat/start.js"], { env, stdio: ["ignore", "pipe", "inherit"] });
  process.on("exit", () => child.kill());
  let output = "";
  child.stdout.on("data", (data) => (output += data));
  const hasPrinted = (pattern) => eventually(() => output.match(pattern) ?? assert.fail(`no ${pattern} in: ${output}`));
  const [, url, tailwaterUrl] = await hasPrinted(/The chat is at (\S+), and its streams are at (\S+)\n/);

  async function stop(signal) {
    assert.equal((await fetch(`${tailwaterUrl}/v1/streams`)).status, 401);
    child.kill(signal);
    assert.deepEqual(await once(child, "exit"), [0, null]);
    await assert.rejects(fetch(`${tailwaterUrl}/healthz`));
  }
  return { url, hasPrinted, stop };
}

const profile = await newProfile({ viewport: { width: 360, height: 640 } });
const tab = await profile.newPage();
const hasFocus = (id) => eventually(async () => assert.equal(await tab.evaluate(() => document.activeElement.id), id));
const hasStates = (...states) => eventually(async () => assert.deepEqual((await turnsOf(tab)).map(([, , state]) => state), states));

async function enter(text) {
  await tab.keyboard.type(text);
  await tab.keyboard.press("Enter");
}

const first = await start();
await tab.goto(first.url);
await shows(tab, "#sign-in p", /stand-in/);
await hasFocus("name");
await enter("guest");
await hasFocus("question");
await shows(tab, "#model", /scripted/);

await enter("x".repeat(100));
await hasStates("Finished");
await enter("now fail");
await hasStates("Finished", "Failed");
await enter("think first");
await hasStates("Finished", "Failed", "Answering");
await tab.keyboard.press("Tab");
await hasFocus("stop");
await tab.keyboard.press("Enter");
await hasStates("Finished", "Failed", "Stopped");
await hasFocus("question");
await first.hasPrinted(/The scripted model was stopped/);

const turns = await turnsOf(tab);
const [whole, half, none] = turns.map(([, answer]) => answer);
assert.match(whole, /^This answer comes from a script.*halfway\.$/s);
assert.ok(half !== "" && half !== whole && whole.startsWith(half), half);
assert.equal(none, "");
assert.ok(await tab.locator("html, main").evaluateAll((boxes) => boxes.every((box) => box.scrollWidth <= box.clientWidth)));
await first.stop("SIGINT");

const second = await start();
await showsTurns(await openTab(profile, second.url, "guest"), ...turns);
await second.stop("SIGTERM");

await browser.close();
assert.deepEqual(pageErrors, []);
console.log("all passed");
