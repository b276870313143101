// What the inspector's scenarios share: a gateway, requests made beside the page, and waits.
import assert from "node:assert/strict";
import { once } from "node:events";
import { readFile } from "node:fs/promises";
import { createServer, request } from "node:http";
import { pipeline } from "node:stream";
import { setTimeout as sleep } from "node:timers/promises";

export const JSON_TYPE = "application/json";
export const BINARY_TYPE = "application/octet-stream";
export const EPHEMERAL = { "stream-durability": "ephemeral" };
export const PATIENCE_MS = 60_000;
const PREFIX = "/team/streams";

/** Serves `upstream` under a prefix, and can be taken down. */
export async function startGateway(upstream) {
  const gateway = { isDown: false };
  const server = createServer((incoming, outgoing) => {
    if (!incoming.url.startsWith(`${PREFIX}/`)) return outgoing.writeHead(404).end();
    if (gateway.isDown) return outgoing.writeHead(502).end("<h1>Bad gateway</h1>");
    const { method, headers } = incoming;
    const onward = request(upstream, { method, headers, path: incoming.url.slice(PREFIX.length) }, (reply) =>
      pipeline(reply, outgoing.writeHead(reply.statusCode, reply.headers), () => {}),
    );
    incoming.pipe(onward.on("error", () => outgoing.destroy()));
  });
  await once(server.listen(0, "127.0.0.1").unref(), "listening");
  gateway.url = `http://127.0.0.1:${server.address().port}${PREFIX}`;
  gateway.takeDown = () => {
    gateway.isDown = true;
    server.closeAllConnections();
  };
  return gateway;
}

const encodePath = (path) => path.split("/").map(encodeURIComponent).join("/");

/** A stream as another client sees it. */
export function streamAt(server, path, contentType = JSON_TYPE, common = {}) {
  const url = `${server}/v1/stream/${encodePath(path)}`;
  async function send(method, body, headers) {
    const response = await fetch(url, { method, body, headers: { "content-type": contentType, ...common, ...headers } });
    const bytes = Buffer.from(await response.arrayBuffer());
    assert.ok(response.ok, `${method} ${path}: ${bytes}`);
    return bytes;
  }
  const head = () => fetch(url, { method: "HEAD", headers: common });
  return {
    address: `${server}/ui/#/${encodePath(path)}`,
    create: (body, headers) => send("PUT", body, headers),
    append: (body, headers) => send("POST", body, headers),
    remove: () => send("DELETE"),
    read: () => send("GET"),
    head,
    tail: async () => (await head()).headers.get("stream-next-offset"),
  };
}

/** Repeats a check until it passes, and fails as it last did. */
export async function eventually(check) {
  for (const deadline = Date.now() + PATIENCE_MS; ; await sleep(25)) {
    try {
      return await check();
    } catch (error) {
      if (Date.now() > deadline) throw error;
    }
  }
}

/** Waits until the first match has this text, or all matches have this list of texts. */
export function shows(page, selector, expected) {
  return eventually(async () => {
    const texts = await page.locator(selector).filter({ visible: true }).allTextContents();
    if (Array.isArray(expected)) assert.deepEqual(texts, expected);
    else if (expected instanceof RegExp) assert.match(texts[0] ?? "", expected);
    else assert.equal(texts[0], expected);
  });
}

export const press = (page, name) => page.getByRole("button", { name, exact: true }).click();

export async function visit(page, stream) {
  await page.goto(stream.address);
  await shows(page, "#path", decodeURIComponent(stream.address.split("#/")[1]));
  await shows(page, "#state", "Live");
}

export const range = (from, to) => Array.from({ length: to - from }, (_, index) => from + index);

export async function submit(page, field, text) {
  await page.fill(field, text);
  await page.keyboard.press("Enter");
}

/** The number of the message at the top of the log's box. */
export function topRow(page) {
  return page.$eval("#log", (log) => {
    const rows = [...log.querySelectorAll(".message")];
    return rows.find((row) => row.getBoundingClientRect().bottom > log.getBoundingClientRect().top + 2)?.children[0].textContent;
  });
}

/** Scrolls the log to its top again and again, until `isDone`. */
export async function scrollBackUntil(page, isDone) {
  for (const deadline = Date.now() + PATIENCE_MS; !(await isDone()); await sleep(25)) {
    assert.ok(Date.now() < deadline, "scrolling back did not get there");
    await page.$eval("#log", (log) => (log.scrollTop = 0));
  }
}

/** Keeps the requests that match from reaching the server, until they are released. */
export async function hold(page, matches) {
  const held = {};
  let reach;
  held.reached = new Promise((resolve) => (reach = resolve));
  const released = new Promise((resolve) => (held.release = resolve));
  await page.route("**/v1/**", async (route, request) => {
    if (matches(request)) {
      reach();
      await released;
    }
    await route.fallback();
  });
  return held;
}

/** Presses a button, and gives the name and the text of the file that it saves. */
export async function download(page, button) {
  const [file] = await Promise.all([page.waitForEvent("download"), press(page, button)]);
  return [file.suggestedFilename(), await readFile(await file.path(), "utf8")];
}

/** Headless tabs are always visible, so this tells the page what a browser would. */
export function setHidden(tab, isHidden) {
  return tab.evaluate((value) => {
    Object.defineProperty(document, "hidden", { value, configurable: true });
    document.dispatchEvent(new Event("visibilitychange"));
  }, isHidden);
}
