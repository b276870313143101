// Meets the server as a browser does: node browser.js URL
// The server must be set to end SSE responses quickly.
import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { once } from "node:events";
import { createServer } from "node:http";
import { chromium } from "playwright-core";

const streams = `${process.argv[2]}/v1/stream`;

async function send(method, url, contentType, body, headers = {}) {
  const response = await fetch(url, { method, body, headers: { "content-type": contentType, ...headers } });
  assert.ok(response.ok, await response.text());
}

async function htmlRunsNoScript(page) {
  const html = "<p>inert</p><script>document.querySelector('p').textContent = 'ran'</script>";
  await page.setContent(html);
  assert.equal(await page.textContent("p"), "ran");

  await send("PUT", `${streams}/page`, "text/html", html);
  await page.goto(`${streams}/page`);
  assert.equal(await page.textContent("p"), "inert");
}

async function eventSourceResumesAndStops(page, origin) {
  const url = `${streams}/tokens`;
  await send("PUT", url, "text/plain", "Hello");
  await page.goto(origin);
  await page.evaluate((url) => {
    Object.assign(window, { text: "", opened: 0, source: new EventSource(`${url}?offset=-1&live=sse`) });
    window.source.addEventListener("open", () => window.opened++);
    window.source.addEventListener("data", (event) => (window.text += event.data));
  }, url);
  await page.waitForFunction(() => window.opened >= 2);
  await send("POST", url, "text/plain", " world", { "stream-closed": "true" });
  await page.waitForFunction(() => window.source.readyState === EventSource.CLOSED);
  assert.equal(await page.evaluate(() => window.text), "Hello world");
}

const site = createServer((_, response) => response.end("an application on another port")).listen(0, "127.0.0.1");
await once(site, "listening");
const browser = await chromium.launch({
  executablePath: execFileSync("sh", ["-c", "command -v chromium"], { encoding: "utf8" }).trim(),
  args: ["--disable-gpu", "--disable-quic"],
});
try {
  const page = await browser.newPage();
  page.setDefaultTimeout(60_000);
  await htmlRunsNoScript(page);
  await eventSourceResumesAndStops(page, `http://127.0.0.1:${site.address().port}`);
} finally {
  await browser.close();
  site.close();
}
console.log("ok");
