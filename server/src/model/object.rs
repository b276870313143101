//! When an object in the bucket is rewritten, and when it may be deleted.

use super::{Micros, Moment, SECOND, round_up};

/// Random, and above zero.
pub type ObjectId = i64;

/// Lets a read that has just found an object finish.
const GRACE: Micros = 2 * SECOND;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Object {
    pub id: ObjectId,
    pub bytes: i64,
    pub created_at: Micros,
    /// The run of the database that made it.
    pub boot: i64,
    /// Segments have been pointed at it, which happens once.
    pub is_used: bool,
    pub dead_at: Option<Micros>,
    /// It has a frame that an erasure has freed, or that no segment was ever pointed at.
    pub must_rewrite: bool,
    /// Of the frames that segments still point at.
    pub live_bytes: i64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Fate {
    /// Until more of its segments are freed.
    Keep,
    Rewrite,
    MarkDead,
    WaitUntil(Micros),
    Delete,
}

impl Object {
    /// An upload that has not ended after this long has failed.
    pub const UPLOAD_TIME: Micros = 600 * SECOND;

    /// An object from before a copy into shards has frames of several of them. The home schema owns it, and deletes it
    /// in the end. Each of those shards has a record that counts no bytes, and that it only forgets.
    pub fn is_borrowed(&self) -> bool {
        self.bytes == 0
    }

    /// `hold_until` is from [`Marker::hold_until`].
    pub fn fate(&self, moment: Moment, keep_deleted: Micros, hold_until: Micros) -> Fate {
        let at = |time, fate| if moment.now < time { Fate::WaitUntil(time) } else { fate };
        match self.dead_at {
            Some(dead_at) if self.boot == moment.boot => at(dead_at + keep_deleted + GRACE, Fate::Delete),
            Some(dead_at) => at(hold_until.max(dead_at + keep_deleted + GRACE), Fate::Delete),
            None if !self.is_used => at(self.created_at + Self::UPLOAD_TIME, Fate::MarkDead),
            None if self.live_bytes == 0 => Fate::MarkDead,
            None if self.must_rewrite || 2 * self.live_bytes < self.bytes => Fate::Rewrite,
            None => Fate::Keep,
        }
    }
}

/// What a database knows of its marker in the bucket.
///
/// A copy of a database cannot tell itself from the original after a restart, and both take the older objects for their
/// own. So each keeps writing its boot to the same marker, and one that finds another boot there leaves them alone.
#[derive(Debug, Clone, Copy)]
pub struct Marker {
    /// The same in a copy.
    pub database: i64,
    /// The boot that was last written.
    pub written: Option<i64>,
    pub held_until: Micros,
    pub moment: Moment,
}

impl Marker {
    const INTERVAL: Micros = 600 * SECOND;
    /// Long enough for another database that is running to have written the marker several times.
    const WATCH: Micros = 6 * Self::INTERVAL;

    /// When to write it next. Each database has times of its own, or two could keep missing each other's writes.
    pub fn next_due(moment: Moment) -> Micros {
        let offset = moment.boot.rem_euclid(Self::INTERVAL);
        round_up(moment.now + offset, Self::INTERVAL) - offset
    }

    /// `found` is what the marker in the bucket says.
    pub fn shows_another_database(&self, found: Option<i64>) -> bool {
        found.is_some_and(|boot| boot != self.moment.boot && Some(boot) != self.written)
    }

    /// Until when no object from an earlier run of the database may be deleted.
    pub fn hold_until(&self, found: Option<i64>, keep_deleted: Micros) -> Micros {
        let Moment { now, boot } = self.moment;
        match self.shows_another_database(found) {
            true => self.held_until.max(now + keep_deleted.max(Self::WATCH)),
            false if (found, self.written) == (Some(boot), Some(boot)) => self.held_until,
            false => self.held_until.max(now + Self::WATCH),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const DAY: Micros = 86_400 * SECOND;
    const MOMENT: Moment = Moment { now: 100 * DAY, boot: 2 };

    #[test]
    fn an_object_goes_only_when_nothing_can_need_it() {
        let now = MOMENT.now;
        let live = Object {
            id: 1,
            bytes: 10,
            created_at: now,
            boot: 2,
            is_used: true,
            dead_at: None,
            must_rewrite: false,
            live_bytes: 5,
        };
        let unused = Object { is_used: false, live_bytes: 0, ..live.clone() };
        let dead = Object { dead_at: Some(now - 8 * DAY), live_bytes: 0, ..live.clone() };
        for (object, hold_until, fate) in [
            (live.clone(), 0, Fate::Keep),
            (Object { live_bytes: 4, ..live.clone() }, 0, Fate::Rewrite),
            (Object { must_rewrite: true, ..live.clone() }, 0, Fate::Rewrite),
            (Object { live_bytes: 0, must_rewrite: true, ..live.clone() }, 0, Fate::MarkDead),
            (unused.clone(), 0, Fate::WaitUntil(now + Object::UPLOAD_TIME)),
            (Object { created_at: now - DAY, ..unused }, 0, Fate::MarkDead),
            (Object { dead_at: Some(now), ..dead.clone() }, 0, Fate::WaitUntil(now + 7 * DAY + GRACE)),
            (dead.clone(), now + DAY, Fate::Delete),
            (Object { boot: 1, ..dead.clone() }, now + DAY, Fate::WaitUntil(now + DAY)),
            (Object { boot: 1, ..dead }, now, Fate::Delete),
        ] {
            assert_eq!(object.fate(MOMENT, 7 * DAY, hold_until), fate, "{object:?}");
        }
    }

    #[test]
    fn a_restart_holds_deletions_briefly_and_another_database_for_long() {
        for (written, found, hold) in [
            (Some(2), Some(2), 0),
            (Some(1), Some(1), Marker::WATCH),
            (Some(1), Some(2), Marker::WATCH),
            (Some(2), None, Marker::WATCH),
            (Some(2), Some(1), 7 * DAY),
            (Some(1), Some(3), 7 * DAY),
            (None, Some(3), 7 * DAY),
        ] {
            let marker = Marker { database: 9, written, held_until: MOMENT.now, moment: MOMENT };
            assert_eq!(marker.hold_until(found, 7 * DAY) - MOMENT.now, hold, "{written:?} {found:?}");
        }
    }
}
