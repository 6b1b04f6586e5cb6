//! A type for each kind of quantity, so that units cannot be mixed up and always print the same way.

use std::fmt;
use std::iter::Sum;
use std::ops::{Add, AddAssign, Sub};
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// Declares a wrapper around an unsigned integer, which is stored as the bare number. Its arithmetic
/// saturates, so that absurd numbers in a file cannot cause an overflow.
macro_rules! count {
    ($(#[$doc:meta])* $name:ident($inner:ty)) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[derive(Serialize, Deserialize)]
        #[cfg_attr(test, derive(schemars::JsonSchema))]
        #[serde(transparent)]
        pub struct $name(pub $inner);

        impl $name {
            /// The quantity zero.
            pub const ZERO: Self = Self(0);
        }

        impl Add for $name {
            type Output = Self;
            fn add(self, other: Self) -> Self {
                Self(self.0.saturating_add(other.0))
            }
        }

        impl AddAssign for $name {
            fn add_assign(&mut self, other: Self) {
                *self = *self + other;
            }
        }

        /// The result is zero where it would be negative.
        impl Sub for $name {
            type Output = Self;
            fn sub(self, other: Self) -> Self {
                Self(self.0.saturating_sub(other.0))
            }
        }

        impl Sum for $name {
            fn sum<I: Iterator<Item = Self>>(items: I) -> Self {
                items.fold(Self::ZERO, Add::add)
            }
        }
    };
}

count!(
    /// A number of tokens, or a position in a sequence.
    Tokens(u32)
);
count!(
    /// A size in bytes.
    Bytes(u64)
);
count!(
    /// A duration in nanoseconds, which is how records store times.
    Nanos(u64)
);

impl Tokens {
    /// Returns the number as a `usize`, for use as a length or an index.
    pub fn count(self) -> usize {
        self.0 as usize
    }
}

impl fmt::Display for Tokens {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl Bytes {
    // These are the bytes in a MiB and in a GiB, as floats to divide by.
    pub(crate) const MIB: f64 = (1 << 20) as f64;
    pub(crate) const GIB: f64 = (1 << 30) as f64;
}

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        indicatif::BinaryBytes(self.0).fmt(f)
    }
}

impl FromStr for Bytes {
    type Err = String;

    /// Reads `24GiB`, `1.5 GB` or a bare number of bytes.
    fn from_str(text: &str) -> Result<Self, String> {
        text.parse::<bytesize::ByteSize>().map(|size| Self(size.as_u64()))
    }
}

impl Nanos {
    /// Makes a duration from whole milliseconds.
    pub const fn from_millis(millis: u64) -> Self {
        Self(millis * 1_000_000)
    }

    /// Returns the duration in milliseconds, without rounding.
    pub fn millis(self) -> f64 {
        self.0 as f64 / 1e6
    }

    /// Returns the duration in seconds, without rounding.
    pub fn seconds(self) -> f64 {
        self.0 as f64 / 1e9
    }
}

impl From<Duration> for Nanos {
    fn from(duration: Duration) -> Self {
        Self(u64::try_from(duration.as_nanos()).unwrap_or(u64::MAX))
    }
}

/// Tokens per second.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(transparent)]
pub struct Rate(pub f64);

impl Rate {
    /// Returns the total rate of `streams` parallel sequences, each of which processed `tokens`
    /// in `time`.
    pub fn of(tokens: Tokens, streams: u32, time: Nanos) -> Self {
        Self(f64::from(tokens.0) * f64::from(streams) / time.seconds())
    }
}

impl fmt::Display for Rate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let decimals = if self.0 < 1.0 { 3 } else { 2 };
        write!(f, "{:.decimals$}", self.0)
    }
}

/// An amount of energy.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(transparent)]
pub struct Joules(pub f64);

impl fmt::Display for Joules {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0 < 1.0 {
            write!(f, "{:.2} mJ", 1e3 * self.0)
        } else {
            write!(f, "{:.2} J", self.0)
        }
    }
}

/// A SHA-256 digest, written as lowercase hex.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(transparent)]
pub struct Sha256(
    #[serde(with = "hex")]
    #[cfg_attr(test, schemars(with = "String"))]
    pub [u8; 32],
);

impl Sha256 {
    /// Hashes bytes that are in memory.
    pub fn of(bytes: impl AsRef<[u8]>) -> Self {
        Self(<sha2::Sha256 as sha2::Digest>::digest(bytes).into())
    }

    /// Returns the first 12 hex digits, which are enough to tell files apart in a name or a table.
    pub fn short(&self) -> String {
        hex::encode(&self.0[..6])
    }
}

impl fmt::Display for Sha256 {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}

impl fmt::Debug for Sha256 {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl FromStr for Sha256 {
    type Err = hex::FromHexError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        hex::FromHex::from_hex(text).map(Self)
    }
}
