// What the inspector's scenarios share: a gateway, requests made beside the page, and waits.
import assert from "node:assert/strict";
import { once } from "node:events";
import { createServer, request } from "node:http";
import { pipeline } from "node:stream";
import { setTimeout as sleep } from "node:timers/promises";

export const JSON_TYPE = "application/json";
export const BINARY_TYPE = "application/octet-stream";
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
  return {
    address: `${server}/ui/#/${encodePath(path)}`,
    create: (body, headers) => send("PUT", body, headers),
    append: (body, headers) => send("POST", body, headers),
    remove: () => send("DELETE"),
    read: () => send("GET"),
    head: () => fetch(url, { method: "HEAD", headers: common }),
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
