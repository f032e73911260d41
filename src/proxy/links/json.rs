//! Rewrites the links in a stream of JSON, and nothing else.
//!
//! A quote inside a string is escaped, so `@odata.id":` can only be the end of a key.

use super::Origins;
use memchr::{memchr, memchr_iter, memchr2};

/// What follows the `@` of each annotation whose value is a URL, or a list of them.
const LINKS: [&[u8]; 10] = [
    b"odata.associationLink",
    b"odata.bind",
    b"odata.context",
    b"odata.deltaLink",
    b"odata.editLink",
    b"odata.id",
    b"odata.mediaReadLink",
    b"odata.navigationLink",
    b"odata.nextLink",
    b"odata.readLink",
];

#[derive(Default)]
pub(super) struct Json {
    state: State,
    /// The name so far, which has been passed on; or the start of a link, which has not.
    seen: Vec<u8>,
    in_list: bool,
}

#[derive(Clone, Copy, Default)]
enum State {
    #[default]
    Elsewhere,
    Name,
    Colon,
    Value,
    Origin,
    /// Just after an origin that has been replaced.
    Path,
    RestOfLink,
    Escape,
}

impl Json {
    pub(super) fn push(&mut self, mut input: &[u8], origins: &Origins, out: &mut Vec<u8>) {
        while let Some(&byte) = input.first() {
            let (passed, next) = match self.state {
                State::Elsewhere => {
                    self.seen.clear();
                    self.in_list = false;
                    memchr(b'@', input)
                        .map_or((input.len(), State::Elsewhere), |at| (at + 1, State::Name))
                }
                State::Name if byte == b'"' && LINKS.contains(&&*self.seen) => (1, State::Colon),
                State::Name => {
                    self.seen.push(byte);
                    let may_be_link = LINKS.iter().any(|name| name.starts_with(&self.seen));
                    if may_be_link { (1, State::Name) } else { (0, State::Elsewhere) }
                }
                State::Colon | State::Value if byte.is_ascii_whitespace() => (1, self.state),
                State::Colon if byte == b':' => (1, State::Value),
                State::Value if byte == b'"' => {
                    self.seen.clear();
                    (1, State::Origin)
                }
                State::Value if byte == if self.in_list { b',' } else { b'[' } => {
                    self.in_list = true;
                    (1, State::Value)
                }
                State::Colon | State::Value => (0, State::Elsewhere),
                State::Origin => {
                    input = self.match_origin(input, origins, out);
                    continue;
                }
                State::Path if Origins::DOUBLED_ROOT.get(self.seen.len()) == Some(&byte) => {
                    self.seen.push(byte);
                    input = &input[1..];
                    continue;
                }
                State::Path => {
                    let is_doubled = self.seen == Origins::DOUBLED_ROOT;
                    out.extend_from_slice(&self.seen[usize::from(is_doubled)..]);
                    (0, State::RestOfLink)
                }
                State::RestOfLink => match memchr2(b'"', b'\\', input) {
                    None => (input.len(), State::RestOfLink),
                    Some(at) if input[at] == b'\\' => (at + 1, State::Escape),
                    Some(at) => {
                        (at + 1, if self.in_list { State::Value } else { State::Elsewhere })
                    }
                },
                State::Escape => (1, State::RestOfLink),
            };
            out.extend_from_slice(&input[..passed]);
            (input, self.state) = (&input[passed..], next);
        }
    }

    /// Passes on what was held back.
    pub(super) fn finish(&mut self, out: &mut Vec<u8>) {
        if let State::Origin | State::Path = self.state {
            out.append(&mut self.seen);
        }
        self.state = State::Elsewhere;
    }

    /// Returns the input that is left.
    fn match_origin<'a>(
        &mut self,
        input: &'a [u8],
        origins: &Origins,
        out: &mut Vec<u8>,
    ) -> &'a [u8] {
        // Some encoders write `/` as `\/`, which makes an origin three bytes longer.
        let longest = origins.from.len() + Origins::TWIN_LABEL.len() + 3;
        for (at, &byte) in input.iter().enumerate() {
            let is_escaped = self.seen.last() == Some(&b'\\');
            if byte == b'"' || is_escaped && byte != b'/' || self.seen.len() >= longest {
                out.append(&mut self.seen);
                self.state = if is_escaped { State::Escape } else { State::RestOfLink };
                return &input[at..];
            }
            self.seen.push(byte);
            if byte == b'/' && memchr_iter(b'/', &self.seen).count() == 3 {
                let origin: Vec<_> = self.seen.iter().copied().filter(|&b| b != b'\\').collect();
                let is_replaced = origins.is_replaced(&origin);
                out.extend_from_slice(if is_replaced { origins.to.as_bytes() } else { &self.seen });
                self.seen.clear();
                self.state = if is_replaced { State::Path } else { State::RestOfLink };
                return &input[at + 1..];
            }
        }
        &[]
    }
}
