//! The periods that date conditions name, in UTC and with weeks that start on Sunday.

use crate::api::{
    Refusal,
    schema::{Field, Kind},
    value::Cell,
};
use std::ops::Bound::{self, Excluded, Included, Unbounded};
use time::{Date, Duration, Month, UtcDateTime};

pub(super) type Period = (Bound<UtcDateTime>, Bound<UtcDateTime>);

#[derive(Clone, Copy)]
enum Unit {
    Minute,
    Hour,
    Day,
    Week,
    Month,
    Year,
}

/// `name` is in lower case and has no hyphens. `None` if it names no period.
pub(super) fn period(
    name: &str,
    value: Option<&String>,
    now: UtcDateTime,
) -> Option<Result<Period, Refusal>> {
    let unit_after = |prefix: &str| Unit::named(name.strip_prefix(prefix)?);
    let count = || value?.parse::<i32>().ok().filter(|count| *count > 0);
    let day = || match Cell::parse(value?, &Field::new("", Kind::DateTime))? {
        Cell::Time(time) => Some(time.truncate_to_day()),
        _ => None,
    };
    let period = match name {
        "yesterday" => Unit::Day.whole(now, -1),
        "today" => Unit::Day.whole(now, 0),
        "tomorrow" => Unit::Day.whole(now, 1),
        "on" => day().and_then(|day| Unit::Day.whole(day, 0)),
        "onorafter" => day().map(|day| (Included(day), Unbounded)),
        "onorbefore" => day().and_then(|day| Some((Unbounded, Unit::Day.whole(day, 0)?.1))),
        "last7days" | "lastsevendays" => Unit::Day.last(now, 7),
        "next7days" | "nextsevendays" => Unit::Day.next(now, 7),
        _ if let Some(unit) = unit_after("lastx") => {
            count().and_then(|count| unit.last(now, count))
        }
        _ if let Some(unit) = unit_after("nextx") => {
            count().and_then(|count| unit.next(now, count))
        }
        _ if let Some(unit) = unit_after("olderthanx") => {
            count().and_then(|count| Some((Unbounded, Excluded(unit.add(now, -count)?))))
        }
        _ if let Some(unit) = unit_after("last") => unit.whole(now, -1),
        _ if let Some(unit) = unit_after("this") => unit.whole(now, 0),
        _ if let Some(unit) = unit_after("next") => unit.whole(now, 1),
        _ => return None,
    };
    Some(period.ok_or_else(|| Refusal::invalid_argument("The date condition has no valid value.")))
}

impl Unit {
    fn named(name: &str) -> Option<Self> {
        Some(match name.trim_end_matches('s') {
            "minute" => Self::Minute,
            "hour" => Self::Hour,
            "day" => Self::Day,
            "week" => Self::Week,
            "month" => Self::Month,
            "year" => Self::Year,
            _ => return None,
        })
    }

    /// The calendar's unit that is `offset` after the one that holds `time`.
    fn whole(self, time: UtcDateTime, offset: i32) -> Option<Period> {
        let day = time.truncate_to_day();
        let start = match self {
            Self::Minute => time.truncate_to_minute(),
            Self::Hour => time.truncate_to_hour(),
            Self::Day => day,
            Self::Week => {
                Self::Day.add(day, -i32::from(day.weekday().number_days_from_sunday()))?
            }
            Self::Month => day.replace_day(1).ok()?,
            Self::Year => day.replace_ordinal(1).ok()?,
        };
        Some((Included(self.add(start, offset)?), Excluded(self.add(start, offset + 1)?)))
    }

    fn last(self, now: UtcDateTime, count: i32) -> Option<Period> {
        Some((self.grain().whole(self.add(now, -count)?, 0)?.0, Included(now)))
    }

    fn next(self, now: UtcDateTime, count: i32) -> Option<Period> {
        Some((Included(now), self.grain().whole(self.add(now, count)?, 0)?.1))
    }

    /// What the far end of a period of these units is rounded out to.
    fn grain(self) -> Self {
        if let Self::Minute | Self::Hour = self { self } else { Self::Day }
    }

    fn add(self, time: UtcDateTime, count: i32) -> Option<UtcDateTime> {
        let months = match self {
            Self::Minute => return time.checked_add(Duration::MINUTE * count),
            Self::Hour => return time.checked_add(Duration::HOUR * count),
            Self::Day => return time.checked_add(Duration::DAY * count),
            Self::Week => return time.checked_add(Duration::WEEK * count),
            Self::Month => count,
            Self::Year => count.checked_mul(12)?,
        };
        let months =
            (time.year() * 12 + i32::from(u8::from(time.month())) - 1).checked_add(months)?;
        let (year, month) =
            (months.div_euclid(12), Month::January.nth_next(months.rem_euclid(12) as u8));
        let date = Date::from_calendar_date(year, month, time.day().min(month.length(year)));
        Some(time.replace_date(date.ok()?))
    }
}
