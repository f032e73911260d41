//! The tables that every emulator starts with.

use super::{Column, Table};

pub(super) fn tables() -> [Table; 3] {
    let accounts = Table::new("account", "accounts")
        .column("name", Column::Text(160))
        .column("accountnumber", Column::Text(20))
        .column("description", Column::Text(2000))
        .column("numberofemployees", Column::Integer)
        .column("revenue", Column::Decimal)
        .column("creditonhold", Column::Boolean)
        .alternate_key(["accountnumber"]);
    let contacts = Table::new("contact", "contacts")
        .column("firstname", Column::Text(50))
        .column("lastname", Column::Text(50))
        .column("emailaddress1", Column::Text(100))
        .lookup(
            "parentcustomerid",
            "parentcustomerid_account",
            "accounts",
            "contact_customer_accounts",
        );
    let tasks = Table::with_primary_id("task", "tasks", "activityid")
        .column("subject", Column::Text(200))
        .column("description", Column::Text(2000));
    [accounts, contacts, tasks]
}
