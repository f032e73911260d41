//! The values of columns.

mod cell;
mod decimal;
mod formatted;
mod id;

pub(super) use cell::{Cell, File, THUMBNAIL, fold};
pub(super) use decimal::Decimal;
pub(super) use id::{IdOrder, IdSequence};
