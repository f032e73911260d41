//! The service's two documents about itself: `$metadata`, and the list of its entity sets.

use crate::{
    api::{
        Answer, Database, Table,
        request::Request,
        schema::{Behavior, Field, Kind, OWNER},
    },
    wire,
};
use http::{Method, StatusCode};
use quick_xml::escape::escape;
use serde_json::json;
use std::fmt::{self, Write};

impl Database {
    pub(in crate::api) fn service_document(&self, request: &Request<'_>) -> Answer {
        request.require(Method::GET)?;
        let sets = self.stores.iter().map(|store| &store.table.entity_set);
        let sets: Vec<_> =
            sets.map(|name| json!({ "name": name, "kind": "EntitySet", "url": name })).collect();
        let body =
            json!({ "@odata.context": format!("{}/$metadata", request.root), "value": sets });
        Ok(wire::json(StatusCode::OK, &body))
    }

    pub(in crate::api) fn csdl(&self, request: &Request<'_>) -> Answer {
        request.require(Method::GET)?;
        let mut xml = String::new();
        // Writing to a string cannot fail.
        _ = self.write_csdl(&mut xml, request.parameters.get("annotations") == Some("true"));
        Ok(wire::content("application/xml", xml))
    }

    fn write_csdl(&self, xml: &mut String, has_annotations: bool) -> fmt::Result {
        xml.push_str(concat!(
            r#"<?xml version="1.0" encoding="utf-8"?>"#,
            r#"<edmx:Edmx Version="4.0" xmlns:edmx="http://docs.oasis-open.org/odata/ns/edmx">"#,
            r#"<edmx:DataServices><Schema Namespace="Microsoft.Dynamics.CRM" Alias="mscrm" "#,
            r#"xmlns="http://docs.oasis-open.org/odata/ns/edm">"#,
            r#"<EntityType Name="crmbaseentity" Abstract="true" />"#,
            r#"<EntityType Name="principal" BaseType="mscrm.crmbaseentity">"#,
            r#"<Key><PropertyRef Name="ownerid" /></Key>"#,
            r#"<Property Name="ownerid" Type="Edm.Guid" /></EntityType>"#,
        ));
        for set in 0..self.stores.len() {
            self.write_entity_type(xml, set, has_annotations)?;
        }
        xml.push_str(r#"<EntityContainer Name="System">"#);
        for Table { entity_set, logical_name, .. } in self.stores.iter().map(|store| &*store.table)
        {
            let (entity_set, logical_name) = (escape(entity_set), escape(logical_name));
            write!(
                xml,
                r#"<EntitySet Name="{entity_set}" EntityType="Microsoft.Dynamics.CRM.{logical_name}" />"#
            )?;
        }
        xml.write_str("</EntityContainer></Schema></edmx:DataServices></edmx:Edmx>")
    }

    fn write_entity_type(
        &self,
        xml: &mut String,
        set: usize,
        has_annotations: bool,
    ) -> fmt::Result {
        let table = self.table(set);
        let (name, key) = (escape(&table.logical_name), escape(table.primary_id()));
        write!(xml, r#"<EntityType Name="{name}" BaseType="mscrm.crmbaseentity">"#)?;
        write!(xml, r#"<Key><PropertyRef Name="{key}" /></Key>"#)?;
        for field in table.fields.iter().filter(|field| field.is_shown()) {
            write!(xml, r#"<Property Name="{}" {}>"#, escape(&field.property), edm_type(field))?;
            if has_annotations && !field.is_valid_for_create && !field.is_valid_for_update {
                xml.push_str(r#"<Annotation Term="Org.OData.Core.V1.Computed" Bool="true" />"#);
            }
            xml.push_str("</Property>");
        }
        for lookup in &table.lookups {
            let (target, key) = match self.named(&lookup.target).map(|set| self.table(set)) {
                Some(target) => (&*target.logical_name, target.primary_id()),
                None if lookup.target == OWNER => ("principal", "ownerid"),
                None => continue,
            };
            let [name, target, key, column] =
                [&lookup.navigation, target, key, &table.fields[lookup.column].property]
                    .map(escape);
            write!(xml, r#"<NavigationProperty Name="{name}" Type="mscrm.{target}""#)?;
            if lookup.target != OWNER {
                write!(xml, r#" Partner="{}""#, escape(&lookup.collection))?;
            }
            write!(
                xml,
                r#"><ReferentialConstraint Property="{column}" ReferencedProperty="{key}" />"#
            )?;
            xml.push_str("</NavigationProperty>");
        }
        for (link, lookup) in self.links_to(set) {
            let [name, child, partner] =
                [&lookup.collection, &self.table(link.child).logical_name, &lookup.navigation]
                    .map(escape);
            write!(
                xml,
                r#"<NavigationProperty Name="{name}" Type="Collection(mscrm.{child})" Partner="{partner}" />"#
            )?;
        }
        xml.write_str("</EntityType>")
    }
}

/// The `Type` attribute, and those that qualify it.
fn edm_type(field: &Field) -> &'static str {
    match field.kind {
        Kind::Integer | Kind::Picklist | Kind::State | Kind::Status => r#"Type="Edm.Int32""#,
        Kind::BigInt => r#"Type="Edm.Int64""#,
        Kind::Decimal | Kind::Money => r#"Type="Edm.Decimal" Scale="Variable""#,
        Kind::Double => r#"Type="Edm.Double""#,
        Kind::Boolean => r#"Type="Edm.Boolean""#,
        Kind::DateTime if field.behavior == Behavior::DateOnly => r#"Type="Edm.Date""#,
        Kind::DateTime => r#"Type="Edm.DateTimeOffset""#,
        Kind::Uniqueidentifier | Kind::Lookup | Kind::Customer | Kind::Owner | Kind::File => {
            r#"Type="Edm.Guid""#
        }
        Kind::Image => r#"Type="Edm.Binary""#,
        _ => r#"Type="Edm.String" Unicode="false""#,
    }
}
