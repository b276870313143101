// Tabs of the chat in Chromium, and what a test does with them.
import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { chromium } from "playwright-core";
import { eventually, PATIENCE_MS } from "../../tests/inspector/browser-kit.js";

export const browser = await chromium.launch({
  executablePath: execFileSync("sh", ["-c", "command -v chromium"], { encoding: "utf8" }).trim(),
  args: ["--disable-gpu", "--disable-quic"],
});

/** What any page has thrown. */
export const pageErrors = [];

/** A browser profile, whose tabs share their connections. */
export async function newProfile(options) {
  const profile = await browser.newContext(options);
  profile.setDefaultTimeout(PATIENCE_MS);
  profile.on("weberror", (thrown) => pageErrors.push(thrown.error().stack));
  return profile;
}

export async function openTab(profile, url, user) {
  const tab = await profile.newPage();
  await tab.goto(`${url}/?user=${user}`);
  await tab.getByLabel("Message", { exact: true }).waitFor();
  return tab;
}

export async function send(tab, question) {
  await tab.getByLabel("Message", { exact: true }).fill(question);
  await tab.getByRole("button", { name: "Send" }).press("Enter");
}

/** Each turn on the page, as its question, its answer and the first word of its state. */
export function turnsOf(tab) {
  return tab.locator("#turns li").evaluateAll((turns) =>
    turns.map((turn) => {
      const [question, answer, state] = [...turn.children].map((part) => part.textContent);
      return [question, answer, state.match(/\w*/)[0]];
    }),
  );
}

/** Waits until the page has exactly these turns, so a word that is lost or doubled fails it. */
export function showsTurns(tab, ...expected) {
  return eventually(async () => assert.deepEqual(await turnsOf(tab), expected));
}
