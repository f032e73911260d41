//! Seeded properties of the link rewriter.

use dataverse_tower::proxy::LinkRewriter;
use fastrand::Rng;
use serde_json::{Value, json};

const FROM: &str = "https://contoso.crm.dynamics.com";
const TO: &str = "http://127.0.0.1:8080";
const BATCH: &str = "multipart/mixed; boundary=outer";

fn rewrite(content_type: &str, input: &[u8], mut piece: impl FnMut() -> usize) -> Vec<u8> {
    let (mut links, mut out, mut rest) =
        (LinkRewriter::new(content_type, FROM, TO).unwrap(), Vec::new(), input);
    while let Some(next) = rest.split_off(..piece().min(rest.len())).filter(|next| !next.is_empty())
    {
        links.push(next, &mut out);
    }
    links.finish(&mut out);
    out
}

fn text(rng: &mut Rng) -> String {
    let pieces = [
        FROM,
        "/",
        "\"",
        "\\",
        ":",
        "@",
        "@odata.id",
        "\":\"",
        "[",
        ",",
        "é",
        "\r\n",
        "--outer",
        "%253c",
        ".evil",
    ];
    (0..rng.usize(..7)).map(|_| rng.choice(pieces).unwrap()).collect()
}

/// A random value, with its links at `origin`.
fn value(rng: &mut Rng, origin: &str, depth: u8) -> Value {
    let link = |rng: &mut Rng| json!(format!("{origin}/{}", text(rng)));
    let member = |rng: &mut Rng| match rng.u8(..7) {
        0 => ("@odata.nextLink".to_owned(), link(rng)),
        1 => ("nav@odata.bind".to_owned(), json!([link(rng), "/accounts(1)", link(rng)])),
        2 => ("@odata.id".to_owned(), json!(format!("{FROM}.evil/"))),
        3 => ("@odata.etag".to_owned(), json!(format!("{FROM}/"))),
        4 if depth > 0 => {
            ("value".to_owned(), json!([value(rng, origin, depth - 1), "@odata.id", text(rng)]))
        }
        _ => (format!("column{}", rng.u8(..)), json!(text(rng))),
    };
    Value::Object((0..rng.usize(..6)).map(|_| member(rng)).collect())
}

fn batch(rng: &mut Rng, origin: &str) -> String {
    let part = |rng: &mut Rng| {
        let host = origin.split_once("//").unwrap().1;
        let (content_type, body) = match rng.bool() {
            true => (
                "application/json; charset=utf-8",
                serde_json::to_string_pretty(&value(rng, origin, 1)).unwrap(),
            ),
            false => (
                "text/plain",
                format!(
                    "GET {FROM}/ x\r\nLocation: {FROM}/\r\n--other\r\n{{\"@odata.id\":\"{FROM}/\"}}"
                ),
            ),
        };
        let start = match rng.bool() {
            true => format!("POST {origin}/api?u={FROM}/ HTTP/1.1\r\nHost: {host}"),
            false => format!("HTTP/1.1 204 No Content\r\nLocation: {origin}/x\r\nX-Note: {FROM}/"),
        };
        format!(
            "Content-Type: application/http\r\n\r\n{start}\r\ncontent-type: {content_type}\r\n\r\n{body}\r\n"
        )
    };
    let entry = |rng: &mut Rng| match rng.bool() {
        true => format!("--outer\r\n{}", part(rng)),
        false => format!(
            "--outer\r\nContent-Type: multipart/mixed; boundary=\"in\"\r\n\r\n--in\r\n{}--in\r\n{}--in--\r\n",
            part(rng),
            part(rng)
        ),
    };
    (0..rng.usize(..4)).map(|_| entry(rng)).collect::<String>() + "--outer--"
}

#[test]
fn links_and_only_links_change_however_the_body_is_cut() {
    for seed in 0..2000 {
        let rng = || Rng::with_seed(seed);
        let json = [FROM, TO].map(|origin| value(&mut rng(), origin, 3).to_string());
        let batches = [FROM, TO].map(|origin| batch(&mut rng(), origin));
        for (content_type, [input, expected]) in [("application/json", json), (BATCH, batches)] {
            let (mut cuts, longest) = (rng(), [1, 7, 5000][seed as usize % 3]);
            let output = rewrite(content_type, input.as_bytes(), || cuts.usize(1..=longest));
            assert_eq!(String::from_utf8(output).unwrap(), expected, "seed {seed}");
        }
    }
}

#[test]
fn damaged_input_without_a_link_passes_unchanged() {
    for seed in 0..2000 {
        let mut rng = Rng::with_seed(seed);
        let mut input = batch(&mut rng, TO).replace(FROM, "https://contoso.crm").into_bytes();
        for _ in 0..rng.usize(..9) {
            let at = rng.usize(..input.len());
            input[at] = rng.choice(*b"\r\n-:\"@\\\xff").unwrap();
        }
        input.truncate(rng.usize(..=input.len()));
        for content_type in ["application/json", BATCH] {
            assert_eq!(rewrite(content_type, &input, || rng.usize(1..40)), input, "seed {seed}");
        }
    }
}

#[test]
fn a_line_without_end_is_not_held_in_memory() {
    let (mut links, mut out) = (LinkRewriter::new(BATCH, FROM, TO).unwrap(), Vec::new());
    links.push(b"--outer\r\nX: ", &mut out);
    (0..1000).for_each(|_| links.push(&[b'x'; 1000], &mut out));
    assert!(out.len() > 1_000_000);
}

#[test]
fn a_link_with_escaped_slashes_is_rewritten_too() {
    let input = json!({ "a@odata.bind": format!("{FROM}/api"), "b@odata.bind": "https:\"/" });
    let escaped = input.to_string().replace('/', "\\/");
    let out = rewrite("application/json", escaped.as_bytes(), || 1);
    let expected = json!({ "a@odata.bind": format!("{TO}/api"), "b@odata.bind": "https:\"/" });
    assert_eq!(serde_json::from_slice::<Value>(&out).unwrap(), expected);
}
