//! The store behind an `object` sink: how it is reached, and what its errors mean.

use std::error::Error as _;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use async_trait::async_trait;
use futures_util::StreamExt;
use google_cloud_auth::credentials::{CacheableResource, Credentials};
use google_cloud_auth::errors::CredentialsError;
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey};
use object_store::client::{HttpClient, HttpConnector};
use object_store::gcp::{GcpCredential, GoogleCloudStorageBuilder};
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::{ClientOptions, CredentialProvider, Error, ObjectStore, PutMode, RetryConfig, RetryError};
use reqwest::Url;

use super::ObjectConfig;
use crate::builtin_sinks::file;
use crate::builtin_sinks::support::google;
use crate::gcp::Access;
use crate::message::Cause;
use crate::net;
use crate::sink::{Invalid, Outcome, Probed, Setup};

pub(super) struct Bucket {
    url: String,
    service: Service,
    prefix: Path,
    store: OnceLock<Box<dyn ObjectStore>>,
}

enum Service {
    Google { bucket: String, access: Access },
    S3(Box<AmazonS3Builder>),
    Directory(PathBuf),
}

impl Bucket {
    pub(super) fn new(config: &ObjectConfig, setup: &mut Setup<'_>) -> Result<Self, Invalid> {
        let expected = || {
            Invalid::new("url", "must be \"gs://BUCKET/PREFIX\", \"s3://BUCKET/PREFIX\" or \"file://FOLDER\"")
        };
        let (scheme, rest) =
            config.url.trim().split_once("://").filter(|(_, rest)| !rest.is_empty()).ok_or_else(expected)?;
        let scheme = scheme.to_lowercase();
        let (bucket, prefix) = rest.split_once('/').unwrap_or((rest, ""));
        let is_bucket = !bucket.is_empty()
            && bucket.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte));
        for (key, is_set, schemes) in [
            ("endpoint", config.endpoint.is_some(), "gs s3"),
            ("credentials_file", config.credentials_file.is_some(), "gs"),
            ("impersonate", config.impersonate.is_some(), "gs"),
            ("region", config.region.is_some(), "s3"),
            ("access_key_id", config.access_key_id.is_some(), "s3"),
            ("secret_access_key", config.secret_access_key.is_some(), "s3"),
        ] {
            if is_set && !schemes.contains(&scheme) {
                setup.report(Invalid::new(key, format!("does not apply to {scheme}://")));
            }
        }
        let (service, prefix) = match scheme.as_str() {
            "gs" if is_bucket => {
                let file = config.credentials_file.as_deref();
                let impersonate = config.impersonate.as_deref();
                let account = google::account("credentials_file", file, impersonate, setup);
                let access =
                    Access::new(config.endpoint.as_deref().unwrap_or("storage.googleapis.com"), account);
                let access = access.map_err(|problem| Invalid::new("endpoint", problem))?;
                (Service::Google { bucket: bucket.into(), access }, prefix)
            }
            "s3" if is_bucket => (Service::S3(s3(config, setup)?.with_bucket_name(bucket).into()), prefix),
            "file" => (Service::Directory(setup.output_path("url", rest.as_ref(), config.on_volume)), ""),
            _ => return Err(expected()),
        };
        let prefix = Path::parse(prefix)
            .map_err(|_| Invalid::new("url", "has an empty or relative part in its prefix"))?;
        Ok(Self {
            url: config.url.trim().trim_end_matches('/').into(),
            service,
            prefix,
            store: OnceLock::new(),
        })
    }

    /// Each part is one segment, whatever is in it.
    pub(super) fn path(&self, parts: impl IntoIterator<Item = String>) -> Path {
        parts.into_iter().fold(self.prefix.clone(), Path::join)
    }

    /// A directory is made if it is not there.
    pub(super) fn store(&self) -> Result<&dyn ObjectStore, Error> {
        if let Some(store) = self.store.get() {
            return Ok(store.as_ref());
        }
        let no_retries = RetryConfig { max_retries: 0, ..RetryConfig::default() };
        let store: Box<dyn ObjectStore> = match &self.service {
            Service::Google { bucket, access } => Box::new(
                GoogleCloudStorageBuilder::new()
                    .with_bucket_name(bucket)
                    .with_base_url(access.endpoint())
                    .with_credentials(Arc::new(Bearer(access.credentials())))
                    .with_skip_signature(access.is_anonymous())
                    .with_http_connector(Outbound(access.url().clone()))
                    .with_retry(no_retries)
                    .build()?,
            ),
            Service::S3(builder) => Box::new(builder.clone().with_retry(no_retries).build()?),
            Service::Directory(directory) => {
                std::fs::create_dir_all(directory).map_err(generic)?;
                Box::new(LocalFileSystem::new_with_prefix(directory)?.with_fsync(true))
            }
        };
        Ok(self.store.get_or_init(|| store).as_ref())
    }

    /// Never replaces an object. `path` must be new on each try: a 412 then cannot stand for an earlier try's
    /// object, and Cloud Storage also answers 412 to an upload that breaks a bucket's or an organisation's policy.
    pub(super) async fn create(&self, path: &Path, bytes: Vec<u8>) -> Result<(), Outcome> {
        let created = async { self.store()?.put_opts(path, bytes.into(), PutMode::Create.into()).await };
        created.await.map(drop).map_err(|error| self.classify(&error))
    }

    pub(super) async fn probe(&self) -> Probed {
        if let Service::Directory(directory) = &self.service {
            return file::probe(directory);
        }
        match async { self.store()?.list(Some(&self.prefix)).next().await.transpose() }.await {
            // An account that may only create objects is forbidden this.
            Err(error) if status(&error) == Some(403) && error.to_string().contains("AccessDenied") => {
                Probed::Works(
                    "the store answers; the account may not list, and whether it may write is unknown".into(),
                )
            }
            listed => Probed::of(
                listed.map(drop).map_err(|error| self.classify(&error)),
                "the account can list the bucket",
            ),
        }
    }

    /// No error is about one record, and none quotes one.
    pub(super) fn classify(&self, error: &Error) -> Outcome {
        let to_cause = |advice: &str| {
            let text = net::chain(error);
            // After its message, S3 echoes the session token and the signed request.
            let text = text.split("</Message>").next().unwrap_or_default();
            Cause::new(format!("{}: {}{advice}", self.url, &text[..text.floor_char_boundary(700)]))
        };
        let is_lasting = find::<CredentialsError>(error).is_some_and(|error| !error.is_transient())
            || find::<std::io::Error>(error).is_some_and(file::is_permanent);
        match status(error) {
            Some(401 | 403) => {
                Outcome::Blocked(to_cause("; check the sink's credentials, and that they may create objects"))
            }
            Some(404) => Outcome::Blocked(to_cause("; create the bucket")),
            Some(412) => Outcome::Blocked(to_cause(
                "; check the bucket's encryption rules and the organisation's policies",
            )),
            Some(400) if error.to_string().contains("RequestTimeout") => Outcome::Retry(to_cause("")),
            Some(300..=400) => {
                Outcome::Blocked(to_cause("; check the sink's region, endpoint and credentials"))
            }
            Some(429 | 503) => Outcome::Retry(to_cause("").overload()),
            _ if is_lasting => Outcome::Blocked(to_cause("")),
            _ => Outcome::Retry(to_cause("")),
        }
    }
}

fn s3(config: &ObjectConfig, setup: &mut Setup<'_>) -> Result<AmazonS3Builder, Invalid> {
    let variables = setup.environment().iter().filter(|(name, _)| name.starts_with("AWS_"));
    let mut settings: Vec<(AmazonS3ConfigKey, String)> = variables
        .filter_map(|(name, value)| Some((name.to_lowercase().parse().ok()?, value.into())))
        .collect();
    // The default region is the weaker of the two.
    settings.sort_by_key(|(key, _)| *key != AmazonS3ConfigKey::DefaultRegion);
    match (&config.access_key_id, &config.secret_access_key) {
        (None, None) => {}
        (Some(id), Some(secret)) => {
            settings.retain(|(key, _)| *key != AmazonS3ConfigKey::Token);
            settings.push((
                AmazonS3ConfigKey::AccessKeyId,
                setup.secret("access_key_id", id).unwrap_or_default(),
            ));
            let secret = setup.secret("secret_access_key", secret).unwrap_or_default();
            settings.push((AmazonS3ConfigKey::SecretAccessKey, secret));
        }
        _ => return Err(Invalid::new("access_key_id", "give both it and secret_access_key, or neither")),
    }
    settings.extend(config.region.clone().map(|region| (AmazonS3ConfigKey::Region, region)));
    settings.extend(config.endpoint.clone().map(|endpoint| (AmazonS3ConfigKey::S3Endpoint, endpoint)));
    let builder = settings
        .into_iter()
        .fold(AmazonS3Builder::new(), |builder, (key, value)| builder.with_config(key, value));
    let endpoint = [AmazonS3ConfigKey::S3Endpoint, AmazonS3ConfigKey::Endpoint]
        .iter()
        .find_map(|key| builder.get_config_value(key));
    let url = Url::parse(endpoint.as_deref().unwrap_or("https://s3.amazonaws.com")).ok();
    let url = url.filter(|url| matches!(url.scheme(), "http" | "https"));
    let url = url.ok_or_else(|| {
        Invalid::new("endpoint", "must be a whole URL that starts with https:// or http://")
    })?;
    Ok(builder.with_http_connector(Outbound(url)))
}

fn find<T: std::error::Error + 'static>(error: &Error) -> Option<&T> {
    std::iter::successors(error.source(), |&error| error.source()).find_map(|error| error.downcast_ref())
}

fn status(error: &Error) -> Option<u16> {
    find::<RetryError>(error)?.status().map(|status| status.as_u16())
}

fn generic(source: impl std::error::Error + Send + Sync + 'static) -> Error {
    Error::Generic { store: "object", source: source.into() }
}

/// The library's own client would follow redirects, and give up on a large object after 30 s.
#[derive(Debug)]
struct Outbound(Url);

impl HttpConnector for Outbound {
    fn connect(&self, _: &ClientOptions) -> Result<HttpClient, Error> {
        net::client(&self.0, Vec::new()).http1_only().build().map(HttpClient::new).map_err(generic)
    }
}

/// The library would look for Google's credentials in its own way.
#[derive(Debug)]
struct Bearer(Credentials);

#[async_trait]
impl CredentialProvider for Bearer {
    type Credential = GcpCredential;

    async fn get_credential(&self) -> Result<Arc<GcpCredential>, Error> {
        let bearer = match self.0.headers(http::Extensions::new()).await.map_err(generic)? {
            CacheableResource::New { data, .. } => data
                .get(http::header::AUTHORIZATION)
                .and_then(|value| Some(value.to_str().ok()?.split_once(' ')?.1.into())),
            CacheableResource::NotModified => None,
        };
        Ok(Arc::new(GcpCredential { bearer: bearer.unwrap_or_default() }))
    }
}
