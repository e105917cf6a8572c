use std::sync::Arc;
use std::time::Duration;

use tokio_util::sync::CancellationToken;

use crate::app::App;
use crate::config::Config;
use crate::message::{Acked, Cause, Message, Reason, Record};
use crate::settings::{Environment, Source};
use crate::sink::{Invalid, Outcome, Registry, Setup, Sink, Written};

/// Its `encode` panics on the payload "panic", except as a quarantine.
struct PanickingSink;

#[derive(serde::Deserialize)]
struct NoSettings {}

impl Sink for PanickingSink {
    type Config = NoSettings;
    type Item = Vec<u8>;

    fn new(_: NoSettings, _: &mut Setup<'_>) -> Result<Self, Invalid> {
        Ok(Self)
    }

    fn encode(&self, record: &Record<'_>) -> Result<Vec<u8>, Cause> {
        assert!(record.fault.is_some() || record.body != b"panic", "secret payload");
        Ok(record.body.into())
    }

    async fn write(&self, _: Vec<Arc<Vec<u8>>>) -> Written {
        Outcome::Stored.into()
    }
}

#[tokio::test]
async fn a_panic_in_encode_nacks_one_message_and_releases_all_that_it_held() {
    let text = "auth.mode = 'none'\nserver.listen = '127.0.0.1:0'\n\
                [[routes]]\nname = 'main'\nsinks = ['out']\nquarantine = 'bad'\nmax_outstanding_messages = 1\n\
                [sinks.out]\ntype = 'panicking'\n[sinks.bad]\ntype = 'panicking'";
    let registry = Registry::builtin().with::<PanickingSink>("panicking");
    let config = Config::load(&[Source::text("test", text)], &Environment::default(), &registry).unwrap();
    let app = App::open(config).await.unwrap();
    let stop = CancellationToken::new();
    // As a pull stream submits them.
    let submit = async |data: &'static str| {
        let build_message =
            || Message { ordering_key: Some("key".into()), ..Message::new(Some("1".into()), data) };
        app.pipeline().submit_with_retry("main", build_message, Duration::from_secs(20), &stop).await
    };
    let nack = submit("panic").await.unwrap_err();
    assert_eq!(nack.reason, Reason::Unusable);
    assert!(nack.explanation().contains("panicked") && !nack.explanation().contains("secret"), "{nack:?}");
    assert_eq!(submit("good").await.unwrap().kind(), Acked::Stored);
}
