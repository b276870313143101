//! Settles what a page holds and where it ends, before any of it is sent.

use std::{ops::Range, sync::Arc};

use super::{Data, Page, PageLimits, data::SMALL_READ, page::Part};
use crate::{
    model::{EphemeralRow, Format, Head, Mark, Point, Position, utf8},
    streams::Failure,
};

/// Ephemeral data is loaded whole, since it could be dropped while the page is on its way.
const MAX_EPHEMERAL_BYTES: i64 = 4 << 20;
const MAX_EPHEMERAL_ROWS: usize = 20_000;

struct Planner<'a> {
    data: &'a Data,
    head: &'a Head,
    limits: PageLimits,
    page: Page,
    /// The bytes of all ephemeral messages taken so far.
    ephemeral: Vec<u8>,
    /// The parts in order. An ephemeral one is a range of `ephemeral`.
    parts: Vec<(bool, Range<i64>)>,
}

impl Data {
    pub async fn plan(&self, head: &Arc<Head>, from: Mark, limits: PageLimits) -> Result<Page, Failure> {
        let page = Page::empty(head.clone(), from);
        let mut planner =
            Planner { data: self, head, limits, page, ephemeral: Vec::new(), parts: Vec::new() };
        // A tick ahead of the head's belongs to messages that a crash has lost.
        planner.page.gap = from.tick > head.tail.tick;
        planner.fill().await?;
        planner.finish()
    }

    /// The `count` durable JSON messages before `end`, or the newest of them that fit.
    pub async fn plan_before(
        &self,
        head: &Arc<Head>,
        end: Mark,
        count: i64,
        limits: PageLimits,
    ) -> Result<Page, Failure> {
        let wanted = end.messages - count.min(limits.messages);
        let mut from = self.find_message(head, head.start, end, wanted.max(head.start.messages)).await?;
        let earliest = end.position - limits.bytes.max(1);
        if from.position < earliest {
            let row = self.chunk_at(head, earliest).await?;
            let first_that_fits = row.marks().find(|mark| mark.position >= earliest);
            let number = first_that_fits.map_or(end.messages, |mark| mark.messages).min(end.messages - 1);
            from = self.find_message(head, from, end, number).await?;
        }
        Ok(durable_page(head, from, end, wanted < from.messages))
    }

    /// The durable bytes from `wanted` up to `end`, or the newest of them that fit.
    pub async fn plan_bytes_before(
        &self,
        head: &Arc<Head>,
        end: Mark,
        wanted: Position,
        limits: PageLimits,
    ) -> Result<Page, Failure> {
        let position = wanted.max(end.position - limits.bytes).max(head.start.position).min(end.position);
        let from = if position == end.position { end } else { self.find_byte(head, position).await? };
        let from = Mark { messages: end.messages, ..from };
        Ok(durable_page(head, from, end, wanted < position))
    }
}

/// `is_short` says that the reader asked for data before `from`.
fn durable_page(head: &Arc<Head>, from: Mark, end: Mark, is_short: bool) -> Page {
    let mut page = Page::empty(head.clone(), from);
    (page.next, page.len, page.messages) = (end, end.position - from.position, end.messages - from.messages);
    page.gap = is_short && from.position == head.start.position && from.position > 0;
    page.up_to_date = end.point() >= head.tail.point();
    page.parts.extend((page.len > 0).then_some(Part::Stored(from.position..end.position)));
    page
}

impl Planner<'_> {
    async fn fill(&mut self) -> Result<(), Failure> {
        let (rows, are_all) = self.load_ephemeral().await?;
        for row in rows {
            if !(self.take_durable(row.start).await? && self.take_ephemeral(&row)) {
                return Ok(());
            }
        }
        if are_all && self.take_durable(self.head.tail).await? {
            self.page.up_to_date = true;
            if !self.hold_back_unfinished().await? {
                self.pass_ticks(self.head.tail.tick);
            }
        }
        Ok(())
    }

    /// The rows after the reader that are still kept, and whether they are all of them.
    async fn load_ephemeral(&self) -> Result<(Vec<EphemeralRow>, bool), Failure> {
        if self.page.from.tick >= self.head.tail.tick {
            return Ok((Vec::new(), true));
        }
        let room = self.data.budget.free().max(SMALL_READ) as i64;
        let max_bytes = self.limits.bytes.clamp(1, MAX_EPHEMERAL_BYTES.min(room));
        let max_rows = MAX_EPHEMERAL_ROWS.min(self.limits.messages as usize);
        let mut rows = self.data.ephemeral(self.head, self.page.from.point(), max_bytes, max_rows).await?;
        let bytes: usize = rows.iter().map(|row| row.block.data.len()).sum();
        let had_room = rows.len() < max_rows && (bytes as i64) < max_bytes;
        if let Some(last) = rows.last().filter(|_| !had_room) {
            rows.extend(self.rest_of_append(last, bytes).await?);
        }
        let reach_tail = rows.last().is_some_and(|row| row.last_tick == self.head.tail.tick);
        Ok((rows, reach_tail || had_room))
    }

    /// Keeps an append in one page where there is room, since stock readers that are not live stop at one.
    async fn rest_of_append(&self, last: &EphemeralRow, loaded: usize) -> Result<Vec<EphemeralRow>, Failure> {
        let rest = last.rest_of_append();
        if rest == 0 || (loaded + rest) as i64 > self.limits.bytes {
            return Ok(Vec::new());
        }
        let Some(_permit) = self.data.budget.try_take(loaded + rest) else { return Ok(Vec::new()) };
        let after = Point { position: last.start.position, tick: last.last_tick };
        self.data.ephemeral(self.head, after, rest as i64, MAX_EPHEMERAL_ROWS).await
    }

    fn is_json(&self) -> bool {
        self.head.format() == Format::Json
    }

    fn fits(&self, bytes: i64, messages: i64) -> bool {
        self.page.len + bytes <= self.limits.bytes
            && (!self.is_json() || self.page.messages + messages <= self.limits.messages)
    }

    fn push(&mut self, is_ephemeral: bool, range: Range<i64>, messages: i64) {
        self.page.len += range.end - range.start;
        self.page.messages += messages;
        match self.parts.last_mut() {
            Some((last_is_ephemeral, last)) if *last_is_ephemeral == is_ephemeral => last.end = range.end,
            _ => self.parts.push((is_ephemeral, range)),
        }
    }

    /// Moves the page's end to `tick`. Any message that had a tick in between is a gap.
    fn pass_ticks(&mut self, tick: i64) {
        self.page.gap |= self.page.next.tick != tick;
        self.page.next.tick = tick;
    }

    /// Returns whether the whole row had room.
    fn take_ephemeral(&mut self, row: &EphemeralRow) -> bool {
        let mut previous = row.start.tick;
        for (tick, piece) in row.pieces() {
            if tick > self.page.next.tick {
                self.pass_ticks(previous);
                if !self.page.is_empty() && !self.fits(piece.len() as i64, 1) {
                    return false;
                }
                self.page.next.tick = tick;
                self.page.has_ephemeral = true;
                let start = self.ephemeral.len() as i64;
                self.ephemeral.extend_from_slice(piece);
                self.push(true, start..self.ephemeral.len() as i64, 1);
            }
            previous = tick;
        }
        true
    }

    /// Takes durable data up to `end`, before which no ephemeral message is kept. Returns whether all had room.
    async fn take_durable(&mut self, end: Mark) -> Result<bool, Failure> {
        let start = self.page.next;
        if start.position == end.position {
            return Ok(true);
        }
        let stop = match self.fits(end.position - start.position, end.messages - start.messages) {
            true => end,
            false if self.is_json() => self.cut_between_messages(start, end).await?,
            false => self.cut_between_characters(start, end).await?,
        };
        if stop.position > start.position {
            self.push(false, start.position..stop.position, stop.messages - start.messages);
            self.page.next = Mark { tick: start.tick, ..stop };
            if stop.position < end.position {
                self.pass_ticks(stop.tick);
            }
        }
        Ok(stop.position == end.position)
    }

    async fn cut_between_messages(&self, start: Mark, end: Mark) -> Result<Mark, Failure> {
        let furthest = start.position + (self.limits.bytes - self.page.len).max(0);
        let mut stop = end;
        if furthest < end.position {
            stop = self.data.chunk_at(self.head, furthest).await?.floor(furthest);
        }
        let allowed = start.messages + self.limits.messages - self.page.messages;
        if stop.position == start.position && self.page.is_empty() {
            stop = self.data.find_message(self.head, start, end, start.messages + 1).await?;
        } else if stop.messages > allowed {
            stop = self.data.find_message(self.head, start, stop, allowed).await?;
        }
        Ok(stop)
    }

    async fn cut_between_characters(&self, start: Mark, end: Mark) -> Result<Mark, Failure> {
        let least = i64::from(self.page.is_empty());
        let mut position = start.position + (self.limits.bytes - self.page.len).max(least);
        if self.head.format() == Format::Text {
            let unfinished = self.unfinished_before(start.position, position).await?;
            if position - unfinished >= start.position + least {
                position -= unfinished;
            } else {
                let rest = position..end.position.min(position + utf8::MAX_UNFINISHED as i64);
                let rest = self.data.peek(self.head, rest).await?;
                position += rest.iter().take_while(|byte| utf8::is_continuation(**byte)).count() as i64;
            }
        }
        if position == start.position {
            return Ok(start);
        }
        Ok(Mark { position, tick: self.data.tick_before(self.head, position).await?, ..start })
    }

    async fn unfinished_before(&self, floor: Position, position: Position) -> Result<i64, Failure> {
        let last = floor.max(position - utf8::MAX_UNFINISHED as i64)..position;
        Ok(utf8::unfinished_len(&self.data.peek(self.head, last).await?) as i64)
    }

    /// At the tail of open text, gives back a character that a later append will finish. Returns whether it did.
    async fn hold_back_unfinished(&mut self) -> Result<bool, Failure> {
        let applies = self.limits.hold_unfinished && self.head.format() == Format::Text && !self.head.closed;
        let Some((false, last)) = self.parts.last().filter(|_| applies).cloned() else { return Ok(false) };
        let unfinished = self.unfinished_before(last.start, last.end).await?;
        if unfinished == 0 {
            return Ok(false);
        }
        self.parts.pop();
        self.page.len -= last.end - last.start;
        self.page.next.position -= unfinished;
        if last.start < self.page.next.position {
            self.push(false, last.start..self.page.next.position, 0);
            self.pass_ticks(self.data.tick_before(self.head, self.page.next.position).await?);
        }
        Ok(true)
    }

    fn finish(self) -> Result<Page, Failure> {
        let Self { data, mut page, mut ephemeral, parts, .. } = self;
        ephemeral.shrink_to_fit();
        let ephemeral = match data.budget.try_take(ephemeral.capacity()) {
            Some(permit) => permit.attach(ephemeral),
            None if ephemeral.len() <= 2 * SMALL_READ => ephemeral.into(),
            None => return Err(Failure::Overloaded("its memory for responses is full")),
        };
        let part = |(is_ephemeral, range): (bool, Range<i64>)| match is_ephemeral {
            true => Part::Loaded(ephemeral.slice(range.start as usize..range.end as usize)),
            false => Part::Stored(range),
        };
        page.parts = parts.into_iter().map(part).collect();
        Ok(page)
    }
}
