//! Parquet, compressed with Snappy. Every column may be null.

use super::{Cell, Writer};
use crate::export::columns::{Field, Kind};
use bytes::Bytes;
use parquet::{
    basic::{Compression, LogicalType, Repetition, TimeUnit, Type as Physical},
    column::writer::ColumnWriter,
    data_type::ByteArray,
    errors::ParquetError,
    file::{properties::WriterProperties, writer::SerializedFileWriter},
    schema::types::Type,
};
use rust_decimal::Decimal;
use std::{fs::File, sync::Arc};
use time::{
    Date, OffsetDateTime,
    format_description::well_known::{Iso8601, Rfc3339},
};
use tower::BoxError;

/// A row group is written once its values take about this much memory.
const GROUP_BYTES: usize = 16 * 1024 * 1024;

/// What a value takes in memory, apart from its text.
const VALUE_BYTES: usize = 10;

const DECIMAL_DIGITS: u32 = 38;

pub(super) struct Parquet<'a> {
    fields: &'a [Field],
    writer: SerializedFileWriter<File>,
    group: Vec<Values>,
    group_bytes: usize,
}

/// One column of a row group. Its kind decides which of the lists holds the values.
#[derive(Default)]
struct Values {
    /// For each row, 1 if it has a value and 0 if it is null.
    levels: Vec<i16>,
    booleans: Vec<bool>,
    int32s: Vec<i32>,
    int64s: Vec<i64>,
    doubles: Vec<f64>,
    /// Texts or decimals, one after the other, and where each ends.
    bytes: Vec<u8>,
    ends: Vec<usize>,
}

impl<'a> Parquet<'a> {
    pub(super) fn new(table: &str, fields: &'a [Field], file: File) -> Result<Self, ParquetError> {
        let types = fields.iter().map(|field| type_of(field).map(Arc::new));
        let schema = Type::group_type_builder(table).with_fields(types.collect::<Result<_, _>>()?);
        let properties = WriterProperties::builder().set_compression(Compression::SNAPPY).build();
        let writer = SerializedFileWriter::new(file, schema.build()?.into(), properties.into())?;
        let group = fields.iter().map(|_| Values::default()).collect();
        Ok(Self { fields, writer, group, group_bytes: 0 })
    }

    fn write_group(&mut self) -> Result<(), ParquetError> {
        let mut group = self.writer.next_row_group()?;
        for values in &mut self.group {
            let Some(mut column) = group.next_column()? else { break };
            std::mem::take(values).write_to(column.untyped())?;
            column.close()?;
        }
        self.group_bytes = 0;
        group.close().map(drop)
    }
}

impl Writer for Parquet<'_> {
    fn write(&mut self, row: &[Cell<'_>]) -> Result<(), BoxError> {
        for ((values, field), cell) in self.group.iter_mut().zip(self.fields).zip(row) {
            let unfit = |error| format!("`{}` holds {}: {error}", field.name, cell.as_str());
            values.push(field.kind, cell).map_err(unfit)?;
            self.group_bytes += VALUE_BYTES + cell.as_str().len();
        }
        if self.group_bytes >= GROUP_BYTES {
            self.write_group()?;
        }
        Ok(())
    }

    fn finish(mut self: Box<Self>) -> Result<(), BoxError> {
        if self.group_bytes > 0 {
            self.write_group()?;
        }
        self.writer.close()?;
        Ok(())
    }
}

impl Values {
    fn push(&mut self, kind: Kind, cell: &Cell<'_>) -> Result<(), BoxError> {
        let (text, is_null) = (cell.as_str(), matches!(cell, Cell::Null));
        self.levels.push((!is_null).into());
        match kind {
            _ if is_null => {}
            Kind::Text => self.push_bytes(text.as_bytes()),
            Kind::Boolean => self.booleans.push(text.parse()?),
            Kind::Integer => self.int32s.push(text.parse()?),
            Kind::BigInt => self.int64s.push(text.parse()?),
            Kind::Double => self.doubles.push(text.parse()?),
            Kind::Decimal { scale } => self.push_bytes(&scaled(text, scale)?.to_be_bytes()),
            Kind::Date => {
                let since_1970 =
                    Date::parse(text, &Iso8601::PARSING)? - OffsetDateTime::UNIX_EPOCH.date();
                self.int32s.push(since_1970.whole_days().try_into()?);
            }
            // Dataverse ends a time with Z even if it belongs to no zone.
            Kind::Instant | Kind::ClockTime => {
                let nanoseconds = OffsetDateTime::parse(text, &Rfc3339)?.unix_timestamp_nanos();
                self.int64s.push((nanoseconds / 1000).try_into()?);
            }
        }
        Ok(())
    }

    fn push_bytes(&mut self, bytes: &[u8]) {
        self.bytes.extend_from_slice(bytes);
        self.ends.push(self.bytes.len());
    }

    fn write_to(self, column: &mut ColumnWriter<'_>) -> Result<usize, ParquetError> {
        let (levels, bytes) = (Some(&self.levels[..]), Bytes::from(self.bytes));
        let starts = std::iter::once(&0).chain(&self.ends);
        let arrays = starts.zip(&self.ends).map(|(&a, &b)| ByteArray::from(bytes.slice(a..b)));
        match column {
            ColumnWriter::BoolColumnWriter(out) => out.write_batch(&self.booleans, levels, None),
            ColumnWriter::Int32ColumnWriter(out) => out.write_batch(&self.int32s, levels, None),
            ColumnWriter::Int64ColumnWriter(out) => out.write_batch(&self.int64s, levels, None),
            ColumnWriter::DoubleColumnWriter(out) => out.write_batch(&self.doubles, levels, None),
            ColumnWriter::ByteArrayColumnWriter(out) => {
                out.write_batch(&arrays.collect::<Vec<_>>(), levels, None)
            }
            ColumnWriter::FixedLenByteArrayColumnWriter(out) => {
                out.write_batch(&arrays.map(Into::into).collect::<Vec<_>>(), levels, None)
            }
            _ => Err(ParquetError::General("no field has this type".into())),
        }
    }
}

/// The number times ten to the power of `scale`.
fn scaled(text: &str, scale: u32) -> Result<i128, BoxError> {
    let number = text.parse::<Decimal>()?.normalize();
    let factor = scale.checked_sub(number.scale()).and_then(|places| 10i128.checked_pow(places));
    let scaled = factor.and_then(|factor| number.mantissa().checked_mul(factor));
    let fits = |scaled: &i128| scaled.unsigned_abs() < 10u128.pow(DECIMAL_DIGITS);
    Ok(scaled.filter(fits).ok_or("it has more digits than its column allows")?)
}

fn type_of(field: &Field) -> Result<Type, ParquetError> {
    let of = |physical, logical| {
        Type::primitive_type_builder(&field.name, physical)
            .with_repetition(Repetition::OPTIONAL)
            .with_logical_type(logical)
    };
    let time = |is_utc| of(Physical::INT64, Some(LogicalType::timestamp(is_utc, TimeUnit::MICROS)));
    match field.kind {
        Kind::Text => of(Physical::BYTE_ARRAY, Some(LogicalType::String)),
        Kind::Boolean => of(Physical::BOOLEAN, None),
        Kind::Integer => of(Physical::INT32, None),
        Kind::BigInt => of(Physical::INT64, None),
        Kind::Double => of(Physical::DOUBLE, None),
        Kind::Date => of(Physical::INT32, Some(LogicalType::Date)),
        Kind::Instant => time(true),
        Kind::ClockTime => time(false),
        Kind::Decimal { scale } => {
            let (scale, digits) = (scale.cast_signed(), DECIMAL_DIGITS.cast_signed());
            of(Physical::FIXED_LEN_BYTE_ARRAY, Some(LogicalType::decimal(scale, digits)))
                .with_length(16)
                .with_scale(scale)
                .with_precision(digits)
        }
    }
    .build()
}
