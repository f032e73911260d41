//! What a pool knows from all its identities, as it bears on one of them.

use super::{account::Account, ledger::Amounts};

#[derive(Clone, Copy)]
pub(crate) struct Outlook {
    /// The highest limit that any identity has been shown, since they all have the same.
    pub(super) limits: [Option<u64>; 2],
    pub(super) proven: Amounts,
    pub(super) role: Role,
}

/// What an identity does while more urgent requests are expected.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Role {
    /// It runs until it is refused, since another can serve those requests.
    Explorer,
    /// It keeps a reserve for them.
    Keeper,
    /// It keeps the reserve too. Once its budget has run low it spends evenly, so that something is
    /// always leaving the window and a pause would be short.
    EvenSpender,
}

impl Outlook {
    /// `accounts` are those in use, each with whether it can take requests now, in an order that all
    /// workers agree on. The outlook is for `own`.
    pub(crate) fn of<'a, K: PartialEq>(
        own: K,
        accounts: impl Iterator<Item = (K, &'a Account, bool)>,
    ) -> Self {
        let mut outlook = Self { limits: [None; 2], proven: [0; 2], role: Role::EvenSpender };
        let (mut is_first, mut is_another_open) = (false, false);
        for (position, (key, account, is_open)) in accounts.enumerate() {
            for (which, evidence) in account.evidence.iter().enumerate() {
                outlook.limits[which] = outlook.limits[which].max(evidence.limit());
                outlook.proven[which] = outlook.proven[which].max(evidence.proven);
            }
            if key == own {
                is_first = position == 0;
            } else {
                outlook.role = Role::Keeper;
                is_another_open |= is_open;
            }
        }
        if is_first && is_another_open {
            outlook.role = Role::Explorer;
        }
        outlook
    }
}
