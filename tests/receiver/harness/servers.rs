//! The servers of `tests/servers/install`, each started for one test.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::process::CommandExt;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::Duration;

use serde_json::{Value, json};
use tempfile::TempDir;

use super::{Reply, Request};

/// A program that is killed when this is dropped.
pub(crate) struct Running(pub(crate) Child);

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// Different from each other.
pub(crate) fn free_ports<const N: usize>() -> [u16; N] {
    [(); N].map(|()| TcpListener::bind("127.0.0.1:0").unwrap()).map(|port| port.local_addr().unwrap().port())
}

/// A helper program that takes commands as lines of JSON.
pub(crate) struct Fake {
    pub(crate) address: String,
    program: Running,
    answers: BufReader<ChildStdout>,
}

impl Fake {
    pub(super) fn start(command: &mut Command) -> Self {
        let mut program =
            Running(command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().expect("it is installed"));
        let mut fake = Self {
            address: String::new(),
            answers: BufReader::new(program.0.stdout.take().unwrap()),
            program,
        };
        fake.address = fake.answer().as_str().unwrap().into();
        fake
    }

    #[cfg(feature = "bigquery")]
    pub(crate) fn bigquery() -> Self {
        Self::start(Command::new("python3").arg(super::project_path("tests/servers/bigquery.py")))
    }

    pub(crate) fn ask(&mut self, order: Value) -> Value {
        writeln!(self.program.0.stdin.as_mut().unwrap(), "{order}").unwrap();
        self.answer()
    }

    fn answer(&mut self) -> Value {
        let mut line = String::new();
        self.answers.read_line(&mut line).unwrap();
        serde_json::from_str(&line).expect("the fake answers")
    }

    #[cfg(feature = "bigquery")]
    pub(crate) fn fault(&mut self, fault: &str) {
        self.ask(json!({ "do": "fault", "fault": fault }));
    }
}

/// A real server that speaks HTTP.
pub(crate) struct Server {
    pub(crate) address: String,
    _program: Running,
    _folder: TempDir,
}

pub(crate) const S3_KEYS: &str = "access_key_id = 'id'\nsecret_access_key = 'secret'";

impl Server {
    /// With the bucket `bucket`, which anyone may read and only [`S3_KEYS`] may write.
    pub(crate) async fn seaweed() -> Self {
        let (folder, ports) = (tempfile::tempdir().unwrap(), free_ports::<8>());
        let identities = json!({ "identities": [
            { "name": "writer", "credentials": [{ "accessKey": "id", "secretKey": "secret" }], "actions": ["Admin", "Read", "List", "Write"] },
            { "name": "anonymous", "actions": ["Read", "List"] },
        ]});
        std::fs::write(folder.path().join("s3.json"), identities.to_string()).unwrap();
        let mut command = Command::new("weed");
        command.args([
            "server",
            "-dir=.",
            "-ip=127.0.0.1",
            "-ip.bind=127.0.0.1",
            "-master.telemetry=false",
            "-master.peers=none",
        ]);
        command.args([
            "-s3",
            "-s3.config=s3.json",
            "-s3.port.iceberg=0",
            "-master.volumeSizeLimitMB=64",
            "-volume.max=100",
        ]);
        for (part, ports) in ["s3", "filer", "master", "volume"].into_iter().zip(ports.chunks(2)) {
            command.args([format!("-{part}.port={}", ports[0]), format!("-{part}.port.grpc={}", ports[1])]);
        }
        let server = Self::start(&mut command, folder, ports[0]).await;
        let filer = format!("127.0.0.1:{}", ports[2]);
        assert_eq!(call(&filer, "POST /buckets/bucket/", "").unwrap().0, 201);
        // Left to make volumes by itself, it holds back writes for its first 15 s.
        let master = format!("127.0.0.1:{}", ports[4]);
        assert_eq!(call(&master, "GET /vol/grow?collection=bucket&count=8", "").unwrap().0, 200);
        server
    }

    pub(crate) async fn opensearch() -> Self {
        let (folder, [http, transport]) = (tempfile::tempdir().unwrap(), free_ports());
        let path = folder.path().display();
        std::fs::write(
            folder.path().join("jvm.options"),
            "-Xmx512m\n-XX:TieredStopAtLevel=1\n-javaagent:agent/opensearch-agent.jar\n",
        )
        .unwrap();
        std::fs::write(folder.path().join("log4j2.properties"), "rootLogger.level = off\n").unwrap();
        let settings = format!(
            "discovery.type: single-node\nnetwork.host: 127.0.0.1\nhttp.port: {http}\ntransport.port: {transport}\n\
             path.data: {path}/data\npath.logs: {path}/logs\ncluster.routing.allocation.disk.threshold_enabled: false\n"
        );
        std::fs::write(folder.path().join("opensearch.yml"), settings).unwrap();
        let mut command = Command::new("opensearch");
        command.env("OPENSEARCH_PATH_CONF", folder.path()).env("OPENSEARCH_TMPDIR", folder.path());
        // It refuses to run as root.
        if rustix::process::geteuid().is_root() {
            std::os::unix::fs::chown(folder.path(), Some(65534), Some(65534)).unwrap();
            command.uid(65534).gid(65534);
        }
        let server = Self::start(&mut command, folder, http).await;
        server.json("GET /_cluster/health?wait_for_status=yellow", "");
        server
    }

    pub(super) async fn start(command: &mut Command, folder: TempDir, port: u16) -> Self {
        let log =
            || std::fs::File::options().create(true).append(true).open(folder.path().join("log")).unwrap();
        let program = command.current_dir(folder.path()).stdout(log()).stderr(log()).spawn();
        let (mut program, address) =
            (Running(program.expect("it is installed")), format!("127.0.0.1:{port}"));
        let answers = async {
            while !call(&address, "GET /", "").is_ok_and(|(status, _)| status < 500)
                && program.0.try_wait().unwrap().is_none()
            {
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        };
        let is_up = tokio::time::timeout(Duration::from_secs(180), answers).await.is_ok()
            && program.0.try_wait().unwrap().is_none();
        assert!(is_up, "{}", std::fs::read_to_string(folder.path().join("log")).unwrap());
        Self { address, _program: program, _folder: folder }
    }

    /// `request` is a method and a path.
    pub(crate) fn bytes(&self, request: &str, body: &str) -> Vec<u8> {
        let (status, answer) = call(&self.address, request, body).unwrap();
        assert!(status < 300, "{request}: {status} {}", String::from_utf8_lossy(&answer));
        answer
    }

    pub(crate) fn json(&self, request: &str, body: &str) -> Value {
        serde_json::from_slice(&self.bytes(request, body)).unwrap()
    }

    /// Passes a request on, for a mock that stands in front.
    pub(crate) fn relay(&self) -> impl Fn(&Request) -> Reply + Send + use<> {
        let address = self.address.clone();
        move |request| {
            let headers = request
                .headers
                .iter()
                .filter(|(name, _)| !["content-encoding", "content-length"].contains(&name.as_str()));
            let head = headers
                .fold(format!("{} {} HTTP/1.1\r\n", request.method, request.path), |head, (name, value)| {
                    format!("{head}{name}: {value}\r\n")
                });
            Reply::Raw(exchange(&address, &head, &request.body).unwrap())
        }
    }
}

fn exchange(address: &str, head: &str, body: &[u8]) -> std::io::Result<Vec<u8>> {
    let (mut stream, mut answer) = (TcpStream::connect(address)?, Vec::new());
    stream.set_read_timeout(Some(Duration::from_secs(60)))?;
    stream.write_all(
        &[format!("{head}Connection: close\r\nContent-Length: {}\r\n\r\n", body.len()).as_bytes(), body]
            .concat(),
    )?;
    // The Pub/Sub emulator ignores `Connection: close`, so the end of the stream cannot be waited for.
    let mut buffer = vec![0; 64 << 10];
    while parse_response_length(&answer).is_none_or(|length| answer.len() < length) {
        match stream.read(&mut buffer)? {
            0 => break,
            byte_count => answer.extend(&buffer[..byte_count]),
        }
    }
    Ok(answer)
}

/// The length of the head and the body, once `received` has a whole head with a `Content-Length`.
fn parse_response_length(received: &[u8]) -> Option<usize> {
    let mut headers = [httparse::EMPTY_HEADER; 64];
    let mut response = httparse::Response::new(&mut headers);
    let httparse::Status::Complete(head_length) = response.parse(received).ok()? else { return None };
    let header = response.headers.iter().find(|header| header.name.eq_ignore_ascii_case("content-length"))?;
    Some(head_length + str::from_utf8(header.value).ok()?.parse::<usize>().ok()?)
}

/// HTTP/1.0, so that the answer is not in chunks.
pub(super) fn call(address: &str, request: &str, body: &str) -> std::io::Result<(u16, Vec<u8>)> {
    let kind = if body.is_empty() { "" } else { "Content-Type: application/json\r\n" };
    let mut answer =
        exchange(address, &format!("{request} HTTP/1.0\r\nHost: {address}\r\n{kind}"), body.as_bytes())?;
    let end =
        answer.windows(4).position(|bytes| bytes == b"\r\n\r\n").ok_or(std::io::ErrorKind::UnexpectedEof)?;
    Ok((String::from_utf8_lossy(&answer[9..12]).parse().unwrap(), answer.split_off(end + 4)))
}

/// The rows of a query, as DuckDB prints their values, with `|` between them.
#[cfg(feature = "parquet")]
pub(crate) fn duckdb(folder: &std::path::Path, query: &str) -> Vec<String> {
    let script = "import duckdb, sys\n\
                  db = duckdb.connect(config={'autoinstall_known_extensions': False})\n\
                  db.sql(\"SET TimeZone = 'UTC'\")\n\
                  for row in db.sql(f'SELECT COLUMNS(*)::text FROM ({sys.argv[1]})').fetchall(): print(*row, sep='|')";
    let output = Command::new("python3").args(["-c", script, query]).current_dir(folder).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().lines().map(Into::into).collect()
}
