use std::{error::Error, fmt};

/// Why the emulator cannot take a schema or a row.
#[derive(Clone, Debug)]
pub struct InvalidInput(pub(crate) String);

impl fmt::Display for InvalidInput {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl Error for InvalidInput {}
