//! Rewrites the links in a `$batch` request or reply, as it streams.

use super::{Origins, is_json, json::Json};
use memchr::memchr;

/// Past Dataverse's limit for a URL in a batch. A longer line is passed on as it is.
const LONGEST_LINE: usize = 80 * 1024;

/// MIME allows 70 characters, between two pairs of dashes and before some white space.
const LONGEST_DELIMITER: usize = 128;

pub(super) struct Multipart {
    /// That of the batch, and that of the change set if it is in one.
    boundaries: Vec<Vec<u8>>,
    section: Section,
    /// The start of the current line, while it is held back.
    line: Option<Vec<u8>>,
}

enum Section {
    Content(Option<Json>),
    PartHead { nested: Option<Vec<u8>> },
    StartLine,
    MessageHead { is_json: bool },
}

impl Multipart {
    pub(super) fn new(boundary: &[u8]) -> Self {
        Self {
            boundaries: vec![boundary.to_vec()],
            section: Section::Content(None),
            line: Some(Vec::new()),
        }
    }

    pub(super) fn push(&mut self, mut input: &[u8], origins: &Origins, out: &mut Vec<u8>) {
        while !input.is_empty() {
            let end = memchr(b'\n', input).map(|at| at + 1);
            let piece;
            (piece, input) = input.split_at(end.unwrap_or(input.len()));
            let longest = if let Section::Content(_) = self.section {
                LONGEST_DELIMITER
            } else {
                LONGEST_LINE
            };
            match self.line.take() {
                Some(mut line) if line.len() + piece.len() <= longest => {
                    line.extend_from_slice(piece);
                    if end.is_some() {
                        self.whole_line(&line, origins, out);
                        line.clear();
                    }
                    self.line = Some(line);
                }
                start => {
                    self.pass(&start.unwrap_or_default(), origins, out);
                    self.pass(piece, origins, out);
                    self.line = end.map(|_| Vec::new());
                }
            }
        }
    }

    pub(super) fn finish(&mut self, origins: &Origins, out: &mut Vec<u8>) {
        let line = self.line.take().unwrap_or_default();
        self.pass(&line, origins, out);
        self.enter(Section::Content(None), out);
    }

    fn pass(&mut self, bytes: &[u8], origins: &Origins, out: &mut Vec<u8>) {
        match &mut self.section {
            Section::Content(Some(json)) => json.push(bytes, origins, out),
            _ => out.extend_from_slice(bytes),
        }
    }

    fn enter(&mut self, section: Section, out: &mut Vec<u8>) {
        if let Section::Content(Some(mut json)) = std::mem::replace(&mut self.section, section) {
            json.finish(out);
        }
    }

    fn whole_line(&mut self, line: &[u8], origins: &Origins, out: &mut Vec<u8>) {
        let text = line.trim_ascii_end();
        if let Some((depth, closes)) = self.delimiter(text) {
            self.boundaries.truncate(depth + 1);
            self.enter(
                if closes { Section::Content(None) } else { Section::PartHead { nested: None } },
                out,
            );
            return out.extend_from_slice(line);
        }
        let (name, value) = line.split_at(memchr(b':', line).map_or(0, |at| at + 1));
        let is = |header: &str| name.eq_ignore_ascii_case(header.as_bytes());
        match &mut self.section {
            Section::Content(_) => return self.pass(line, origins, out),
            // The length may change, and the boundary ends the part anyway.
            Section::PartHead { .. } | Section::MessageHead { .. } if is("content-length:") => {
                return;
            }
            Section::PartHead { nested } if is("content-type:") => {
                *nested =
                    crate::batch::multipart::boundary_of(value.trim_ascii()).map(<[u8]>::to_vec);
            }
            Section::PartHead { nested } if text.is_empty() => {
                let nested = nested.take().filter(|_| self.boundaries.len() == 1);
                self.section =
                    if nested.is_some() { Section::Content(None) } else { Section::StartLine };
                self.boundaries.extend(nested);
            }
            Section::PartHead { .. } => {}
            Section::StartLine => {
                self.section = Section::MessageHead { is_json: false };
                let (method, url) = line.split_at(memchr(b' ', line).map_or(0, |at| at + 1));
                out.extend_from_slice(method);
                return out.extend_from_slice(&origins.in_url(url));
            }
            Section::MessageHead { is_json } if text.is_empty() => {
                self.section = Section::Content(is_json.then(Json::default));
            }
            Section::MessageHead { is_json: json } if is("content-type:") => {
                *json = is_json(value.trim_ascii())
            }
            Section::MessageHead { .. }
                if is("location:") || is("odata-entityid:") || is("host:") =>
            {
                let (space, value) = value.split_at(value.len() - value.trim_ascii_start().len());
                let value =
                    if is("host:") { origins.in_host(value) } else { origins.in_url(value) };
                return out.extend([name, space, &value].concat());
            }
            Section::MessageHead { .. } => {}
        }
        out.extend_from_slice(line);
    }

    /// Which boundary the line is, and whether it closes.
    fn delimiter(&self, line: &[u8]) -> Option<(usize, bool)> {
        let name = line.strip_prefix(b"--")?;
        self.boundaries.iter().enumerate().find_map(|(depth, boundary)| {
            match name.strip_prefix(&**boundary)? {
                b"" => Some((depth, false)),
                b"--" => Some((depth, true)),
                _ => None,
            }
        })
    }
}
