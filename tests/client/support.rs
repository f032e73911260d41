use dataverse_emulator::{AppUser, Call, Column, Emulator, Fault, Server, Table};
use dataverse_tower::{Body, Builder, Dataverse, Transport, api::Client};
use http::Request;

pub(crate) const ACCOUNTS: &str = "/api/data/v9.2/accounts";

/// A builder whose every request, to Entra too, is a call to `emulator` in this process.
pub(crate) fn in_process(emulator: &Emulator) -> Builder {
    emulator.switch_on(dataverse_emulator::Switch::StrictBatches);
    let builder = Dataverse::builder().transport(Transport::new(emulator.clone()));
    builder.url(&emulator.url()).authority_host(&emulator.url())
}

/// A builder that reaches `server` over TLS.
pub(crate) fn over_tls(server: &Server) -> Builder {
    Dataverse::builder()
        .url(server.url())
        .authority_host(server.url())
        .trust(server.certificate_pem())
}

/// Registers a user for each name, and adds it to `builder` with its client secret.
pub(crate) fn with_users(
    mut builder: Builder,
    emulator: &Emulator,
    names: &[&str],
) -> (Builder, Vec<AppUser>) {
    let users: Vec<_> = names.iter().map(|name| emulator.add_user(name)).collect();
    for (name, user) in names.iter().zip(&users) {
        builder = builder.identity(name, secret_of(user));
    }
    (builder, users)
}

pub(crate) fn secret_of(user: &AppUser) -> dataverse_tower::Credential {
    dataverse_tower::Credential::client_secret(&user.client_id(), &user.secret())
}

pub(crate) fn read() -> Request<Body> {
    Request::get(ACCOUNTS).body(Body::empty()).unwrap()
}

pub(crate) fn create() -> Request<Body> {
    let request = Request::post(ACCOUNTS).header("content-type", "application/json");
    request.body(Body::from(r#"{"name":"Contoso"}"#)).unwrap()
}

pub(crate) async fn status(dataverse: &Dataverse, request: Request<Body>) -> u16 {
    dataverse.send(request).await.unwrap().status().as_u16()
}

/// An emulator, and the typed client over the recommended stack with these identities.
pub(crate) fn typed(names: &[&str]) -> (Emulator, Client) {
    let emulator = Emulator::default();
    let client = typed_on(&emulator, names, |builder| builder);
    (emulator, client)
}

pub(crate) fn typed_on(
    emulator: &Emulator,
    names: &[&str],
    change: impl FnOnce(Builder) -> Builder,
) -> Client {
    fastrand::seed(7);
    with_users(change(in_process(emulator)), emulator, names).0.build().unwrap().client()
}

/// One text column of every row, sorted.
pub(crate) fn column(emulator: &Emulator, table: &str, name: &str) -> Vec<String> {
    let rows = emulator.rows(table);
    let mut values: Vec<_> =
        rows.iter().map(|row| row[name].as_str().unwrap_or("").to_owned()).collect();
    values.sort();
    values
}

pub(crate) fn says(text: &'static str) -> impl Fn(&Call) -> bool + Clone {
    move |call| String::from_utf8_lossy(&call.body).contains(text)
}

pub(crate) fn ends_with(path: &'static str) -> impl Fn(&Call) -> bool + Clone {
    move |call| call.uri.path().ends_with(path)
}

/// What can answer in Dataverse's place, with no status of failure.
pub(crate) fn foreign_replies() -> [Fault; 6] {
    [
        Fault::web_page(),
        Fault::status(200),
        Fault::status(200).body("application/json", r#"{"status":"maintenance"}"#),
        Fault::status(202).body("text/plain", "Back soon"),
        Fault::redirect(302, "/sign-in"),
        Fault::redirect(303, ACCOUNTS),
    ]
}

pub(crate) fn is_write(call: &Call) -> bool {
    call.method != "GET"
}

/// The operations that have run, those in batches included.
pub(crate) fn operations(emulator: &Emulator) -> Vec<Call> {
    let flatten = |call: Call| if call.parts.is_empty() { vec![call] } else { call.parts };
    emulator.calls().into_iter().flat_map(flatten).filter(|call| call.executed).collect()
}

/// An elastic table whose rows have the columns `a` and `b`.
pub(crate) fn logs() -> Table {
    Table::new("log", "logs").column("a", Column::Text(9)).column("b", Column::Text(9)).elastic()
}

/// Invoices have a number as their key, and two lookups to accounts. Lines have a key of two columns.
pub(crate) fn add_invoices(emulator: &Emulator) {
    emulator.add_table(
        (Table::new("invoice", "invoices").column("number", Column::Text(40)))
            .column("name", Column::Text(40))
            .lookup("billto", "BillTo", "accounts", "billed")
            .lookup("shipto", "ShipTo", "accounts", "shipped")
            .alternate_key(["number"]),
    );
    emulator.add_table(
        (Table::new("line", "lines")
            .column("code", Column::Text(40))
            .column("name", Column::Text(40)))
        .lookup("invoice", "Invoice", "invoices", "lines")
        .alternate_key(["invoice", "code"]),
    );
}
