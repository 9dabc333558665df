//! Any contents of a rendezvous file: a card that is accepted is sound, and survives a round trip.

#![no_main]

use unhang::lifeline::Card;

const REAL: &[u8] = br#"unhang-card-1 {"rank":1,"world_size":4,"generation":0,"token":[1,2],"answer":[3,4],"host":"h","network":null,"port":80,"addresses":["::1"],"protocol":1}"#;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    assert!(Card::parse(REAL).is_some());
    // The bytes also replace a stretch of a real card, to reach past the first checks.
    let mut spliced = REAL.to_vec();
    if let [start, length, rest @ ..] = bytes {
        let start = usize::from(*start).min(REAL.len());
        spliced.splice(
            start..REAL.len().min(start + usize::from(*length)),
            rest.iter().copied(),
        );
    }
    for card in [bytes, &spliced].into_iter().filter_map(Card::parse) {
        assert!(card.rank < card.world_size);
        assert_eq!(Card::parse(card.to_text().as_bytes()), Some(card));
    }
});
