use super::*;

/// The sender's and the receiver's times, for a cached payload and for an uncached one.
type Costs = [[u32; 2]; 2];

const NEAR: Costs = [[100, 100], [250, 250]];
const FAR: Costs = [[200, 600], [250, 250]];
const SLOW_TO_BYPASS: Costs = [[300, 400], [600, 250]];

/// Gives its flags.
fn send_chunk(trials: &mut Trials, theirs: &CopyTimes, costs: Costs) -> u8 {
    let flags = trials.next_flags(theirs);
    if flags & TIMED != 0 {
        let [sender, receiver] = costs[usize::from(flags & UNCACHED != 0)];
        trials.times.record(flags, sender);
        theirs.record(flags, receiver);
    }
    flags
}

/// Says whether the payloads bypass the cache after each period.
fn choices<const N: usize>(periods: [Costs; N]) -> [bool; N] {
    let (mut trials, theirs) = (Trials::default(), CopyTimes::default());
    periods.map(|costs| {
        let mut flags = 0;
        for _ in 0..PERIOD {
            flags = send_chunk(&mut trials, &theirs, costs);
        }
        flags & UNCACHED != 0
    })
}

#[test]
fn payloads_follow_the_way_that_has_won_twice() {
    assert_eq!(choices([FAR, NEAR, FAR, NEAR]), [false; 4]);
    let expected = [false, true, true, true, true, false];
    assert_eq!(choices([FAR, FAR, NEAR, FAR, NEAR, NEAR]), expected);
}

#[test]
fn the_senders_time_counts_too() {
    assert_eq!(choices([SLOW_TO_BYPASS; 3]), [false; 3]);
}

/// Sends a GiB in messages of `length`, and gives the percentage that went by split copies.
fn split_share(trials: &mut Trials, length: usize, costs: Costs, split_time: u32) -> usize {
    const TOTAL: usize = 1 << 30;
    let (theirs, mut split) = (CopyTimes::default(), 0);
    for _ in 0..TOTAL / length {
        let mut left = length;
        while left != 0 {
            let piece = left.min(trials.most_to_split());
            if piece >= 2 * PIECE_UNIT {
                trials.count_piece(piece, &theirs);
                trials.split_time = Some(split_time);
                (left, split) = (left - piece, split + piece);
            } else {
                send_chunk(trials, &theirs, costs);
                left -= left.min(PIECE_UNIT);
            }
        }
    }
    split * 100 / TOTAL
}

#[test]
fn long_messages_follow_the_faster_of_chunks_and_split_copies() {
    const SENDER_AWAY: u32 = 0;
    for length in [128 << 10, 320 << 10, 1 << 20, 2 << 20] {
        let mut trials = Trials::default();
        for (costs, split_time, should_split) in [
            (NEAR, 400, false),
            (FAR, 300, true),
            (FAR, 1000, false),
            (NEAR, SENDER_AWAY, true),
            (NEAR, 400, false),
        ] {
            let share = split_share(&mut trials, length, costs, split_time);
            let expected = if should_split { 80..=100 } else { 0..=10 };
            assert!(
                expected.contains(&share),
                "{share}% of {length} at {split_time}"
            );
        }
    }
}
