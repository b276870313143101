//! Compares what clients were told with what a stream ended up holding. It does no I/O.

use std::collections::HashMap;

use super::history::{Checkpoint, Fate, Id, StreamHistory, Time, Write};

/// Gives one line for each breach of its rule.
type Check = fn(&Evidence<'_>) -> Vec<String>;

const CHECKS: &[(&str, Check)] = &[
    ("lost", acknowledged_writes_are_stored),
    ("stored twice", nothing_is_stored_twice),
    ("never written", nothing_is_invented),
    ("stored though refused", refused_writes_are_not_stored),
    ("torn", appends_are_whole),
    ("out of the writer's order", each_writers_order_holds),
    ("out of time order", later_writes_come_later),
    ("readers differ", all_readers_saw_the_stream),
    ("offset changed meaning", offsets_keep_their_meaning),
    ("acknowledged at an early offset", acknowledged_offsets_cover_their_writes),
    ("stale read", reads_see_earlier_writes),
];

#[derive(Debug)]
pub struct Violation {
    pub rule: &'static str,
    pub examples: Vec<String>,
}

pub fn check(history: &StreamHistory) -> Vec<Violation> {
    let evidence = Evidence::new(history);
    let violations = CHECKS.iter().map(|(rule, check)| Violation { rule, examples: check(&evidence) });
    violations.filter(|violation| !violation.examples.is_empty()).collect()
}

struct Evidence<'a> {
    history: &'a StreamHistory,
    /// By id: where the stream first holds that message.
    places: Vec<Option<usize>>,
    /// The writes of which anything is stored, in the stream's order.
    found: Vec<Found<'a>>,
    /// Every reader's, in the order of their offsets.
    checkpoints: Vec<&'a Checkpoint>,
}

struct Found<'a> {
    write: &'a Write,
    first: usize,
    last: usize,
}

impl<'a> Evidence<'a> {
    fn new(history: &'a StreamHistory) -> Self {
        let ids = history.writes.iter().map(|write| write.ids.end).max().unwrap_or(0);
        let mut places = vec![None; ids as usize];
        for (place, id) in history.stored.iter().enumerate().filter(|(_, id)| **id < ids) {
            places[*id as usize].get_or_insert(place);
        }
        let mut checkpoints: Vec<_> = history.readings.iter().flat_map(|read| &read.checkpoints).collect();
        checkpoints.sort_by_key(|checkpoint| &checkpoint.offset);
        let mut evidence = Self { history, places, found: Vec::new(), checkpoints };
        for write in &history.writes {
            let places = || evidence.places(write).iter().flatten().copied();
            if let Some((first, last)) = places().min().zip(places().max()) {
                evidence.found.push(Found { write, first, last });
            }
        }
        evidence.found.sort_by_key(|found| found.first);
        evidence
    }

    fn places(&self, write: &Write) -> &[Option<usize>] {
        &self.places[write.ids.start as usize..write.ids.end as usize]
    }

    fn acknowledged(&self) -> impl Iterator<Item = &Found<'a>> {
        self.found.iter().filter(|found| found.write.is_acknowledged())
    }
}

fn acknowledged_writes_are_stored(evidence: &Evidence<'_>) -> Vec<String> {
    let is_lost = |write: &&Write| write.is_acknowledged() && evidence.places(write).contains(&None);
    evidence.history.writes.iter().filter(is_lost).map(|write| format!("{write:?}")).collect()
}

fn nothing_is_stored_twice(evidence: &Evidence<'_>) -> Vec<String> {
    let repeat = |(place, id): (usize, &Id)| {
        let first = (*evidence.places.get(*id as usize)?)?;
        (first != place).then(|| format!("message {id} is at {first} and at {place}"))
    };
    evidence.history.stored.iter().enumerate().filter_map(repeat).collect()
}

fn nothing_is_invented(evidence: &Evidence<'_>) -> Vec<String> {
    let mut written = vec![false; evidence.places.len()];
    for write in &evidence.history.writes {
        written[write.ids.start as usize..write.ids.end as usize].fill(true);
    }
    let invented = evidence.history.stored.iter().filter(|id| written.get(**id as usize) != Some(&true));
    invented.map(|id| format!("message {id}")).collect()
}

fn refused_writes_are_not_stored(evidence: &Evidence<'_>) -> Vec<String> {
    let refused = evidence.found.iter().filter(|found| found.write.fate == Fate::NotStored);
    refused.map(|found| format!("{:?} is at {}", found.write, found.first)).collect()
}

fn appends_are_whole(evidence: &Evidence<'_>) -> Vec<String> {
    let is_torn = |found: &&Found<'_>| {
        let mut places = evidence.places(found.write).iter().zip(found.first..);
        found.write.is_atomic && places.any(|(place, expected)| *place != Some(expected))
    };
    let describe = |found: &Found<'_>| format!("{:?} is at {:?}", found.write, evidence.places(found.write));
    evidence.found.iter().filter(is_torn).map(describe).collect()
}

/// A write that was never answered may arrive after the writer's next, so it is left out.
fn each_writers_order_holds(evidence: &Evidence<'_>) -> Vec<String> {
    let (mut latest, mut breaches) = (HashMap::new(), Vec::new());
    for found in evidence.acknowledged() {
        let before = latest.insert(&found.write.writer, found);
        let overtaken = before.is_some_and(|before| {
            before.write.ids.start > found.write.ids.start || before.last > found.first
        });
        if overtaken || !evidence.places(found.write).iter().flatten().is_sorted() {
            breaches.push(format!("{:?} is at {}..={}", found.write, found.first, found.last));
        }
    }
    breaches
}

/// Whoever wrote them, a write comes after all that were acknowledged before it began.
fn later_writes_come_later(evidence: &Evidence<'_>) -> Vec<String> {
    let ends = Ends::of(evidence);
    let breach = |found: &Found<'_>| {
        let earlier = ends.furthest_before(found.write.began).filter(|earlier| earlier.last > found.first)?;
        Some(format!("{:?} is stored before {:?}", found.write, earlier.write))
    };
    evidence.found.iter().filter_map(breach).collect()
}

fn all_readers_saw_the_stream(evidence: &Evidence<'_>) -> Vec<String> {
    let stored = &evidence.history.stored;
    let mut breaches = Vec::new();
    for reading in evidence.history.readings.iter().filter(|reading| reading.messages != *stored) {
        let at = reading.messages.iter().zip(stored).take_while(|(seen, stored)| seen == stored).count();
        let (seen, stored) = (reading.messages.get(at), stored.get(at));
        breaches.push(format!("at {at}, {} saw {seen:?} and the stream holds {stored:?}", reading.reader));
    }
    breaches
}

fn offsets_keep_their_meaning(evidence: &Evidence<'_>) -> Vec<String> {
    let disagree = |pair: &&[&Checkpoint]| match pair[0].offset == pair[1].offset {
        true => pair[0].count != pair[1].count,
        false => pair[0].count > pair[1].count,
    };
    evidence.checkpoints.windows(2).filter(disagree).map(|pair| format!("{pair:?}")).collect()
}

fn acknowledged_offsets_cover_their_writes(evidence: &Evidence<'_>) -> Vec<String> {
    let breach = |found: &Found<'_>| {
        let Fate::Stored(Some(offset)) = &found.write.fate else { return None };
        let next = evidence.checkpoints.partition_point(|checkpoint| checkpoint.offset < *offset);
        let checkpoint =
            evidence.checkpoints.get(next).filter(|checkpoint| checkpoint.count <= found.last)?;
        Some(format!("{:?} ends at {}, after {checkpoint:?}", found.write, found.last))
    };
    evidence.found.iter().filter_map(breach).collect()
}

fn reads_see_earlier_writes(evidence: &Evidence<'_>) -> Vec<String> {
    let ends = Ends::of(evidence);
    let breach = |checkpoint: &&Checkpoint| {
        let missed =
            ends.furthest_before(checkpoint.tail_asked_at?).filter(|end| end.last >= checkpoint.count)?;
        Some(format!("{checkpoint:?} misses {:?}", missed.write))
    };
    evidence.checkpoints.iter().filter_map(breach).collect()
}

/// Each time of an acknowledgement, with the write that reaches furthest of those acknowledged by then.
struct Ends<'e>(Vec<(Time, &'e Found<'e>)>);

impl<'e> Ends<'e> {
    fn of(evidence: &'e Evidence<'_>) -> Self {
        let mut ends: Vec<_> = evidence.acknowledged().map(|found| (found.write.ended, found)).collect();
        ends.sort_by_key(|(ended, _)| *ended);
        for next in 1..ends.len() {
            if ends[next - 1].1.last > ends[next].1.last {
                ends[next].1 = ends[next - 1].1;
            }
        }
        Self(ends)
    }

    fn furthest_before(&self, time: Time) -> Option<&'e Found<'e>> {
        Some(self.0[..self.0.partition_point(|(ended, _)| *ended < time)].last()?.1)
    }
}
