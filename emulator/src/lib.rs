//! A stand-in for Microsoft Dataverse and Entra, for testing code that must survive throttling.
//!
//! An [`Emulator`] is a Tower [`Service`](tower::Service). Called in process under tokio's paused
//! clock, it runs an hour of traffic in seconds, and a seed repeats exactly. The same emulator
//! also serves HTTP and HTTPS on loopback.
//!
//! It has the three service protection limits (see [`Profile`]), an Entra token endpoint, `WhoAmI`,
//! in-memory [`Table`]s with their queries and metadata, `$batch` and the bulk messages, scripted
//! [`Fault`]s, and a record of every [`Call`]. As at the real service, a request keeps running when
//! its caller hangs up. What Dataverse would refuse is refused in the same shape; what Dataverse
//! supports and the emulator does not gets a 501.
//!
//! # Example
//!
//! ```
//! use dataverse_emulator::{Emulator, Fault, Profile};
//! use tower::ServiceExt;
//!
//! # #[tokio::main(flavor = "current_thread", start_paused = true)]
//! # async fn main() -> Result<(), tower::BoxError> {
//! let emulator = Emulator::new(Profile::sandbox());
//! let user = emulator.add_user("importer");
//!
//! // The row is stored, and then the gateway fails.
//! emulator.inject(Fault::status(503).after_commit());
//!
//! let request = http::Request::post(format!("{}/api/data/v9.2/accounts", emulator.url()))
//!     .header("authorization", format!("Bearer {}", user.token()))
//!     .header("content-type", "application/json")
//!     .body(r#"{"name":"Contoso"}"#.to_owned())?;
//! let response = emulator.clone().oneshot(request).await?;
//!
//! assert_eq!(response.status(), 503);
//! assert_eq!(emulator.rows("accounts")[0]["name"], "Contoso");
//! # Ok(()) }
//! ```

#![forbid(unsafe_code)]

mod admission;
mod api;
mod backend;
mod batch;
mod directory;
mod emulator;
mod entra;
mod error;
mod fault;
mod limits;
mod profile;
mod record;
#[cfg(feature = "server")]
mod server;
mod service;
mod switch;
mod wire;

pub use api::{Column, Table};
pub use directory::{AppUser, Standing};
pub use emulator::Emulator;
pub use error::InvalidInput;
pub use fault::Fault;
pub use limits::Limit;
pub use profile::{BudgetHeaders, Cost, Profile};
pub use record::{Call, Usage};
#[cfg(feature = "server")]
pub use server::Server;
pub use service::ResponseFuture;
pub use switch::Switch;
