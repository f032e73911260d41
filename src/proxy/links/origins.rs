//! Which origins are replaced, and how that is done in a URL.

use memchr::{memchr, memmem};
use percent_encoding::{NON_ALPHANUMERIC, percent_decode, percent_encode};
use std::{borrow::Cow, sync::Arc};

/// The origin to replace and its replacement, each with a slash at its end.
#[derive(Clone)]
pub(in crate::proxy) struct Origins {
    pub(in crate::proxy) from: Arc<str>,
    pub(in crate::proxy) to: Arc<str>,
}

impl Origins {
    /// An environment also answers at its host with this after the first label, as in
    /// `contoso.api.crm.dynamics.com`, and can give either name in its links.
    pub(super) const TWIN_LABEL: &[u8] = b".api";

    /// What follows the origin's slash in the links of a client whose base URL ends in a slash too.
    /// Only one of the two is kept.
    pub(super) const DOUBLED_ROOT: &[u8] = b"/api/";

    pub(in crate::proxy) fn reversed(&self) -> Self {
        Self { from: self.to.clone(), to: self.from.clone() }
    }

    /// Whether `origin`, which ends in a slash, is the one to replace or its twin.
    pub(super) fn is_replaced(&self, origin: &[u8]) -> bool {
        let [own, other] = [self.from.as_bytes(), origin].map(split_around_twin_label);
        own.0.eq_ignore_ascii_case(other.0) && own.1.eq_ignore_ascii_case(other.1)
    }

    /// Rewrites the start of a URL, and the links in its query: the `$id` that names a row to
    /// disassociate, and each `@odata.id` in the value of an alias.
    pub(in crate::proxy) fn in_url<'a>(&self, url: &'a [u8]) -> Cow<'a, [u8]> {
        let url = self.at_start(url).map_or(Cow::Borrowed(url), Cow::Owned);
        let Some(mark) = memchr(b'?', &url) else { return url };
        // In a batch, the URL is followed by the rest of its line.
        let end = memmem::rfind(&url, b" HTTP/").filter(|&end| end > mark).unwrap_or(url.len());
        let pairs: Vec<_> =
            url[mark + 1..end].split(|&byte| byte == b'&').map(|p| self.in_pair(p)).collect();
        if pairs.iter().all(|pair| matches!(pair, Cow::Borrowed(_))) {
            return url;
        }
        [&url[..=mark], &pairs.join(&b'&'), &url[end..]].concat().into()
    }

    pub(super) fn in_host<'a>(&self, line: &'a [u8]) -> Cow<'a, [u8]> {
        let (host, line_end) = line.split_at(line.trim_ascii_end().len());
        let scheme = self.from.split('/').next().unwrap_or_default();
        if self.is_replaced(&[scheme.as_bytes(), b"//", host, b"/"].concat()) {
            [self.to.split('/').nth(2).unwrap_or_default().as_bytes(), line_end].concat().into()
        } else {
            line.into()
        }
    }

    /// `None` if the text does not start with the origin.
    fn at_start(&self, text: &[u8]) -> Option<Vec<u8>> {
        let end = memchr::memchr_iter(b'/', text).nth(2)? + 1;
        let (origin, path) = text.split_at(end);
        let path = &path[usize::from(path.starts_with(Self::DOUBLED_ROOT))..];
        self.is_replaced(origin).then(|| [self.to.as_bytes(), path].concat())
    }

    fn in_pair<'a>(&self, pair: &'a [u8]) -> Cow<'a, [u8]> {
        let (name, value) = pair.split_at(memchr(b'=', pair).map_or(0, |at| at + 1));
        // In a query a plus is a space, and it would not be one after being encoded again.
        let decoded = || {
            let spaced: Vec<_> = value.iter().map(|&b| if b == b'+' { b' ' } else { b }).collect();
            percent_decode(&spaced).collect::<Vec<u8>>()
        };
        let rewritten = match &*Cow::from(percent_decode(name)) {
            b"$id=" => self.at_start(&decoded()),
            [b'@', ..] => self.in_alias(&decoded()),
            _ => None,
        };
        let encoded = |value: Vec<u8>| percent_encode(&value, NON_ALPHANUMERIC).to_string();
        rewritten.map_or(pair.into(), |value| [name, encoded(value).as_bytes()].concat().into())
    }

    /// An alias that is an object or a list may quote in either way. Any other is the caller's text.
    fn in_alias(&self, value: &[u8]) -> Option<Vec<u8>> {
        const KEY: &[u8] = b"@odata.id";
        if !matches!(value.trim_ascii_start(), [b'{' | b'[', ..]) {
            return None;
        }
        let (mut out, mut copied) = (Vec::new(), 0);
        for at in memmem::find_iter(value, KEY) {
            let Some(link) = quoted_value(&value[at + KEY.len()..]) else { continue };
            let start = value.len() - link.len();
            let Some(end) = memchr::memchr_iter(b'/', link).nth(2).map(|at| start + at + 1) else {
                continue;
            };
            if start >= copied && self.is_replaced(&value[start..end]) {
                out.extend([&value[copied..start], self.to.as_bytes()].concat());
                copied = end;
            }
        }
        (copied > 0).then(|| [&out, &value[copied..]].concat())
    }
}

/// Given the text from the quote that ends a key, the text after the quote that opens its value.
fn quoted_value(text: &[u8]) -> Option<&[u8]> {
    fn after_quote(text: &[u8]) -> Option<&[u8]> {
        text.strip_prefix(b"\"").or_else(|| text.strip_prefix(b"'"))
    }
    after_quote(after_quote(text)?.trim_ascii_start().strip_prefix(b":")?.trim_ascii_start())
}

/// The text up to the end of the host's first label, and what follows any twin label after it.
fn split_around_twin_label(origin: &[u8]) -> (&[u8], &[u8]) {
    let (start, rest) = origin.split_at(memchr(b'.', origin).unwrap_or(origin.len()));
    match rest.split_at_checked(Origins::TWIN_LABEL.len()) {
        Some((label, rest @ [b'.', ..])) if label.eq_ignore_ascii_case(Origins::TWIN_LABEL) => {
            (start, rest)
        }
        _ => (start, rest),
    }
}
