//! The checks of one token that do not depend on the route.

use jiff::Timestamp;
use jsonwebtoken::errors::ErrorKind;
use jsonwebtoken::{Algorithm, Validation};
use serde::Deserialize;

use super::Mode;
use super::keys::Keys;
use crate::message::{Nack, Reason};

const GOOGLE_ISSUERS: [&str; 2] = ["https://accounts.google.com", "accounts.google.com"];
const IAP_ISSUERS: [&str; 1] = ["https://cloud.google.com/iap"];
/// Seconds by which clocks may differ. This is what IAP asks for.
const MAX_CLOCK_SKEW_SECONDS: i64 = 30;
/// Google's tokens are about 800 bytes.
const MAX_TOKEN_BYTES: usize = 8 << 10;
const REMOVED_SIGNATURE: &[u8] = b".SIGNATURE_REMOVED_BY_GOOGLE";

/// The holder of a token with a good signature, issuer and expiry, and a verified address.
#[derive(Debug)]
pub(crate) struct Identity {
    pub(crate) email: String,
    pub(super) audiences: Vec<String>,
    expires: i64,
    /// The version of the key set that vouched for it, if one did.
    pub(super) key_set: Option<u64>,
}

impl Identity {
    pub(super) fn is_valid_at(&self, time: Timestamp) -> bool {
        time.as_second() - MAX_CLOCK_SKEW_SECONDS < self.expires
    }
}

/// Checked here and not by the library, so that one set of rules covers signed and stripped tokens.
#[derive(Deserialize)]
struct Claims {
    iss: Option<String>,
    aud: Option<Audience>,
    exp: Option<i64>,
    nbf: Option<i64>,
    email: Option<String>,
    email_verified: Option<bool>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Audience {
    One(String),
    Many(Vec<String>),
}

/// The token in a header's value. Only `Authorization` must name its scheme.
pub(super) fn in_header<'a>(value: Option<&'a [u8]>, name: &str) -> Result<&'a [u8], Nack> {
    let missing = || {
        let advice = format!(
            "nothing in the {name} header; give the subscription a service account to authenticate with"
        );
        refusal("the request has no token").with_detail(advice)
    };
    let value = value.ok_or_else(missing)?;
    match value.split_at_checked(7).filter(|(scheme, _)| scheme.eq_ignore_ascii_case(b"bearer ")) {
        _ if value.len() > MAX_TOKEN_BYTES => Err(refusal("the token is too long")),
        Some((_, token)) => Ok(token.trim_ascii()),
        None if name == "authorization" => Err(refusal("the Authorization header must be \"Bearer TOKEN\"")),
        None => Ok(value.trim_ascii()),
    }
}

pub(super) async fn verify(token: &[u8], mode: Mode, keys: &Keys) -> Result<Identity, Nack> {
    let malformed = |_| refusal("the token is not a well-formed JSON Web Token");
    if mode == Mode::CloudRunIam {
        return identity(
            jsonwebtoken::dangerous::insecure_decode_claims(token).map_err(malformed)?,
            mode,
            None,
        );
    }
    if token.ends_with(REMOVED_SIGNATURE) {
        return Err(refusal("the token's signature was removed").with_detail(
            "Cloud Run does that after its own check. If the service requires authentication, set \
             auth.mode = \"cloud-run-iam\"",
        ));
    }
    let algorithm = if mode == Mode::Iap { Algorithm::ES256 } else { Algorithm::RS256 };
    let header = jsonwebtoken::decode_header(token).map_err(malformed)?;
    if header.alg != algorithm {
        return Err(refusal("the token is signed with the wrong algorithm")
            .with_detail(format!("{:?}, not {algorithm:?}", header.alg)));
    }
    let (key, version) =
        keys.find(&header.kid.ok_or_else(|| refusal("the token names no signing key"))?).await?;
    let mut signature_only = Validation::new(algorithm);
    signature_only.required_spec_claims.clear();
    (signature_only.validate_exp, signature_only.validate_aud) = (false, false);
    match jsonwebtoken::decode(token, &key, &signature_only) {
        Ok(data) => identity(data.claims, mode, Some(version)),
        Err(error) if matches!(error.kind(), ErrorKind::Json(_)) => {
            Err(refusal("a claim of the token has the wrong type"))
        }
        Err(_) => Err(refusal("the token's signature is not valid")),
    }
}

fn identity(claims: Claims, mode: Mode, key_set: Option<u64>) -> Result<Identity, Nack> {
    let issuers = if mode == Mode::Iap { &IAP_ISSUERS[..] } else { &GOOGLE_ISSUERS };
    if !claims.iss.as_deref().is_some_and(|issuer| issuers.contains(&issuer)) {
        let detail = format!("{:?}, not {:?}", claims.iss.unwrap_or_default(), issuers[0]);
        return Err(refusal("the token is from another issuer").with_detail(detail));
    }
    let audiences = match claims.aud.ok_or_else(|| refusal("the token has no audience"))? {
        Audience::One(audience) => vec![audience],
        Audience::Many(audiences) => audiences,
    };
    // IAP's assertions have no such claim: IAP has signed the sender in itself.
    let is_verified = claims.email_verified.unwrap_or(mode == Mode::Iap);
    let email = claims.email.filter(|_| is_verified).ok_or_else(|| {
        let advice = "Pub/Sub always sends one; with gcloud, add --include-email";
        refusal("the token has no verified e-mail address").with_detail(advice)
    })?;
    let expires = claims.exp.ok_or_else(|| refusal("the token has no expiry"))?;
    let identity = Identity { email, audiences, expires, key_set };
    let now = Timestamp::now();
    if !identity.is_valid_at(now) {
        let detail = format!("{} s ago; check this machine's clock", now.as_second().saturating_sub(expires));
        return Err(refusal("the token has expired").with_detail(detail));
    }
    if claims.nbf.is_some_and(|start| start > now.as_second() + MAX_CLOCK_SKEW_SECONDS) {
        return Err(refusal("the token is not valid yet"));
    }
    Ok(identity)
}

fn refusal(message: &'static str) -> Nack {
    Nack::new(Reason::Unauthenticated, message)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cached_identity_ends_with_its_token() {
        let identity = Identity { email: String::new(), audiences: Vec::new(), expires: 1000, key_set: None };
        let at = |second| identity.is_valid_at(Timestamp::from_second(second).unwrap());
        assert_eq!((at(1000 + MAX_CLOCK_SKEW_SECONDS - 1), at(1000 + MAX_CLOCK_SKEW_SECONDS)), (true, false));
    }
}
