//! A connection without TLS. actix-web would hand HTTP/2 the bare socket, which it reads only 8 KiB at a time.

use std::io::{self, Cursor};

use actix_http::Protocol;
use tokio::io::{AsyncReadExt, BufReader, Chain, Join, join};
use tokio::net::TcpStream;
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};

/// How HTTP/2's preface begins. No HTTP/1 request does.
const PREFACE: [u8; 4] = *b"PRI ";
const HTTP2_BUFFER: usize = 64 << 10;
/// Every read bypasses a buffer of this size. HTTP/1 has a connection for each request in flight, so a buffer would
/// only cost memory.
const NO_BUFFER: usize = 1;

pub(super) type Connection = Join<BufReader<Chain<Cursor<[u8; 4]>, OwnedReadHalf>>, OwnedWriteHalf>;

/// Waits for the first bytes, which name the protocol. The connection gives them again.
pub(super) async fn accept(stream: TcpStream) -> io::Result<(Connection, Protocol)> {
    stream.set_nodelay(true)?;
    let (mut reader, writer) = stream.into_split();
    let mut start = [0; 4];
    reader.read_exact(&mut start).await?;
    let is_http2 = start == PREFACE;
    let protocol = if is_http2 { Protocol::Http2 } else { Protocol::Http1 };
    let buffer = if is_http2 { HTTP2_BUFFER } else { NO_BUFFER };
    Ok((join(BufReader::with_capacity(buffer, Cursor::new(start).chain(reader)), writer), protocol))
}

#[cfg(test)]
mod tests {
    use std::pin::pin;

    use futures_util::FutureExt;
    use tokio::io::AsyncWriteExt;
    use tokio::net::TcpListener;

    use super::*;

    #[tokio::test]
    async fn the_protocol_is_told_however_the_first_bytes_are_split_and_none_is_lost() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        for (line, expected) in [("PRI * HTTP/2.0", Protocol::Http2), ("PRINT / HTTP/1.1", Protocol::Http1)] {
            for split in 1..PREFACE.len() {
                let mut client = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
                client.write_all(&line.as_bytes()[..split]).await.unwrap();
                let (stream, _) = listener.accept().await.unwrap();
                stream.readable().await.unwrap();
                let mut accepting = pin!(accept(stream));
                assert!(accepting.as_mut().now_or_never().is_none());
                client.write_all(&line.as_bytes()[split..]).await.unwrap();
                drop(client);
                let (mut connection, protocol) = accepting.await.unwrap();
                let mut read = String::new();
                connection.read_to_string(&mut read).await.unwrap();
                assert_eq!((protocol, read.as_str()), (expected, line));
            }
        }
    }
}
