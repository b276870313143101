// Browsing, showing and changing streams.
import assert from "node:assert/strict";
import { eventually, press, shows, streamAt, submit, visit } from "./browser-kit.js";

const server = process.env.OPEN_URL;

export async function theListIsFilteredPagedAndWorkedByKeyboard(page) {
  const paths = Array.from({ length: 103 }, (_, index) => `many/${String(index).padStart(3, "0")}`);
  await Promise.all(paths.map((path) => streamAt(server, path).create()));
  await page.goto(`${server}/ui`);
  await page.keyboard.type("/many/");
  await shows(page, "#streams .path", paths.slice(0, 100));
  await press(page, "Next");
  await shows(page, "#streams .path", paths.slice(100));
  await press(page, "Previous");
  await shows(page, "#page", "Page 1");

  await page.keyboard.type("/");
  await page.fill("#filter", "many/10");
  await page.keyboard.press("ArrowDown");
  await shows(page, "a:focus .path", "many/100");
  await page.keyboard.press("ArrowDown");
  await page.keyboard.press("Enter");
  await shows(page, "#path", "many/101");
  await shows(page, "#state", "Live");
  await page.keyboard.type("a42");
  await page.keyboard.press("Control+Enter");
  await shows(page, "#log pre", ["42"]);
  await page.keyboard.press("Escape");
  await page.keyboard.press("p");
  await shows(page, "#state", "Paused");

  await page.fill("#filter", "many/none");
  await shows(page, "#list-empty", /No stream’s path/);
  assert.equal(await page.locator("dialog[open]").count(), 0, "an open server needs no token");
}

export async function jsonIsFormattedWithItsDigitsKept(page) {
  const stream = streamAt(server, "json");
  const nested = String.raw`{"id":9007199254740993,"in":{"price":1.10,"e":[]},"s":"a,]\"\\é\u00e9"}`;
  await stream.create(`[${[...Array(48).keys()]},${nested},[1E400, -0]]`, { "stream-ttl": "7200" });
  await visit(page, stream);
  const formatted = String.raw`{
  "id": 9007199254740993,
  "in": {
    "price": 1.10,
    "e": []
  },
  "s": "a,]\"\\é\u00e9"
}`;
  const numbers = [...Array(48).keys()].map(String);
  await shows(page, "#log pre", [...numbers, formatted, "[1E400, -0]"]);
  await page.selectOption("#view", "As sent");
  await shows(page, "#log pre", [...numbers, nested, "[1E400, -0]"]);
  const tail = await stream.tail();
  await shows(page, ".summary dd", ["application/json", "durable", `${Number(tail.split("_")[0])} B`, "50 messages", "after 2 hours idle", tail]);
}

export async function namesAndContentsStayText(page) {
  const markup = "<img src=x onerror=alert(1)>";
  const path = `odd/${markup}/50% + %2F?a=1#b/日本語 🌊\\"`;
  const stream = streamAt(server, path, `text/html; note="${markup}"`);
  await stream.create(`${markup}\r\n`);
  await page.goto(`${server}/ui/`);
  await page.fill("#filter", path.slice(0, -2));
  await shows(page, "#streams .path", [path]);
  await page.click("#streams a");
  await page.reload();
  await shows(page, "#path", path);
  await shows(page, "#rows", `${markup}\r\n`);
  await press(page, "Delete…");
  await shows(page, "#confirm-path", path);
  assert.equal(await page.locator("img[src=x]").count(), 0);
  await press(page, "Delete stream");
  await shows(page, "#state", "Deleted");
  assert.equal((await stream.head()).status, 404);
}

export async function linesOfJsonOpenAsText(page) {
  const stream = streamAt(server, "lines", "application/x-ndjson");
  await stream.create('{"a":1}\n');
  await visit(page, stream);
  await page.fill("#draft", '{"b":2}');
  await press(page, "Append");
  await shows(page, "#rows", '{"a":1}\n{"b":2}\n');
}

export async function aLeadingSlashIsNamed(page) {
  const named = /^A path has no leading slash/;
  await page.goto(`${server}/ui/`);
  await submit(page, "#filter", "/chat/42");
  await shows(page, "#list-empty", named);
  await shows(page, "#stream-error", named);
  await press(page, "New stream");
  await submit(page, "#create-path", "/chat/42");
  await shows(page, "#create-form .error", named);
}

export async function streamsAreCreatedClosedAndDeletedOnlyWhenConfirmed(page) {
  const stream = streamAt(server, "made/here");
  await page.goto(`${server}/ui/`);
  await page.keyboard.press("n");
  await page.fill("#create-path", "made/elsewhere/../here");
  await press(page, "Create");
  await shows(page, "#create-form .error", /INVALID_PATH/);
  assert.equal((await stream.head()).status, 404);
  await page.fill("#create-path", "made/here");
  await page.fill("#create-ttl", "600");
  await press(page, "Create");
  await shows(page, "#expires", "after 10 minutes idle");

  await page.fill("#draft", "{oops");
  await press(page, "Append");
  await shows(page, "#append .error", /INVALID_JSON/);
  assert.equal(await page.inputValue("#draft"), "{oops");
  await page.fill("#draft", '{"n":1.10}');
  await press(page, "Append");
  await shows(page, "#log pre", ['{"n": 1.10}']);
  assert.equal(String(await stream.read()), '[{"n":1.10}]');

  for (const name of ["Close…", "Delete…"]) {
    await press(page, name);
    await page.keyboard.press("Enter");
    await shows(page, "dialog", []);
  }
  const untouched = await stream.head();
  assert.deepEqual([untouched.status, untouched.headers.get("stream-closed")], [200, null]);
  await press(page, "Close…");
  await press(page, "Close stream");
  await shows(page, "#state", "Closed");
  assert.ok(await page.isDisabled("#draft"));
  await press(page, "Delete…");
  await press(page, "Delete stream");
  await shows(page, "#state", "Deleted");
  assert.equal((await stream.head()).status, 404);
}

export async function itFollowsTheColourSchemeAndFitsAPhone(page) {
  const stream = streamAt(server, `narrow/${"x".repeat(200)}`);
  await stream.create(JSON.stringify("y".repeat(500)));
  await page.setViewportSize({ width: 375, height: 700 });
  await visit(page, stream);
  for (const [colorScheme, isLight] of Object.entries({ light: true, dark: false })) {
    await page.emulateMedia({ colorScheme });
    const red = () => page.evaluate(() => Number(getComputedStyle(document.body).backgroundColor.match(/\d+/)[0]));
    await eventually(async () => assert.equal((await red()) > 128, isLight));
  }
  assert.ok(await page.evaluate(() => [document.documentElement, document.querySelector("main")].every((box) => box.scrollWidth <= box.clientWidth)));
}
