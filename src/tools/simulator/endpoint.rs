//! Sends one push over HTTP, in any of the forms that Google uses.

use std::sync::Arc;
use std::time::Duration;

use futures_util::TryFutureExt;
use parking_lot::Mutex;
use reqwest::header::CONTENT_TYPE;
use reqwest::{Certificate, Client, RequestBuilder, Url};
use tokio::time::Instant;

use super::{Answer, Issuer, IssuerError};
use crate::encoding::json::Object;
use crate::message::Message;
use crate::net;
use crate::sink::shape::write_envelope;

const EVENT_TYPE: &str = "google.cloud.pubsub.topic.v1.messagePublished";
/// Half of a token's life.
const TOKEN_REUSE: Duration = Duration::from_secs(1800);

/// The form of a push.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Wrapping {
    /// Pub/Sub's envelope.
    #[default]
    Wrapped,
    /// The payload as the body, with metadata and attributes as headers.
    Unwrapped,
    /// The payload as the body, and nothing else.
    Bare,
    /// A CloudEvent in binary mode, as from Eventarc.
    Cloudevent,
    /// A CloudEvent in structured mode.
    Structured,
}

/// How requests travel.
#[derive(Debug, Clone, Default)]
pub struct Transport {
    /// Their form.
    pub wrapping: Wrapping,
    /// HTTP/2 and not HTTP/1.1. Without TLS, that is h2c.
    pub http2: bool,
    /// PEM certificates to trust in place of the system's.
    pub roots: Vec<u8>,
}

/// Who the pushes are signed as.
pub struct Credentials {
    /// The signing key.
    pub issuer: Arc<Issuer>,
    /// The token's audience.
    pub audience: String,
    /// The token's e-mail address.
    pub account: String,
}

/// Why an endpoint cannot be pushed to.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum EndpointError {
    /// The URL is not one.
    #[error("the endpoint must be a whole URL that starts with http:// or https://")]
    Url,
    /// The client could not be made.
    #[error("{0}")]
    Client(String),
}

/// A URL that takes pushes.
pub struct HttpEndpoint {
    url: Url,
    client: Client,
    wrapping: Wrapping,
    credentials: Option<Credentials>,
    token: Mutex<Option<(String, Instant)>>,
}

impl HttpEndpoint {
    /// Without credentials no token is sent, as by the emulator.
    pub fn new(
        url: &str,
        transport: &Transport,
        credentials: Option<Credentials>,
    ) -> Result<Self, EndpointError> {
        let url = Url::parse(url)
            .ok()
            .filter(|url| matches!(url.scheme(), "http" | "https"))
            .ok_or(EndpointError::Url)?;
        let failed = |error| EndpointError::Client(net::describe(error));
        let builder = net::client(&url, Certificate::from_pem_bundle(&transport.roots).map_err(failed)?);
        let builder = if transport.http2 { builder.http2_prior_knowledge() } else { builder.http1_only() };
        let client = builder.build().map_err(failed)?;
        Ok(Self { url, client, wrapping: transport.wrapping, credentials, token: Mutex::new(None) })
    }

    /// Sends the message once.
    pub fn push(&self, message: &Message) -> impl Future<Output = Answer> + use<> {
        let request = self.request(message);
        async move {
            let sent = request.map_err(|error| error.to_string())?.send().await;
            let mut response = sent.map_err(net::describe)?;
            let body = net::read(&mut response, 1000).await.unwrap_or_default();
            Ok(Answer::Status(response.status().as_u16(), String::from_utf8_lossy(&body).trim().into()))
        }
        .unwrap_or_else(Answer::Unreachable)
    }

    fn request(&self, message: &Message) -> Result<RequestBuilder, IssuerError> {
        let request = wrap(self.client.post(self.url.clone()), self.wrapping, message);
        let Some(credentials) = &self.credentials else { return Ok(request) };
        let mut cached = self.token.lock();
        cached.take_if(|(_, signed_at)| signed_at.elapsed() > TOKEN_REUSE);
        let (token, _) = match &mut *cached {
            Some(token) => token,
            none => {
                let claims = Issuer::claims(&credentials.audience, &credentials.account);
                none.insert((credentials.issuer.sign(&claims)?, Instant::now()))
            }
        };
        Ok(request.bearer_auth(token))
    }
}

fn wrap(request: RequestBuilder, wrapping: Wrapping, message: &Message) -> RequestBuilder {
    let time = message.publish_time.map(|time| time.to_string());
    let source = format!("//pubsub.googleapis.com/{}", message.topic.as_deref().unwrap_or_default());
    let context = [("specversion", "1.0"), ("type", EVENT_TYPE), ("source", &source), ("id", &message.id)];
    let context = context.into_iter().chain(time.as_deref().map(|time| ("time", time)));
    let mut body = Vec::new();
    match wrapping {
        Wrapping::Bare => request.body(message.data.clone()),
        Wrapping::Unwrapped => {
            let metadata = [
                ("x-goog-pubsub-message-id", Some(&message.id)),
                ("x-goog-pubsub-subscription-name", message.subscription.as_ref()),
                ("x-goog-pubsub-publish-time", time.as_ref()),
                ("x-goog-pubsub-ordering-key", message.ordering_key.as_ref()),
            ];
            let metadata = metadata.into_iter().filter_map(|(name, value)| Some((name, value?)));
            let headers =
                metadata.chain(message.attributes.iter().map(|(name, value)| (name.as_str(), value)));
            headers
                .fold(request, |request, (name, value)| request.header(name, value))
                .body(message.data.clone())
        }
        Wrapping::Wrapped | Wrapping::Cloudevent => {
            write_envelope(&mut body, message, &message.data);
            let context = context.filter(|_| wrapping == Wrapping::Cloudevent);
            let request =
                context.fold(request, |request, (name, value)| request.header(format!("ce-{name}"), value));
            request.header(CONTENT_TYPE, "application/json").body(body)
        }
        Wrapping::Structured => {
            let mut event = Object::open(&mut body);
            context.for_each(|(name, value)| event.field(name, value));
            event.field("datacontenttype", "application/json");
            write_envelope(event.key("data"), message, &message.data);
            event.close();
            request.header(CONTENT_TYPE, "application/cloudevents+json").body(body)
        }
    }
}
