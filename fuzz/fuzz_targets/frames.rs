//! Any bytes from a peer: frames survive a round trip, and the board takes whatever they say.

#![no_main]

use unhang::lifeline::{Replica, FRAME_LIMIT, Frame};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let _ = Frame::decode(bytes, FRAME_LIMIT);
    let mut board = Replica::default();
    // Each piece gets a true header, as a fuzzer would seldom guess one.
    for body in bytes.split(|&byte| byte == 0xfe) {
        let framed = [b"UH\x01", &(body.len() as u32).to_le_bytes()[..], body].concat();
        let Ok(Some((frame, _))) = Frame::decode(&framed, FRAME_LIMIT) else {
            continue;
        };
        let mut again = Vec::new();
        frame.encode(&mut again);
        assert_eq!(
            Frame::decode(&again, FRAME_LIMIT),
            Ok(Some((frame.clone(), again.len())))
        );
        if let Frame::Fact(fact) = frame {
            board.post(fact.clone());
            board.take_changes();
            board.post(fact);
            assert_eq!(board.take_changes(), 0, "a repeat is no news");
        }
    }
    board.set_hold(1, Some(1));
    board.all_present_are_in(&board.holders());
    let _ = board.joined().to_string();
    assert!(
        !board
            .cause()
            .is_some_and(|cause| cause.summary().contains(char::is_control))
    );
});
