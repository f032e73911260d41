//! The link rewriter's output does not depend on how its input is cut into pieces.

#![no_main]

use dataverse_tower::proxy::LinkRewriter;

fn rewrite(content_type: &str, input: &[u8], piece: usize) -> Vec<u8> {
    let mut links = LinkRewriter::new(content_type, "https://a.test", "http://b:1").unwrap();
    let mut out = Vec::new();
    input.chunks(piece).for_each(|piece| links.push(piece, &mut out));
    links.finish(&mut out);
    out
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    for content_type in ["application/json", "multipart/mixed; boundary=b"] {
        let whole = rewrite(content_type, input, usize::MAX);
        assert_eq!(rewrite(content_type, input, 1 + input.len() % 7), whole);
    }
});
