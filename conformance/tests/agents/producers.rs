//! HEAD with `Producer-Id`, by which a producer that is not writing learns that it should stop.

use tailwater_conformance::{Reply, Setup};

use crate::kit::CLOSE;
use crate::samples::{EPOCH, samples};

on_sqlite_and_cluster!(a_quiet_producer_learns_that_it_was_fenced_or_the_stream_closed);

fn epoch_and_seq(reply: Reply) -> [Option<u64>; 2] {
    let reply = reply.expect(200);
    ["producer-epoch", "producer-seq"].map(|name| reply.header(name).map(|value| value.parse().unwrap()))
}

async fn a_quiet_producer_learns_that_it_was_fenced_or_the_stream_closed(setup: Setup) {
    let (_server, samples) = samples(setup).await;
    for sample in &samples {
        let head = |producer: &str| sample.head().header("producer-id", producer);
        for producer in ["part-1", "part-2"] {
            assert_eq!(epoch_and_seq(head(producer).await), [Some(EPOCH), Some(1)], "{}", sample.name);
        }
        for request in [head("unknown"), head(""), sample.head()] {
            assert_eq!(epoch_and_seq(request.await), [None; 2]);
        }

        for seq in 0..3 {
            sample.post("1").producer("part-1", EPOCH + 1, seq).await.expect(200);
            // Once on each node.
            for request in [head("part-1"), head("part-1")] {
                assert_eq!(epoch_and_seq(request.await), [Some(EPOCH + 1), Some(seq)], "{}", sample.name);
            }
        }

        sample.post("").headers(&[CLOSE, ("stream-close-reason", "stopped")]).await.expect(204);
        let closed = head("part-2").await.expect_header("stream-close-reason", "stopped");
        assert_eq!(epoch_and_seq(closed), [Some(EPOCH), Some(1)], "{}", sample.name);
    }
}
