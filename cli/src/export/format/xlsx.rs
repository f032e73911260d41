//! An Excel workbook of one sheet. A value that Excel would change is written as text.

use super::{Cell, Writer};
use crate::export::columns::{Field, Kind};
use rust_xlsxwriter::{ExcelDateTime, Format, Workbook, XlsxError};
use std::fs::File;
use tower::BoxError;

/// Excel keeps no more digits of a number. So many come back from a float exactly as they went in.
const DIGITS: usize = 15;

/// Excel's calendar has no earlier year, and a February of 29 days. Dataverse's starts in 1753.
const FIRST_DAY: &str = "1900-03-01";

const LONGEST_SHEET_NAME: usize = 31;

pub(super) struct Xlsx<'a> {
    fields: &'a [Field],
    workbook: Workbook,
    last_row: u32,
    date_format: Format,
    time_format: Format,
}

impl<'a> Xlsx<'a> {
    pub(super) fn new(table: &str, fields: &'a [Field], file: File) -> Result<Self, XlsxError> {
        let mut workbook = Workbook::new();
        // The usual level takes two fifths of the whole time.
        workbook.set_zip_compression_level(2).save_to_writer_start(file)?;
        let sheet = workbook.add_worksheet_with_streaming()?;
        sheet.set_name(table.chars().take(LONGEST_SHEET_NAME).collect::<String>())?;
        sheet.set_freeze_panes(1, 0)?;
        // A date in a column that is too narrow shows as ####.
        sheet.set_column_range_width(0, fields.len().saturating_sub(1) as u16, 20)?;
        let bold = Format::new().set_bold();
        for (column, field) in (0..).zip(fields) {
            sheet.write_string_with_format(0, column, &field.name, &bold)?;
        }
        let [date_format, time_format] =
            ["yyyy-mm-dd", "yyyy-mm-dd hh:mm:ss"].map(|text| Format::new().set_num_format(text));
        Ok(Self { fields, workbook, last_row: 0, date_format, time_format })
    }

    fn write_cell(&mut self, column: u16, kind: Kind, cell: &Cell<'_>) -> Result<(), XlsxError> {
        let (sheet, row, text) =
            (self.workbook.worksheet_from_index(0)?, self.last_row, cell.as_str());
        let time_format = match kind {
            Kind::Date => Some(&self.date_format),
            Kind::Instant | Kind::ClockTime => Some(&self.time_format),
            _ => None,
        };
        match cell {
            Cell::Null => return Ok(()),
            Cell::Boolean(value) => sheet.write_boolean(row, column, *value),
            Cell::Number(_) if let Some(number) = exact_number(text, kind) => {
                sheet.write_number(row, column, number)
            }
            _ if let Some(format) = time_format.filter(|_| text >= FIRST_DAY)
                && let Ok(time) = ExcelDateTime::parse_from_str(text) =>
            {
                sheet.write_datetime_with_format(row, column, time, format)
            }
            _ => sheet.write_string(row, column, text),
        }?;
        Ok(())
    }
}

fn exact_number(text: &str, kind: Kind) -> Option<f64> {
    let significant = text.trim_matches(['-', '0', '.']).bytes().filter(u8::is_ascii_digit);
    (kind == Kind::Double || significant.count() <= DIGITS).then(|| text.parse().ok()).flatten()
}

impl Writer for Xlsx<'_> {
    fn write(&mut self, row: &[Cell<'_>]) -> Result<(), BoxError> {
        self.last_row += 1;
        for ((column, field), cell) in (0..).zip(self.fields).zip(row) {
            self.write_cell(column, field.kind, cell).map_err(|error| {
                let limit = match error {
                    XlsxError::RowColumnLimitError => "a sheet holds at most 1,048,575 rows".into(),
                    XlsxError::MaxStringLengthExceeded => {
                        format!("`{}` is longer than a cell's 32,767 characters", field.name)
                    }
                    other => return other.to_string(),
                };
                format!("{limit}; the other formats have no such limit")
            })?;
        }
        Ok(())
    }

    fn finish(mut self: Box<Self>) -> Result<(), BoxError> {
        Ok(self.workbook.save_to_writer_finish()?)
    }
}
