//! The objects of the metadata API: their properties, and what each leads to.

use super::{
    attribute::{self, Attribute},
    derived_id,
};
use crate::api::{
    Database, Table,
    schema::{AlternateKey, Field, Kind, Lookup, OWNER},
    write::Message,
};
use serde_json::{Map, Value, json};
use std::borrow::Cow;
use uuid::Uuid;

#[derive(Clone, Copy)]
pub(super) enum Item<'a> {
    Entity(&'a Table),
    Attribute(&'a Table, Attribute<'a>),
    OptionSet(&'a Table, &'a Field),
    Key(&'a Table, &'a AlternateKey),
    Relationship(&'a Table, &'a Lookup),
    MessageFilter(&'a Table, &'static str),
    Message(&'static str),
}

/// Where a navigation property leads.
pub(super) enum Related<'a> {
    One(Option<Item<'a>>),
    Many(Vec<Item<'a>>),
}

/// Gathers an item's properties. Only those that are wanted are worked out.
pub(super) struct Properties<'w> {
    /// `None` is all.
    wanted: Option<&'w [&'w str]>,
    values: Map<String, Value>,
}

impl Properties<'_> {
    pub(super) fn add<T: Into<Value>>(&mut self, name: &str, value: impl FnOnce() -> T) {
        if self.wanted.is_none_or(|wanted| wanted.contains(&name)) {
            self.values.insert(name.to_owned(), value().into());
        }
    }
}

impl<'a> Item<'a> {
    pub(super) fn entities(database: &'a Database) -> Vec<Self> {
        database.stores.iter().map(|store| Self::Entity(&store.table)).collect()
    }

    pub(super) fn relationships(tables: impl Iterator<Item = &'a Table>) -> Vec<Self> {
        let own = |table: &'a Table| {
            table.lookups.iter().map(move |lookup| Self::Relationship(table, lookup))
        };
        tables.flat_map(own).collect()
    }

    /// As at the real service, `UpsertMultiple` is never listed.
    pub(super) fn message_filters(database: &'a Database) -> Vec<Self> {
        let of_table = |table: &'a Table| {
            let bulk = (Message::ALL.into_iter())
                .filter(|&message| message != Message::Upsert && message.is_supported_by(table));
            let single = ["Create", "Retrieve", "RetrieveMultiple", "Update", "Delete"];
            let messages = single.into_iter().chain(bulk.map(Message::name));
            messages.map(move |message| Self::MessageFilter(table, message))
        };
        database.stores.iter().flat_map(|store| of_table(&store.table)).collect()
    }

    /// The name of its type, without the namespace.
    pub(super) fn type_name(&self) -> Cow<'static, str> {
        Cow::Borrowed(match self {
            Self::Entity(_) => "EntityMetadata",
            Self::Attribute(_, attribute) => return attribute.type_name().into(),
            Self::OptionSet(_, field) if field.kind == Kind::Boolean => "BooleanOptionSetMetadata",
            Self::OptionSet(..) => "OptionSetMetadata",
            Self::Key(..) => "EntityKeyMetadata",
            Self::Relationship(..) => "OneToManyRelationshipMetadata",
            Self::MessageFilter(..) => "sdkmessagefilter",
            Self::Message(_) => "sdkmessage",
        })
    }

    /// The name of its key, which every reply shows, and the value.
    pub(super) fn id(&self) -> (&'static str, Uuid) {
        let derive =
            |table: &Table, part: &str| derived_id((self.type_name(), &table.logical_name, part));
        let id = match self {
            Self::Entity(table) => table.description.id.unwrap_or_else(|| derive(table, "")),
            Self::Attribute(table, attribute) => {
                let field = attribute.field();
                field.id.unwrap_or_else(|| derive(table, &field.logical_name))
            }
            Self::OptionSet(table, field) => derive(table, &field.logical_name),
            Self::Key(table, key) => derive(table, &key.name),
            Self::Relationship(table, lookup) => derive(table, &lookup.navigation),
            Self::MessageFilter(table, message) => {
                return ("sdkmessagefilterid", derive(table, message));
            }
            Self::Message(name) => return ("sdkmessageid", derived_id(name)),
        };
        ("MetadataId", id)
    }

    /// `None` is all of them. Those that it lacks are left out.
    pub(super) fn properties(
        &self,
        database: &Database,
        wanted: Option<&[&str]>,
    ) -> Map<String, Value> {
        let mut out = Properties { wanted, values: Map::new() };
        match self {
            Self::Entity(table) => entity(&mut out, table),
            Self::Attribute(table, attribute) => attribute.describe(&mut out, database, table),
            Self::OptionSet(table, field) => attribute::option_set(&mut out, table, field),
            Self::Key(table, key) => alternate_key(&mut out, table, key),
            Self::Relationship(table, lookup) => relationship(&mut out, database, table, lookup),
            Self::MessageFilter(table, _) => {
                out.add("primaryobjecttypecode", || &*table.logical_name)
            }
            Self::Message(name) => out.add("name", || *name),
        }
        for name in ["MetadataId", "sdkmessagefilterid", "sdkmessageid"] {
            if wanted.is_none_or(|wanted| wanted.contains(&name)) && self.id().0 == name {
                out.add(name, || self.id().1.to_string());
            }
        }
        out.values
    }

    pub(super) fn related(&self, database: &'a Database, name: &str) -> Option<Related<'a>> {
        Some(match (self, name) {
            (Self::Entity(table), "Attributes") => Related::Many(
                attribute::all(table).map(|one| Self::Attribute(table, one)).collect(),
            ),
            (Self::Entity(table), "Keys") => {
                Related::Many(table.keys.iter().map(|key| Self::Key(table, key)).collect())
            }
            (Self::Entity(table), "ManyToOneRelationships") => {
                Related::Many(Self::relationships([*table].into_iter()))
            }
            (Self::Entity(table), "OneToManyRelationships") => {
                let links = database.links_to(database.named(&table.entity_set)?);
                Related::Many(
                    links
                        .map(|(link, lookup)| {
                            Self::Relationship(database.table(link.child), lookup)
                        })
                        .collect(),
                )
            }
            (Self::Attribute(table, Attribute::Column(field)), _) if field.kind.has_options() => {
                match name {
                    "OptionSet" => Related::One(Some(Self::OptionSet(table, field))),
                    "GlobalOptionSet" => Related::One(None),
                    _ => return None,
                }
            }
            (Self::MessageFilter(_, message), "sdkmessageid") => {
                Related::One(Some(Self::Message(message)))
            }
            _ => return None,
        })
    }
}

/// A label in English, or an empty one.
pub(super) fn label(text: Option<&str>) -> Value {
    let localized = text.map(|text| {
        json!({ "Label": text, "LanguageCode": 1033, "IsManaged": false, "MetadataId": derived_id(text), "HasChanged": null })
    });
    json!({ "LocalizedLabels": localized.as_slice(), "UserLocalizedLabel": localized })
}

/// The logical name of a table that a definition names.
pub(super) fn logical_name<'a>(database: &'a Database, name: &'a str) -> &'a str {
    database.named(name).map_or(name, |set| &database.table(set).logical_name)
}

fn entity(out: &mut Properties<'_>, table: &Table) {
    let about = &table.description;
    let name_of = |column: Option<usize>| column.map(|column| &*table.fields[column].logical_name);
    let image = table.fields.iter().position(|field| field.kind == Kind::Image);
    out.add("LogicalName", || &*table.logical_name);
    out.add("SchemaName", || &*about.schema_name);
    out.add("EntitySetName", || &*table.entity_set);
    out.add("LogicalCollectionName", || &*table.entity_set);
    out.add("DisplayName", || label(about.label.as_deref().or(Some(&about.schema_name))));
    out.add("DisplayCollectionName", || {
        label(about.plural_label.as_deref().or(Some(&table.entity_set)))
    });
    out.add("Description", || label(None));
    out.add("PrimaryIdAttribute", || table.primary_id());
    out.add("PrimaryNameAttribute", || name_of(table.primary_name));
    out.add("PrimaryImageAttribute", || name_of(image));
    out.add("ObjectTypeCode", || {
        // Custom tables have codes from 10,000.
        about
            .type_code
            .unwrap_or(10_000 + (derived_id(&table.logical_name).as_u128() % 50_000) as u32)
    });
    out.add("OwnershipType", || {
        let is_owned = table.fields.iter().any(|field| field.kind == Kind::Owner);
        about.ownership.as_deref().unwrap_or(if is_owned {
            "UserOwned"
        } else {
            "OrganizationOwned"
        })
    });
    out.add("TableType", || match (table.is_elastic(), about.is_virtual) {
        (true, _) => "Elastic",
        (_, true) => "Virtual",
        _ => "Standard",
    });
    out.add("ChangeTrackingEnabled", || table.tracks_changes);
    out.add("IsCustomEntity", || about.is_custom);
    out.add("IsManaged", || !about.is_custom);
    out.add("IsActivity", || about.is_activity);
    out.add("IsOptimisticConcurrencyEnabled", || true);
    for name in ["HasActivities", "HasNotes"] {
        out.add(name, || ["account", "contact"].contains(&&*table.logical_name));
    }
    for name in ["IsIntersect", "IsPrivate", "IsLogicalEntity"] {
        out.add(name, || false);
    }
}

fn alternate_key(out: &mut Properties<'_>, table: &Table, key: &AlternateKey) {
    out.add("LogicalName", || key.name.to_lowercase());
    out.add("SchemaName", || &*key.name);
    out.add("DisplayName", || label(Some(&key.name)));
    out.add("EntityLogicalName", || &*table.logical_name);
    out.add("KeyAttributes", || {
        let columns = table.key_columns(key).into_iter().flatten();
        columns.map(|column| &*table.fields[column].logical_name).collect::<Value>()
    });
    out.add("EntityKeyIndexStatus", || if key.is_inactive { "Failed" } else { "Active" });
}

fn relationship(out: &mut Properties<'_>, database: &Database, table: &Table, lookup: &Lookup) {
    let field = &table.fields[lookup.column];
    out.add("SchemaName", || &*lookup.schema_name);
    out.add("RelationshipType", || "OneToManyRelationship");
    out.add("IsCustomRelationship", || field.is_custom);
    out.add("ReferencingEntity", || &*table.logical_name);
    out.add("ReferencingAttribute", || &*field.logical_name);
    out.add("ReferencingEntityNavigationPropertyName", || &*lookup.navigation);
    out.add("ReferencedEntity", || {
        if lookup.target == OWNER { OWNER } else { logical_name(database, &lookup.target) }
    });
    out.add("ReferencedAttribute", || match database.named(&lookup.target) {
        Some(set) => database.table(set).primary_id().to_owned(),
        None => format!("{}id", lookup.target),
    });
    out.add("ReferencedEntityNavigationPropertyName", || &*lookup.collection);
    out.add("CascadeConfiguration", || {
        let others = ["Assign", "Archive", "Merge", "Reparent", "RollupView", "Share", "Unshare"];
        let others = others.map(|action| (action, "NoCascade".to_owned()));
        others.into_iter().chain([("Delete", format!("{:?}", lookup.on_delete))]).collect::<Value>()
    });
}
