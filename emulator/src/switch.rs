/// Makes the emulator behave in another way where Dataverse's own behaviour is only assumed, or
/// makes it stricter. See [`Emulator::switch_on`](crate::Emulator::switch_on).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Switch {
    /// A `$batch` with a line that ends in a bare LF is refused, as Microsoft documents.
    StrictBatches,
    /// A `$batch` goes on after a failure, whatever it prefers.
    BatchesContinue,
    /// A `$batch` stops at a failure, whatever it prefers.
    BatchesStop,
    /// A change set that fails keeps the writes before the failure.
    PartialChangeSets,
    /// An operation in a `$batch` also gets the batch's own `Prefer`, conditions and impersonation.
    InheritedPartHeaders,
    /// An operation in a `$batch` loses its `Prefer`, conditions and impersonation.
    IgnoredPartHeaders,
    /// A bulk message that fails keeps the rows before the failure.
    PartialBulkMessages,
    /// `CreateMultiple` lists its ids in reverse.
    ReversedBulkIds,
    /// A row that fails a bulk message gives 400 `0x80040216`, whatever the cause.
    GenericBulkErrors,
    /// Alternate keys that differ in case, accents or trailing spaces are different keys.
    ExactKeys,
    /// A key in a URL may hold `/`, `%` and the other characters that Microsoft rules out.
    OddKeysInUrls,
    /// Ids are ordered as their text is, and not as SQL Server orders them.
    TextIdOrder,
    /// `gt`, `ge`, `lt` and `le` are refused on ids.
    NoIdRanges,
    /// The query function `In` is refused.
    NoIn,
    /// A create takes the `statecode` that it is given.
    StateOnCreate,
    /// A change token marks the end of the read that gave it, and not its start.
    LateChangeTokens,
}

impl Switch {
    /// Every switch.
    pub const ALL: &[Self] = &[
        Self::StrictBatches,
        Self::BatchesContinue,
        Self::BatchesStop,
        Self::PartialChangeSets,
        Self::InheritedPartHeaders,
        Self::IgnoredPartHeaders,
        Self::PartialBulkMessages,
        Self::ReversedBulkIds,
        Self::GenericBulkErrors,
        Self::ExactKeys,
        Self::OddKeysInUrls,
        Self::TextIdOrder,
        Self::NoIdRanges,
        Self::NoIn,
        Self::StateOnCreate,
        Self::LateChangeTokens,
    ];

    /// Its name for `dvtower emulate --switch`, such as `strict-batches`.
    pub fn name(self) -> &'static str {
        match self {
            Self::StrictBatches => "strict-batches",
            Self::BatchesContinue => "batches-continue",
            Self::BatchesStop => "batches-stop",
            Self::PartialChangeSets => "partial-change-sets",
            Self::InheritedPartHeaders => "inherited-part-headers",
            Self::IgnoredPartHeaders => "ignored-part-headers",
            Self::PartialBulkMessages => "partial-bulk-messages",
            Self::ReversedBulkIds => "reversed-bulk-ids",
            Self::GenericBulkErrors => "generic-bulk-errors",
            Self::ExactKeys => "exact-keys",
            Self::OddKeysInUrls => "odd-keys-in-urls",
            Self::TextIdOrder => "text-id-order",
            Self::NoIdRanges => "no-id-ranges",
            Self::NoIn => "no-in",
            Self::StateOnCreate => "state-on-create",
            Self::LateChangeTokens => "late-change-tokens",
        }
    }
}

/// The switches that are on.
#[derive(Clone, Copy, Default)]
pub(crate) struct Switches(u32);

impl Switches {
    pub(crate) fn with(self, switch: Switch) -> Self {
        Self(self.0 | 1 << switch as u32)
    }

    pub(crate) fn has(self, switch: Switch) -> bool {
        self.0 & 1 << switch as u32 != 0
    }
}
