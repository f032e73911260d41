//! Completes the expanded collections of a reply, which Dataverse pages or cuts off.

use super::{
    Client, Error, Options,
    members::members,
    pages::{LARGEST_PAGE, Paging, below_root, follow_link, pages},
};
use futures_util::{FutureExt, TryStreamExt, future::BoxFuture};
use serde_json::value::RawValue;
use std::collections::HashMap;

const NEXT_LINK: &str = "@odata.nextLink";

/// `json` with the missing rows added, and without the links to them. A page keeps its own link.
pub(super) fn complete<'a>(
    client: &'a Client,
    json: &'a str,
    options: &'a Options,
) -> BoxFuture<'a, Result<String, Error>> {
    let complete_all = async move {
        if !json.starts_with(['{', '[']) || !json.contains(NEXT_LINK) {
            return Ok(json.to_owned());
        }
        let Some(object) = members(json) else {
            let Ok(items) = serde_json::from_str::<Vec<&RawValue>>(json) else {
                return Ok(json.to_owned());
            };
            let mut completed = Vec::new();
            for item in items {
                completed.push(complete(client, item.get(), options).await?);
            }
            return Ok(format!("[{}]", completed.join(",")));
        };
        let collection_of = |name: &'_ str| {
            name.strip_suffix(NEXT_LINK).filter(|name| !name.is_empty()).map(str::to_owned)
        };
        let links: HashMap<_, String> = (object.iter())
            .filter_map(|(name, link)| {
                Some((collection_of(name)?, serde_json::from_str(link.get()).ok()?))
            })
            .collect();
        let mut completed = Vec::new();
        for (name, value) in object.iter().filter(|(name, _)| collection_of(name).is_none()) {
            let mut value = complete(client, value.get(), options).await?;
            if let Some(link) = links.get(&**name) {
                value = with_the_rest(client, value, link, options).await?;
            }
            completed.push(format!("{}:{value}", serde_json::Value::from(&**name)));
        }
        Ok(format!("{{{}}}", completed.join(",")))
    };
    complete_all.boxed()
}

/// A link with a paging token leads to the rows after these. One without leads to all of them, and
/// comes with every collection, though only one of 5,000 rows can have been cut.
async fn with_the_rest(
    client: &Client,
    json: String,
    link: &str,
    options: &Options,
) -> Result<String, Error> {
    let mut rows: Vec<Box<RawValue>> = serde_json::from_str(&json).unwrap_or_default();
    if !link.contains("skiptoken=") {
        if rows.len() < LARGEST_PAGE {
            return Ok(json);
        }
        rows.clear();
    }
    let mut rest =
        pages(client.clone(), options.clone(), Paging::Pinned, below_root(link), follow_link);
    while let Some((page, _)) = rest.try_next().await? {
        rows.extend(page.value);
    }
    serde_json::to_string(&rows).map_err(Error::unwritable)
}
