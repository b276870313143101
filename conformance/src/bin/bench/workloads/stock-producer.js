// Prints the seconds that the stock producer takes: node stock-producer.js URL FIRST COUNT PADDING
import { setImmediate as yieldToSockets } from "node:timers/promises";
import { DurableStream, IdempotentProducer } from "@durable-streams/client";

const [url, first, count, padding] = process.argv.slice(2);

// Connecting also loads Node's HTTP client, which is not to be timed.
const stream = await DurableStream.connect({ url, contentType: "application/json" });
const producer = new IdempotentProducer(stream, "bench", {
  onError(error) {
    console.error(error);
    process.exit(1);
  },
});

const start = performance.now();
for (let n = Number(first), end = n + Number(count); n < end; n++) {
  producer.append(`{"n":${n},"text":"${padding}"}`);
  // append() never waits, so nothing would be sent until the loop ended.
  if (n % 1000 === 0) await yieldToSockets();
}
await producer.flush();
console.log((performance.now() - start) / 1000);
