//! Fetches a page's bytes a slice at a time, so that a large page takes little memory.

use std::{collections::VecDeque, ops::Range, sync::Arc};

use bytes::Bytes;
use tokio::task::JoinHandle;

use super::{
    Data, Page,
    data::{NO_ROOM_FOR_ARCHIVED, Reading, SMALL_READ},
    page::Part,
};
use crate::{
    model::Position,
    streams::{Budget, Failure, Permit},
};

/// Slices end at multiples of this, so that readers who started at different offsets share them.
const SLICE: i64 = 1 << 20;
/// A bucket is slow to answer, so it is asked for more at a time, and for several slices at once.
const ARCHIVED_SLICE: i64 = 4 << 20;
const ARCHIVED_AHEAD: usize = 8;

enum Slice {
    Ready(Bytes),
    /// In a task of its own: a reader that stalls stops polling, and would hold a database connection.
    /// Also gives whether the bytes came from the bucket.
    Loading(JoinHandle<Result<(Bytes, bool), Failure>>),
}

#[derive(Clone, Copy, Default)]
struct Place {
    part: usize,
    /// How many of that part's bytes come before.
    taken: i64,
}

pub struct Slices {
    data: Arc<Data>,
    page: Arc<Page>,
    /// Where the next slice begins.
    place: Place,
    ahead: VecDeque<(Place, Slice)>,
    /// Whether the last slice that was loaded came from the bucket, so that the next ones likely will.
    is_archived: bool,
    is_bulk: bool,
}

impl Drop for Slices {
    fn drop(&mut self) {
        for (_, slice) in self.ahead.iter().filter(|_| self.is_archived) {
            if let Slice::Loading(task) = slice {
                task.abort();
            }
        }
    }
}

impl Slices {
    pub(in crate::streams) fn new(data: Arc<Data>, page: Arc<Page>) -> Self {
        Self {
            is_bulk: page.is_bulk(),
            data,
            page,
            place: Place::default(),
            ahead: VecDeque::new(),
            is_archived: false,
        }
    }

    /// For a page that live readers are waiting for, however long it is.
    pub(in crate::streams) fn urgent(mut self) -> Self {
        self.is_bulk = false;
        self
    }

    /// Never an empty slice. After an error the page cannot be completed.
    pub async fn next(&mut self) -> Option<Result<Bytes, Failure>> {
        let slice = self.fetch_next().await?;
        if self.is_bulk {
            self.data.give_way().await;
        }
        Some(slice)
    }

    async fn fetch_next(&mut self) -> Option<Result<Bytes, Failure>> {
        loop {
            let (place, slice) = self.ahead.pop_front().or_else(|| self.start(false))?;
            self.read_ahead();
            let loaded = match slice {
                Slice::Ready(bytes) => return Some(Ok(bytes)),
                Slice::Loading(task) => task.await.unwrap_or(Err(Failure::Unavailable)),
            };
            if loaded != Err(NO_ROOM_FOR_ARCHIVED) {
                return Some(loaded.map(|(bytes, is_archived)| {
                    self.is_archived = is_archived;
                    self.read_ahead();
                    bytes
                }));
            }
            // Known to be archived, the same slice shrinks to the room that there is.
            (self.place, self.is_archived) = (place, true);
            self.ahead.clear();
        }
    }

    /// The whole page in memory, which the caller must have room for.
    pub(in crate::streams) async fn all(mut self) -> Result<Vec<u8>, Failure> {
        let mut data = Vec::with_capacity(self.page.len as usize);
        while let Some(slice) = self.next().await {
            data.extend_from_slice(&slice?);
        }
        Ok(data)
    }

    /// The store works on the next slices while one is sent.
    fn read_ahead(&mut self) {
        let has_room = |budget: &Budget| budget.free() > budget.used();
        while self.ahead.is_empty()
            || (self.is_archived && self.ahead.len() < ARCHIVED_AHEAD && has_room(&self.data.archive_budget))
        {
            let Some(slice) = self.start(true) else { return };
            self.ahead.push_back(slice);
        }
    }

    fn start(&mut self, needs_room: bool) -> Option<(Place, Slice)> {
        let place = self.place;
        let (slice, ends_part) = match self.page.parts.get(place.part)? {
            Part::Loaded(bytes) => (Slice::Ready(bytes.clone()), true),
            Part::Stored(range) => {
                let (slice, end) = self.start_stored(range.start + place.taken, range, needs_room)?;
                self.place.taken = end - range.start;
                (slice, end == range.end)
            }
        };
        if ends_part {
            self.place = Place { part: place.part + 1, taken: 0 };
        }
        Some((place, slice))
    }

    /// The slice from `start`, and where it ends.
    fn start_stored(
        &self,
        start: Position,
        part: &Range<Position>,
        needs_room: bool,
    ) -> Option<(Slice, Position)> {
        let head = &self.page.head;
        let (size, budget) = match self.is_archived {
            true => (ARCHIVED_SLICE, &self.data.archive_budget),
            false => (SLICE, &self.data.budget),
        };
        let aligned = start - start % size;
        let mut end = (aligned + size).min(part.end).min(head.holder(start).end);
        let permit = budget.try_take((end - start) as usize).map(|permit| (permit, self.is_archived));
        if permit.is_none() {
            if needs_room {
                return None;
            }
            let whole =
                self.data.cached(head, aligned..end).filter(|_| head.holder(aligned) == head.holder(start));
            end = end.min(start + SMALL_READ as i64);
            if let Some(whole) = whole {
                let small = &whole[(start - aligned) as usize..(end - aligned) as usize];
                return Some((Slice::Ready(Bytes::copy_from_slice(small)), end));
            }
        }
        let slice = match self.data.cached(head, start..end) {
            Some(bytes) => Slice::Ready(charged(bytes, permit)),
            None => {
                let (data, head) = (self.data.clone(), head.clone());
                let mut reading =
                    Reading { is_bulk: self.is_bulk, ..Reading::new(self.page.planned_at, permit) };
                Slice::Loading(tokio::spawn(async move {
                    let bytes = data.read(&head, start..end, &mut reading).await?;
                    Ok((charged(bytes, reading.permit), reading.was_archived))
                }))
            }
        };
        Some((slice, end))
    }
}

fn charged(bytes: Bytes, permit: Option<(Permit, bool)>) -> Bytes {
    match permit {
        Some((permit, _)) => permit.attach(bytes),
        None => bytes,
    }
}
