//! A rank's card: where it listens, and the secrets that let two ranks recognise each other.
//!
//! Each process makes its own secrets, so a card from an earlier run opens nothing.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use serde::{Deserialize, Serialize};

use crate::{Error, Result, Status};

/// A card's text is shorter than this.
pub const CARD_CAPACITY: usize = 1024;
/// The most addresses that a card lists.
pub const ADDRESS_LIMIT: usize = 12;
const PREFIX: &str = "unhang-card-1 ";

/// 128 random bits. They are never shown, and are compared in constant time.
#[derive(Clone, Copy, Default, Eq, Serialize, Deserialize)]
pub struct Secret(pub [u64; 2]);

impl Secret {
    pub fn random() -> Result<Self> {
        let word = || {
            getrandom::u64()
                .map_err(|why| Error::new(Status::Unavailable, format!("no random numbers: {why}")))
        };
        Ok(Self([word()?, word()?]))
    }
}

impl PartialEq for Secret {
    fn eq(&self, other: &Self) -> bool {
        (self.0[0] ^ other.0[0]) | (self.0[1] ^ other.0[1]) == 0
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("(secret)")
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Card {
    pub rank: u32,
    pub world_size: u32,
    /// How many lifelines the process had before, which keeps the rounds of a retry loop apart.
    pub generation: u32,
    /// A caller shows this.
    pub token: Secret,
    /// The owner answers with this.
    pub answer: Secret,
    pub host: String,
    /// Ranks with the same value reach each other over loopback.
    pub network: Option<String>,
    pub port: u16,
    pub addresses: Vec<IpAddr>,
}

impl Card {
    pub fn to_text(&self) -> String {
        format!(
            "{PREFIX}{}",
            serde_json::to_string(self).unwrap_or_default()
        )
    }

    pub fn parse(text: &[u8]) -> Option<Self> {
        let json = text
            .trim_ascii()
            .strip_prefix(PREFIX.as_bytes())
            .filter(|_| text.len() < CARD_CAPACITY)?;
        serde_json::from_slice(json).ok().filter(Self::is_sound)
    }

    pub fn is_sound(&self) -> bool {
        self.rank < self.world_size
            && self.addresses.len() <= ADDRESS_LIMIT
            && self.to_text().len() < CARD_CAPACITY
    }

    /// Where `caller` should try to reach this rank.
    pub fn addresses_for(&self, caller: &Self) -> Vec<SocketAddr> {
        let addresses = if self.network.is_some() && self.network == caller.network {
            vec![Ipv4Addr::LOCALHOST.into()]
        } else {
            self.addresses.clone()
        };
        addresses
            .into_iter()
            .map(|address| SocketAddr::new(address, self.port))
            .collect()
    }
}
