//! The push port's certificate, read again when its files change.

use std::io;
use std::sync::{Arc, Weak};
use std::time::Duration;

use arc_swap::ArcSwap;
use rustls::ServerConfig;
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;

use super::TlsFiles;
use crate::encoding::text::strip_bom_bytes;

/// Contents are compared, since a mounted secret changes by a swap of links that no file event reports.
const POLL_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Debug, thiserror::Error)]
pub(crate) enum TlsError {
    #[error("cert holds no PEM certificate")]
    NoCertificate,
    #[error("key holds no unencrypted PEM private key")]
    NoKey,
    #[error("the key does not suit the certificate: {0}")]
    Mismatch(rustls::Error),
}

pub(crate) fn certified_key(cert: &[u8], key: &[u8]) -> Result<CertifiedKey, TlsError> {
    let cert = strip_bom_bytes(cert);
    let key = strip_bom_bytes(key);
    let chain: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(cert).collect();
    let chain = chain.ok().filter(|chain| !chain.is_empty()).ok_or(TlsError::NoCertificate)?;
    let key = PrivateKeyDer::from_pem_slice(key).map_err(|_| TlsError::NoKey)?;
    CertifiedKey::from_der(chain, key, &default_provider()).map_err(TlsError::Mismatch)
}

pub(super) fn server_config(files: &TlsFiles) -> io::Result<ServerConfig> {
    let pem = PemContents { cert: std::fs::read(&files.cert)?, key: std::fs::read(&files.key)? };
    let resolver = Arc::new(Resolver(ArcSwap::from_pointee(
        certified_key(&pem.cert, &pem.key).map_err(io::Error::other)?,
    )));
    tokio::spawn(renew(files.clone(), pem, Arc::downgrade(&resolver)));
    let builder = ServerConfig::builder_with_provider(Arc::new(default_provider()))
        .with_safe_default_protocol_versions();
    Ok(builder.map_err(io::Error::other)?.with_no_client_auth().with_cert_resolver(resolver))
}

#[derive(PartialEq)]
struct PemContents {
    cert: Vec<u8>,
    key: Vec<u8>,
}

#[derive(Debug)]
struct Resolver(ArcSwap<CertifiedKey>);

impl ResolvesServerCert for Resolver {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        Some(self.0.load_full())
    }
}

async fn renew(files: TlsFiles, mut last: PemContents, resolver: Weak<Resolver>) {
    loop {
        tokio::time::sleep(POLL_INTERVAL).await;
        let Some(resolver) = resolver.upgrade() else { return };
        let read = async |path| tokio::fs::read(path).await.unwrap_or_default();
        let pem = PemContents { cert: read(&files.cert).await, key: read(&files.key).await };
        if pem != last {
            match certified_key(&pem.cert, &pem.key) {
                Ok(key) => {
                    resolver.0.store(Arc::new(key));
                    tracing::info!(event = "tls_renewed", "serving the renewed TLS certificate");
                }
                Err(error) => {
                    tracing::warn!(
                        event = "tls_renewal_failed",
                        "cannot load the changed server.tls files, so the previous certificate remains in use: {error}"
                    )
                }
            }
            last = pem;
        }
    }
}
