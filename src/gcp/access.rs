//! Where one of Google's services is, and which credentials may go there.

use google_cloud_auth::credentials::{Credentials, anonymous};
use reqwest::Url;

use super::Account;
use crate::net::is_loopback;
use crate::settings::Environment;

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Access {
    url: Url,
    account: Account,
    pub(crate) is_emulator: bool,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum InvalidEndpoint {
    #[error("must be a URL with no path, such as https://HOST")]
    Malformed,
    #[error("must be https, since credentials would go to it")]
    Plaintext,
    #[error("PUBSUB_EMULATOR_HOST must be HOST:PORT")]
    EmulatorHost,
}

impl Access {
    pub(crate) fn new(endpoint: &str, account: Account) -> Result<Self, InvalidEndpoint> {
        let endpoint = endpoint.trim();
        let url = if endpoint.contains("://") { endpoint.into() } else { format!("https://{endpoint}") };
        let url = Url::parse(&url).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let url = url.filter(|url| url.path() == "/").ok_or(InvalidEndpoint::Malformed)?;
        if url.scheme() == "http" && account != Account::default() && !is_loopback(&url) {
            return Err(InvalidEndpoint::Plaintext);
        }
        Ok(Self { url, account, is_emulator: false })
    }

    /// The endpoint if one is given, else the emulator's if there is one, else Google's.
    pub(crate) fn to_pubsub(
        endpoint: Option<&str>,
        account: Account,
        environment: &Environment,
    ) -> Result<Self, InvalidEndpoint> {
        match (endpoint, environment.get("PUBSUB_EMULATOR_HOST")) {
            (None, Some(host)) => {
                let url = format!("http://{}", host.trim().trim_start_matches("http://"));
                let access = Self::new(&url, Account::default());
                Ok(Self { is_emulator: true, ..access.map_err(|_| InvalidEndpoint::EmulatorHost)? })
            }
            _ => Self::new(endpoint.unwrap_or("pubsub.googleapis.com"), account),
        }
    }

    pub(crate) fn url(&self) -> &Url {
        &self.url
    }

    pub(crate) fn endpoint(&self) -> &str {
        self.url.as_str().trim_end_matches('/')
    }

    /// The machine's own credentials are never sent in the clear.
    pub(crate) fn is_anonymous(&self) -> bool {
        self.url.scheme() == "http" && self.account == Account::default()
    }

    pub(crate) fn credentials(&self) -> Credentials {
        if self.is_anonymous() { anonymous::Builder::new().build() } else { self.account.credentials() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn credentials_leave_the_machine_only_over_tls() {
        let own = || Account { file: Some("key.json".into()), impersonate: None };
        assert!(Access::new("http://pubsub.example", own()).is_err());
        assert!(Access::new("http://pubsub.example", Account::default()).unwrap().is_anonymous());
        assert!(!Access::new("http://127.0.0.1:1", own()).unwrap().is_anonymous());
        assert_eq!(Access::new("pubsub.example:443", own()).unwrap().endpoint(), "https://pubsub.example");
    }

    #[test]
    fn an_endpoint_that_is_written_out_beats_the_emulator() {
        let environment = Environment::from_iter([("PUBSUB_EMULATOR_HOST", "localhost:8085")]);
        let access = |endpoint| Access::to_pubsub(endpoint, Account::default(), &environment).unwrap();
        assert_eq!((access(None).endpoint(), access(None).is_emulator), ("http://localhost:8085", true));
        assert!(!access(Some("pubsub.example")).is_emulator);
    }
}
