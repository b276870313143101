// Tries the minimal chat of docs/chat.md as that page says: node browser-chat.js URL PROCESS_GROUP_OF_ITS_BACK_END
import assert from "node:assert/strict";
import { browser, newProfile, pageErrors } from "../../clients/chat-example/browser-tab.js";
import { eventually, shows } from "../inspector/browser-kit.js";

const [url, backEndGroup] = process.argv.slice(2);
/** The scripted model repeats the question, so this answer goes on until it is ended. */
const ENDLESS = Array.from({ length: 2000 }, (_, number) => number).join(" ");
const wordsIn = (text) => text.split(" ").length - 1;

const profile = await newProfile();
async function openTab() {
  const tab = await profile.newPage();
  await load(tab, () => tab.goto(url));
  return tab;
}

/** The form works once the page follows the turns. */
const load = (tab, navigate) => Promise.all([tab.waitForRequest(/\/turns\?/), navigate()]);

async function ask(tab, question) {
  await tab.getByLabel("Question").fill(question);
  await tab.getByRole("button", { name: "Send" }).click();
  await eventually(async () => assert.equal(await tab.getByLabel("Question").inputValue(), ""));
}

/** Waits until the tab has this many turns, and the last is in this state with so many words. Gives its answer. */
function lastAnswer(tab, turns, state, words = 1) {
  return eventually(async () => {
    const shown = await tab.locator("li").evaluateAll((items) => items.map((item) => [...item.children].map((part) => part.textContent)));
    assert.equal(shown.length, turns);
    const [question, answer, shownState] = shown.at(-1);
    assert.equal(shownState, state);
    assert.ok(wordsIn(answer) >= words, answer);
    const whole = `You said: ${question}. This answer comes from a script, one word at a time. `;
    assert.equal(answer, state === "Finished" ? whole : whole.slice(0, answer.length));
    return answer;
  });
}

const first = await openTab();
await ask(first, "<i>hello</i>");
await lastAnswer(first, 1, "Finished");

await ask(first, ENDLESS);
await lastAnswer(first, 2, "Answering");
await load(first, () => first.reload());
const second = await openTab();
// Eight more words take longer than one SSE response lasts here.
const soFar = await lastAnswer(first, 2, "Answering");
await lastAnswer(first, 2, "Answering", wordsIn(soFar) + 8);
await second.getByRole("button", { name: "Stop" }).last().click();
assert.equal(await lastAnswer(first, 2, "Stopped"), await lastAnswer(second, 2, "Stopped"));

const session = await (await fetch(`${url}/session`, { method: "POST" })).json();
const headers = { Authorization: `Bearer ${session.token}`, "Content-Type": "application/json" };
assert.equal((await fetch(`${session.url}/turns`, { method: "POST", headers, body: "{}" })).status, 403);
assert.equal((await fetch(new URL("another-user/turns", session.url), { headers })).status, 403);

// As a TTL would, and then as a restore would.
const remove = (path) => fetch(`${session.url}/${path}`, { method: "DELETE", headers: { Authorization: `Bearer ${process.env.DELETE_TOKEN}` } });
const [oldest] = await (await fetch(`${session.url}/turns`, { headers })).json();
await remove(`answers/${oldest.id}`);
await load(first, () => first.reload());
await shows(first, "output", ["Expired", "Stopped"]);
await Promise.all([first.waitForEvent("load"), second.waitForEvent("load"), remove("turns")]);
await second.waitForFunction("document.querySelector('form').onsubmit");

await ask(second, ENDLESS);
await lastAnswer(first, 1, "Answering", 3);
process.kill(-Number(backEndGroup), "SIGKILL");
assert.equal(await lastAnswer(first, 1, "Interrupted"), await lastAnswer(second, 1, "Interrupted"));

await browser.close();
assert.deepEqual(pageErrors, []);
console.log("all passed");
