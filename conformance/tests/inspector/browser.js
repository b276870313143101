// Runs the inspector's scenarios in Chromium, each in a profile of its own. main.rs sets the variables.
import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { chromium } from "playwright-core";
import * as access from "./browser-access.js";
import * as alone from "./browser-alone.js";
import * as history from "./browser-history.js";
import { PATIENCE_MS } from "./browser-kit.js";
import * as live from "./browser-live.js";
import * as streams from "./browser-streams.js";
import * as truth from "./browser-truth.js";

const browser = await chromium.launch({
  executablePath: execFileSync("sh", ["-c", "command -v chromium"], { encoding: "utf8" }).trim(),
  args: ["--disable-gpu", "--disable-quic"],
});

/** Whatever the scenario, the page must not throw, break its policy, or put a secret or another host in a URL. */
async function run(name, scenario) {
  const context = await browser.newContext({ viewport: { width: 1200, height: 760 }, timezoneId: "Asia/Kolkata" });
  context.setDefaultTimeout(PATIENCE_MS);
  const [page, faults, began] = [await context.newPage(), [], Date.now()];
  page.on("pageerror", (error) => faults.push(error.stack));
  page.on("console", (message) => /Content.Security|Trusted/i.test(message.text()) && faults.push(message.text()));
  page.on("request", (request) => {
    const url = request.url();
    if (!url.startsWith("http://127.0.0.1:") || url.includes(process.env.KEY) || url.includes("eyJ")) faults.push(url);
  });
  try {
    await scenario(page);
    assert.deepEqual(faults, []);
    console.log(`${name}: ${Date.now() - began} ms`);
  } catch (error) {
    console.error(name, error, faults);
    process.exitCode = 1;
  }
  await context.close();
}

// Much of a scenario is waiting, so the groups run side by side.
await Promise.all(
  [[streams, access], [live, truth], [history, alone]].map(async (groups) => {
    for (const [name, scenario] of groups.flatMap(Object.entries)) await run(name, scenario);
  }),
);
await browser.close();
if (!process.exitCode) console.log("all passed");
