// The page never shows a state that is not so, and never acts on a stream other than the one that it shows.
import assert from "node:assert/strict";
import { hold, press, shows, streamAt, submit, visit } from "./browser-kit.js";

const server = process.env.OPEN_URL;
const CLOSED = { "stream-closed": "true" };

async function replace(stream, body) {
  await stream.remove();
  await stream.create(body);
}

export async function aReplacedStreamIsNotShownAsTheOldOneAndOpensFromTheList(page) {
  const stream = streamAt(server, "truth/replaced");
  await stream.create('"old"', CLOSED);
  await page.goto(stream.address);
  await page.fill("#filter", "truth/replaced");
  await shows(page, "#log pre", ['"old"']);
  await replace(stream, '"new"');
  await shows(page, "#state", "Replaced");
  await shows(page, "#log pre", []);
  assert.ok(await page.isDisabled("#delete"));
  await page.click("#streams a[aria-current]");
  await shows(page, "#log pre", ['"new"']);

  await stream.remove();
  await shows(page, "#state", "Gone");
  await stream.create('"newer"');
  await press(page, "Open the new stream");
  await shows(page, "#log pre", ['"newer"']);
}

export async function aRequestForTheOldStreamLeavesTheNewOneAlone(page) {
  const stream = streamAt(server, "truth/race");
  await stream.create("0");
  await page.goto(stream.address);
  for (const verb of ["Delete", "Close"]) {
    await shows(page, "#state", "Live");
    await press(page, `${verb}…`);
    await replace(stream, "1");
    await press(page, `${verb} stream`);
    await shows(page, "#confirm-form .error", /STREAM_REPLACED/);
    const { status, headers } = await stream.head();
    assert.deepEqual([status, headers.has("stream-closed")], [200, false]);
    await shows(page, "#state", "Replaced");
    await press(page, "Cancel");
    await shows(page, ":focus", ["truth/race"]);
    await press(page, "Open the new stream");
  }
}

export async function aRefusalAndADraftStayWithTheirStream(page) {
  const [one, other] = [streamAt(server, "truth/one"), streamAt(server, "truth/other")];
  await Promise.all([one.create(), other.create()]);
  await visit(page, one);
  await page.fill("#draft", "{oops");
  const append = await hold(page, (request) => request.method() === "POST");
  await press(page, "Append");
  await append.reached;
  await visit(page, other);
  assert.equal(await page.inputValue("#draft"), "");
  const refusal = page.waitForResponse((response) => response.status() === 400);
  append.release();
  await refusal;
  await page.fill("#draft", '"fine"');
  await shows(page, ".error", []);

  await visit(page, one);
  await shows(page, "#append .error", /INVALID_JSON/);
  assert.equal(await page.inputValue("#draft"), "{oops");
  await replace(one, "1");
  await press(page, "Open the new stream");
  await shows(page, "#log pre", ["1"]);
  await shows(page, ".error", []);
  await visit(page, other);
  await page.reload();
  await shows(page, "#state", "Live");
  assert.equal(await page.inputValue("#draft"), '"fine"');
  await press(page, "Append");
  await shows(page, "#log pre", ['"fine"']);
  await shows(page, ".error", []);
}

export async function aDeleteThatIsUnderWayCannotBeCancelledAndIsNoError(page) {
  const stream = streamAt(server, "truth/delete");
  await stream.create("1");
  await visit(page, stream);
  const deletion = await hold(page, (request) => request.method() === "DELETE");
  await press(page, "Delete…");
  await press(page, "Delete stream");
  await deletion.reached;
  assert.ok(await page.isDisabled("#confirm-form [data-cancel]"));
  for (const key of ["Escape", "Escape", "Escape"]) await page.keyboard.press(key);
  await shows(page, "dialog .sent", /can no longer be cancelled/);
  deletion.release();
  await shows(page, "#state", "Deleted");
  await shows(page, "#stream-notice", "You have deleted this stream.");
  await shows(page, ".error, .warning, dialog", []);
}

export async function theFocusIsNeverLost(page) {
  await streamAt(server, "truth/focus").create();
  await page.goto(`${server}/ui/`);
  await page.fill("#filter", "truth/focus");
  await page.keyboard.press("Enter");
  await shows(page, "#state", "Live");
  await shows(page, ":focus", ["truth/focus"]);
  for (const [verb, state] of [["Close", "Closed"], ["Delete", "Deleted"]]) {
    await press(page, `${verb}…`);
    await press(page, `${verb} stream`);
    await shows(page, "#state", state);
    await shows(page, ":focus", ["truth/focus"]);
  }
}

export async function enterOpensWhatWasTypedWhenTheListingFails(page) {
  await Promise.all(["truth/stale/a", "truth/stale/b"].map((path) => streamAt(server, path).create()));
  await page.goto(`${server}/ui/`);
  await page.fill("#filter", "truth/stale/a");
  await shows(page, "#streams .path", ["truth/stale/a"]);
  await page.route("**/v1/streams?*", (route) => route.abort());
  await submit(page, "#filter", "truth/stale/b");
  await shows(page, "#path", "truth/stale/b");
}

export async function closeReasonsAndSourcesAreShown(page) {
  const [source, fork] = [streamAt(server, "truth/sourcé 1"), streamAt(server, "truth/fork")];
  await source.create("1");
  await fork.create(undefined, { "stream-forked-from": "/v1/stream/truth/sourc%C3%A9%201", "stream-idle-close": "600" });
  await visit(page, fork);
  await shows(page, "#idle-close", "after 10 minutes without an append");
  await page.fill("#filter", "truth/fork");
  await press(page, "Close…");
  await page.fill("#confirm-reason", "arrêté <b>");
  await press(page, "Close stream");
  await shows(page, "#close-reason, #below", ["arrêté <b>", "The stream is closed: arrêté <b>."]);
  await shows(page, "#streams .hint", /^closed: arrêté <b> · /);
  await page.click("#source");
  await shows(page, "#path", "truth/sourcé 1");
  await shows(page, "#state", "Live");
  await shows(page, "#source, #close-reason", []);
}

export async function usageAndSubscriptionsAreShown(page) {
  const [wakes, order] = [streamAt(server, "shop/wakes"), streamAt(server, "shop/orders/1")];
  await wakes.create();
  const subscription = streamAt(server, "__ds/subscriptions/billing");
  await subscription.create(JSON.stringify({ type: "pull-wake", pattern: "shop/orders/*", wake_stream: "shop/wakes" }));
  await order.create('{"total":12}');
  await page.goto(`${server}/ui/`);
  await page.fill("#filter", "shop/orders/");
  await shows(page, "#streams .path", ["shop/orders/1"]);
  await press(page, "Count usage");
  await shows(page, "#usage", /^1 stream and 13 B under shop\/orders\/, at /);
  await page.fill("#filter", "shop/");
  await shows(page, "#usage", []);

  await page.getByRole("link", { name: "Subscriptions" }).click();
  await shows(page, "td", ["billing", "shop/orders/*", "shop/wakes", "active"]);
  await page.getByRole("link", { name: "billing" }).click();
  await shows(page, "td:not(:last-child)", ["shop/orders/1", "13 B pending"]);
  await page.click("td a");
  await shows(page, "#log pre", ['{"total": 12}']);
}
