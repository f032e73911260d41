//! Defines a table in Rust.

use super::{
    AlternateKey, Behavior, Choice, Field, Kind, Lookup, OWNER, OnDelete, RequiredLevel, Table,
};
use crate::api::value::Cell;
use std::time::Duration;

/// The type of a column. Any of them may be null.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Column {
    /// Text of at most this many UTF-16 units. Empty text is stored as null.
    Text(usize),
    /// A 32-bit whole number.
    Integer,
    /// A 64-bit whole number.
    BigInt,
    /// A decimal number. It keeps its digits exactly, to ten places.
    Decimal,
    /// A floating-point number. It is rounded to five places.
    Double,
    /// Yes or no.
    Boolean,
    /// A GUID.
    Guid,
    /// Money. It is rounded to two places, and reads back with four.
    Money,
    /// A user-local time. It is stored in UTC, to the second.
    DateTime,
    /// A time that is independent of zones. It is stored as the clock reads.
    ClockTime,
    /// A date without a time.
    Date,
    /// A multi-select choice of any numbers, such as `"9, 1"`. It reads back in order and without
    /// spaces.
    Choices,
    /// An image in base64. It reads back as a thumbnail, which is the same for all.
    Image,
    /// A file of up to 32 MiB, with its name in the column `<name>_name`.
    File,
}

impl Column {
    fn named(self, name: &str) -> Field {
        let of = |kind| Field { is_custom: true, ..Field::new(name, kind) };
        match self {
            Self::Text(most) => Field { max_length: Some(most), ..of(Kind::String) },
            Self::Integer => of(Kind::Integer),
            Self::BigInt => of(Kind::BigInt),
            Self::Decimal => Field { precision: Some(10), ..of(Kind::Decimal) },
            Self::Double => Field { precision: Some(5), ..of(Kind::Double) },
            Self::Boolean => of(Kind::Boolean),
            Self::Guid => of(Kind::Uniqueidentifier),
            Self::Money => Field { precision: Some(2), ..of(Kind::Money) },
            Self::DateTime => of(Kind::DateTime),
            Self::ClockTime => {
                Field { behavior: Behavior::TimeZoneIndependent, ..of(Kind::DateTime) }
            }
            Self::Date => Field { behavior: Behavior::DateOnly, ..of(Kind::DateTime) },
            Self::Choices => of(Kind::MultiSelectPicklist),
            Self::Image => of(Kind::Image),
            Self::File => of(Kind::File).read_only(),
        }
    }
}

impl Table {
    /// A table with its primary id, named `{logical_name}id`, and the lookups `createdby` and
    /// `createdonbehalfby`.
    pub fn new(logical_name: &str, entity_set: &str) -> Self {
        let primary_id = Field::new(&format!("{logical_name}id"), Kind::Uniqueidentifier);
        let mut table = Self::bare(logical_name, entity_set, primary_id);
        table.description.schema_name = logical_name.to_owned();
        table.description.is_custom = true;
        table.system_lookup("createdby", "systemuser");
        table.system_lookup("createdonbehalfby", "systemuser");
        table
    }

    /// Adds a column. The first of text is the table's primary name.
    pub fn column(mut self, name: &str, column: Column) -> Self {
        let place = self.declare(column.named(name));
        if let Column::Text(_) = column {
            self.primary_name.get_or_insert(place);
        }
        self
    }

    /// Adds a column that is valid for neither create nor update. A value for it is dropped.
    pub fn read_only_column(mut self, name: &str, column: Column) -> Self {
        self.declare(column.named(name).read_only());
        self
    }

    /// Adds a choice, with the value and the label of each option. Other values are refused.
    pub fn choice<'a>(
        mut self,
        name: &str,
        options: impl IntoIterator<Item = (i32, &'a str)>,
    ) -> Self {
        let options = options.into_iter().map(|(value, label)| option(value.into(), label, None));
        let options = options.collect();
        self.declare(Field { options, is_custom: true, ..Field::new(name, Kind::Picklist) });
        self
    }

    /// Adds `statecode`, 0 or 1, and `statuscode`, which is one more. A create ignores `statecode`,
    /// and is refused if its status is not 1.
    pub fn with_state(mut self) -> Self {
        self.declare(Field {
            options: vec![option(0, "Active", Some(1)), option(1, "Inactive", Some(2))],
            is_valid_for_create: false,
            default: Cell::Integer(0),
            ..Field::new("statecode", Kind::State)
        });
        self.declare(Field {
            options: vec![option(1, "Active", Some(0)), option(2, "Inactive", Some(1))],
            default: Cell::Integer(1),
            ..Field::new("statuscode", Kind::Status)
        });
        self
    }

    /// Adds `createdon` and `overriddencreatedon`. A value for the second is stored in the first,
    /// and the second then holds the time of the create.
    pub fn with_creation_time(mut self) -> Self {
        self.declare(Field::new("createdon", Kind::DateTime).read_only());
        let overridden = Field::new("overriddencreatedon", Kind::DateTime);
        self.declare(Field { is_valid_for_update: false, ..overridden });
        self
    }

    /// Adds what Dataverse gives a table that users own: the state, the owner, the version, and
    /// when and by whom each row was created and modified.
    pub fn with_system_columns(mut self) -> Self {
        self.declare(Field::new("modifiedon", Kind::DateTime).read_only());
        self.declare(Field::new("versionnumber", Kind::BigInt).read_only());
        for (column, target) in [
            ("modifiedby", "systemuser"),
            ("modifiedonbehalfby", "systemuser"),
            ("owninguser", "systemuser"),
            ("owningteam", "team"),
            ("owningbusinessunit", "businessunit"),
        ] {
            self.system_lookup(column, target);
        }
        let owner = Field {
            required: RequiredLevel::SystemRequired,
            targets: vec!["systemuser".into(), "team".into()],
            ..Field::new("ownerid", Kind::Owner)
        };
        let name = format!("owner_{}", self.logical_name);
        self.relate(owner, "ownerid", OWNER, &name, OnDelete::NoCascade);
        self.with_state().with_creation_time()
    }

    /// Lets `Prefer: odata.track-changes` follow the table.
    pub fn with_change_tracking(self) -> Self {
        Self { tracks_changes: true, ..self }
    }

    /// Adds a lookup, which is written as `<navigation_property>@odata.bind` and read as
    /// `_<column>_value`. Give the same column again for each further table that it may point to.
    /// It is cleared when its target is deleted.
    pub fn lookup(
        mut self,
        column: &str,
        navigation_property: &str,
        target_entity_set: &str,
        collection_navigation_property_on_target: &str,
    ) -> Self {
        self.relate(
            Field { is_custom: true, ..Field::new(column, Kind::Lookup) },
            navigation_property,
            target_entity_set,
            collection_navigation_property_on_target,
            OnDelete::RemoveLink,
        );
        self
    }

    /// Makes the table elastic, and adds the text column `partitionid`, which with the id
    /// identifies a row. Nothing is rolled back, so a bulk message can succeed in part, and an
    /// upsert replaces the whole row. A page has at most 500 rows. Only elastic tables have
    /// `DeleteMultiple`.
    pub fn elastic(mut self) -> Self {
        self.partition = Some(self.declare(Column::Text(100).named("partitionid")));
        self
    }

    /// Makes reads miss the writes of the last `lag`, as an elastic table's can. A write's reply
    /// has an `x-ms-session-token`, and a read with that as `MSCRM.SessionToken` sees it.
    pub fn with_read_lag(self, lag: Duration) -> Self {
        Self { read_lag: lag, ..self }
    }

    /// Answers a duplicate with 409 and the code `409`, and a missing row with the code `404`, as
    /// elastic tables have been seen to do over SOAP.
    pub fn with_bare_error_codes(self) -> Self {
        Self { has_bare_error_codes: true, ..self }
    }

    /// Refuses `CreateMultiple` and the other bulk messages with `0x80040800`.
    pub fn without_bulk_messages(self) -> Self {
        Self { has_bulk_messages: false, ..self }
    }

    /// Makes these columns unique together, and usable in place of the id.
    pub fn alternate_key<'a>(mut self, columns: impl IntoIterator<Item = &'a str>) -> Self {
        let columns: Vec<_> = columns.into_iter().map(str::to_owned).collect();
        self.keys.push(AlternateKey { name: columns.join("_"), columns, is_inactive: false });
        self
    }

    /// Adds what comes with an amount: its twin in the base currency, the currency and the rate.
    pub(in crate::api) fn add_currency_columns(&mut self, amount: usize) {
        let base = format!("{}_base", self.fields[amount].logical_name);
        self.declare(Field { precision: Some(4), ..Field::new(&base, Kind::Money).read_only() });
        self.declare(Field {
            precision: Some(12),
            ..Field::new("exchangerate", Kind::Decimal).read_only()
        });
        if self.attribute_place("transactioncurrencyid").is_none() {
            let (column, name) =
                ("transactioncurrencyid", format!("TransactionCurrency_{}", self.logical_name));
            self.relate(
                Field::new(column, Kind::Lookup),
                column,
                "transactioncurrency",
                &name,
                OnDelete::Restrict,
            );
        }
    }

    /// Adds a lookup that only the server sets.
    fn system_lookup(&mut self, column: &str, target: &str) {
        let name = format!("lk_{}_{column}", self.logical_name);
        let field = Field::new(column, Kind::Lookup).read_only();
        self.relate(field, column, target, &name, OnDelete::NoCascade);
    }

    fn relate(
        &mut self,
        field: Field,
        navigation: &str,
        target: &str,
        collection: &str,
        on_delete: OnDelete,
    ) {
        let column = self.declare(field);
        self.add_lookup(Lookup {
            schema_name: collection.to_owned(),
            column,
            navigation: navigation.to_owned(),
            target: target.to_owned(),
            collection: collection.to_owned(),
            on_delete,
        });
    }

    /// Also lists the target among those of the column.
    pub(super) fn add_lookup(&mut self, lookup: Lookup) {
        let targets = &mut self.fields[lookup.column].targets;
        if lookup.target != OWNER && !targets.contains(&lookup.target) {
            targets.push(lookup.target.clone());
        }
        self.lookups.retain(|other| other.navigation != lookup.navigation);
        self.lookups.push(lookup);
    }
}

fn option(value: i64, label: &str, pair: Option<i64>) -> Choice {
    Choice { value, label: label.to_owned(), pair }
}
