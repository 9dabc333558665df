//! Any answers from the ranks give a status whose forms are sound, and whose names stay text.

#![no_main]

use unhang::diagnose::Evidence;
use unhang::lifeline::RankSet;

const WORLD_SIZE: u32 = 6;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    // Each piece is a mask of ranks, and an item that they gave.
    let items = bytes.split(|&byte| byte == 0xfe).filter_map(|piece| {
        let (mask, item) = piece.split_first()?;
        let ranks: RankSet = (0..8).filter(|rank| mask >> rank & 1 == 1).collect();
        Some((item.to_vec(), ranks))
    });
    let mut evidence = Evidence {
        world_size: WORLD_SIZE,
        ..Evidence::default()
    };
    evidence.add(items);
    evidence.calls = Some(evidence.calls_since(&evidence.records()));
    let status = unhang::fuzzing::status_of(evidence);
    assert!(status.finding().ranks.iter().all(|rank| rank < WORLD_SIZE));
    serde_json::from_str::<serde_json::Value>(&status.to_json()).unwrap();
    for is_full in [false, true] {
        for text in [status.to_text(is_full), status.to_svg(is_full)] {
            assert!(
                !text.contains(|it: char| it.is_control() && it != '\n'),
                "{text:?}"
            );
        }
    }
});
