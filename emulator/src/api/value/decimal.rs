//! Decimals, kept as their digits so that none is lost to binary floating point.

use std::fmt;

/// The most that any column has, which is an exchange rate's.
const PLACES: u32 = 12;

#[derive(Clone, Debug)]
pub(crate) struct Decimal(Box<str>);

impl Decimal {
    /// One, in the units of [`scaled`](Self::scaled).
    pub(crate) const ONE: i128 = 10_i128.pow(PLACES);

    /// Reads a JSON number.
    pub(crate) fn parse(text: &str) -> Option<Self> {
        serde_json::from_str::<f64>(text).ok()?;
        let scaled = scale(text.trim())?;
        let given = Self(text.trim().into());
        if given.places() <= PLACES && !text.contains(['e', 'E']) {
            return Some(given);
        }
        Some(Self::from_scaled(scaled))
    }

    /// Written without trailing zeros.
    pub(crate) fn from_scaled(scaled: i128) -> Self {
        let Self(digits) = Self::with_places(scaled, PLACES);
        Self(digits.trim_end_matches('0').trim_end_matches('.').into())
    }

    /// Written with exactly this many places. Halves are rounded away from zero.
    pub(crate) fn with_places(scaled: i128, places: u32) -> Self {
        let places = places.min(PLACES);
        let step = 10_u128.pow(PLACES - places);
        let steps = (scaled.unsigned_abs() + step / 2) / step;
        let (whole, fraction) = (steps / 10_u128.pow(places), steps % 10_u128.pow(places));
        let sign = if scaled < 0 && steps > 0 { "-" } else { "" };
        match places as usize {
            0 => Self(format!("{sign}{whole}").into()),
            width => Self(format!("{sign}{whole}.{fraction:0width$}").into()),
        }
    }

    /// With at most this many places.
    pub(crate) fn rounded(self, places: u32) -> Self {
        if self.places() <= places { self } else { Self::with_places(self.scaled(), places) }
    }

    /// The value in units of the twelfth place.
    pub(crate) fn scaled(&self) -> i128 {
        scale(&self.0).unwrap_or_default()
    }

    fn places(&self) -> u32 {
        self.0.split_once('.').map_or(0, |(_, fraction)| fraction.len() as u32)
    }
}

impl fmt::Display for Decimal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

fn scale(number: &str) -> Option<i128> {
    let (mantissa, exponent) = number.split_once(['e', 'E']).unwrap_or((number, "0"));
    let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
    let whole = whole.trim_start_matches('-');
    let exponent = i64::from(exponent.parse::<i8>().ok()?);
    // One digit more than is kept, to round by.
    let wanted = (whole.len() as i64 + exponent + i64::from(PLACES) + 1).max(0) as usize;
    let digits = whole.chars().chain(fraction.chars()).chain(std::iter::repeat('0'));
    let tenfold = digits.take(wanted).try_fold(0_i128, |sum, digit| {
        sum.checked_mul(10)?.checked_add(digit.to_digit(10)?.into())
    })?;
    let magnitude = tenfold.checked_add(5)? / 10;
    Some(if number.starts_with('-') { -magnitude } else { magnitude })
}
