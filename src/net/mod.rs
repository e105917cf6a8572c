//! Makes the project's own HTTP clients, so that none follows a redirect or reads a reply without bound.

pub(crate) mod backoff;

use std::error::Error;
use std::fmt;
use std::net::IpAddr;
use std::time::Duration;

use reqwest::{Certificate, Client, ClientBuilder, Response, Url, redirect};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// Shorter than the 5 s after which many servers close an idle connection.
const IDLE_TIMEOUT: Duration = Duration::from_secs(4);

/// A client for `url`. `roots`, if there are any, replace the system's certificate authorities.
pub(crate) fn client(url: &Url, roots: Vec<Certificate>) -> ClientBuilder {
    #[expect(clippy::disallowed_methods, reason = "this is the one place")]
    let mut builder = Client::builder()
        // A redirect turns a POST into a GET, and a login page's 200 would be taken for delivery.
        .redirect(redirect::Policy::none())
        .connect_timeout(CONNECT_TIMEOUT)
        .pool_idle_timeout(IDLE_TIMEOUT)
        .user_agent(concat!("pushweir/", env!("CARGO_PKG_VERSION")));
    // Loading the system's roots is slow, and fails where there are none.
    if url.scheme() == "http" || !roots.is_empty() {
        builder = builder.tls_certs_only(roots);
    }
    if is_loopback(url) { builder.no_proxy() } else { builder }
}

pub(crate) fn is_loopback(url: &Url) -> bool {
    url.host_str().is_some_and(is_loopback_host)
}

pub(crate) fn is_loopback_host(host: &str) -> bool {
    host.eq_ignore_ascii_case("localhost")
        || host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
}

/// The reply's body, cut after `limit` bytes.
pub(crate) async fn read(response: &mut Response, limit: usize) -> reqwest::Result<Vec<u8>> {
    let mut body = Vec::new();
    while body.len() < limit
        && let Some(chunk) = response.chunk().await?
    {
        body.extend_from_slice(&chunk[..chunk.len().min(limit - body.len())]);
    }
    Ok(body)
}

/// A failed request, without its URL, which may hold a secret. It is displayed with its causes.
#[derive(Debug, thiserror::Error)]
pub(crate) struct RequestError(#[source] reqwest::Error);

impl From<reqwest::Error> for RequestError {
    fn from(error: reqwest::Error) -> Self {
        Self(error.without_url())
    }
}

impl fmt::Display for RequestError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&chain(&self.0))?;
        if is_plaintext_reply(&self.0) { f.write_str("; the server does not speak TLS") } else { Ok(()) }
    }
}

/// Whether a TLS handshake was answered with something that is not TLS.
fn is_plaintext_reply(error: &(dyn Error + 'static)) -> bool {
    use rustls::{Error::InvalidMessage, InvalidMessage::InvalidContentType};
    // `io::Error::source` skips the error that it wraps.
    let inner = match error.downcast_ref::<std::io::Error>() {
        Some(error) => error.get_ref().map(|inner| inner as &(dyn Error + 'static)),
        None => error.source(),
    };
    matches!(error.downcast_ref(), Some(InvalidMessage(InvalidContentType)))
        || inner.is_some_and(is_plaintext_reply)
}

/// The text of a [`RequestError`].
pub(crate) fn describe(error: reqwest::Error) -> String {
    RequestError::from(error).to_string()
}

/// The error and those of its causes that it does not already quote.
pub(crate) fn chain(error: &(dyn Error + 'static)) -> String {
    let causes = std::iter::successors(error.source(), |&error| error.source()).map(ToString::to_string);
    causes.fold(
        error.to_string(),
        |text, cause| if text.contains(&cause) { text } else { format!("{text}: {cause}") },
    )
}

#[cfg(test)]
mod tests {
    use tokio::io::AsyncWriteExt;

    use super::*;

    #[tokio::test]
    async fn a_plaintext_reply_to_https_is_named_and_the_url_is_not() {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = Url::parse(&format!("https://{}/secret", listener.local_addr().unwrap())).unwrap();
        let certificate = rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap().cert;
        let roots = vec![Certificate::from_der(certificate.der()).unwrap()];
        let request = client(&url, roots).build().unwrap().get(url).send();
        let reply = async {
            let (mut stream, _) = listener.accept().await.unwrap();
            stream.write_all(b"HTTP/1.1 400 Bad Request\r\n\r\n").await.unwrap();
            stream
        };
        let (response, _stream) = tokio::join!(request, reply);
        let text = describe(response.unwrap_err());
        assert!(text.ends_with("the server does not speak TLS") && !text.contains("secret"), "{text}");
    }
}
