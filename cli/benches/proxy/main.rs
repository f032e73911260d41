//! `dvtower proxy` with its defaults, beside nginx as a plain reverse proxy. Both take plain HTTP,
//! and reach the emulator over TLS. The emulator has no limits and answers at once.
//!
//! `cargo bench -p dvtower --bench proxy`, on Linux with nginx on the PATH.

mod load;
#[expect(dead_code, reason = "the tests use the rest")]
#[path = "../../tests/support/mod.rs"]
mod support;

use bytes::Bytes;
use dataverse_emulator::Fault;
use load::Caller;
use std::{net::TcpListener, time::Duration};
use support::{Site, peak_mib};
use tokio::{
    net::TcpStream,
    process::{Child, Command},
};

const ROW: &str = "/api/data/v9.2/accounts(00000000-0000-0000-0000-000000000001)";
const RUNS: usize = 7;
const RUN_TIME: Duration = Duration::from_secs(2);
const CALLERS: usize = 64;
const LARGE: usize = 128 * 1024 * 1024;

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let site = Site::without_limits().await;
    let (plain, token) = (site.emulator.serve_http().await.unwrap(), site.users[0].token());
    let row = Some(("application/json", Bytes::from(r#"{"name":"Contoso"}"#)));
    Caller::connect(plain.url(), Some(&token)).await.send(ROW, row).await;

    let (dvtower, (mut nginx, nginx_url)) = (site.proxy("").await, start_nginx(&site).await);
    let sides = [(&*dvtower.url, None), (&nginx_url, Some(&*token)), (plain.url(), Some(&token))];
    let mut runs: [[Vec<f64>; 2]; 3] = Default::default();
    for _ in 0..RUNS {
        for ((url, token), [rates, latencies]) in sides.iter().zip(&mut runs) {
            rates.push(load::read(url, *token, ROW, CALLERS, RUN_TIME).await.0);
            latencies.push(load::read(url, *token, ROW, 1, RUN_TIME / 2).await.1);
        }
    }
    let medians = runs
        .map(|side| side.map(|mut run| *run.select_nth_unstable_by(RUNS / 2, f64::total_cmp).1));
    println!("           requests/s  of nginx  median ms  added ms");
    for (name, [rate, latency]) in ["dvtower", "nginx", "no proxy"].into_iter().zip(medians) {
        let (share, added) = (100.0 * rate / medians[1][0], latency - medians[2][1]);
        println!("{name:<10} {rate:>10.0} {share:>8.0}% {latency:>10.3} {added:>9.3}");
    }
    Command::new("kill").arg(nginx.id().unwrap().to_string()).status().await.unwrap();
    nginx.wait().await.unwrap();
    memory(&site).await;
}

/// Each case has a process of its own.
async fn memory(site: &Site) {
    println!("\ndvtower's peak memory, MiB");
    let proxy = site.proxy("").await;
    load::read(&proxy.url, None, ROW, 1000, 3 * RUN_TIME).await;
    println!("{:<42} {:>3}", "1,000 callers", peak_mib(&proxy.process).unwrap());

    let large = Bytes::from(format!(r#"{{"a":"{}"}}"#, "x".repeat(LARGE - 8)));
    for content_type in ["application/octet-stream", "application/json"] {
        for is_upload in [true, false] {
            let proxy = site.proxy("").await;
            let mut caller = Caller::connect(&proxy.url, None).await;
            let download = if is_upload { Bytes::new() } else { large.clone() };
            let reply = if is_upload {
                Fault::status(204)
            } else {
                Fault::status(200).body(content_type, download.clone())
            };
            site.emulator.inject(reply.when(|call| call.uri.path() == ROW));
            assert_eq!(
                caller.send(ROW, is_upload.then(|| (content_type, large.clone()))).await,
                download.len()
            );
            let case = format!("128 MiB {}, {content_type}", if is_upload { "up" } else { "down" });
            println!("{case:<42} {:>3}", peak_mib(&proxy.process).unwrap());
        }
    }
}

async fn start_nginx(site: &Site) -> (Child, String) {
    let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let upstream = site.server.address();
    let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
        .map(|kind| format!("{kind}_temp_path {kind};"))
        .concat();
    let config = format!(
        "daemon off; worker_processes auto; pid nginx.pid; error_log stderr;
         events {{ worker_connections 4096; }}
         http {{
             access_log off; keepalive_requests 100000000; {temporary}
             upstream dataverse {{ server {upstream}; keepalive {CALLERS}; keepalive_requests 100000000; }}
             server {{
                 listen {address} reuseport;
                 location / {{
                     proxy_pass https://dataverse; proxy_http_version 1.1;
                     proxy_set_header Connection ''; proxy_set_header Host {upstream};
                 }}
             }}
         }}"
    );
    let mut nginx = Command::new("nginx");
    nginx.arg("-p").arg(site.path("")).arg("-c").arg(site.write("nginx.conf", &config));
    let mut nginx = nginx.spawn().expect("nginx on the PATH");
    while TcpStream::connect(address).await.is_err() {
        assert!(nginx.try_wait().unwrap().is_none(), "nginx has exited");
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    (nginx, format!("http://{address}"))
}
