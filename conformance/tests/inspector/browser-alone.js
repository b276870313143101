// One node of their own, over HTTP/1.1 with nothing in between. They run in the order of their names, and the first needs it empty.
import assert from "node:assert/strict";
import { eventually, press, range, setHidden, shows, streamAt, visit } from "./browser-kit.js";

const { LONE_URL: server, LONE_PID: pid } = process.env;

export async function aBareServerSaysHowToBegin(page) {
  await page.goto(server);
  assert.equal(page.url(), `${server}/ui/`);
  await shows(page, "h1", ["No streams to show yet"]);
  await shows(page, "#welcome-command", new RegExp(`^curl -X PUT ${server}/v1/stream/chat/42`));
  await streamAt(server, "first").create();
  await shows(page, "h1", ["Choose a stream"]);
}

export async function sevenTabsFollowAndAppend(page) {
  const streams = range(0, 7).map((n) => streamAt(server, `tabs/${n}`));
  const tabs = [page];
  for (const [index, stream] of streams.entries()) {
    await stream.create();
    await visit((tabs[index] ??= await page.context().newPage()), stream);
  }
  for (const [index, tab] of tabs.entries()) {
    await tab.fill("#draft", String(index));
    await tab.keyboard.press("Control+Enter");
  }
  for (const [index, tab] of tabs.entries()) await shows(tab, "#log pre", [String(index)]);
  assert.match(await (await fetch(`${server}/metrics`)).text(), /^tailwater_live_readers 0$/m);
}

export async function aHiddenTabAsksForNothingAndCatchesUp(page) {
  const stream = streamAt(server, "tabs/hidden");
  await stream.create("0");
  const witness = await page.context().newPage();
  await Promise.all([visit(page, stream), visit(witness, stream)]);
  await setHidden(page, true);
  await page.evaluate(() => {
    const send = fetch;
    window.requests = 0;
    window.fetch = (request) => (window.requests++, send(request));
  });
  for (const n of range(1, 4)) {
    await stream.append(String(n));
    await shows(witness, "#total", `${n + 1} messages`);
  }
  assert.equal(await page.evaluate(() => window.requests), 0);
  await shows(page, "#state", "Connecting");
  await setHidden(page, false);
  await shows(page, "#log pre", ["0", "1", "2", "3"]);
  await shows(page, "#state", "Live");
}

export async function aFrozenServerIsNotCalledLive(page) {
  const stream = streamAt(server, "frozen");
  await stream.create("0");
  await visit(page, stream);
  process.kill(Number(pid), "SIGSTOP");
  try {
    await shows(page, "#state", "Reconnecting");
    await shows(page, "#stream-error", "The server did not answer.");
  } finally {
    process.kill(Number(pid), "SIGCONT");
  }
  await stream.append("1");
  await shows(page, "#log pre", ["0", "1"]);
  await shows(page, "#state", "Live");
}

export async function onAPhoneTheListIsTallAndATapShowsTheMessages(page) {
  const paths = range(10, 30).map((n) => `phone/${n}`);
  await Promise.all(paths.map((path) => streamAt(server, path).create(JSON.stringify(range(0, 60)))));
  await page.setViewportSize({ width: 375, height: 667 });
  await page.goto(`${server}/ui/`);
  await page.fill("#filter", "phone/");
  await shows(page, "#streams .path", paths);
  const inView = (selector) =>
    page.$$eval(selector, (all) => {
      const isSeen = (element, { x, y, width, height }) => element.contains(document.elementFromPoint(x + width / 2, y + height / 2));
      return all.filter((element) => isSeen(element, element.getBoundingClientRect())).map((element) => element.textContent);
    });
  assert.ok((await inView("#streams a")).length >= 8);
  await page.click("#streams li:last-child a");
  await eventually(async () => assert.deepEqual((await inView("#log pre")).slice(-3), ["57", "58", "59"]));
  await press(page, "Pause");
  await page.getByRole("link", { name: "← All streams" }).click();
  await eventually(async () => assert.ok((await inView("#streams a")).length >= 8));
}
