//! The rows that every environment has: its organization, business unit, team, currency, views and
//! users.

use super::{
    Database,
    schema::PRIMARY_ID,
    store::{Key, Values},
    value::{Cell, IdSequence},
};
use std::time::Duration;
use uuid::{Uuid, uuid};

/// The ids of the views are the same in every environment.
const ACTIVE_ACCOUNTS: Uuid = uuid!("00000000-0000-0000-00aa-000010001002");
const ACTIVE_CONTACTS: Uuid = uuid!("00000000-0000-0000-00aa-000010001004");

pub(crate) struct Seeds {
    pub(crate) organization: Uuid,
    pub(super) business_unit: Uuid,
    pub(super) base_currency: Uuid,
    /// The user `SYSTEM`.
    pub(crate) system_user: Uuid,
    team: Uuid,
    /// The id and the columns of each application user.
    users: Vec<(Uuid, Columns)>,
}

/// Logical names and values, as text.
type Columns = Vec<(&'static str, String)>;

macro_rules! columns {
    ($($name:literal: $value:expr),* $(,)?) => { vec![$(($name, $value.to_string())),*] };
}

impl Seeds {
    pub(super) fn new(ids: &mut IdSequence) -> Self {
        Self {
            organization: ids.next(),
            business_unit: ids.next(),
            base_currency: ids.next(),
            system_user: ids.next(),
            team: ids.next(),
            users: Vec::new(),
        }
    }
}

impl Database {
    pub(crate) fn add_user(&mut self, id: Uuid, name: &str, client_id: &str, object_id: Uuid) {
        let columns = columns! {
            "lastname": name, "fullname": name, "applicationid": client_id, "accessmode": 4,
            "azureactivedirectoryobjectid": object_id, "businessunitid": self.seeds.business_unit,
        };
        self.seed_row("systemuser", id, &columns);
        self.seeds.users.push((id, columns));
    }

    pub(crate) fn set_user_disabled(&mut self, id: Uuid, is_disabled: bool) {
        self.seed_row("systemuser", id, &[("isdisabled", is_disabled.to_string())]);
    }

    /// Fills those of the tables that are empty, as they are at first and after being replaced.
    pub(super) fn seed(&mut self) {
        let Seeds { organization, business_unit, base_currency, system_user, team, .. } =
            self.seeds;
        let system = columns! {
            "lastname": "SYSTEM", "fullname": "SYSTEM", "isdisabled": true,
            "businessunitid": business_unit,
        };
        let own =
            columns! { "name": "emulator", "languagecode": 1033, "basecurrencyid": base_currency };
        let default_team = columns! {
            "name": "emulator", "isdefault": true, "businessunitid": business_unit,
            "administratorid": system_user,
        };
        let dollar = columns! {
            "currencyname": "US Dollar", "isocurrencycode": "USD", "currencysymbol": "$",
            "currencyprecision": 2, "exchangerate": 1,
        };
        let views = vec![
            (ACTIVE_ACCOUNTS, view("Active Accounts", "account", "name", "primarycontactid")),
            (ACTIVE_CONTACTS, view("Active Contacts", "contact", "fullname", "parentcustomerid")),
        ];
        for (table, rows) in [
            ("organization", vec![(organization, own)]),
            ("businessunit", vec![(business_unit, columns! { "name": "emulator" })]),
            ("systemuser", [&[(system_user, system)], &self.seeds.users[..]].concat()),
            ("team", vec![(team, default_team)]),
            ("transactioncurrency", vec![(base_currency, dollar)]),
            ("savedquery", views),
        ] {
            if self.named(table).is_some_and(|set| self.stores[set].len() == 0) {
                for (id, columns) in rows {
                    self.seed_row(table, id, &columns);
                }
            }
        }
    }

    /// Sets those of the columns that the table has, whether or not a request could.
    fn seed_row(&mut self, table: &str, id: Uuid, columns: &[(&str, String)]) {
        let Some(set) = self.named(table) else { return };
        let (now, store) = (self.time_at(Duration::ZERO), &mut self.stores[set]);
        let mut values = match store.find(&Key::Id(id.into())) {
            Some(row) => row.values().clone(),
            None => Values::from_iter([(PRIMARY_ID, Cell::Guid(id))]),
        };
        let times = columns! { "createdon": Cell::Time(now), "modifiedon": Cell::Time(now) };
        for (name, text) in columns.iter().chain(&times) {
            if let Some(column) = store.table.attribute_place(name)
                && let Some(cell) = Cell::parse(text, &store.table.fields[column])
            {
                values.set(column, cell);
            }
        }
        // Only a key that the user has put on one of these tables can refuse the row.
        _ = store.put(&id.into(), values, now);
    }
}

fn view(name: &str, table: &str, primary_name: &str, lookup: &str) -> Columns {
    let xml = format!(
        "<fetch><entity name='{table}'><attribute name='{primary_name}'/>\
         <attribute name='{lookup}'/><attribute name='telephone1'/>\
         <order attribute='{primary_name}'/>\
         <filter><condition attribute='statecode' operator='eq' value='0'/></filter>\
         </entity></fetch>"
    );
    columns! { "name": name, "returnedtypecode": table, "querytype": 0, "fetchxml": xml }
}
