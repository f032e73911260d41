//! File and image columns: uploads, whole or in chunks, and downloads.

use crate::{
    api::{
        Answer, Database, Refusal,
        json::Json,
        request::Request,
        route::Address,
        schema::Kind,
        store::{RowId, Values},
        url::{Segment, escape},
        value::{Cell, File, THUMBNAIL},
    },
    wire,
};
use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use http::{Method, StatusCode};
use std::{ops::Range, sync::Arc};

const CHUNK_SIZE: usize = 4 * 1024 * 1024;

/// A file whose chunks are still coming.
pub(crate) struct Upload {
    /// Of the column, which each chunk's URL must name again.
    path: String,
    name: String,
    content: Vec<u8>,
}

/// One column of one row.
struct Slot {
    set: usize,
    row: RowId,
    column: usize,
}

impl Database {
    pub(in crate::api) fn serve_file(
        &mut self,
        request: &Request<'_>,
        row: &Address<'_>,
        column: usize,
        rest: &[Segment<'_>],
    ) -> Answer {
        let id = self.stores[row.set].get(&row.key)?.id();
        let slot = Slot { set: row.set, row: id, column };
        let is_image = self.table(row.set).fields[column].kind == Kind::Image;
        let is_json = request.call.header("content-type").is_some_and(|kind| kind.contains("json"));
        match (&request.call.method, rest) {
            (&Method::GET, [] | [Segment { name: "$value", .. }]) => {
                self.download(request, row, column, rest.is_empty())
            }
            (&Method::PUT, []) if is_image && is_json => {
                self.serve_property(request, row, column, rest)
            }
            (&Method::DELETE, []) => self.store_file(request, &slot, None),
            (&Method::PATCH | &Method::PUT, []) => {
                if request.parameters.get("sessiontoken").is_some() {
                    self.receive_chunk(request, &slot)
                } else if request.call.header("x-ms-transfer-mode") == Some("chunked") {
                    self.start_upload(request, &slot)
                } else {
                    let file = (file_name(request)?, request.call.body.clone());
                    self.store_file(request, &slot, Some(file))
                }
            }
            (method, []) => Err(Refusal::method(method)),
            _ => Err(request.unemulated_path()),
        }
    }

    fn start_upload(&mut self, request: &Request<'_>, slot: &Slot) -> Answer {
        let (token, path) = (self.ids.next(), self.path_of(slot));
        let mut response = wire::empty(StatusCode::OK);
        let headers = response.headers_mut();
        wire::append(
            headers,
            "location",
            format_args!("{}?sessiontoken={token}", request.url(&path)),
        );
        wire::append(headers, "x-ms-chunk-size", CHUNK_SIZE);
        wire::append(headers, "accept-ranges", "bytes");
        self.uploads.insert(token, Upload { path, name: file_name(request)?, content: Vec::new() });
        Ok(response)
    }

    fn receive_chunk(&mut self, request: &Request<'_>, slot: &Slot) -> Answer {
        let (path, most) =
            (self.path_of(slot), self.table(slot.set).fields[slot.column].max_size());
        let token = request.parameters.get("sessiontoken").and_then(|token| token.parse().ok());
        let token = token.unwrap_or_default();
        let upload = self.uploads.get_mut(&token).filter(|upload| upload.path == path);
        let upload =
            upload.ok_or_else(|| Refusal::invalid_argument("The upload session is not valid."))?;
        let chunk = &request.call.body;
        let (range, total) = (request.call.header("content-range").and_then(content_range))
            .filter(|(range, total)| range.len() == chunk.len() && range.end <= *total)
            .filter(|_| chunk.len() <= CHUNK_SIZE)
            .ok_or_else(|| {
                Refusal::invalid_argument("The Content-Range does not fit the chunk.")
            })?;
        if total > most {
            return Err(Refusal::file_too_large());
        }
        if range.start > upload.content.len() {
            return Err(Refusal::not_emulated("chunks that come out of order"));
        }
        // A chunk may be sent again.
        let resent = range.start..range.end.min(upload.content.len());
        upload.content.splice(resent, chunk.iter().copied());
        if range.end < total {
            return Ok(wire::empty(StatusCode::PARTIAL_CONTENT));
        }
        let file = self.uploads.remove(&token).map(|upload| (upload.name, upload.content.into()));
        self.store_file(request, slot, file)
    }

    /// `file` is a name and the content. `None` deletes it.
    fn store_file(
        &mut self,
        request: &Request<'_>,
        slot: &Slot,
        file: Option<(String, Bytes)>,
    ) -> Answer {
        let file =
            file.map(|(name, content)| Arc::new(File { id: self.ids.next(), name, content }));
        let table = self.table(slot.set);
        let field = &table.fields[slot.column];
        let mut changes = Values::default();
        if let Some(column) = table.place(&format!("{}_name", field.property)) {
            changes.set(
                column,
                file.as_ref().map_or(Cell::Null, |file| Cell::Text((*file.name).into())),
            );
        }
        let wrap = if field.kind == Kind::Image { Cell::Image } else { Cell::File };
        changes.set(slot.column, file.map_or(Cell::Null, wrap));
        self.overwrite(&request.context, slot.set, &slot.row, changes)?;
        Ok(wire::empty(StatusCode::NO_CONTENT))
    }

    /// Without `$value`, the content comes in base64 inside JSON.
    fn download(
        &self,
        request: &Request<'_>,
        row: &Address<'_>,
        column: usize,
        in_json: bool,
    ) -> Answer {
        let found = self.stores[row.set].get(&row.key)?;
        let field = &found.table().fields[column];
        let is_full = request.parameters.get("size") == Some("full");
        let (name, content) = match found.get(column) {
            Cell::Image(_) | Cell::Null if field.kind == Kind::Image && in_json && !is_full => {
                return self.read_property(request, row, column);
            }
            Cell::Image(file) if !is_full => (&file.name, Bytes::from_static(THUMBNAIL)),
            Cell::Image(file) | Cell::File(file) => (&file.name, file.content.clone()),
            _ if field.kind == Kind::Image => return Ok(wire::empty(StatusCode::NO_CONTENT)),
            _ => return Err(Refusal::no_file(field, found.guid())),
        };
        let range = request.call.header("range").map(|range| {
            let range = byte_range(range.strip_prefix("bytes=")?.split('/').next()?)?;
            (range.start < content.len()).then(|| range.start..range.end.min(content.len()))
        });
        let (status, part) = match range {
            None => (StatusCode::OK, content.clone()),
            Some(Some(range)) => (StatusCode::PARTIAL_CONTENT, content.slice(range)),
            Some(None) => return Ok(wire::empty(StatusCode::RANGE_NOT_SATISFIABLE)),
        };
        let mut response = match in_json {
            true => {
                Json::response(status, |json| json.key("value").value(BASE64_STANDARD.encode(part)))
            }
            false => wire::content("application/octet-stream", part),
        };
        *response.status_mut() = status;
        // A header holds only ASCII.
        let name = if name.is_ascii() { name.clone() } else { escape(name).to_string() };
        let headers = response.headers_mut();
        wire::append(headers, "content-disposition", format_args!("inline; filename={name}"));
        wire::append(headers, "x-ms-file-name", name);
        wire::append(headers, "x-ms-file-size", content.len());
        Ok(response)
    }

    fn path_of(&self, Slot { set, row, column }: &Slot) -> String {
        let table = self.table(*set);
        format!("{}/{}", row.path(table), table.fields[*column].property)
    }
}

fn file_name(request: &Request<'_>) -> Result<String, Refusal> {
    const NAME: &str = "x-ms-file-name";
    let name = request.parameters.get(NAME).or(request.call.header(NAME));
    name.map(str::to_owned).ok_or_else(|| Refusal::invalid_argument("'x-ms-file-name' is missing."))
}

/// Reads `bytes 0-9/20`.
fn content_range(header: &str) -> Option<(Range<usize>, usize)> {
    let (range, total) = header.strip_prefix("bytes ")?.split_once('/')?;
    Some((byte_range(range)?, total.parse().ok()?))
}

/// Reads `0-9`, or `0-` for all the rest.
fn byte_range(text: &str) -> Option<Range<usize>> {
    let (first, last) = text.split_once('-')?;
    let end =
        if last.is_empty() { usize::MAX } else { last.parse::<usize>().ok()?.saturating_add(1) };
    Some(first.parse().ok()?..end).filter(|range| !range.is_empty())
}
