//! Evidence that the process runs on Cloud Run, which `cloud-run-iam` trusts to have verified each signature.
//!
//! `K_SERVICE` is none: Knative sets it too. Cloud Run's metadata server has `instance/region`, which those of
//! Compute Engine and GKE do not.

use std::time::Duration;

use reqwest::Url;
use tokio::sync::OnceCell;

use crate::net;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(2);
const MAX_ATTEMPTS: usize = 3;
const RETRY_DELAY: Duration = Duration::from_millis(250);

#[derive(Debug, thiserror::Error)]
pub(crate) enum NotCloudRun {
    #[error("GCE_METADATA_HOST is not a host and port")]
    InvalidHost,
    #[error("the metadata server did not answer ({0})")]
    Unreachable(#[source] net::RequestError),
    #[error("the metadata server answered HTTP {0} for instance/region, and not as Cloud Run's does")]
    OtherPlatform(u16),
}

impl NotCloudRun {
    pub(crate) fn explain(&self) -> String {
        format!(
            "auth.mode = \"cloud-run-iam\" trusts Cloud Run to have checked the signature, and {self}; outside \
             Cloud Run, use \"oidc\""
        )
    }
}

/// Only a success is remembered, since the platform cannot change under a process.
pub(crate) async fn confirm_cloud_run(metadata_host: &str) -> Result<(), NotCloudRun> {
    static CONFIRMED: OnceCell<()> = OnceCell::const_new();
    let confirm = async || {
        for _ in 1..MAX_ATTEMPTS {
            match fetch_region(metadata_host).await {
                Err(NotCloudRun::Unreachable(_) | NotCloudRun::OtherPlatform(429 | 500..)) => {
                    tokio::time::sleep(RETRY_DELAY).await;
                }
                result => return result,
            }
        }
        fetch_region(metadata_host).await
    };
    CONFIRMED.get_or_try_init(confirm).await.copied()
}

async fn fetch_region(metadata_host: &str) -> Result<(), NotCloudRun> {
    let url = Url::parse(&format!("http://{metadata_host}/computeMetadata/v1/instance/region"));
    let url = url.map_err(|_| NotCloudRun::InvalidHost)?;
    let unreachable = |error: reqwest::Error| NotCloudRun::Unreachable(error.into());
    let client = net::client(&url, Vec::new()).no_proxy().timeout(REQUEST_TIMEOUT).build();
    let request = client.map_err(unreachable)?.get(url).header("Metadata-Flavor", "Google");
    let mut response = request.send().await.map_err(unreachable)?;
    let body = net::read(&mut response, 1024).await.map_err(unreachable)?;
    let is_google = response.headers().get("Metadata-Flavor").is_some_and(|flavor| flavor == "Google");
    let parts: Vec<_> = str::from_utf8(&body).unwrap_or_default().trim().split('/').collect();
    if response.status() == 200 && is_google && matches!(parts[..], ["projects", _, "regions", _]) {
        Ok(())
    } else {
        Err(NotCloudRun::OtherPlatform(response.status().as_u16()))
    }
}
