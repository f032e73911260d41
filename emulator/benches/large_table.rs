//! The emulator's own time and memory for a large table: `cargo bench --bench large_table`.

use dataverse_emulator::{Emulator, Profile};
use http::Request;
use http_body_util::BodyExt;
use serde_json::{Value, json};
use tokio::time::Instant;
use tower::{BoxError, ServiceExt};

const SIZES: [usize; 2] = [20_000, 2_000_000];
const REPEATS: usize = 9;

#[tokio::main(flavor = "current_thread", start_paused = true)]
async fn main() -> Result<(), BoxError> {
    for size in SIZES {
        let emulator = Emulator::new(Profile::sandbox());
        emulator.keep_calls(0);
        let started = Instant::now();
        let account = |n| json!({"name": format!("Account {n}"), "accountnumber": format!("A{n}"), "revenue": n});
        emulator.add_rows("accounts", (0..size).map(account))?;
        println!("{size} rows, loaded in {:.1?}", started.elapsed());

        let token = emulator.add_user("reader").token();
        let get = async |options: &str| -> Result<_, BoxError> {
            let url = format!(
                "/api/data/v9.2/accounts{}",
                options.replace(' ', "%20").replace('"', "%22")
            );
            let request = Request::get(url).header("authorization", format!("Bearer {token}"));
            let response = emulator.clone().oneshot(request.body(String::new())?).await?;
            Ok(response.into_body().collect().await?.to_bytes())
        };
        let middle: Value =
            serde_json::from_slice(&get(&format!("(accountnumber='A{}')", size / 2)).await?)?;
        let range =
            format!("$filter=accountid gt {}", middle["accountid"].as_str().ok_or("no row")?);
        let keys = json!((0..500).map(|n| format!("A{}", n * size / 500)).collect::<Vec<_>>());
        let list = format!(
            "$filter=Microsoft.Dynamics.CRM.In(PropertyName='accountnumber',PropertyValues={keys})"
        );
        for (name, options) in [
            (
                "50 rows of a range, 3 columns",
                format!("?{range}&$select=name,accountnumber,revenue&$top=50"),
            ),
            (
                "5,000 rows of a range, 3 columns",
                format!("?{range}&$select=name,accountnumber,revenue"),
            ),
            ("5,000 rows of a range, all columns", format!("?{range}")),
            ("500 rows by key", format!("?{list}&$select=name")),
            ("50 rows in order of name", "?$orderby=name&$select=name&$top=50".to_owned()),
        ] {
            let (mut times, mut body) = (Vec::new(), Default::default());
            for _ in 0..REPEATS {
                let started = Instant::now();
                body = get(&options).await?;
                times.push(started.elapsed());
            }
            times.sort();
            let rows =
                serde_json::from_slice::<Value>(&body)?["value"].as_array().ok_or("no rows")?.len();
            println!("  {name:<36} {:>9.2?}  ({rows} rows)", times[REPEATS / 2]);
        }
        // Only Linux has it.
        let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
        if let Some(peak) = status.lines().find_map(|line| line.strip_prefix("VmHWM:")) {
            println!("  peak memory {}", peak.trim());
        }
    }
    Ok(())
}
