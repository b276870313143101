// Follows a State Protocol stream with both consumers of the stock package. Prints their rows for each line
// of input, once they have applied the event whose txid is that line.
import process from "node:process";
import { createInterface } from "node:readline";

import { MaterializedState } from "@durable-streams/state";
import { createStateSchema, createStreamDB } from "@durable-streams/state/db";

const anything = { "~standard": { version: 1, vendor: "test", validate: (value) => ({ value }) } };
const replaced = new MaterializedState();
const db = createStreamDB({
  streamOptions: { url: process.argv[2], contentType: "application/json" },
  state: createStateSchema({ users: { schema: anything, type: "user", primaryKey: "id" } }),
  onBatch: (batch) => replaced.applyBatch(batch.items),
});
await db.preload();

for await (const txid of createInterface({ input: process.stdin })) {
  await db.utils.awaitTxId(txid, 60_000);
  const merged = db.collections.users.toArray.map(({ id, name, age }) => [id, { name, age }]);
  const rows = {
    types: replaced.types,
    replaced: Object.fromEntries(replaced.getType("user")),
    merged: Object.fromEntries(merged),
  };
  process.stdout.write(`${JSON.stringify(rows)}\n`);
}
db.close();
