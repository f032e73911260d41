//! Decimals, kept as their digits so that none is lost to binary floating point.

const PLACES: u32 = 10;
const ONE: i128 = 10_i128.pow(PLACES);
/// The bound of a money column, which is wider than that of a decimal one.
const LARGEST: i128 = 922_337_203_685_477 * ONE;

#[derive(Clone, Debug)]
pub(super) struct Decimal(Box<str>);

impl Decimal {
    /// Reads a JSON number, rounding it to ten places.
    pub(super) fn parse(text: &str) -> Option<Self> {
        serde_json::from_str::<f64>(text).ok()?;
        let text = text.trim();
        let scaled = scale(text)?;
        let places = text.split_once('.').map_or(0, |(_, fraction)| fraction.len());
        if places <= PLACES as usize && !text.contains(['e', 'E']) {
            return Some(Self(text.into()));
        }
        let sign = if scaled < 0 { "-" } else { "" };
        let digits = format!("{sign}{}.{:010}", scaled.abs() / ONE, scaled.abs() % ONE);
        Some(Self(digits.trim_end_matches('0').trim_end_matches('.').into()))
    }

    /// Rounded to two places, and written with four.
    pub(super) fn as_money(&self) -> Self {
        const CENT: i128 = ONE / 100;
        let cents = self.scaled().abs().saturating_add(CENT / 2) / CENT;
        let sign = if self.scaled() < 0 && cents > 0 { "-" } else { "" };
        Self(format!("{sign}{}.{:02}00", cents / 100, cents % 100).into())
    }

    pub(super) fn digits(&self) -> &str {
        &self.0
    }

    /// The value in units of the last place.
    pub(super) fn scaled(&self) -> i128 {
        scale(&self.0).unwrap_or_default()
    }

    pub(super) fn is_in_range(&self) -> bool {
        self.scaled().abs() <= LARGEST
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
