//! Connections to PostgreSQL: where they go, whether they use TLS, and when they are reused.

use std::time::Duration;

use deadpool_postgres::{Manager, Object, PoolError};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, RootCertStore};
use tokio_postgres::config::{Host, SslMode};
use tokio_postgres::{Client, Config};
use tokio_postgres_rustls::MakeRustlsConnect;

use super::errors::classify_setup;
use crate::message::Cause;
use crate::net::is_loopback_host;
use crate::sink::{Invalid, Outcome};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) fn settings(url: &str, password: Option<String>) -> Result<Config, Invalid> {
    // The connector always checks the certificate and the name, which is what these two ask for.
    let url =
        url.replace("sslmode=verify-full", "sslmode=require").replace("sslmode=verify-ca", "sslmode=require");
    // The library's message can quote part of the URL.
    let expected = "must be a URL such as postgres://user@host/database, or key=value pairs, with a host and only libpq's common options";
    let mut config = url
        .parse::<Config>()
        .ok()
        .filter(|config| !config.get_hosts().is_empty())
        .ok_or_else(|| Invalid::new("url", expected))?;
    if config.get_ssl_mode() == SslMode::Prefer {
        // Falling back to clear text would let whoever is on the way decide.
        let is_local =
            config.get_hosts().iter().all(|host| !matches!(host, Host::Tcp(name) if !is_loopback_host(name)));
        config.ssl_mode(if is_local { SslMode::Disable } else { SslMode::Require });
    }
    if let Some(password) = password {
        config.password(password);
    }
    if config.get_connect_timeout().is_none() {
        config.connect_timeout(CONNECT_TIMEOUT);
    }
    if config.get_application_name().is_none() {
        config.application_name("pushweir");
    }
    Ok(config)
}

pub(super) fn roots(pem: &[u8]) -> Result<RootCertStore, Invalid> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(CertificateDer::pem_slice_iter(pem).flatten());
    if roots.is_empty() { Err(Invalid::new("ca_file", "holds no PEM certificate")) } else { Ok(roots) }
}

/// It connects only when asked. Its size is the sink's concurrency, which limits who asks.
pub(super) struct Pool {
    connections: deadpool_postgres::Pool,
    tls: MakeRustlsConnect,
}

impl Pool {
    pub(super) fn new(config: &Config, roots: Option<&RootCertStore>) -> Result<Self, Cause> {
        let builder =
            ClientConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into());
        let builder = builder.with_safe_default_protocol_versions().map_err(Cause::new)?;
        let trusting =
            |roots| MakeRustlsConnect::new(builder.with_root_certificates(roots).with_no_client_auth());
        let tls = match roots {
            Some(roots) => trusting(roots.clone()),
            None if config.get_ssl_mode() == SslMode::Disable => trusting(RootCertStore::empty()),
            None => {
                MakeRustlsConnect::with_native_certs()
                    .map_err(|_| Cause::new("this machine has no CA certificates; set ca_file"))?
                    .0
            }
        };
        let builder = deadpool_postgres::Pool::builder(Manager::new(config.clone(), tls.clone()));
        Ok(Self { connections: builder.max_size(1024).build().map_err(Cause::new)?, tls })
    }

    pub(super) async fn connect(&self) -> Result<Connection, Outcome> {
        match self.connections.get().await {
            Ok(client) => Ok(Connection { client: Some(client), tls: self.tls.clone() }),
            Err(PoolError::Backend(error)) => Err(classify_setup(&error)),
            Err(other) => Err(Outcome::Retry(Cause::new(other))),
        }
    }
}

/// If it is dropped during its work, as at a write's timeout, the statement is cancelled and the connection closed.
pub(super) struct Connection {
    /// `None` once its work has ended.
    client: Option<Object>,
    tls: MakeRustlsConnect,
}

impl Connection {
    /// After a `Retry`, the connection is closed: it may lead to a server that is now a standby.
    pub(super) async fn run<T>(
        mut self,
        work: impl AsyncFnOnce(&Client) -> Result<T, Outcome>,
    ) -> Result<T, Outcome> {
        let result = work(self.client.as_ref().expect("only this method and the drop take it")).await;
        if let Some(client) = self.client.take()
            && matches!(result, Err(Outcome::Retry(_)))
        {
            drop(Object::take(client));
        }
        result
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        let Some(client) = self.client.take().map(Object::take) else { return };
        let Ok(runtime) = tokio::runtime::Handle::try_current() else { return };
        let tls = self.tls.clone();
        // A server does not notice a closed connection while its statement waits for a lock.
        runtime.spawn(async move {
            let cancel = async {
                client.cancel_token().cancel_query(tls).await?;
                // A pooler forwards the cancellation only while this connection is open.
                client.check_connection().await
            };
            // If this fails, closing the connection is all that is left to do.
            let _ = tokio::time::timeout(CONNECT_TIMEOUT, cancel).await;
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_remote_database_needs_tls_unless_that_is_turned_off_in_writing() {
        for (url, mode) in [
            ("postgres://u@db.example/d", SslMode::Require),
            ("postgres://u@db.example/d?sslmode=prefer", SslMode::Require),
            ("postgres://u@db.example/d?sslmode=disable", SslMode::Disable),
            ("postgres://u@localhost/d?sslmode=verify-full", SslMode::Require),
            ("postgres://u@127.0.0.1/d", SslMode::Disable),
            ("host=/cloudsql/project:region:instance user=u", SslMode::Disable),
        ] {
            assert_eq!(settings(url, None).unwrap().get_ssl_mode(), mode, "{url}");
        }
    }
}
