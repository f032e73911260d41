//! Columns and their options, as the metadata API shows them.

use super::item::{Properties, label, logical_name};
use crate::api::{
    Database, NAMESPACE, Table,
    schema::{Choice, Field, Kind, PRIMARY_ID},
    value::{Cell, Decimal},
};
use serde_json::{Value, json};
use std::borrow::Cow;

/// The properties that only some types of column have, which need a cast to that type.
pub(super) const NEEDING_A_CAST: [&str; 15] = [
    "DateTimeBehavior",
    "DefaultFormValue",
    "DefaultValue",
    "Format",
    "FormatName",
    "GlobalOptionSet",
    "IsBaseCurrency",
    "MaxLength",
    "MaxSizeInKB",
    "MaxValue",
    "MinValue",
    "OptionSet",
    "Precision",
    "PrecisionSource",
    "Targets",
];

#[derive(Clone, Copy)]
pub(super) enum Attribute<'a> {
    Column(&'a Field),
    /// The column that holds the label of this choice, or the name of this lookup's target.
    NameOf(&'a Field),
}

/// The columns, each followed by its name column if Dataverse makes one.
pub(super) fn all(table: &Table) -> impl Iterator<Item = Attribute<'_>> {
    table.fields.iter().flat_map(|field| {
        let has_name = (field.kind.has_options() || field.kind.is_lookup())
            && table.place(&format!("{}name", field.logical_name)).is_none();
        [Attribute::Column(field)].into_iter().chain(has_name.then_some(Attribute::NameOf(field)))
    })
}

impl<'a> Attribute<'a> {
    pub(super) fn field(self) -> Cow<'a, Field> {
        match self {
            Self::Column(field) => Cow::Borrowed(field),
            Self::NameOf(field) => Cow::Owned(Field {
                schema_name: format!("{}Name", field.schema_name),
                ..Field::new(&format!("{}name", field.logical_name), self.kind()).read_only()
            }),
        }
    }

    fn kind(self) -> Kind {
        match self {
            Self::Column(field) => field.kind,
            Self::NameOf(field) if field.kind.is_lookup() => Kind::String,
            Self::NameOf(_) => Kind::Virtual,
        }
    }

    /// The column that it belongs to: for a file's name the file, and for an image its id.
    fn owner(self, table: &'a Table) -> Option<&'a str> {
        let column = |name: &str| table.place(name).map(|column| &table.fields[column]);
        let owner = match self {
            Self::NameOf(field) => field,
            Self::Column(field) if field.kind == Kind::Image => {
                column(&format!("{}id", field.property))?
            }
            Self::Column(field) => column(field.property.strip_suffix("_name")?)
                .filter(|file| file.kind == Kind::File)?,
        };
        Some(&owner.logical_name)
    }

    pub(super) fn type_name(self) -> String {
        match self.kind() {
            Kind::Customer | Kind::Owner | Kind::PartyList | Kind::CalendarRules => {
                "LookupAttributeMetadata".into()
            }
            Kind::Uniqueidentifier => "UniqueIdentifierAttributeMetadata".into(),
            Kind::Virtual => "AttributeMetadata".into(),
            kind => format!("{kind:?}AttributeMetadata"),
        }
    }

    pub(super) fn describe(self, out: &mut Properties<'_>, database: &Database, table: &'a Table) {
        let (field, is_name) = (&*self.field(), matches!(self, Self::NameOf(_)));
        let is = |column: Option<usize>| {
            column.is_some_and(|at| table.fields[at].logical_name == field.logical_name)
        };
        out.add("LogicalName", || &*field.logical_name);
        out.add("SchemaName", || &*field.schema_name);
        out.add("EntityLogicalName", || &*table.logical_name);
        out.add("AttributeOf", || self.owner(table));
        out.add("AttributeType", || match field.kind {
            Kind::MultiSelectPicklist | Kind::File | Kind::Image => "Virtual".to_owned(),
            kind => format!("{kind:?}"),
        });
        out.add("AttributeTypeName", || json!({ "Value": format!("{:?}Type", field.kind) }));
        out.add("DisplayName", || {
            let fallback = field.is_custom.then_some(&*field.schema_name);
            label(field.label.as_deref().or(fallback))
        });
        out.add("Description", || label(None));
        out.add("RequiredLevel", || {
            json!({
                "Value": format!("{:?}", field.required),
                "CanBeChanged": true,
                "ManagedPropertyLogicalName": "canmodifyrequirementlevelsettings",
            })
        });
        out.add("IsPrimaryId", || is(Some(PRIMARY_ID)));
        out.add("IsPrimaryName", || is(table.primary_name));
        out.add("IsCustomAttribute", || field.is_custom);
        out.add("IsManaged", || !field.is_custom);
        out.add("IsLogical", || is_name);
        out.add("IsSecured", || false);
        out.add("IsValidForCreate", || field.is_valid_for_create);
        out.add("IsValidForUpdate", || field.is_valid_for_update);
        out.add("IsValidForRead", || field.is_valid_for_read);
        out.add("IsValidODataAttribute", || !is_name && field.is_shown());
        describe_type(out, database, field);
    }
}

fn describe_type(out: &mut Properties<'_>, database: &Database, field: &Field) {
    let format = |default: &str| field.format.clone().unwrap_or_else(|| default.to_owned());
    let range = |out: &mut Properties<'_>, lowest: i64, highest: i64| {
        let number = |limit: Option<i128>, widest: i64| {
            let limit =
                limit.and_then(|limit| Decimal::from_scaled(limit).to_string().parse().ok());
            limit.unwrap_or(Value::from(widest))
        };
        out.add("MinValue", || number(field.min, lowest));
        out.add("MaxValue", || number(field.max, highest));
    };
    match field.kind {
        Kind::String | Kind::Memo => {
            out.add("MaxLength", || field.max_length.unwrap_or(4000).min(i32::MAX as usize));
            out.add("Format", || format("Text"));
            out.add("FormatName", || json!({ "Value": format("Text") }));
        }
        Kind::Integer => {
            range(out, i32::MIN.into(), i32::MAX.into());
            out.add("Format", || format("None"));
        }
        Kind::BigInt => range(out, i64::MIN, i64::MAX),
        Kind::Decimal | Kind::Double | Kind::Money => {
            range(out, -922_337_203_685_477, 922_337_203_685_477);
            out.add("Precision", || field.precision);
            if field.kind == Kind::Money {
                out.add("PrecisionSource", || field.precision_source);
                out.add("IsBaseCurrency", || field.is_in_base_currency());
            }
        }
        Kind::DateTime => {
            let behavior = format!("{:?}", field.behavior);
            out.add("Format", || {
                format(if behavior == "DateOnly" { "DateOnly" } else { "DateAndTime" })
            });
            out.add("DateTimeBehavior", || json!({ "Value": behavior }));
        }
        Kind::Boolean => out.add("DefaultValue", || matches!(field.default, Cell::Boolean(true))),
        Kind::Picklist | Kind::MultiSelectPicklist | Kind::State | Kind::Status => {
            out.add("DefaultFormValue", || field.default.choices().first().copied().unwrap_or(-1));
        }
        Kind::Lookup | Kind::Customer | Kind::Owner | Kind::PartyList | Kind::CalendarRules => {
            out.add("Targets", || {
                field.targets.iter().map(|name| logical_name(database, name)).collect::<Value>()
            });
            out.add("Format", || format("None"));
        }
        Kind::File | Kind::Image => out.add("MaxSizeInKB", || field.max_size() / 1024),
        Kind::EntityName | Kind::Uniqueidentifier | Kind::Virtual | Kind::ManagedProperty => {}
    }
}

pub(super) fn option_set(out: &mut Properties<'_>, table: &Table, field: &Field) {
    out.add("Name", || format!("{}_{}", table.logical_name, field.logical_name));
    out.add("DisplayName", || label(field.label.as_deref()));
    out.add("Description", || label(None));
    out.add("IsGlobal", || false);
    out.add("IsCustomOptionSet", || field.is_custom);
    out.add("OptionSetType", || match field.kind {
        Kind::MultiSelectPicklist => "Picklist".to_owned(),
        kind => format!("{kind:?}"),
    });
    if field.kind != Kind::Boolean {
        return out.add("Options", || {
            field.options.iter().map(|one| option(one, field.kind)).collect::<Value>()
        });
    }
    for (name, value) in [("FalseOption", 0), ("TrueOption", 1)] {
        out.add(name, || {
            option(&Choice { value, label: field.label_of(value), pair: None }, field.kind)
        });
    }
}

fn option(choice: &Choice, kind: Kind) -> Value {
    let mut option = json!({
        "Value": choice.value,
        "Label": label(Some(&choice.label)),
        "Description": label(None),
        "Color": null,
        "IsHidden": false,
        "ParentValues": [],
    });
    let pair = match kind {
        Kind::State => "DefaultStatus",
        Kind::Status => "State",
        _ => return option,
    };
    option[pair] = choice.pair.into();
    option["@odata.type"] = format!("#{NAMESPACE}{kind:?}OptionMetadata").into();
    if kind == Kind::State {
        option["InvariantName"] = choice.label.clone().into();
    }
    option
}
