//! Values as a user in the United States, whose time zone is UTC, sees them.

use super::{Cell, Decimal};
use crate::api::{
    Database,
    schema::{Field, Kind},
    store::RowRef,
};
use time::UtcDateTime;

impl Database {
    /// `cell` is a value of `field`, as `row` has it or as it was summed up from such rows.
    pub(crate) fn formatted(&self, cell: &Cell, field: &Field, row: RowRef<'_>) -> Option<String> {
        let places = field.precision.unwrap_or(0);
        match (cell, field.kind) {
            (Cell::Null, _) => None,
            (_, kind) if kind.has_options() => {
                let labels = cell.choices().into_iter().map(|value| field.label_of(value));
                Some(labels.collect::<Vec<_>>().join("; "))
            }
            (Cell::Lookup(..), _) => self.row_named_by(cell, field)?.name().map(str::to_owned),
            (Cell::Time(time), _) if field.format.as_deref() != Some("DateOnly") => {
                let (hour, half) = (time.hour(), if time.hour() < 12 { "AM" } else { "PM" });
                Some(format!(
                    "{} {}:{:02} {half}",
                    date(*time),
                    (hour + 11) % 12 + 1,
                    time.minute()
                ))
            }
            (Cell::Time(time) | Cell::Date(time), _) => Some(date(*time)),
            (_, Kind::Money) => {
                let amount = cell.scaled()?;
                let currency = self.currency_of(row).filter(|_| !field.is_in_base_currency());
                let symbol = currency.and_then(|row| row.get_named("currencysymbol").text());
                let text = [symbol.unwrap_or("$"), &grouped(amount.abs(), 2)].concat();
                Some(if amount < 0 { format!("({text})") } else { text })
            }
            _ => Some(grouped(cell.scaled()?, places)),
        }
    }
}

fn date(time: UtcDateTime) -> String {
    format!("{}/{}/{}", u8::from(time.month()), time.day(), time.year())
}

/// With commas between the thousands.
fn grouped(scaled: i128, places: u32) -> String {
    let mut text = Decimal::with_places(scaled, places).to_string();
    let (first_digit, point) = (usize::from(text.starts_with('-')), text.find('.'));
    for at in (first_digit + 1..=point.unwrap_or(text.len())).rev().step_by(3).skip(1) {
        text.insert(at, ',');
    }
    text
}
