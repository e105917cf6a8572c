//! The one place that makes Google credentials. Nothing is read or fetched until a token is first needed.

use std::fmt;
use std::path::PathBuf;

use google_cloud_auth::credentials::idtoken::{self, IDTokenCredentials};
use google_cloud_auth::credentials::{
    self, CacheableResource, Credentials, CredentialsProvider, external_account, impersonated,
    service_account, user_account,
};
use google_cloud_auth::errors::CredentialsError;
use http::{Extensions, HeaderMap};
use parking_lot::Mutex;
use serde_json::Value;

use crate::encoding::text::strip_bom_bytes;

type Result<T> = std::result::Result<T, CredentialsError>;

/// Whom to act as. The default is Application Default Credentials.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(crate) struct Account {
    pub(crate) file: Option<PathBuf>,
    /// A service account to become, by the right of the other credentials.
    pub(crate) impersonate: Option<String>,
}

pub(crate) struct CredentialsFile {
    /// Its `type` field.
    kind: String,
    json: Value,
}

/// It has no source, since a parser's error could quote the file.
#[derive(Debug, thiserror::Error)]
#[error("is not a Google credentials file: a JSON object in UTF-8, with a \"type\"")]
pub(crate) struct InvalidCredentialsFile;

impl Account {
    pub(crate) fn parse(file: &[u8]) -> std::result::Result<CredentialsFile, InvalidCredentialsFile> {
        let json = serde_json::from_slice::<Value>(strip_bom_bytes(file)).ok();
        json.and_then(|json| Some(CredentialsFile { kind: json.get("type")?.as_str()?.into(), json }))
            .ok_or(InvalidCredentialsFile)
    }

    pub(crate) fn credentials(&self) -> Credentials {
        let account = self.clone();
        RenewingCredentials::new(move || match &account.impersonate {
            None => account.own_credentials(),
            Some(target) => impersonated::Builder::from_source_credentials(account.own_credentials()?)
                .with_target_principal(target)
                .build()
                .map_err(permanent_error),
        })
        .into()
    }

    pub(crate) fn id_tokens(&self, audience: String) -> IdTokens {
        let account = self.clone();
        IdTokens(RenewingCredentials::new(move || {
            let with_email = |builder: idtoken::impersonated::Builder| builder.with_include_email().build();
            match (&account.impersonate, account.read_file()?) {
                (Some(target), _) => with_email(idtoken::impersonated::Builder::from_source_credentials(
                    &audience,
                    target,
                    account.own_credentials()?,
                )),
                (None, None) => idtoken::Builder::new(&audience).with_include_email().build(),
                (None, Some(CredentialsFile { kind, json: key })) => match kind.as_str() {
                    "service_account" => idtoken::service_account::Builder::new(&audience, key).build(),
                    "impersonated_service_account" => {
                        with_email(idtoken::impersonated::Builder::new(&audience, key))
                    }
                    _ => {
                        return Err(permanent_error("only a service account has ID tokens; set impersonate"));
                    }
                },
            }
            .map_err(permanent_error)
        }))
    }

    fn read_file(&self) -> Result<Option<CredentialsFile>> {
        let read = |path: &PathBuf| {
            let file = std::fs::read(path)
                .map_err(|error| permanent_error(format!("{} cannot be read: {error}", path.display())))?;
            Self::parse(&file).map_err(|error| permanent_error(format!("{} {error}", path.display())))
        };
        self.file.as_ref().map(read).transpose()
    }

    fn own_credentials(&self) -> Result<Credentials> {
        let Some(CredentialsFile { kind, json: key }) = self.read_file()? else {
            return credentials::Builder::default().build().map_err(permanent_error);
        };
        match kind.as_str() {
            "service_account" => service_account::Builder::new(key).build(),
            "authorized_user" => user_account::Builder::new(key).build(),
            "external_account" => external_account::Builder::new(key).build(),
            "impersonated_service_account" => impersonated::Builder::new(key).build(),
            _ => return Err(permanent_error(format!("credentials of type {kind:?} are not supported"))),
        }
        .map_err(permanent_error)
    }
}

fn permanent_error(message: impl fmt::Display) -> CredentialsError {
    CredentialsError::from_msg(false, message.to_string())
}

/// Credentials that are made anew after an error. The library's own keep their first permanent error for ever,
/// so a permission that is granted late would need a restart.
struct RenewingCredentials<T> {
    make: Box<dyn Fn() -> Result<T> + Send + Sync>,
    current: Mutex<Option<T>>,
}

impl<T: Clone> RenewingCredentials<T> {
    fn new(make: impl Fn() -> Result<T> + Send + Sync + 'static) -> Self {
        Self { make: Box::new(make), current: Mutex::new(None) }
    }

    fn current(&self) -> Result<T> {
        let mut current = self.current.lock();
        let credentials = current.take().map_or_else(&self.make, Ok)?;
        Ok(current.insert(credentials).clone())
    }

    fn discard(&self) {
        *self.current.lock() = None;
    }
}

impl<T> fmt::Debug for RenewingCredentials<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Credentials(..)")
    }
}

/// It names no universe, which the library would ask the metadata server for before a client is even used.
impl CredentialsProvider for RenewingCredentials<Credentials> {
    async fn headers(&self, extensions: Extensions) -> Result<CacheableResource<HeaderMap>> {
        self.current()?.headers(extensions).await.inspect_err(|_| self.discard())
    }
}

/// Signed proof of the account, for one audience.
pub(crate) struct IdTokens(RenewingCredentials<IDTokenCredentials>);

impl IdTokens {
    pub(crate) async fn get(&self) -> Result<String> {
        self.0.current()?.id_token().await.inspect_err(|_| self.0.discard())
    }
}
