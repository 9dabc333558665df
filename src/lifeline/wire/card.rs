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
/// What this release speaks. The first release states none, which counts as 0.
pub const PROTOCOL: u16 = 1;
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

    pub fn to_bytes(self) -> [u8; 16] {
        (u128::from(self.0[1]) << 64 | u128::from(self.0[0])).to_le_bytes()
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
    /// With `answer`, the key to the handshake. Under protocol 0 a caller shows it.
    pub token: Secret,
    /// The owner welcomes a caller with this.
    pub answer: Secret,
    pub host: String,
    /// Ranks with the same value reach each other over loopback.
    pub network: Option<String>,
    pub port: u16,
    pub addresses: Vec<IpAddr>,
    /// It travels beside the other fields, whose encoding is fixed.
    #[serde(skip)]
    pub protocol: u16,
}

/// The fields of a card's text that the first release ignores.
#[derive(Deserialize)]
struct Additions {
    #[serde(default)]
    protocol: u16,
}

impl Card {
    pub fn to_text(&self) -> String {
        let json = serde_json::to_string(self).unwrap_or_default();
        match (self.protocol, json.strip_suffix('}')) {
            (1.., Some(open)) => format!("{PREFIX}{open},\"protocol\":{}}}", self.protocol),
            _ => format!("{PREFIX}{json}"),
        }
    }

    pub fn parse(text: &[u8]) -> Option<Self> {
        let json = text
            .trim_ascii()
            .strip_prefix(PREFIX.as_bytes())
            .filter(|_| text.len() < CARD_CAPACITY)?;
        let Additions { protocol } = serde_json::from_slice(json).ok()?;
        let card = Self {
            protocol,
            ..serde_json::from_slice(json).ok()?
        };
        (card.is_sound() && card.to_text().len() < CARD_CAPACITY).then_some(card)
    }

    pub fn is_sound(&self) -> bool {
        self.rank < self.world_size
            && self.addresses.len() <= ADDRESS_LIMIT
            && self.host.len() + self.network.as_ref().map_or(0, String::len) < CARD_CAPACITY
    }

    /// Whether both are of one lifeline of one process.
    pub fn is(&self, other: &Self) -> bool {
        self.rank == other.rank && self.token == other.token
    }

    /// Whether it knows only the frames and facts of the first release.
    pub fn is_first_release(&self) -> bool {
        self.protocol == 0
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
