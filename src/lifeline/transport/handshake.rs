//! Proofs that both ends of a connection know the callee's card, which reveal nothing of it.
//!
//! The caller sends a nonce. The callee answers with its own, and its proof. Only then does the
//! caller send its proof and its card. A proof covers both nonces and its side, so it is of no use
//! on another connection, or sent back.

use hmac::{Hmac, KeyInit, Mac};
use sha2::{Digest, Sha256};

use crate::lifeline::wire::{Card, Proof, Secret};

#[derive(Clone, Copy)]
pub enum Side {
    Caller = 0,
    Callee = 1,
}

/// Known to the job's ranks, and on no card. With one, a card alone opens nothing.
#[derive(Clone, Copy)]
pub struct SharedSecret([u8; 32]);

impl SharedSecret {
    pub fn new(text: &str) -> Self {
        Self(Sha256::digest(text).into())
    }
}

impl std::fmt::Debug for SharedSecret {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("(secret)")
    }
}

#[derive(Clone, Copy)]
pub struct Nonces {
    pub secret: Option<SharedSecret>,
    pub caller: Secret,
    pub callee: Secret,
}

impl Nonces {
    fn mac(self, side: Side, callee: &Card) -> Hmac<Sha256> {
        // HMAC pads a short key with zeros, to this length.
        let mut key = [0; 64];
        key[..16].copy_from_slice(&callee.token.to_bytes());
        key[16..32].copy_from_slice(&callee.answer.to_bytes());
        key[32..].copy_from_slice(&self.secret.map_or([0; 32], |secret| secret.0));
        Hmac::new(&key.into())
            .chain_update([side as u8])
            .chain_update(self.caller.to_bytes())
            .chain_update(self.callee.to_bytes())
    }

    pub fn prove(self, side: Side, callee: &Card) -> Proof {
        self.mac(side, callee).finalize().into_bytes().into()
    }

    pub fn is_proved(self, side: Side, callee: &Card, proof: &Proof) -> bool {
        self.mac(side, callee).verify_slice(proof).is_ok()
    }
}
