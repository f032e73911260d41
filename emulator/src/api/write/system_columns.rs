//! The values that the server adds to a write: who and when, the owner, the status, the currency,
//! and columns that are made of others.

use crate::api::{
    Database, Refusal, Table,
    navigation::Link,
    request::Context,
    schema::{Field, Kind, RequiredLevel},
    store::{RowRef, Values},
    value::{Cell, Decimal},
};
use uuid::Uuid;

/// The places of the columns that the server maintains. A table may lack any of them.
pub(crate) struct SystemColumns {
    created: Stamp,
    modified: Stamp,
    overridden_creation: Option<usize>,
    version: Option<usize>,
    pub(super) owner: Option<usize>,
    /// `owninguser` and `owningteam`, each with the table of such an owner.
    owning: [(Option<usize>, &'static str); 2],
    business_units: [Option<usize>; 2],
    /// `statecode` and `statuscode`.
    state: Option<(usize, usize)>,
    pub(crate) currency: Option<usize>,
    exchange_rate: Option<usize>,
    /// Each amount, and its twin in the base currency.
    amounts: Vec<(usize, Option<usize>)>,
    composites: Vec<Composite>,
    /// Text that a create must give.
    required: Vec<usize>,
}

/// When, by whom, and through which delegate.
struct Stamp {
    on: Option<usize>,
    by: Option<usize>,
    on_behalf_by: Option<usize>,
}

/// A column of text, such as `fullname`, that joins others.
struct Composite {
    column: usize,
    /// Each column, and what separates it from the text before it.
    parts: Vec<(usize, &'static str)>,
}

const NAME: &[(&str, &str)] = &[("firstname", ""), ("middlename", " "), ("lastname", " ")];
const ADDRESS: &[(&str, &str)] = &[
    ("line1", ""),
    ("line2", "\r\n"),
    ("line3", "\r\n"),
    ("city", "\r\n"),
    ("stateorprovince", ", "),
    ("postalcode", " "),
    ("country", "\r\n"),
];

impl SystemColumns {
    pub(crate) fn of(table: &Table) -> Self {
        let field = |column: usize| &table.fields[column];
        let typed =
            |name: &str, kind| table.attribute_place(name).filter(|&at| field(at).kind == kind);
        // A column that requests can write is the user's own, whatever its name.
        let own = |name: &str, kind| typed(name, kind).filter(|&at| !field(at).is_valid_for_create);
        let stamp = |verb| Stamp {
            on: own(&format!("{verb}on"), Kind::DateTime),
            by: own(&format!("{verb}by"), Kind::Lookup),
            on_behalf_by: own(&format!("{verb}onbehalfby"), Kind::Lookup),
        };
        let writable = || (0..table.fields.len()).filter(|&at| field(at).is_valid_for_create);
        let amounts = writable().filter(|&at| field(at).kind == Kind::Money);
        let base = |at| own(&format!("{}_base", field(at).logical_name), Kind::Money);
        let is_required = |Field { kind, required, .. }: &Field| {
            *required == RequiredLevel::SystemRequired && *kind == Kind::String
        };
        Self {
            created: stamp("created"),
            modified: stamp("modified"),
            overridden_creation: typed("overriddencreatedon", Kind::DateTime),
            version: own("versionnumber", Kind::BigInt),
            owner: typed("ownerid", Kind::Owner),
            owning: [("owninguser", "systemuser"), ("owningteam", "team")]
                .map(|(name, table)| (own(name, Kind::Lookup), table)),
            business_units: ["owningbusinessunit", "businessunitid"]
                .map(|name| typed(name, Kind::Lookup)),
            state: typed("statecode", Kind::State).zip(typed("statuscode", Kind::Status)),
            currency: typed("transactioncurrencyid", Kind::Lookup),
            exchange_rate: own("exchangerate", Kind::Decimal),
            amounts: amounts.map(|at| (at, base(at))).collect(),
            composites: (0..table.fields.len()).filter_map(|at| Composite::at(at, table)).collect(),
            required: writable().filter(|&at| is_required(field(at))).collect(),
        }
    }

    pub(crate) fn set_version(&self, values: &mut Values, version: u64) {
        assign(values, self.version, Cell::Integer(version as i64));
    }

    /// A state that is given brings its default status, and a status must be one of its state's.
    fn settle_status(&self, table: &Table, old: &Values, new: &mut Values) -> Result<(), Refusal> {
        let Some((code, status)) = self.state else { return Ok(()) };
        new.retain(|column, cell| !(cell.is_null() && [code, status].contains(&column)));
        let &Cell::Integer(state) = new.given(code).unwrap_or(old.or_default(code, table)) else {
            return Ok(());
        };
        let pair = |column: usize, value| table.fields[column].option(value)?.pair;
        match new.get(status) {
            &Cell::Integer(given) if pair(status, given).is_some_and(|own| own != state) => {
                return Err(Refusal::invalid_status(given, state));
            }
            Cell::Null if new.has(code) => {
                new.set(status, pair(code, state).map_or(Cell::Null, Cell::Integer));
            }
            _ => {}
        }
        Ok(())
    }
}

impl Stamp {
    fn apply(&self, context: &Context<'_>, values: &mut Values) {
        let user = |id| Cell::Lookup(id, 0);
        assign(values, self.on, Cell::Time(context.now.truncate_to_second()));
        assign(values, self.by, user(context.author.user));
        assign(values, self.on_behalf_by, context.author.delegate.map_or(Cell::Null, user));
    }
}

impl Composite {
    fn at(column: usize, table: &Table) -> Option<Self> {
        let field = &table.fields[column];
        let name = Some(&field.logical_name).filter(|_| !field.is_valid_for_create)?;
        let (prefix, parts) = match name.strip_suffix("fullname") {
            Some(prefix) => (prefix, NAME),
            None => (name.strip_suffix("composite")?, ADDRESS),
        };
        let part = |&(name, separator)| Some((table.place(&format!("{prefix}{name}"))?, separator));
        Some(Self { column, parts: parts.iter().filter_map(part).collect() })
            .filter(|_| field.kind.is_text())
    }

    fn apply(&self, values: &mut Values) {
        let mut text = String::new();
        for (part, separator) in
            self.parts.iter().filter_map(|(at, by)| Some((values.get(*at).text()?, by)))
        {
            text.extend([if text.is_empty() { "" } else { separator }, part]);
        }
        if !text.is_empty() || values.has(self.column) {
            values.set(
                self.column,
                if text.is_empty() { Cell::Null } else { Cell::Text(text.into()) },
            );
        }
    }
}

impl Database {
    pub(super) fn complete_new_row(
        &self,
        context: &Context<'_>,
        set: usize,
        values: &mut Values,
    ) -> Result<(), Refusal> {
        let (table, system) = (self.table(set), &self.stores[set].system);
        if let Some(&column) = system.required.iter().find(|&&column| !values.has(column)) {
            return Err(Refusal::required(&table.fields[column]));
        }
        system.settle_status(table, &Values::default(), values)?;
        system.created.apply(context, values);
        if let Some((created, overridden)) = system.created.on.zip(system.overridden_creation)
            && let given @ Cell::Time(_) = values.get(overridden).clone()
        {
            values.set(overridden, values.get(created).clone());
            values.set(created, given);
        }
        self.default_lookup(set, values, system.owner, "systemuser", context.author.user);
        for column in system.business_units {
            self.default_lookup(set, values, column, "businessunit", self.seeds.business_unit);
        }
        self.derive(context, set, values);
        Ok(())
    }

    pub(super) fn complete_changed_row(
        &self,
        context: &Context<'_>,
        set: usize,
        old: Values,
        mut changes: Values,
    ) -> Result<Values, Refusal> {
        self.stores[set].system.settle_status(self.table(set), &old, &mut changes)?;
        let mut values = old.overlaid(changes);
        self.derive(context, set, &mut values);
        Ok(values)
    }

    pub(crate) fn currency_of(&self, row: RowRef<'_>) -> Option<RowRef<'_>> {
        let column = row.store.system.currency?;
        self.row_named_by(row.get(column), &row.table().fields[column])
    }

    /// Sets what follows from the row's other values, on every write.
    fn derive(&self, context: &Context<'_>, set: usize, values: &mut Values) {
        let (table, system) = (self.table(set), &self.stores[set].system);
        system.modified.apply(context, values);
        if let Some(column) = system.owner
            && let &Cell::Lookup(owner, target) = values.get(column)
        {
            let owners_table = table.fields[column].targets.get(usize::from(target));
            for (column, table) in system.owning {
                let is_owner = owners_table.is_some_and(|name| name == table);
                assign(values, column, if is_owner { Cell::Lookup(owner, 0) } else { Cell::Null });
            }
        }
        for composite in &system.composites {
            composite.apply(values);
        }
        if system.amounts.iter().any(|(amount, _)| values.has(*amount)) {
            self.convert_amounts(set, values);
        }
    }

    fn convert_amounts(&self, set: usize, values: &mut Values) {
        let (table, system) = (self.table(set), &self.stores[set].system);
        let Some(column) = system.currency else { return };
        let base_currency = self.seeds.base_currency;
        self.default_lookup(set, values, Some(column), "transactioncurrency", base_currency);
        let currency = self.row_named_by(values.get(column), &table.fields[column]);
        let rate = currency.map_or(&Cell::Null, |currency| currency.get_named("exchangerate"));
        assign(values, system.exchange_rate, rate.clone());
        for &(amount, base) in &system.amounts {
            // Amounts have four places, so this product keeps within 128 bits.
            const STEP: i128 = Decimal::ONE / 10_000;
            let convert = |amount: i128| {
                let tenfold = (amount / STEP * 10 * Decimal::ONE).checked_div(rate.scaled()?)?;
                Some(Cell::Decimal(Decimal::with_places(tenfold.checked_mul(STEP / 10)?, 4)))
            };
            assign(values, base, values.get(amount).scaled().and_then(convert).unwrap_or_default());
        }
    }

    /// Points a lookup that is empty at a row of `target`.
    fn default_lookup(
        &self,
        set: usize,
        values: &mut Values,
        column: Option<usize>,
        target: &str,
        id: Uuid,
    ) {
        if let Some(column) = column.filter(|&column| values.get(column).is_null())
            && let Some(target) = self.named(target)
            && let Some(cell) = self.pointer(Link { child: set, column, parent: None }, target, id)
        {
            values.set(column, cell);
        }
    }
}

fn assign(values: &mut Values, column: Option<usize>, cell: Cell) {
    if let Some(column) = column {
        values.set(column, cell);
    }
}
