//! Signs tokens as Google does, with a key of its own.

use aws_lc_rs::encoding::AsDer;
use aws_lc_rs::rsa::{KeyPair, KeySize};
use jsonwebtoken::jwk::{Jwk, PublicKeyUse, ThumbprintHash};
use jsonwebtoken::{Algorithm, EncodingKey, Header};
use serde_json::{Value, json};

use crate::encoding::base64;

/// Seconds, as for Google's tokens.
const TOKEN_LIFETIME_SECONDS: i64 = 3600;

/// An RSA signing key.
pub struct Issuer {
    pem: String,
    key: EncodingKey,
    public: Jwk,
}

/// A key that could not be made, read or used.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum IssuerError {
    /// The system gave no random numbers.
    #[error("could not generate a key")]
    Generate,
    /// The text is not a usable key.
    #[error("not an RSA private key of at least 2048 bits in PEM form ({0})")]
    Key(#[from] jsonwebtoken::errors::Error),
}

impl Issuer {
    /// A new 2048-bit key.
    pub fn generate() -> Result<Self, IssuerError> {
        let der = KeyPair::generate(KeySize::Rsa2048)
            .and_then(|pair| pair.as_der())
            .map_err(|_| IssuerError::Generate)?;
        let lines: Vec<_> = der.as_ref().chunks(48).map(base64::encode).collect();
        Self::from_pem(&format!(
            "-----BEGIN PRIVATE KEY-----\n{}\n-----END PRIVATE KEY-----\n",
            lines.join("\n")
        ))
    }

    /// Reads a private key.
    pub fn from_pem(pem: &str) -> Result<Self, IssuerError> {
        let key = EncodingKey::from_rsa_pem(pem.as_bytes())?;
        let mut public = Jwk::from_encoding_key(&key, Algorithm::RS256)?;
        public.common.key_id = Some(public.thumbprint(ThumbprintHash::SHA256)?);
        public.common.public_key_use = Some(PublicKeyUse::Signature);
        Ok(Self { pem: pem.into(), key, public })
    }

    /// The private key.
    pub fn pem(&self) -> &str {
        &self.pem
    }

    /// The public key as a JSON Web Key Set, for `auth.keys_url`.
    pub fn key_set(&self) -> Value {
        json!({ "keys": [self.public] })
    }

    /// The claims that Pub/Sub would send now.
    pub fn claims(audience: &str, account: &str) -> Value {
        const ACCOUNT_ID: &str = "100000000000000000000";
        let now = jiff::Timestamp::now().as_second();
        json!({
            "aud": audience, "azp": ACCOUNT_ID, "email": account, "email_verified": true,
            "exp": now + TOKEN_LIFETIME_SECONDS, "iat": now, "iss": "https://accounts.google.com", "sub": ACCOUNT_ID,
        })
    }

    /// A token with any claims.
    pub fn sign(&self, claims: &Value) -> Result<String, IssuerError> {
        let header = Header { kid: self.public.common.key_id.clone(), ..Header::new(Algorithm::RS256) };
        Ok(jsonwebtoken::encode(&header, claims, &self.key)?)
    }
}
