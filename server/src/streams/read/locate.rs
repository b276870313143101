//! Finds places in a stream: where a read starts, where a message begins, where a trim cuts, where a fork branches.

use std::ops::Range;

use super::Data;
use crate::{
    model::{
        ContentType, ForkPoint, Format, Head, Mark, Micros, Position, Refusal, Start, StreamPath, TrimBefore,
        indexed_rows,
    },
    store::Located,
    streams::{Failure, failure::patiently},
};

impl Data {
    /// The place, and whether retention has removed data that the reader asked for.
    pub(in crate::streams) async fn locate(
        &self,
        head: &Head,
        start: Start,
    ) -> Result<(Mark, bool), Failure> {
        let beginning = (head.start, head.start.position > 0);
        Ok(match start {
            Start::Beginning => beginning,
            Start::Now => (head.tail, false),
            Start::At(offset) => {
                let point = self.resolve(head, offset).await?;
                let messages = self.messages_before(head, point.position).await?;
                (Mark { position: point.position, tick: point.tick, messages }, false)
            }
            Start::Last(_) if head.format() != Format::Json => return Err(Refusal::NeedsJson("last").into()),
            Start::Last(count) => match head.tail.messages - count {
                ordinal if ordinal < head.start.messages => beginning,
                ordinal => (self.find_message(head, head.start, head.tail, ordinal).await?, false),
            },
            Start::Message(number) => (self.find_numbered(head, number).await?, false),
            Start::Byte(position) => (self.find_byte(head, position).await?, false),
            Start::Since(time) => {
                let position = self.first_committed_since(head, head.start.position, time).await?;
                // The times of trimmed data are gone with it.
                (self.mark_before(head, position).await?, position == head.start.position && position > 0)
            }
        })
    }

    /// The place just before the durable byte at `position`, and so after any ephemeral messages there.
    async fn mark_before(&self, head: &Head, position: Position) -> Result<Mark, Failure> {
        let mark = match position < head.tail.position {
            true => self.chunk_at(head, position).await?.floor(position),
            false => head.tail,
        };
        Ok(Mark { position, ..mark })
    }

    async fn find_numbered(&self, head: &Head, number: i64) -> Result<Mark, Failure> {
        let refusal = match number {
            _ if head.format() != Format::Json => Refusal::NeedsJson("from-message"),
            _ if number < head.start.messages => Refusal::Trimmed { start: head.offset(head.start) },
            _ if number > head.tail.messages => Refusal::NoSuchMessage { next: head.tail.messages },
            _ => return self.find_message(head, head.start, head.tail, number).await,
        };
        Err(refusal.into())
    }

    pub(super) async fn find_byte(&self, head: &Head, position: Position) -> Result<Mark, Failure> {
        let refusal = match position {
            _ if head.format() == Format::Json => Refusal::BytesOfJson,
            _ if position < head.start.position => Refusal::Trimmed { start: head.offset(head.start) },
            _ if position > head.tail.position => Refusal::NoSuchByte { next: head.tail.position },
            _ => return self.mark_before(head, position).await,
        };
        Err(refusal.into())
    }

    /// What a request's `Stream-Trim-Before` means for the stream as it is now.
    pub async fn trim_point(&self, path: &StreamPath, before: Start) -> Result<TrimBefore, Failure> {
        let found = async {
            let head = self.head(path).await?.head;
            let (mark, _) = self.locate(&head, before).await?;
            // A tick ahead of the head's belongs to messages that a crash has lost.
            let tick = mark.tick.min(head.tail.tick);
            Ok(TrimBefore::At(Ok((head.offset(Mark { tick, ..mark }), mark.messages))))
        };
        match before {
            Start::Now => Ok(TrimBefore::Now),
            Start::Beginning => Ok(TrimBefore::Done),
            _ => match found.await {
                Err(Failure::Refused(Refusal::Trimmed { .. })) => Ok(TrimBefore::Done),
                Err(Failure::Refused(refusal)) => Ok(TrimBefore::At(Err(refusal))),
                other => other,
            },
        }
    }

    /// Also checks that `position` is not inside a message.
    pub async fn messages_before(&self, head: &Head, position: Position) -> Result<i64, Failure> {
        if head.format() != Format::Json {
            return Ok(0);
        }
        if let Some(known) = [head.tail, head.start].iter().find(|mark| mark.position == position) {
            return Ok(known.messages);
        }
        let mark = self.chunk_at(head, position).await?.floor(position);
        if mark.position != position {
            return Err(Refusal::InvalidOffset("the offset is inside a JSON message").into());
        }
        Ok(mark.messages)
    }

    /// The stream's tick when the byte before `position` was appended.
    pub async fn tick_before(&self, head: &Head, position: Position) -> Result<i64, Failure> {
        match head.tail.tick {
            0 => Ok(0),
            _ => Ok(self.chunk_at(head, position - 1).await?.start.tick),
        }
    }

    /// The place before the durable message `ordinal`, which lies from `low` up to `high`.
    ///
    /// An index on ordinals would slow every append. Instead this guesses from the average size of a
    /// message, which nearly always hits at once, and falls back on halving, which bounds the worst case.
    pub(super) async fn find_message(
        &self,
        head: &Head,
        mut low: Mark,
        mut high: Mark,
        ordinal: i64,
    ) -> Result<Mark, Failure> {
        if ordinal >= high.messages {
            return Ok(high);
        }
        for step in 0.. {
            let (bytes, messages) = (high.position - low.position, high.messages - low.messages);
            if bytes <= 0 || messages <= 0 {
                break;
            }
            let guess = i128::from(bytes) * i128::from(ordinal - low.messages) / i128::from(messages);
            let position = low.position + if step < 3 || step % 2 == 0 { guess as i64 } else { bytes / 2 };
            let (position, found) = self.sparing_the_bucket(head, position..high.position).await?;
            let row = self.row_in(head, position, found).await?;
            let end = row.floor(head.holder(position).end);
            if ordinal < row.start.messages {
                high = row.start;
            } else if ordinal >= end.messages {
                low = end;
            } else if let Some(mark) = row.marks().find(|mark| mark.messages == ordinal) {
                return Ok(mark);
            }
        }
        Err(Failure::Vanished)
    }

    /// What holds the start of `range`, or if that is archived, the first position in it that is still in the database.
    /// So a search for recent data never needs the bucket.
    async fn sparing_the_bucket(
        &self,
        head: &Head,
        range: Range<Position>,
    ) -> Result<(Position, Located), Failure> {
        let found = (range.start, self.holding(head, range.start).await?);
        let mut next = found.clone();
        while matches!(&next.1, Located::Segment(segment, _) if segment.frame.is_some()) {
            let (holder, ids) = (head.holder(next.0), [head.holder(next.0).id]);
            let layout = patiently(self.wait, || self.shards.of(holder.id).layouts(&ids)).await?.pop();
            let recent =
                layout.and_then(|it| it.unarchived.map(|(at, _)| at).or(it.rows.map(|rows| rows.position)));
            let position = recent.filter(|at| *at > next.0).map_or(holder.end, |at| at.min(holder.end));
            if position >= range.end {
                return Ok(found);
            }
            next = (position, self.holding(head, position).await?);
        }
        Ok(next)
    }

    /// The part that this stream holds of the append around the byte at `position`.
    pub async fn append_around(&self, head: &Head, position: Position) -> Result<Range<Position>, Failure> {
        let append = self.chunk_at(head, position).await?.append_around(position);
        Ok(append.start..append.end.min(head.holder(position).end))
    }

    /// The first append from `low` on that was committed at `time` or later, or else the tail. It is where a row
    /// begins, since all the rows of an append have the same time.
    pub async fn first_committed_since(
        &self,
        head: &Head,
        mut low: Position,
        time: Micros,
    ) -> Result<Position, Failure> {
        let mut high = head.tail.position;
        // The last byte first, since all of a finished stream is usually old.
        let mut probe = high - 1;
        while low < high {
            let holder_end = head.holder(probe).end;
            match self.holding(head, probe).await? {
                Located::Row(row) if row.committed_at < time => low = row.end().position.min(holder_end),
                Located::Row(row) => high = row.start.position,
                Located::Segment(segment, _) if segment.newest_at < time => {
                    low = segment.range.end.min(holder_end)
                }
                Located::Segment(segment, _) if segment.oldest_at >= time => high = segment.range.start,
                Located::Segment(segment, stored) => {
                    let index = self.index(segment, stored).await?;
                    match indexed_rows(&index)
                        .find(|row| row.committed_at >= time)
                        .map(|row| row.start.position)
                    {
                        Some(first) if first < holder_end => return Ok(first.max(low)),
                        _ => low = holder_end,
                    }
                }
            }
            probe = low + (high - low) / 2;
        }
        Ok(low)
    }

    async fn find_fork_point(
        &self,
        source: &Head,
        from: Start,
        sub_offset: i64,
    ) -> Result<ForkPoint, Failure> {
        let (anchor, _) = self.locate(source, from).await?;
        let mut at = anchor;
        if sub_offset > 0 {
            if anchor.position == source.tail.position {
                return Err(Refusal::SubOffsetOvershoots.into());
            }
            let end = self.append_around(source, anchor.position).await?.end;
            let end = Mark { position: end, tick: 0, messages: self.messages_before(source, end).await? };
            at = match source.format() {
                Format::Json if sub_offset <= end.messages - anchor.messages => {
                    self.find_message(source, anchor, end, anchor.messages + sub_offset).await?
                }
                Format::Text | Format::Binary if sub_offset <= end.position - anchor.position => {
                    Mark { position: anchor.position + sub_offset, ..anchor }
                }
                _ => return Err(Refusal::SubOffsetOvershoots.into()),
            };
        }
        Ok(ForkPoint {
            source_id: source.id(),
            anchor: anchor.position,
            at: source.offset(at),
            messages: at.messages,
        })
    }

    /// Where a fork would branch, and the source's content type. The inner refusal is for the decision
    /// to give, since it does not apply if the fork already exists.
    pub async fn fork_point(
        &self,
        source: &StreamPath,
        from: Start,
        sub_offset: i64,
    ) -> Result<Result<(ForkPoint, ContentType), Refusal>, Failure> {
        let found = async {
            let head = self.head(source).await?.head;
            Ok((self.find_fork_point(&head, from, sub_offset).await?, head.spec.content_type.clone()))
        };
        match found.await {
            Err(Failure::Refused(refusal)) => Ok(Err(refusal.about_source())),
            other => other.map(Ok),
        }
    }
}
