//! One request, from its head to its answer.

use std::pin::{Pin, pin};
use std::sync::Arc;

use actix_http::Request;
use actix_web::HttpResponse;
use actix_web::dev::{Payload, RequestHead};
use actix_web::http::Method;
use jiff::Timestamp;
use tokio::time::{Instant, Sleep, sleep_until};

use super::{LIVE_PATH, READY_PATH, body, format, response};
use crate::auth::Identity;
use crate::message::{Nack, Reason};
use crate::pipeline::{
    AdmittedMessage, ConfigSnapshot, Endpoint, Pipeline, Route, normal_path, run_with_timer,
};

pub(super) async fn handle(
    pipeline: Arc<Pipeline>,
    max_body: usize,
    request: Request,
) -> Result<HttpResponse, !> {
    let (mut head, mut payload) = request.into_parts();
    let path = normal_path(head.uri.path());
    if head.method == Method::GET || head.method == Method::HEAD {
        match path.as_ref() {
            LIVE_PATH => return Ok(response::health(true)),
            READY_PATH => return Ok(response::health(pipeline.is_ready())),
            _ => {}
        }
    }
    let snapshot = pipeline.snapshot();
    let arrival = Instant::now();
    let endpoint = match find_endpoint(&snapshot, &head.method, &path) {
        Ok(endpoint) => endpoint,
        Err(nack) => {
            pipeline.record_nack(None, &nack);
            return Ok(response::nack(&nack));
        }
    };
    let mut timer = pin!(sleep_until(arrival + endpoint.request_timeout));
    let mut push =
        Push { pipeline: &pipeline, max_body, snapshot: &snapshot, endpoint, arrival, only_route: None };
    let RoutedPush { route, admitted, authorization } =
        match push.receive(&head, &path, &mut payload, timer.as_mut()).await {
            Ok(received) => received,
            Err(nack) => {
                match push.only_route {
                    Some(route) => pipeline.record_early_nack(route, &nack, arrival),
                    None => pipeline.record_nack(None, &nack),
                }
                return Ok(response::nack(&nack));
            }
        };
    let parent =
        pipeline.telemetry.tracer.as_ref().and_then(|_| head.headers.get("traceparent")?.to_str().ok());
    let parent = parent.map(Box::from);
    // The next request then reuses their memory while it is in the processor's cache.
    drop(path);
    head.headers.clear();
    drop((head, payload));
    let result = pipeline.process(route, admitted, authorization, parent, timer).await;
    Ok(result.map_or_else(|nack| response::nack(&nack), response::ack))
}

fn find_endpoint<'a>(
    snapshot: &'a ConfigSnapshot,
    method: &Method,
    path: &str,
) -> Result<&'a Endpoint, Nack> {
    match snapshot.router.endpoint(path) {
        None => Err(Nack::new(Reason::NoRoute, "no route has this path").with_detail(format!("{path:?}"))),
        Some(_) if method != Method::POST => Err(Nack::new(Reason::WrongMethod, "a push is a POST")),
        Some(endpoint) => Ok(endpoint),
    }
}

/// A request whose route is not yet known.
struct Push<'a> {
    pipeline: &'a Pipeline,
    max_body: usize,
    snapshot: &'a ConfigSnapshot,
    endpoint: &'a Endpoint,
    arrival: Instant,
    /// The path's only route, set once the sender is known to be one of its accounts, so that an unauthorized sender
    /// cannot change the route's state.
    only_route: Option<&'a Route>,
}

struct RoutedPush<'a> {
    route: &'a Route,
    admitted: AdmittedMessage,
    /// Whether the sender may use `route`.
    authorization: Result<(), Nack>,
}

impl<'a> Push<'a> {
    /// Authenticates the sender, reads the message and finds its route.
    async fn receive(
        &mut self,
        head: &RequestHead,
        path: &str,
        payload: &mut Payload,
        mut timer: Pin<&mut Sleep>,
    ) -> Result<RoutedPush<'a>, Nack> {
        let snapshot = self.snapshot;
        let endpoint = self.endpoint;
        let headers = &head.headers;
        let header = |name: &str| headers.get(name).map(|value| value.as_bytes());
        let sender = run_with_timer(
            timer.as_mut(),
            pin!(snapshot.authenticator.identify(header, (self.arrival, Timestamp::now()))),
        )
        .await
        .ok_or_else(|| {
            Nack::new(Reason::NoKeys, "the signing keys were not fetched before the deadline")
        })??;
        self.authorize_for_endpoint(sender.as_ref())?;

        let body::Body { bytes: body, permit } = body::Reader {
            limiter: &self.pipeline.limiter,
            account: snapshot.account(sender.as_ref().map(|sender| sender.email.as_str())),
            endpoint,
            max_body: self.max_body,
        }
        .read(headers, payload, timer)
        .await?;
        let token_header = &snapshot.authenticator.settings().header;
        let message =
            Box::new(format::read(endpoint.format, format::Request { path, headers, token_header }, body)?);

        let route = snapshot.router.route(endpoint, message.subscription.as_deref()).ok_or_else(|| {
            let detail = match &message.subscription {
                Some(name) => format!("{name:?} on {path:?}; add it to a route's subscriptions"),
                None => format!("the push names none, and every route on {path:?} lists some"),
            };
            Nack::new(Reason::NoRoute, "no route takes this subscription").with_detail(detail)
        })?;
        let settings = &route.settings;
        let authorization = sender.map_or(Ok(()), |sender| {
            sender.authorize(&settings.audiences, settings.accounts.contains(&sender.email))
        });
        Ok(RoutedPush { route, admitted: AdmittedMessage::new(message, permit, self.arrival), authorization })
    }

    /// Checks that the sender suits some route of the path.
    fn authorize_for_endpoint(&mut self, sender: Option<&Arc<Identity>>) -> Result<(), Nack> {
        let allowed = sender.and_then(|sender| self.endpoint.accounts.get(&sender.email));
        if sender.is_none() || allowed.is_some() {
            self.only_route = self.snapshot.router.only_route(self.endpoint).map(|route| &**route);
        }
        sender.map_or(Ok(()), |sender| {
            let is_listed = allowed.is_some_and(|audiences| sender.is_for(audiences));
            sender.authorize(&self.endpoint.audiences, is_listed)
        })
    }
}
