//! Every kind of message arrives whole and in order, however the stream is split.

use std::time::Duration;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::pair::{Pair, pattern};
use super::simulation::{Node, TIMEOUT};
use crate::transport::DisconnectReason;
use crate::transport::soft::iwarp::frame::{AtomicRequest, Header, MAX_PAYLOAD, Opcode, seal};
use crate::transport::soft::iwarp::startup::Rtr;
use crate::transport::soft::iwarp::window::WINDOW;
use crate::transport::work::{Operation, SendFlags, Status, WorkRequest};

fn seeded(cases: u32) -> Config {
    Config {
        cases,
        rng_seed: RngSeed::Fixed(5040),
        failure_persistence: None,
        ..Config::default()
    }
}

fn any_request() -> impl Strategy<Value = (usize, Operation, usize)> {
    use Operation::*;
    let operation = proptest::sample::select(&[Send, Write, WriteImmediate, Read, FetchAdd][..]);
    let near = |size: usize| size - 9..size + 9;
    let length = prop_oneof![
        0..40usize,
        near(4096),
        near(8192),
        near(MAX_PAYLOAD),
        0..140_000usize
    ];
    (0..2usize, operation, length)
}

/// Each request gets memory of its own, so that one model holds for every order of the two sides.
fn exchange(mut pair: Pair, requests: &[(usize, Operation, usize)], receives_late: bool) {
    let mut expected = pair.nodes.each_ref().map(|node| node.memory.clone());
    let (mut done, mut arrived) = ([vec![], vec![]], [vec![], vec![]]);
    let (mut start, mut receives) = (0, Vec::new());
    for &(side, operation, length) in requests {
        let length = if operation.is_atomic() { 8 } else { length };
        let range = start..start + length;
        let [here, there] = expected.get_disjoint_mut([side, 1 - side]).unwrap();
        let (here, there) = (&mut here[range.clone()], &mut there[range]);
        if operation.has_response() {
            here.copy_from_slice(there);
        } else {
            there.copy_from_slice(here);
        }
        let success = |operation, immediate| (operation, Status::Success, length as u32, immediate);
        match operation {
            Operation::FetchAdd => {
                let sum = u64::from_ne_bytes(here.try_into().unwrap()).wrapping_add(77);
                there.copy_from_slice(&sum.to_ne_bytes());
            }
            Operation::Send => {
                receives.push((1 - side, start, length));
                arrived[1 - side].push(success(Operation::Receive, 0));
            }
            Operation::WriteImmediate => {
                receives.push((1 - side, 0, 0));
                arrived[1 - side].push(success(Operation::ReceiveImmediate, 77));
            }
            _ => {}
        }
        done[side].push(success(operation, 0));
        pair.post(side, operation, [start, start, length]);
        start += length.next_multiple_of(8) + 8;
    }
    for (side, start, length) in receives {
        if receives_late {
            pair.wait(Duration::from_millis(30));
        }
        // A roomy receive takes the message in its first SGE, and a tight one scatters it.
        let spare = pair.nodes[side].memory.len() - start;
        let is_roomy = start % 16 == 0;
        let room = if is_roomy { spare } else { length };
        pair.post_receive(side, start, room);
    }
    pair.settle();
    assert_eq!(pair.endings(), [None, None]);
    for (side, node) in pair.nodes.iter().enumerate() {
        let completions = node.qp.completions().into_iter();
        let (receives, requests): (Vec<_>, Vec<_>) = completions.partition(|it| it.0.is_receive());
        assert_eq!((&receives, &requests), (&arrived[side], &done[side]));
        assert!(node.memory == expected[side], "the memory of side {side}");
    }
}

proptest! {
    #![proptest_config(seeded(160))]

    #[test]
    fn any_work_in_both_directions_survives_any_split(
        requests in vec(any_request(), 1..10),
        mut pieces in vec(prop_oneof![1..30usize, 1..70_000usize], 0..8),
        capacity in prop_oneof![500..20_000usize, 1..1usize << 20],
        [has_crc, receives_late, is_busy_polled] in any::<[bool; 3]>(),
        rtr in proptest::sample::select(&[Some(Rtr::ByRead), Some(Rtr::ByWrite), None][..]),
    ) {
        let size = requests.iter().map(|request| request.2 + 16).sum();
        let mut pair = Pair::before_first_frame(size, has_crc, rtr, capacity);
        pieces.push(4001);
        (pair.pieces, pair.is_busy_polled) = (pieces, is_busy_polled);
        exchange(pair, &requests, receives_late);
    }

    #[test]
    fn a_flipped_bit_reaches_no_memory_when_crcs_are_on(
        length in 1..20_000usize,
        bit in any::<proptest::sample::Index>(),
    ) {
        let mut pair = Pair::new(length, true, true, usize::MAX);
        pair.post(0, Operation::Write, [0, 0, length]);
        pair.nodes[0].work();
        let wire = &mut pair.nodes[0].wire;
        let bit = bit.index(8 * wire.outgoing.len());
        wire.outgoing[bit / 8] ^= 1 << (bit % 8);
        wire.is_shut = true;
        pair.pieces = vec![997];
        pair.settle();
        prop_assert_eq!(pair.nodes[1].reason(), Some(DisconnectReason::Broken));
        prop_assert!(pair.nodes[1].memory == pattern(length, 1));
    }
}

/// A header that is valid more often than chance would have it, and a body of small numbers.
fn any_frame_start() -> impl Strategy<Value = Vec<u8>> {
    let length = proptest::sample::select(&[0, 3, 8, 12, 28, 52, 5000, 13000][..]);
    let opcode =
        (0..=Opcode::AtomicResponse as u8).prop_map(|code| zerocopy::try_transmute!(code).unwrap());
    let body = vec(prop_oneof![9 => Just(0), 1 => any::<u8>()], 52);
    (opcode, any::<bool>(), 0..3u32, 1..3u32, length, body).prop_map(
        |(opcode, is_last, stag, sequence, length, body)| {
            let header = Header {
                is_last,
                length,
                ..Header::new(opcode, stag, sequence, 0)
            };
            let body = if opcode.carries_data() {
                &[]
            } else {
                &body[..length.min(52)]
            };
            [&header.encode()[..header.size()], body].concat()
        },
    )
}

proptest! {
    #![proptest_config(seeded(1000))]

    #[test]
    fn no_peer_gets_past_the_checks(options in any::<[u8; 2]>(), frames in vec(any_frame_start(), 0..5)) {
        super::play_peer(&[&options, &frames.concat()[..]].concat());
    }
}

#[test]
fn every_kind_of_message_survives_coming_byte_by_byte() {
    use Operation::*;
    let requests = [
        (0, Send, 5),
        (0, Write, 4099),
        (1, Read, 8195),
        (1, WriteImmediate, 2),
        (0, FetchAdd, 8),
        (1, Send, 8193),
    ];
    for has_crc in [false, true] {
        let mut pair = Pair::new(30_000, has_crc, true, 1000);
        pair.pieces = vec![1];
        exchange(pair, &requests, false);
    }
}

#[test]
fn the_last_word_of_a_large_write_lands_last_and_whole() {
    const LENGTH: usize = 5003;
    let mut pair = Pair::greeted(LENGTH);
    pair.pieces = vec![1];
    pair.post(0, Operation::Write, [0, 0, LENGTH]);
    pair.nodes[0].work();
    let (old, new) = (pattern(LENGTH, 1), pattern(LENGTH, 0));
    while pair.carry(0) {
        assert_eq!(pair.nodes[1].memory[LENGTH - 8..], old[LENGTH - 8..]);
        pair.nodes[1].work();
    }
    assert!(pair.nodes[1].memory == new);
}

#[test]
fn a_read_is_answered_past_a_waiting_send_that_outgrows_the_backlog() {
    const LENGTH: usize = 2 * WINDOW as usize;
    let mut pair = Pair::greeted(LENGTH + 100);
    pair.post(0, Operation::Send, [0, 0, LENGTH]);
    pair.wait(10 * TIMEOUT);
    pair.post(1, Operation::Read, [LENGTH, LENGTH, 100]);
    pair.settle();
    assert_eq!(pair.endings(), [None, None]);
    assert_eq!(
        [pair.completed(0), pair.completed(1)],
        [vec![], vec![Operation::Read]]
    );
    pair.post_receive(1, 0, LENGTH);
    pair.settle();
    assert_eq!(pair.completed(0), [Operation::Send]);
    assert!(pair.nodes[1].memory == pair.nodes[0].memory);
}

#[test]
fn both_sides_stream_and_read_beyond_the_window() {
    use Operation::*;
    const LENGTH: usize = WINDOW as usize + 100_000;
    let requests = [
        (0, Read, LENGTH),
        (1, Read, LENGTH),
        (0, Send, LENGTH),
        (1, Send, LENGTH),
        (0, Read, 9),
        (1, Read, 9),
    ];
    exchange(Pair::greeted(4 * LENGTH + 100), &requests, true);
}

#[test]
fn a_write_does_not_overtake_the_read_before_it() {
    const LENGTH: usize = 1 << 20;
    let mut pair = Pair::greeted(2 * LENGTH);
    pair.post(0, Operation::Read, [0, 0, LENGTH]);
    pair.post(0, Operation::Write, [LENGTH, LENGTH - 100, 100]);
    pair.settle();
    assert_eq!(pair.completed(0), [Operation::Read, Operation::Write]);
    assert!(pair.nodes[0].memory[..LENGTH] == pattern(LENGTH, 1));
}

#[test]
fn only_control_messages_tell_a_death_from_a_disconnect() {
    for (greets, reason) in [
        (true, DisconnectReason::Broken),
        (false, DisconnectReason::Disconnected),
    ] {
        for side in [0, 1] {
            let mut pair = Pair::new(8, false, greets, 1000);
            pair.nodes[side].wire.has_ended = true;
            pair.nodes[side].work();
            assert_eq!(pair.nodes[side].reason(), Some(reason));

            let mut pair = Pair::new(8, false, greets, 1000);
            pair.nodes[side].close(None);
            pair.settle();
            assert_eq!(pair.endings(), [Some(DisconnectReason::Disconnected); 2]);
        }
    }
}

fn post_small_send(node: &mut Node) {
    let work = WorkRequest {
        flags: SendFlags::SUPPRESS,
        ..WorkRequest::default()
    };
    (node.stream).send_at_once(&mut node.wire, &work, b"12345678"[..].into());
}

#[test]
fn a_burst_shares_writes_and_a_lone_message_never_waits() {
    let [mut node, _] = Pair::greeted(8).nodes;
    let send = |node: &mut Node| {
        let writes = node.wire.writes;
        post_small_send(node);
        node.wire.writes - writes
    };
    for (gap, lead) in [
        (Duration::ZERO, 4),
        (Duration::ZERO, 1),
        (Duration::from_millis(1), 100),
    ] {
        let mut writes = 0;
        for _ in 0..100 {
            node.wire.now += gap;
            writes += send(&mut node);
        }
        assert_eq!(writes, lead);
        node.work();
        assert_eq!(node.wire.outgoing.drain(..).len(), 100 * 32);
    }
}

#[test]
fn a_stream_shares_timers_until_it_leaves_a_message_behind() {
    const SETTING_A_TIMER: Duration = Duration::from_micros(11);
    let [mut node, _] = Pair::greeted(8).nodes;
    // Gives the delay of each timer that it sets.
    let burst = |node: &mut Node, posts: usize| {
        let mut delays = Vec::new();
        for _ in 0..posts {
            post_small_send(node);
            if let Some(due) = node.stream.take_alarm() {
                delays.push(due - node.wire.now);
                node.wire.now += SETTING_A_TIMER;
            }
            node.wire.now += Duration::from_nanos(50);
        }
        delays
    };
    let poll = |node: &mut Node| {
        node.call(|stream, wire, qp| stream.poll(wire, qp)).unwrap();
        node.stream.take_alarm();
        node.wire.outgoing.clear();
    };
    for _ in 0..40 {
        burst(&mut node, 64);
        poll(&mut node);
    }
    let (writes, mut timers) = (node.wire.writes, Vec::new());
    for _ in 0..40 {
        timers.extend(burst(&mut node, 64));
        poll(&mut node);
    }
    assert!(node.wire.writes - writes <= 2 * 40);
    assert!(timers.len() <= 2, "{timers:?}");
    assert!(timers.iter().all(|it| *it <= Duration::from_micros(200)));

    // The program now makes no call until its last message has had its effect.
    let mut held = Vec::new();
    for number in 0..100 {
        let delays = burst(&mut node, 5);
        if !delays.is_empty() || number == 0 {
            assert!(delays.iter().all(|it| number == 0 || it.as_micros() <= 12));
            node.wire.now += Duration::from_micros(200);
            held.push(number);
        }
        poll(&mut node);
    }
    assert_eq!(held, [0, 2, 7, 24, 89]);

    burst(&mut node, 64);
    poll(&mut node);
    let writes = node.wire.writes;
    burst(&mut node, 64);
    assert!(node.wire.writes - writes <= 2);
}

#[test]
fn a_stream_outgrows_a_timer_that_rings_as_soon_as_it_is_set() {
    const SETTING_A_TIMER: Duration = Duration::from_micros(20);
    const PROGRESS_THREAD: Duration = Duration::from_micros(30);
    let [mut node, _] = Pair::greeted(8).nodes;
    let (writes, mut alarm) = (node.wire.writes, None);
    for _ in 0..2000 {
        post_small_send(&mut node);
        if let Some(due) = node.stream.take_alarm() {
            alarm = Some(due);
            node.wire.now += SETTING_A_TIMER;
        }
        if alarm.take_if(|due| *due <= node.wire.now).is_some() {
            node.wire.now += PROGRESS_THREAD;
            node.work();
        }
        node.wire.now += Duration::from_nanos(50);
        node.wire.outgoing.clear();
    }
    let writes = node.wire.writes - writes;
    assert!(writes <= 70, "{writes} writes");
}

#[test]
fn a_small_send_takes_one_read_and_seldom_a_write_to_open_the_window() {
    const LENGTH: usize = 4000;
    let count = 2 * WINDOW as usize / LENGTH;
    let mut pair = Pair::greeted(2 * LENGTH);
    pair.flags = SendFlags::SUPPRESS;
    let before = pair.nodes[1].wire.writes;
    for _ in 0..count {
        pair.post_receive(1, 0, 2 * LENGTH);
        pair.post(0, Operation::Send, [0, 0, LENGTH]);
        pair.nodes[0].work();
        assert!(pair.carry(0));
        let reads = pair.nodes[1].wire.reads;
        pair.nodes[1].poll();
        assert_eq!(pair.nodes[1].wire.reads - reads, 1);
        pair.carry(1);
    }
    assert_eq!(pair.completed(1).len(), count);
    assert!(pair.nodes[1].wire.writes - before < 30);
    assert!(pair.nodes[1].memory[..LENGTH] == pattern(LENGTH, 0));
}

#[test]
fn only_the_whole_next_send_completes_a_receive() {
    let next = Header {
        length: 8,
        ..Header::new(Opcode::Send, 0, 1, 0)
    };
    let changed = |change: fn(&mut Header)| {
        let mut header = next;
        change(&mut header);
        header
    };
    let broken = Some(DisconnectReason::Broken);
    let cases = [
        (next, 1, None),
        (changed(|it| it.opcode = Opcode::SendSolicited), 1, None),
        (changed(|it| it.is_last = false), 0, None),
        (changed(|it| it.opcode = Opcode::SendInvalidate), 0, broken),
        (changed(|it| it.sequence = 2), 0, broken),
        (changed(|it| it.offset = 4), 0, broken),
        (changed(|it| it.length = 36), 0, broken),
    ];
    let terms = [(false, true), (true, true), (false, false)];
    let all = cases.iter().flat_map(|case| terms.map(|it| (*case, it)));
    for ((header, arrivals, reason), (has_crc, greets)) in all {
        let mut pair = Pair::new(64, has_crc, greets, 1000);
        pair.post_receive(1, 0, 32);
        let [_, node] = &mut pair.nodes;
        let mut frame = header.encode().to_vec();
        frame.resize(header.frame_size(), 7);
        seal(&mut frame);
        node.wire.incoming.extend(frame);
        node.work();
        assert_eq!(
            (node.qp.completions().len(), node.reason()),
            (arrivals, reason)
        );
        assert!(arrivals == 0 || node.memory[..8] == [7; 8]);
        assert!(node.memory[32..] == pattern(64, 1)[32..]);
    }
}

#[test]
fn masked_atomics_work_field_by_field() {
    let add = AtomicRequest {
        code: AtomicRequest::FETCH_ADD.into(),
        data: 0x0000_0001_0000_0001.into(),
        mask: (1 << 31).into(),
        compare: 0x0f.into(),
        compare_mask: 0xff.into(),
        ..AtomicRequest::default()
    };
    assert_eq!(add.apply(0x0000_0005_ffff_ffff), 0x0000_0006_0000_0000);
    let swap = AtomicRequest {
        code: AtomicRequest::COMPARE_SWAP.into(),
        mask: 0xffff_ffff.into(),
        ..add
    };
    assert_eq!(swap.apply(0x0000_0007_0000_aa0f), 0x0000_0007_0000_0001);
    assert_eq!(swap.apply(0x0e), 0x0e);
}
