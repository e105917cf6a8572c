//! Pub/Sub's administration, with errors that say what to do.

use std::time::Duration;

use google_cloud_auth::credentials::CacheableResource;
use google_cloud_gax::error::Error;
use google_cloud_gax::error::rpc::Code;
use google_cloud_gax::paginator::ItemPaginator;
use google_cloud_gax::retry_policy::{Aip194Strict, RetryPolicyExt};
use google_cloud_iam_v1::model::{Binding, GetPolicyOptions, Policy};
use google_cloud_pubsub::client::{SchemaService, SubscriptionAdmin, TopicAdmin};
use google_cloud_pubsub::model::seek_request::Target;
use google_cloud_pubsub::model::{PushConfig, Snapshot, Subscription};
use google_cloud_wkt::FieldMask;
use reqwest::Url;

use super::{Access, code, explain};
use crate::message::ResourceName;
use crate::net;

const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_ATTEMPTS: u32 = 3;
const RESOURCE_MANAGER_URL: &str = "https://cloudresourcemanager.googleapis.com";

type Result<T> = std::result::Result<T, AdminError>;

#[derive(Debug, Clone, thiserror::Error)]
#[error("{message}")]
pub(crate) struct AdminError {
    pub(crate) code: Code,
    message: String,
}

impl AdminError {
    /// `permission` is the one that the call needs, such as `pubsub.topics.get`.
    pub(crate) fn new(error: &Error, permission: &str, resource: impl std::fmt::Display) -> Self {
        let code = code(error);
        let detail = explain(error);
        let role = match permission.rsplit('.').next() {
            Some("get" | "list") => "viewer",
            Some("consume") => "subscriber",
            Some("getIamPolicy" | "setIamPolicy") => "admin",
            _ => "editor",
        };
        let message = match code {
            Code::PermissionDenied => {
                format!(
                    "a permission is missing: this needs {permission} on {resource}, as in roles/pubsub.{role}. {detail}"
                )
            }
            Code::Unauthenticated => format!(
                "no credentials that Google takes: run `gcloud auth application-default login`, or name a credentials \
                 file. {detail}"
            ),
            _ => format!("{resource}: {detail}"),
        };
        Self { code, message }
    }

    fn other(code: Code, message: impl Into<String>) -> Self {
        Self { code, message: message.into() }
    }
}

fn map_admin_error(permission: &str, resource: impl std::fmt::Display) -> impl FnOnce(Error) -> AdminError {
    move |error| AdminError::new(&error, permission, resource)
}

/// `None` in place of the error with this code.
fn ignore_code<T>(code: Code, result: Result<T>) -> Result<Option<T>> {
    result.map(Some).or_else(|error| if error.code == code { Ok(None) } else { Err(error) })
}

async fn collect_pages<Page, Item>(
    mut items: impl ItemPaginator<Page, Error>,
) -> std::result::Result<Vec<Item>, Error>
where
    Page: google_cloud_gax::paginator::internal::PageableResponse<PageItem = Item>,
{
    let mut all = Vec::new();
    while let Some(item) = items.next().await {
        all.push(item?);
    }
    Ok(all)
}

/// A dead-letter policy that was removed can come back empty.
fn normalize_subscription(mut subscription: Subscription) -> Subscription {
    subscription.dead_letter_policy.take_if(|policy| policy.dead_letter_topic.is_empty());
    subscription
}

pub(crate) struct Admin {
    access: Access,
    subscriptions: SubscriptionAdmin,
    topics: TopicAdmin,
    /// The only one of the three that has the IAM calls, which serve them all.
    iam: SchemaService,
}

impl Admin {
    pub(crate) async fn connect(access: &Access) -> Result<Self> {
        let credentials = access.credentials();
        macro_rules! client {
            ($kind:ty) => {
                <$kind>::builder()
                    .with_endpoint(access.endpoint())
                    .with_credentials(credentials.clone())
                    .with_attempt_timeout(ATTEMPT_TIMEOUT)
                    .with_retry_policy(Aip194Strict.with_attempt_limit(MAX_ATTEMPTS))
                    .build()
                    .await
                    .map_err(|error| AdminError::other(Code::Unavailable, net::chain(&error)))?
            };
        }
        let subscriptions = client!(SubscriptionAdmin);
        let topics = client!(TopicAdmin);
        let iam = client!(SchemaService);
        Ok(Self { access: access.clone(), subscriptions, topics, iam })
    }

    pub(crate) fn is_emulator(&self) -> bool {
        self.access.is_emulator
    }

    pub(crate) async fn find(&self, name: &ResourceName) -> Result<Option<Subscription>> {
        let found = self.subscriptions.get_subscription().set_subscription(name).send().await;
        ignore_code(
            Code::NotFound,
            found.map(normalize_subscription).map_err(map_admin_error("pubsub.subscriptions.get", name)),
        )
    }

    pub(crate) async fn get(&self, name: &ResourceName) -> Result<Subscription> {
        match self.find(name).await? {
            Some(subscription) => Ok(subscription),
            None => Err(self.missing(name).await),
        }
    }

    /// The error for a subscription that is not there. Often a topic's name was given.
    pub(crate) async fn missing(&self, name: &ResourceName) -> AdminError {
        let hint = match self.subscribers(&name.as_topic()).await {
            Ok(Some(names)) if names.is_empty() => format!("; {} is a topic, and it has none", name.id()),
            Ok(Some(names)) => {
                format!("; {} is a topic, and its subscriptions are {}", name.id(), names.join(", "))
            }
            _ => String::new(),
        };
        AdminError::other(Code::NotFound, format!("there is no subscription {name}{hint}"))
    }

    pub(crate) async fn list(&self, project: &str) -> Result<Vec<Subscription>> {
        let project = format!("projects/{project}");
        let items =
            self.subscriptions.list_subscriptions().set_project(&project).set_page_size(1000).by_item();
        Ok(collect_pages(items)
            .await
            .map_err(map_admin_error("pubsub.subscriptions.list", &project))?
            .into_iter()
            .map(normalize_subscription)
            .collect())
    }

    /// One that another instance has just made counts as made.
    pub(crate) async fn create(&self, subscription: &Subscription) -> Result<()> {
        let created =
            self.subscriptions.create_subscription().with_request(subscription.clone()).send().await;
        let permission = "pubsub.topics.attachSubscription on the topic, iam.serviceAccounts.actAs on any push \
                          account, and pubsub.subscriptions.create";
        ignore_code(Code::AlreadyExists, created.map_err(map_admin_error(permission, &subscription.name)))
            .map(drop)
    }

    pub(crate) async fn update(&self, subscription: &Subscription, fields: &[&str]) -> Result<()> {
        let mask = FieldMask::default().set_paths(fields.iter().copied());
        let request = self
            .subscriptions
            .update_subscription()
            .set_subscription(subscription.clone())
            .set_update_mask(mask);
        request
            .send()
            .await
            .map(drop)
            .map_err(map_admin_error("pubsub.subscriptions.update", &subscription.name))
    }

    /// An empty configuration stops pushes.
    pub(crate) async fn set_push(&self, name: &str, push: PushConfig) -> Result<()> {
        let request = self.subscriptions.modify_push_config().set_subscription(name).set_push_config(push);
        let permission = "iam.serviceAccounts.actAs on any push account, and pubsub.subscriptions.update";
        request.send().await.map_err(map_admin_error(permission, name))
    }

    pub(crate) async fn delete(&self, name: &ResourceName) -> Result<()> {
        let deleted = self.subscriptions.delete_subscription().set_subscription(name).send().await;
        deleted.map_err(map_admin_error("pubsub.subscriptions.delete", name))
    }

    pub(crate) async fn seek(&self, name: &ResourceName, target: Target) -> Result<()> {
        let sought = self.subscriptions.seek().set_subscription(name).set_target(target).send().await;
        sought.map(drop).map_err(map_admin_error("pubsub.subscriptions.consume", name))
    }

    pub(crate) async fn create_snapshot(&self, name: &ResourceName, of: &ResourceName) -> Result<Snapshot> {
        let created = self.subscriptions.create_snapshot().set_name(name).set_subscription(of).send().await;
        created.map_err(map_admin_error("pubsub.snapshots.create", name))
    }

    pub(crate) async fn snapshots(&self, project: &str) -> Result<Vec<Snapshot>> {
        let project = format!("projects/{project}");
        let items = self.subscriptions.list_snapshots().set_project(&project).by_item();
        collect_pages(items).await.map_err(map_admin_error("pubsub.snapshots.list", &project))
    }

    /// `None` if the account may not see it, which it need not to subscribe.
    pub(crate) async fn has_topic(&self, name: &ResourceName) -> Result<Option<bool>> {
        let found = self
            .topics
            .get_topic()
            .set_topic(name)
            .send()
            .await
            .map_err(map_admin_error("pubsub.topics.get", name));
        ignore_code(Code::PermissionDenied, ignore_code(Code::NotFound, found).map(|topic| topic.is_some()))
    }

    pub(crate) async fn create_topic(&self, name: &ResourceName) -> Result<()> {
        let created = self.topics.create_topic().set_name(name).send().await;
        ignore_code(Code::AlreadyExists, created.map_err(map_admin_error("pubsub.topics.create", name)))
            .map(drop)
    }

    /// Some of a topic's subscriptions. `None` if there is no such topic.
    pub(crate) async fn subscribers(&self, topic: &ResourceName) -> Result<Option<Vec<String>>> {
        let page = self.topics.list_topic_subscriptions().set_topic(topic).set_page_size(20).send().await;
        let names = page.map(|page| page.subscriptions).map_err(map_admin_error("pubsub.topics.get", topic));
        let names = ignore_code(Code::NotFound, names)?;
        // For a missing topic Pub/Sub answers NOT_FOUND, and its emulator an empty list.
        if names.as_ref().is_some_and(Vec::is_empty) && self.has_topic(topic).await? == Some(false) {
            return Ok(None);
        }
        Ok(names)
    }

    pub(crate) async fn may_publish(&self, topic: &ResourceName) -> Result<bool> {
        if self.has_topic(topic).await? == Some(false) {
            let message =
                format!("there is no topic {topic}; create it: gcloud pubsub topics create {topic}");
            return Err(AdminError::other(Code::NotFound, message));
        }
        if self.is_emulator() {
            return Ok(true);
        }
        let request =
            self.iam.test_iam_permissions().set_resource(topic).set_permissions(["pubsub.topics.publish"]);
        Ok(!request
            .send()
            .await
            .map_err(map_admin_error("pubsub.topics.publish", topic))?
            .permissions
            .is_empty())
    }

    async fn get_policy(&self, resource: &ResourceName) -> Result<Policy> {
        // With an older version, writing it back would drop its conditions.
        let options = GetPolicyOptions::new().set_requested_policy_version(3);
        let policy = self.iam.get_iam_policy().set_resource(resource).set_options(options).send().await;
        policy.map_err(map_admin_error(&format!("pubsub.{}.getIamPolicy", resource.collection()), resource))
    }

    /// Who has one of the roles on the resource itself. Grants on its project are not seen.
    pub(crate) async fn members(&self, resource: &ResourceName, roles: &[&str]) -> Result<Vec<String>> {
        let bindings = ignore_code(Code::NotFound, self.get_policy(resource).await)?
            .unwrap_or_default()
            .bindings
            .into_iter();
        Ok(bindings
            .filter(|binding| roles.contains(&binding.role.as_str()))
            .flat_map(|binding| binding.members)
            .collect())
    }

    /// The policy's etag makes this fail if someone else changes it meanwhile.
    pub(crate) async fn grant(&self, resource: &ResourceName, role: &str, member: &str) -> Result<()> {
        let mut policy = self.get_policy(resource).await?;
        policy.bindings.push(Binding::new().set_role(role).set_members([member]));
        let written = self.iam.set_iam_policy().set_resource(resource).set_policy(policy).send().await;
        written
            .map(drop)
            .map_err(map_admin_error(&format!("pubsub.{}.setIamPolicy", resource.collection()), resource))
    }

    /// From Resource Manager, or from the local server that stands in for Google.
    pub(crate) async fn project_number(&self, project: &str) -> Result<u64> {
        let base =
            if net::is_loopback(self.access.url()) { self.access.endpoint() } else { RESOURCE_MANAGER_URL };
        let ask = async {
            let url =
                Url::parse(&format!("{base}/v1/projects/{project}")).map_err(|error| error.to_string())?;
            let mut request = net::client(&url, Vec::new()).build().map_err(net::describe)?.get(url);
            let headers = self.access.credentials().headers(http::Extensions::new()).await;
            if let CacheableResource::New { data, .. } = headers.map_err(|error| error.to_string())? {
                request = request.headers(data);
            }
            let sent = request
                .timeout(ATTEMPT_TIMEOUT)
                .send()
                .await
                .and_then(|response| response.error_for_status());
            let body = net::read(&mut sent.map_err(net::describe)?, 1 << 20).await.map_err(net::describe)?;
            let project: serde_json::Value = serde_json::from_slice(&body).unwrap_or_default();
            project["projectNumber"]
                .as_str()
                .and_then(|number| number.parse().ok())
                .ok_or("it gave none".to_owned())
        };
        ask.await.map_err(|reason| {
            let message = format!(
                "cannot look up the number of project {project}; set pubsub.project_number: {reason}"
            );
            AdminError::other(Code::Unavailable, message)
        })
    }
}
