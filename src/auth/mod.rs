//! Who a token says its sender is, and whether that sender may push.

mod cloud_run;
mod keys;
mod settings;
mod token;

use std::sync::Arc;

use aws_lc_rs::constant_time::verify_slices_are_equal;
use jiff::Timestamp;
use moka::sync::Cache;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::message::{Nack, Reason};
use cloud_run::{NotCloudRun, confirm_cloud_run};
use keys::Keys;
pub(crate) use settings::{AuthSettings, KeySource, Mode};
pub(crate) use token::Identity;

/// Pub/Sub uses one token for an hour, so this is room for thousands of subscriptions.
const CACHE_BYTES: u64 = 8 << 20;
/// Cloud Run's IAM checks only this header when it is there, and then `Authorization` is anyone's to write.
const SERVERLESS_HEADER: &str = "x-serverless-authorization";

pub(crate) struct Authenticator {
    settings: AuthSettings,
    keys: Keys,
    /// A signature check costs 21 µs, more than all the rest of a request.
    verified: Cache<Box<[u8]>, Arc<Identity>, foldhash::fast::RandomState>,
    /// The last one used. Most requests have the same token as the one before, and then need no lookup.
    latest: Mutex<Option<(Vec<u8>, Arc<Identity>)>>,
}

/// Fails if the mode leaves the signature to a platform that this process does not run on.
pub(crate) async fn confirm_platform(settings: &AuthSettings) -> Result<(), NotCloudRun> {
    if settings.mode == Mode::CloudRunIam && settings.takes_pushes {
        confirm_cloud_run(&settings.metadata_host).await?;
    }
    Ok(())
}

impl Authenticator {
    /// Starts to fetch keys on the current runtime, unless the mode needs none.
    pub(crate) fn start(settings: AuthSettings) -> Self {
        let keys = Keys::new(settings.keys.clone(), settings.keys_max_stale);
        if settings.takes_pushes && matches!(settings.mode, Mode::Oidc | Mode::Iap) {
            keys.start();
        }
        #[expect(clippy::borrowed_box, reason = "the weigher is given the key's own type")]
        let weigh = |token: &Box<[u8]>, _: &Arc<Identity>| 2 * token.len() as u32;
        let verified =
            Cache::builder().max_capacity(CACHE_BYTES).weigher(weigh).build_with_hasher(Default::default());
        Self { settings, keys, verified, latest: Mutex::default() }
    }

    pub(crate) fn settings(&self) -> &AuthSettings {
        &self.settings
    }

    /// The time since the keys were fetched.
    pub(crate) fn key_age(&self) -> Option<std::time::Duration> {
        self.keys.age()
    }

    /// The sender of a request with these headers. `None` when authentication is off.
    pub(crate) async fn identify<'a>(
        &self,
        header: impl Fn(&str) -> Option<&'a [u8]>,
        received: (Instant, Timestamp),
    ) -> Result<Option<Arc<Identity>>, Nack> {
        let mode = self.settings.mode;
        let (now, time) = received;
        let value = match mode {
            Mode::None => return Ok(None),
            Mode::CloudRunIam => header(SERVERLESS_HEADER).or_else(|| header(&self.settings.header)),
            Mode::Oidc | Mode::Iap => header(&self.settings.header),
        };
        let token = token::in_header(value, &self.settings.header)?;
        // A new key set may have withdrawn the key, so each one verifies anew.
        let still_holds = |identity: &Arc<Identity>| {
            identity.is_valid_at(time)
                && identity.key_set.is_none_or(|version| self.keys.is_current(version, now))
        };
        if let Some(identity) = self.if_latest(token).filter(still_holds) {
            return Ok(Some(identity));
        }
        let identity = match self.verified.get(token).filter(still_holds) {
            Some(identity) => identity,
            None => {
                let identity = Arc::new(Box::pin(self.verify(token)).await?);
                self.verified.insert(token.into(), Arc::clone(&identity));
                identity
            }
        };
        *self.latest.lock() = Some((token.into(), Arc::clone(&identity)));
        Ok(Some(identity))
    }

    /// `serve` has confirmed the platform already. A program that opens an `App` itself has not.
    async fn verify(&self, token: &[u8]) -> Result<Identity, Nack> {
        confirm_platform(&self.settings).await.map_err(|error| {
            Nack::new(Reason::Unauthenticated, "the token's signature cannot be checked")
                .with_detail(error.explain())
        })?;
        token::verify(token, self.settings.mode, &self.keys).await
    }

    /// Compares in constant time, or a stranger could learn a good token bit by bit.
    fn if_latest(&self, token: &[u8]) -> Option<Arc<Identity>> {
        let latest = self.latest.lock();
        let (latest, identity) = latest.as_ref()?;
        verify_slices_are_equal(latest, token).is_ok().then(|| Arc::clone(identity))
    }
}

impl Identity {
    /// Whether the token is for one of `audiences`.
    pub(crate) fn is_for(&self, audiences: &[String]) -> bool {
        self.audiences.iter().any(|audience| audiences.contains(audience))
    }

    /// The last two checks of a token. `is_listed` says whether its account is allowed.
    pub(crate) fn authorize(&self, audiences: &[String], is_listed: bool) -> Result<(), Nack> {
        if !self.is_for(audiences) {
            let expected = &audiences[..audiences.len().min(10)];
            return Err(Nack::new(Reason::Unauthenticated, "the token is for another audience").with_detail(format!(
                "{} sent {:?}, and the route expects {expected:?}; make the subscription's audience and the \
                 configuration's the same",
                self.email, self.audiences
            )));
        }
        if !is_listed {
            return Err(Nack::new(Reason::Forbidden, "the token's account may not push here").with_detail(
                format!(
                    "it is {}; if that is your subscription's account, add it to service_accounts",
                    self.email
                ),
            ));
        }
        Ok(())
    }
}
