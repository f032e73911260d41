//! Any reply gives one part for each request, and a successful one calls none of them not run.

#![no_main]

use dataverse_tower::{
    Body,
    batch::multipart::{self, Part},
};
use futures_util::FutureExt;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    for status in [200, 400] {
        let reply = http::Response::builder()
            .status(status)
            .header("content-type", "multipart/mixed; boundary=b")
            .body(Body::from(input.to_vec()));
        let parts = multipart::read(reply.unwrap(), 4).now_or_never().unwrap();
        assert_eq!(parts.len(), 4);
        assert!(status != 200 || !parts.iter().any(|part| matches!(part, Part::NotRun)));
    }
});
