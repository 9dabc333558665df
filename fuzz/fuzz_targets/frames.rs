//! Any bytes from a peer: frames survive a round trip, and the replicas take whatever they say.

#![no_main]

use unhang::lifeline::{FRAME_LIMIT, Frame, Replicas};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let _ = Frame::decode(bytes, FRAME_LIMIT);
    let mut replicas = Replicas::new(3);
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
        let (generation, fact) = match frame {
            Frame::Fact(fact) => (3, fact),
            Frame::FactOf(generation, fact) => (generation, fact),
            _ => continue,
        };
        if let Some(replica) = replicas.of_mut(generation) {
            replica.post(fact.clone());
            replica.take_changes();
            replica.post(fact);
            assert_eq!(replica.take_changes(), 0, "a repeat is no news");
        }
    }
    let _ = replicas.present().to_string();
    for (_, replica) in replicas.all_mut() {
        replica.set_hold(1, Some(1));
        let holders = replica.holders();
        assert_eq!(replica.longest_hold(&holders).is_none(), holders.is_empty());
        replica.all_present_are_in(&holders);
        assert!(
            !replica
                .cause()
                .is_some_and(|cause| cause.summary().contains(char::is_control))
        );
    }
});
