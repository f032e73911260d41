//! What can be set on one call, query, batch or bulk job.

use super::Error;
use crate::{Deadline, FairnessKey, MaxAge, Priority, WaitLimit};
use http::{Extensions, HeaderMap, HeaderName, HeaderValue};
use std::{
    sync::{Arc, atomic::AtomicU64},
    time::Duration,
};
use uuid::Uuid;

pub(super) const CALLER_HEADERS: [&str; 2] = ["callerobjectid", "mscrmcallerid"];

/// Custom logic that a write skips. Skipping plug-ins needs `prvBypassCustomBusinessLogic`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Bypass {
    /// Synchronous custom plug-ins and workflows.
    Sync,
    /// Asynchronous ones.
    Async,
    /// One plug-in step, by its id.
    Step(Uuid),
    /// Power Automate flows.
    Flows,
}

#[derive(Clone, Default)]
pub(crate) struct Options {
    pub(super) headers: HeaderMap,
    pub(crate) extensions: Extensions,
    pub(super) mistake: Option<Error>,
    /// Counts the attempts of every read that is made under these options.
    pub(crate) reads: Option<Arc<AtomicU64>>,
}

impl Options {
    pub(crate) fn set(&mut self, name: &str, value: &str) {
        match (HeaderName::try_from(name), HeaderValue::try_from(value)) {
            // Dataverse would take it for no user, and act with the application's own rights.
            (Ok(name), _)
                if CALLER_HEADERS.contains(&name.as_str())
                    && Uuid::try_parse(value).unwrap_or_default().is_nil() =>
            {
                let mistake = "the user to impersonate must be a GUID, and not all zeros";
                self.mistake.get_or_insert(Error::invalid(mistake));
            }
            (Ok(name), Ok(value)) => _ = self.headers.try_insert(name, value),
            (name, _) => {
                let name = name.map_or_else(|_| "a header".into(), |name| format!("`{name}`"));
                self.mistake.get_or_insert(Error::invalid(format!("{name} is not valid in HTTP")));
            }
        }
    }

    /// Adds to a header that is a list.
    pub(crate) fn add(&mut self, name: &str, item: &str) {
        match self.headers.get(name).and_then(|list| list.to_str().ok()) {
            Some(list) if list.split(',').any(|other| other == item) => {}
            Some(list) => self.set(name, &format!("{list},{item}")),
            None => self.set(name, item),
        }
    }

    /// Asks for these annotations. The server heeds only the first such preference, so if the caller
    /// has one, it is widened to all.
    pub(super) fn include_annotations(&mut self, annotations: &str) {
        const INCLUDE: &str = "odata.include-annotations";
        let own =
            self.headers.get("prefer").and_then(|list| list.to_str().ok()).unwrap_or_default();
        let Some(at) = own.to_ascii_lowercase().find(INCLUDE) else {
            return self.add("prefer", &format!("{INCLUDE}=\"{annotations}\""));
        };
        let (before, value) =
            (&own[..at], own[at + INCLUDE.len()..].trim_start_matches([' ', '=']));
        let after = match value.strip_prefix('"') {
            Some(quoted) => quoted.split_once('"').map_or("", |(_, after)| after),
            None => value.find(',').map_or("", |comma| &value[comma..]),
        };
        self.set("prefer", &format!("{before}{INCLUDE}=\"*\"{after}"));
    }

    pub(crate) fn impersonate(&mut self, header: &str, user: Uuid) {
        CALLER_HEADERS.iter().for_each(|name| _ = self.headers.remove(*name));
        self.set(header, &user.to_string());
    }

    pub(crate) fn bypass(&mut self, logic: &Bypass) {
        const LOGIC: &str = "mscrm.bypassbusinesslogicexecution";
        match logic {
            Bypass::Sync if self.headers.get(LOGIC).is_some_and(|set| set != "CustomSync") => {
                self.set(LOGIC, "CustomSync,CustomAsync");
            }
            Bypass::Sync => self.add(LOGIC, "CustomSync"),
            Bypass::Async => self.add(LOGIC, "CustomAsync"),
            Bypass::Step(id) => self.add(&format!("{LOGIC}stepids"), &id.to_string()),
            Bypass::Flows => self.set("mscrm.suppresscallbackregistrationexpanderjob", "true"),
        }
    }

    /// Adds the defaults of a job that nobody waits for. It is not to fail for having waited out a
    /// pause, whatever limit the stack has for other callers.
    pub(crate) fn default_to_long_job(&mut self) {
        self.extensions.get_or_insert(Priority::Background);
        self.extensions.get_or_insert(WaitLimit::WithoutProgress(Duration::from_mins(20)));
    }

    /// For reads that are right only if each is later than the one before.
    pub(super) fn forbid_cache(&mut self) {
        self.extensions.remove::<MaxAge>();
        self.headers.remove(http::header::CACHE_CONTROL);
    }

    /// Fails with the first mistake that a setter met.
    pub(crate) fn check(&self) -> Result<(), Error> {
        self.mistake.clone().map_or(Ok(()), Err)
    }

    /// For a read that the client makes for its own needs, and on nobody's behalf. It waits as the
    /// caller's own call would.
    pub(crate) fn for_own_read(&self) -> Self {
        let mut extensions = Extensions::new();
        extensions.insert(self.extensions.get::<Priority>().copied().unwrap_or_default());
        if let Some(&limit) = self.extensions.get::<WaitLimit>() {
            extensions.insert(limit);
        }
        if let Some(&deadline) = self.extensions.get::<Deadline>() {
            extensions.insert(deadline);
        }
        if let Some(&key) = self.extensions.get::<FairnessKey>() {
            extensions.insert(key);
        }
        Self { extensions, reads: self.reads.clone(), ..Self::default() }
    }
}

/// The user that a request with these headers impersonates.
pub(super) fn impersonated(headers: &HeaderMap) -> Option<Uuid> {
    CALLER_HEADERS.iter().find_map(|name| headers.get(*name)?.to_str().ok()?.parse().ok())
}

/// Whether a header decides whose rights apply, or which logic runs.
pub(super) fn is_privileged(name: &HeaderName) -> bool {
    let name = name.as_str();
    CALLER_HEADERS.contains(&name)
        || name.starts_with("mscrm.bypass")
        || name.starts_with("mscrm.suppress")
}

/// The setters of a type that has the field `options`.
macro_rules! options {
    () => {
        /// Sets how urgent this is.
        pub fn priority(self, priority: $crate::Priority) -> Self {
            self.extension(priority)
        }

        /// Lets a read be answered from the [cache](crate::cache), with a reply up to this old.
        pub fn max_age(self, age: std::time::Duration) -> Self {
            self.extension($crate::MaxAge(age))
        }

        /// Acts as the user with this Entra object id.
        pub fn impersonate(mut self, object_id: uuid::Uuid) -> Self {
            self.options.impersonate("callerobjectid", object_id);
            self
        }

        /// Acts as the user with this `systemuserid`.
        pub fn impersonate_system_user(mut self, user_id: uuid::Uuid) -> Self {
            self.options.impersonate("mscrmcallerid", user_id);
            self
        }

        /// Skips custom logic. Each use adds to the last.
        pub fn bypass(mut self, logic: $crate::api::Bypass) -> Self {
            self.options.bypass(&logic);
            self
        }

        /// Adds to the `Prefer` header, such as `odata.include-annotations="*"`.
        pub fn prefer(mut self, preference: &str) -> Self {
            self.options.add("prefer", preference);
            self
        }

        /// Sets any other header, such as `Consistency`.
        pub fn header(mut self, name: &str, value: &str) -> Self {
            self.options.set(name, value);
            self
        }

        /// Sets a request extension for the layers, such as a [`WaitLimit`](crate::WaitLimit).
        pub fn extension(mut self, value: impl Clone + Send + Sync + 'static) -> Self {
            self.options.extensions.insert(value);
            self
        }
    };
}
pub(crate) use options;
