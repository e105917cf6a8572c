//! `pushweir demo`: the real receiver and the push model in one process, with throwaway keys.

use std::fs;
use std::future::pending;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use futures_util::stream;
use jiff::Timestamp;

use super::{Context, Failure, interrupted, say};
use crate::app::App;
use crate::config::Config;
use crate::encoding::base64;
use crate::message::Message;
use crate::settings::{Environment, Source};
use crate::tools::simulator::{Answer, Credentials, HttpEndpoint, Issuer, Subscription, Transport};

const CONFIG: &str = include_str!("demo.toml");
const MORE_ROUTES: &str = include_str!("demo-stay.toml");
const AUDIENCE: &str = "https://hooks.example.com/push";
const ACCOUNT: &str = "push@demo.example";
const SUBSCRIPTION: &str = "projects/demo/subscriptions/orders";
const ORDERS: usize = 1000;

#[derive(clap::Args)]
pub(super) struct Args {
    /// Keep the receiver up until Ctrl-C, with traffic for its console, and print a curl command for it
    #[arg(long)]
    stay: bool,
}

pub(super) async fn run(args: Args, context: &Context) -> Result<(), Failure> {
    let interrupt = interrupted()?;
    let directory = tempfile::Builder::new().prefix("pushweir-demo-").tempdir()?;
    let issuer = Arc::new(Issuer::generate().map_err(Failure::running)?);
    let path = directory.path().join("pushweir.toml");
    fs::write(&path, CONFIG)?;
    fs::write(directory.path().join("keys.json"), issuer.key_set().to_string())?;
    let load = |path| {
        Ok::<_, Failure>(Config::load(&[Source::file(path)?], &Environment::default(), &context.registry)?)
    };
    let app = App::open(load(&path)?).await.map_err(Failure::running)?;
    let server = app.listen().map_err(Failure::running)?;
    let console = server.admin_address().map(|address| format!("http://{address}")).unwrap_or_default();

    let demo = Demo { url: format!("http://{}/push", server.address()), issuer, directory: directory.path() };
    let mut result = Ok(());
    let script = async {
        let tour = async {
            demo.tour().await?;
            if !args.stay {
                return Ok(say!(
                    "Next: `pushweir demo --stay` shows the console, and `pushweir serve --help` starts a real one."
                )?);
            }
            fs::write(&path, format!("{CONFIG}\n{}", MORE_ROUTES.replace("@ADMIN@", &console)))?;
            app.reload(load(&path)?).await.map_err(Failure::running)?;
            demo.invite(&console)?;
            demo.keep_busy().await
        };
        tokio::select! {
            ended = tour => result = ended,
            () = interrupt => {}
        }
    };
    server.run(script).await?;
    result
}

struct Demo<'a> {
    url: String,
    issuer: Arc<Issuer>,
    directory: &'a Path,
}

impl Demo<'_> {
    async fn tour(&self) -> Result<(), Failure> {
        say!("pushweir is listening on {}, and trusts a key made just now.\n", self.url)?;
        let endpoint = self.endpoint(&self.issuer, ACCOUNT)?;
        let orders = stream::iter((1..=ORDERS).map(order));
        let report = Subscription { max_attempts: Some(5), max_window: 200, ..Subscription::default() }
            .run(orders, |message| endpoint.push(message), |_| {}, pending())
            .await;
        let (stored, rows) = self.query().map_err(Failure::running)?;
        say!("1. {ORDERS} signed pushes, each acked only after its row was committed to SQLite:\n")?;
        report.to_string().lines().try_for_each(|line| say!("   {line}"))?;
        say!("\n   The table orders has {stored} rows, such as:\n{rows}\n")?;

        let broken =
            endpoint.push(&Message { data: "{\"id\": 1001, \"total\": ".into(), ..order(ORDERS + 1) }).await;
        let rejects = fs::read_to_string(self.directory.join("rejects.ndjson"))?;
        say!("2. A payload that is not JSON is quarantined, so that it holds up nothing: {}", broken.kind())?;
        say!("   {}\n", first_line(&rejects))?;

        let forger = Arc::new(Issuer::generate().map_err(Failure::running)?);
        let forged = self.endpoint(&forger, ACCOUNT)?.push(&order(0)).await;
        let stranger = self.endpoint(&self.issuer, "someone@elsewhere.example")?.push(&order(0)).await;
        say!("3. A token signed with another key:\n   {}", describe(&forged))?;
        say!("   A good token of an account that is not on the list:\n   {}\n", describe(&stranger))?;

        let counts = (report.acks as usize, stored as usize, rejects.lines().count());
        if counts != (ORDERS, ORDERS, 1) || !broken.is_ack() || forged.is_ack() || stranger.is_ack() {
            return Err(Failure::running("the demo did not go as it should"));
        }
        Ok(())
    }

    /// The number of rows, and the first few.
    fn query(&self) -> rusqlite::Result<(u32, String)> {
        let first = "SELECT group_concat(format('   id %d  item %-7s total %s  region %s', id, item, total, region), char(10)) \
                     FROM (SELECT * FROM orders ORDER BY id LIMIT 3)";
        let database = rusqlite::Connection::open(self.directory.join("orders.db"))?;
        database.query_row(&format!("SELECT count(*), ({first}) FROM orders"), [], |row| row.try_into())
    }

    fn invite(&self, console: &str) -> Result<(), Failure> {
        let mut claims = Issuer::claims(AUDIENCE, ACCOUNT);
        claims["exp"] = (Timestamp::now().as_second() + 24 * 3600).into();
        let token = self.issuer.sign(&claims).map_err(Failure::running)?;
        let data = base64::encode(br#"{"id":7}"#);
        let body = format!(r#"{{"message":{{"data":"{data}"}},"subscription":"{SUBSCRIPTION}"}}"#);
        say!("The console, with some traffic and a failing route: {console}\n")?;
        say!("Push one yourself:\n\ncurl -i {} -H 'Authorization: Bearer {token}' -d '{body}'\n", self.url)?;
        Ok(say!("The configuration and the records are in {} until Ctrl-C.", self.directory.display())?)
    }

    /// Sends a little for each route, for an hour at most, so that a forgotten demo fills no disk.
    async fn keep_busy(&self) -> Result<(), Failure> {
        let endpoint = self.endpoint(&self.issuer, ACCOUNT)?;
        let mut number = ORDERS + 1;
        let mut ticks = tokio::time::interval(Duration::from_millis(250));
        for tick in 0..4 * 3600 {
            ticks.tick().await;
            let wave = (f64::from(tick) / 30.0).sin();
            let volumes = [("orders", 3.0 - wave), ("clicks-web", 9.0 + 5.0 * wave), ("invoices", 0.6)];
            let names = volumes.map(|(name, mean)| {
                vec![name; (mean * (0.7 + 0.6 * fastrand::f64()) + fastrand::f64()) as usize]
            });
            let pushes = names.concat().into_iter().map(|name| {
                number += 1;
                let mut message = Message {
                    subscription: Some(format!("projects/demo/subscriptions/{name}")),
                    ..order(number)
                };
                if number.is_multiple_of(149) {
                    message.data = "<order>not JSON</order>".into();
                }
                endpoint.push(&message)
            });
            join_all(pushes).await;
        }
        pending().await
    }

    fn endpoint(&self, issuer: &Arc<Issuer>, account: &str) -> Result<HttpEndpoint, Failure> {
        let credentials =
            Credentials { issuer: Arc::clone(issuer), audience: AUDIENCE.into(), account: account.into() };
        HttpEndpoint::new(&self.url, &Transport::default(), Some(credentials)).map_err(Failure::running)
    }
}

fn order(number: usize) -> Message {
    let item = ["kettle", "lamp", "rug", "teapot"][number % 4];
    let data = format!(r#"{{"id":{number},"item":"{item}","total":{}.50}}"#, 10 + number * 7 % 90);
    Message {
        publish_time: Timestamp::from_millisecond(Timestamp::now().as_millisecond()).ok(),
        subscription: Some(SUBSCRIPTION.into()),
        attributes: [("region".into(), ["eu", "us"][number % 2].into())].into(),
        ..Message::new(Some(number.to_string()), data)
    }
}

fn first_line(text: &str) -> &str {
    text.lines().next().unwrap_or_default()
}

fn describe(answer: &Answer) -> String {
    match answer {
        Answer::Status(status, body) => format!("{status} {body}"),
        other => other.kind(),
    }
}
