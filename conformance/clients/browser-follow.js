// Follows a JSON stream from a page on another origin, and prints each message until the stream is closed:
// node browser-follow.js STREAM_URL FORBIDDEN_STREAM_URL TOKEN
import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { once } from "node:events";
import { createServer } from "node:http";
import { chromium } from "playwright-core";

const [stream, forbidden, token] = process.argv.slice(2);

// Runs in the page. Reconnecting is left to the browser. Resolves, once it has given up, to how often it connected.
function follow(url) {
  const source = new EventSource(url);
  let opened = 0;
  let printing = Promise.resolve();
  source.addEventListener("open", () => opened++);
  source.addEventListener("data", (event) => (printing = printing.then(() => window.show(JSON.parse(event.data)))));
  return new Promise((resolve) => {
    source.addEventListener("error", () => {
      if (source.readyState === EventSource.CLOSED) resolve(printing.then(() => opened));
    });
  });
}

const site = createServer((_, response) => response.end("an application on another port")).listen(0, "127.0.0.1");
await once(site, "listening");
const browser = await chromium.launch({
  executablePath: execFileSync("sh", ["-c", "command -v chromium"], { encoding: "utf8" }).trim(),
  args: ["--disable-gpu", "--disable-quic"],
});
try {
  const page = await browser.newPage();
  await page.exposeFunction("show", (messages) => console.log(messages.join("\n")));
  await page.goto(`http://127.0.0.1:${site.address().port}`);
  const query = `?offset=-1&live=sse&access_token=${token}`;
  assert.equal(await page.evaluate(follow, forbidden + query), 0);
  assert.ok((await page.evaluate(follow, stream + query)) >= 3, "it did not reconnect after each restart");
} finally {
  await browser.close();
  site.close();
}
