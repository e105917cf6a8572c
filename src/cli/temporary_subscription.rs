//! The temporary subscription that `preview` and `schema infer --topic` read.

use std::cell::RefCell;
use std::time::Duration;

use google_cloud_pubsub::model::{ExpirationPolicy, Subscription};

use super::cloud::{self, Cloud};
use super::{Context, Failure, stop_after};
use crate::config::Config;
use crate::gcp::{Admin, PubsubSettings};
use crate::ingress::pull::{Disposition, Pull, Pulled};
use crate::message::{Message, ResourceName, unique_id};
use crate::pipeline::{FlowControl, RouteSettings};
use crate::tools::subscription::duration;

/// The least that Pub/Sub allows of each.
const EXPIRY: Duration = Duration::from_secs(86_400);
const RETENTION: Duration = Duration::from_secs(600);

/// A look at a topic's live messages.
pub(super) struct TemporarySubscription {
    pub(super) topic: ResourceName,
    pub(super) route: Option<RouteSettings>,
    pub(super) config: Option<Config>,
    pubsub: PubsubSettings,
}

impl TemporarySubscription {
    pub(super) fn new(
        topic: &str,
        route: Option<&str>,
        cloud: &Cloud,
        context: &Context,
    ) -> Result<Self, Failure> {
        let (pubsub, config) = cloud.load(context)?;
        let topic = ResourceName::topic(topic, cloud::project(&pubsub, config.as_ref()))?;
        let route = match (route, &config) {
            (Some(_), None) => return Err(Failure::usage("--route needs --config FILE")),
            (Some(name), Some(config)) => Some(cloud::route(config, name)?),
            (None, _) => config
                .iter()
                .flat_map(|config| &config.routes)
                .find(|route| route.topic == Some(topic.to_string())),
        };
        Ok(Self { route: route.cloned(), topic, config, pubsub })
    }

    /// The subscription is deleted however this ends, and expires by itself if the process is killed.
    pub(super) async fn read(
        &self,
        limit: Option<u64>,
        timeout: Option<Duration>,
        on_message: impl FnMut(Message) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        let admin = Admin::connect(&self.pubsub.access).await?;
        let stop = stop_after(timeout)?;
        let project = cloud::project(&self.pubsub, self.config.as_ref()).unwrap_or(self.topic.project());
        let name =
            ResourceName::subscription(&format!("pushweir-preview-{}", &unique_id()[..12]), Some(project))?;
        let filter = self.route.as_ref().and_then(|route| route.apply.filter.clone()).unwrap_or_default();
        let mut subscription = Subscription::new().set_name(&name).set_topic(&self.topic).set_filter(filter);
        if !admin.is_emulator() {
            subscription = subscription
                .set_expiration_policy(ExpirationPolicy::new().set_ttl(duration(EXPIRY)))
                .set_message_retention_duration(duration(RETENTION));
        }
        if admin.has_topic(&self.topic).await? == Some(false) {
            let is_subscription = admin.find(&self.topic.as_subscription()).await.ok().flatten();
            let hint = is_subscription
                .map(|found| format!("; that is a subscription, and its topic is {}", found.topic));
            return Err(Failure::running(format!(
                "there is no topic {}{}",
                self.topic,
                hint.unwrap_or_default()
            )));
        }
        admin.create(&subscription).await?;
        eprintln!("waiting for messages on {}, through {}; Ctrl-C stops", self.topic, name.id());

        let on_message = RefCell::new(on_message);
        let failure = RefCell::new(None);
        let handle = async |pulled: Pulled| {
            let message =
                Message { topic: Some(self.topic.to_string()), ..pulled.to_message(&subscription.name) };
            if let Err(error) = on_message.borrow_mut()(message) {
                failure.borrow_mut().get_or_insert(error);
                stop.cancel();
            }
            (pulled, Disposition::Ack)
        };
        let flow = FlowControl { max_messages: 100, idle_timeout: EXPIRY, ..FlowControl::default() };
        let end = Pull { access: &self.pubsub.access, subscription: &name, flow, limit, stop: &stop }
            .run(handle)
            .await
            .end;
        let left_behind =
            |error| Failure::running(format!("{name} is left behind, and expires in a day: {error}"));
        admin.delete(&name).await.map_err(left_behind)?;
        end.map_err(Failure::running)?;
        failure.take().map_or(Ok(()), Err)
    }
}
