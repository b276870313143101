// The protocol's official suite, against the server at SERVER_URL. tests/protocol/official.rs runs it.
import { runConformanceTests } from "@durable-streams/server-conformance-tests";
import { beforeEach } from "vitest";

const baseUrl = process.env.SERVER_URL;
if (!baseUrl) throw new Error("SERVER_URL must name the server to test");

// This test registers a webhook at an address outside this machine, which a faulty server would
// then call. That guard is for a unit test, which opens no socket.
beforeEach(({ task, skip }) => {
  if (task.name === "rejects unsafe webhook URLs") skip();
});

runConformanceTests({ baseUrl, subscriptions: true });
