use proptest::{collection::vec, prelude::*};

use super::*;
use crate::model::{
    Mark,
    bounds::{self, Piece},
    testing::seeded,
};

fn row(start: Mark, committed_at: Micros, overhang: (usize, usize), lengths: &[usize]) -> ChunkIndex {
    let mut bounds = bounds::header(overhang.0, overhang.1);
    lengths.iter().for_each(|len| Piece { len: *len, ends_append: len % 2 == 1 }.put(&mut bounds));
    ChunkIndex { start, committed_at, bounds }
}

fn sample() -> (Segment, Contents) {
    let first = row(Mark { position: 5, tick: 0, messages: 2 }, 70, (0, 0), &[3]);
    let second = row(Mark { tick: 9, ..first.end() }, 68, (0, 4), &[1, 2]);
    let mut run = Run::at(5);
    assert!(run.push(first, b"abc") && run.push(second, b"def"));
    run.into_segments(1).remove(0)
}

#[test]
fn the_stored_form_is_fixed() {
    let (segment, contents) = sample();
    assert_eq!(contents.index[..], [5, 2, 4, 0x8C, 1, 7, 11, 3, 18, 0, 4, 3, 4]);
    assert_eq!((segment.range.clone(), segment.oldest_at, segment.newest_at), (5..11, 68, 70));
    // The CRC-32 of "abcdef".
    assert_eq!(segment.checksum as u32, 0x4B8E_39EF);
    let frame = contents.to_frame().unwrap();
    assert_eq!(zstd::decode_all(&frame[..]).unwrap(), [&b"abcdef"[..], &contents.index].concat());
}

#[test]
fn no_changed_or_cut_frame_gives_other_contents() {
    let (segment, contents) = sample();
    let frame = contents.to_frame().unwrap();
    assert_eq!(segment.open_frame(&frame), Ok(contents.clone()));
    for bit in 0..frame.len() * 8 {
        let mut changed = frame.clone();
        changed[bit / 8] ^= 1 << (bit % 8);
        assert!(segment.open_frame(&changed).ok().is_none_or(|opened| opened == contents), "bit {bit}");
        assert_eq!(segment.open_frame(&frame[..bit / 8]), Err(Damaged));
    }
}

#[test]
fn a_run_takes_no_row_that_it_could_not_give_back() {
    let (segment, contents) = sample();
    let mut run = Run::extending(&segment, &contents).unwrap();
    let next = Mark { position: 11, tick: 0, messages: 5 };
    for (start, data) in
        [(Mark { position: 12, ..next }, "x"), (Mark { messages: 6, ..next }, "x"), (next, "xy")]
    {
        assert!(!run.push(row(start, 0, (0, 0), &[1]), data.as_bytes()));
    }
    assert!(run.push(row(next, 0, (0, 0), &[1]), b"x"));
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn segments_give_back_each_row_that_they_overlap(
        position in 0..3 * SEGMENT_BYTES,
        shapes in vec((any::<i64>(), 0..3i64, (0..2usize, 0..2usize), vec(prop_oneof![8 => 1..200usize, 1 => 1..600_000usize], 1..3)), 1..6),
        packed_first in 0..6usize,
    ) {
        let (mut run, mut rows, mut all) = (Run::at(position), Vec::<ChunkIndex>::new(), Vec::new());
        let mut segments = Vec::new();
        for (number, (time, tick, overhang, lengths)) in shapes.into_iter().enumerate() {
            if number == packed_first && number > 0 {
                segments = run.into_segments(1);
                let (last, contents) = segments.pop().unwrap();
                run = Run::extending(&last, &contents).unwrap();
            }
            let start = rows.last().map_or(Mark { position, tick: 0, messages: 7 }, ChunkIndex::end);
            let data = vec![number as u8; lengths.iter().sum()];
            rows.push(row(Mark { tick: tick << 50, ..start }, time, overhang, &lengths));
            prop_assert!(run.push(rows[number].clone(), &data));
            all.extend(data);
        }
        segments.extend(run.into_segments(1));
        prop_assert!(Vec::from_iter(segments.iter().map(|(_, contents)| &contents.data[..])).concat() == all);
        for (segment, contents) in segments {
            let Range { start, end } = segment.range;
            prop_assert_eq!(segment.check(&contents), Ok(()));
            prop_assert_eq!(start / SEGMENT_BYTES, (end - 1) / SEGMENT_BYTES);
            let overlapping = rows.iter().filter(|row| row.start.position < end && start < row.end().position);
            prop_assert_eq!(Vec::from_iter(indexed_rows(&contents.index)), Vec::from_iter(overlapping.cloned()));
        }
    }
}
