//! Turns azure_identity's errors into a cause and a cure.

use crate::auth::TokenError;
use azure_core::error::ErrorKind;
use std::error::Error;

/// The `AADSTS` codes that no retry will cure.
const NEEDS_A_PERSON: [(u32, &str); 13] = [
    (7000215, "the client secret is wrong; use the secret's value, not its id"),
    (7000222, "the client secret has expired; create a new one"),
    (7000218, "no secret or certificate was sent"),
    (7000112, "the application is disabled in Entra"),
    (7000229, "the application has no service principal in the tenant"),
    (700016, "the application is not in the environment's tenant; check the client id"),
    (700027, "the certificate or assertion is not one that the application trusts"),
    (700213, "the application has no federated credential for this workload"),
    (500011, "the tenant has no environment at this URL"),
    (90002, "the tenant does not exist in this cloud"),
    (90038, "the tenant is in another cloud; check the authority host"),
    (70011, "the scope was refused; check the environment's URL"),
    (53003, "a Conditional Access policy blocks the application"),
];

/// What the endpoint said is never passed on, since it could hold a token.
pub(super) fn diagnose(error: azure_core::Error) -> TokenError {
    let chain = || std::iter::successors(Some(&error as &dyn Error), |&error| error.source());
    // azure_identity loses the code of an error whose description has a line break, as Entra's
    // do, but keeps the text.
    if let Some(code) = chain().find_map(|error| aadsts_code(&error.to_string())) {
        return match NEEDS_A_PERSON.iter().find(|(known, _)| *known == code) {
            Some((_, cure)) => TokenError::permanent(format!("AADSTS{code}: {cure}")),
            None => TokenError::transient(format!("Entra answered AADSTS{code}")),
        };
    }
    if chain().any(|error| error.to_string().contains("identity has not been assigned")) {
        return TokenError::permanent("the managed identity is not assigned to this resource");
    }
    if let Some(transport) = chain().find_map(|error| error.downcast_ref::<crate::Error>()) {
        let cause = transport.message();
        return TokenError::transient(format!("the token endpoint cannot be reached: {cause}"));
    }
    let mut kinds = chain().filter_map(|error| error.downcast_ref()).map(azure_core::Error::kind);
    let unreadable = kinds.find_map(|kind| match kind {
        ErrorKind::HttpResponse { status, .. } => {
            Some(format!("the token endpoint answered {status}"))
        }
        ErrorKind::DataConversion => Some("the token endpoint's answer is not a token".to_owned()),
        _ => None,
    });
    TokenError::transient(unreadable.unwrap_or_else(|| error.to_string()))
}

fn aadsts_code(text: &str) -> Option<u32> {
    let (_, rest) = text.split_once("AADSTS")?;
    rest.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()
}
