//! A mock of the Hugging Face hub on loopback. It writes HTTP by hand, so that it can break off and
//! stall in the middle of a response.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use llm_dyno::units::Sha256;
use serde_json::{Value, json};
use sha1::Digest;

use crate::support::{Sandbox, split_gguf};

pub const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
pub const TOKEN: &str = "hf_topsecret";
pub const WEIGHTS: &str = "m-Q4_K_M.gguf";

/// A way in which the mock misbehaves for one request.
#[derive(Clone, Debug)]
pub enum Fault {
    /// Answers with this HTTP status.
    Status(u16),
    /// Answers 429 to every request for this many seconds, with the hub's `RateLimit` header.
    RateLimit(u64),
    /// Answers with a captive portal's login page, and the status 200.
    LoginPage,
    /// Sends half of the body, and closes the connection.
    CutBody,
    /// Sends the headers, and closes the connection.
    NoBody,
    /// Sends half of the body, and then nothing more.
    Stall,
    /// Sends the headers, and then nothing more.
    Silence,
    /// Flips one bit of the body.
    WrongBytes,
    /// Sends the whole file although only a range was asked for.
    IgnoresRange,
    /// Adds the header that marks a file as being in Xet, the hub's chunked storage.
    InXetStorage,
    /// Redirects a download, or the next page of the file list, to this address.
    Elsewhere(String),
}

/// The mock's only repository, which is named `o/r`, and what it has been asked so far.
pub struct State {
    pub files: BTreeMap<String, Vec<u8>>,
    pub branch: &'static str,
    pub commit: &'static str,
    /// Each fault is applied once, to the next GET request whose path contains the given text.
    pub faults: Vec<(&'static str, Fault)>,
    /// The request line and headers of each request, in lower case.
    requests: Vec<String>,
    rate_limited_until: Instant,
}

pub struct MockHub {
    pub address: String,
    pub state: Arc<Mutex<State>>,
}

impl MockHub {
    pub fn serving(files: BTreeMap<String, Vec<u8>>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let state = Arc::new(Mutex::new(State {
            files,
            branch: "main",
            commit: COMMIT,
            faults: Vec::new(),
            requests: Vec::new(),
            rate_limited_until: Instant::now(),
        }));
        let hub = Self {
            address: format!("http://{}", listener.local_addr().unwrap()),
            state: state.clone(),
        };
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let state = state.clone();
                std::thread::spawn(move || serve(&stream, &state));
            }
        });
        hub
    }

    /// Applies the fault to the next `times` GET requests whose path contains `path`.
    pub fn inject(&self, path: &'static str, fault: Fault, times: usize) {
        self.state.lock().unwrap().faults.extend(vec![(path, fault); times]);
    }

    /// Returns the requests that arrived since the last call, and forgets them.
    pub fn requests(&self) -> Vec<String> {
        std::mem::take(&mut self.state.lock().unwrap().requests)
    }
}

/// Serves the files of one of the sandbox's folders, and makes that the sandbox's hub.
pub fn connect(mut sandbox: Sandbox, folder: &str) -> (Sandbox, MockHub) {
    let mut files = BTreeMap::new();
    for path in sandbox.files(folder) {
        let name = path.strip_prefix(sandbox.path(folder)).unwrap().display().to_string();
        files.insert(name.replace('\\', "/"), std::fs::read(path).unwrap());
    }
    let hub = MockHub::serving(files);
    sandbox.variables = vec![
        ("HF_ENDPOINT", hub.address.clone()),
        ("HF_HUB_OFFLINE", "0".into()),
        ("HF_TOKEN", TOKEN.into()),
        ("HF_HUB_DOWNLOAD_TIMEOUT", "2".into()),
    ];
    (sandbox, hub)
}

/// Serves a repository with a Q4_K_M in one file and a Q8_0 in two shards.
pub fn gguf_repository() -> (Sandbox, MockHub) {
    let sandbox = Sandbox::with_model();
    sandbox.write(&format!("repo/{WEIGHTS}"), sandbox.read("m.gguf"));
    split_gguf(&sandbox.path("m.gguf"), &sandbox.path("repo/m-Q8_0"));
    connect(sandbox, "repo")
}

struct Answer {
    status: u16,
    headers: Vec<String>,
    body: Vec<u8>,
}

impl Answer {
    fn new(status: u16, body: impl Into<Vec<u8>>) -> Self {
        Self { status, headers: Vec::new(), body: body.into() }
    }

    fn json(body: Value) -> Self {
        Self::new(200, body.to_string())
    }

    fn with(mut self, header: impl Into<String>) -> Self {
        self.headers.push(header.into());
        self
    }
}

/// The first byte that a request's `Range` asks for.
fn range_start(head: &str) -> Option<usize> {
    let head = head.to_lowercase();
    let (_, range) = head.split_once("range: bytes=")?;
    range.split('-').next()?.parse().ok()
}

impl State {
    fn take_fault(&mut self, path: &str) -> Option<Fault> {
        let index = self.faults.iter().position(|(text, _)| path.contains(text))?;
        let (_, fault) = self.faults.remove(index);
        Some(fault)
    }

    fn answer(&mut self, head: &str, path: &str, fault: Option<&Fault>) -> Answer {
        if let Some(Fault::RateLimit(seconds)) = fault {
            self.rate_limited_until = Instant::now() + Duration::from_secs(*seconds);
        }
        if let Some(left) = self.rate_limited_until.checked_duration_since(Instant::now()) {
            return Answer::new(429, "")
                .with(format!("RateLimit: \"api\";r=0;t={}", left.as_secs()));
        }
        match fault {
            // The body echoes the request with its token, so that a test can check that the client
            // never prints such a body.
            Some(Fault::Status(code)) => Answer::new(*code, head).with("Retry-After: 0"),
            Some(Fault::LoginPage) => {
                Answer::new(200, "<html>Please log in</html>").with("Content-Type: text/html")
            }
            Some(Fault::Elsewhere(address)) if path.contains("/resolve/") => {
                Answer::new(302, "").with(format!("Location: {address}{path}"))
            }
            Some(Fault::Elsewhere(address)) => self.tree_page(path, address),
            Some(Fault::IgnoresRange) => self.route(path, None),
            Some(Fault::InXetStorage) => self.route(path, range_start(head)).with("X-Xet-Hash: 0"),
            _ => self.route(path, range_start(head)),
        }
    }

    /// Answers a request as the real hub would.
    fn route(&self, path: &str, range_start: Option<usize>) -> Answer {
        let Self { branch, commit, .. } = self;
        let file = path.strip_prefix(&format!("/o/r/resolve/{commit}/"));
        if let Some(content) = file.and_then(|name| self.files.get(name)) {
            return match range_start {
                Some(start) => Answer::new(206, &content[start..]),
                None => Answer::new(200, content.as_slice()),
            };
        }
        let call = path.strip_prefix("/api/models/o/r/").unwrap_or_default();
        if call == format!("revision/{branch}") || call == format!("revision/{commit}") {
            Answer::json(json!({ "sha": commit }))
        } else if call == "refs" {
            Answer::json(json!({ "branches": [{ "name": branch, "targetCommit": commit }] }))
        } else if call.starts_with("tree/") {
            self.tree_page(path, "")
        } else {
            Answer::new(404, "")
        }
    }

    /// Answers with a page of the file list. Each page has one file, and links to the next page on
    /// `host`.
    fn tree_page(&self, path: &str, host: &str) -> Answer {
        let number = path.split_once("cursor=").map_or(0, |(_, number)| number.parse().unwrap());
        let (name, content) = self.files.iter().nth(number).unwrap();
        let size = content.len();
        let git_blob = [format!("blob {size}\0").as_bytes(), content].concat();
        let oid = hex::encode(sha1::Sha1::digest(git_blob));
        let mut entry = json!({ "type": "file", "path": name, "oid": oid, "size": size });
        if !name.ends_with(".json") {
            entry["lfs"] = json!({ "oid": Sha256::of(content), "size": size });
        }
        let page = Answer::json(json!([entry]));
        if number + 1 == self.files.len() {
            return page;
        }
        let next = format!("{host}/api/models/o/r/tree/{}?cursor={}", self.commit, number + 1);
        page.with(format!("Link: <{next}>; rel=\"next\""))
    }
}

/// Answers the one request of a connection.
fn serve(mut stream: &TcpStream, state: &Mutex<State>) -> std::io::Result<()> {
    let lines = BufReader::new(stream).lines().map_while(Result::ok);
    let head = Vec::from_iter(lines.take_while(|line| !line.is_empty())).join("\n");
    let is_get = head.starts_with("GET");
    let path = head.split(' ').nth(1).unwrap_or_default();

    let mut state = state.lock().unwrap();
    state.requests.push(head.to_lowercase());
    let fault = if is_get { state.take_fault(path) } else { None };
    let Answer { status, headers, mut body } = state.answer(&head, path, fault.as_ref());
    drop(state);

    let length = body.len();
    let headers: String = headers.iter().map(|header| format!("{header}\r\n")).collect();
    write!(
        stream,
        "HTTP/1.1 {status} X\r\nConnection: close\r\nContent-Length: {length}\r\n{headers}\r\n"
    )?;
    match fault {
        Some(Fault::CutBody | Fault::Stall) => body.truncate(length / 2),
        Some(Fault::NoBody | Fault::Silence) => body.clear(),
        Some(Fault::WrongBytes) => body[100] ^= 1,
        _ => {}
    }
    if is_get {
        stream.write_all(&body)?;
    }
    if matches!(fault, Some(Fault::Stall | Fault::Silence)) {
        // This returns when the client gives up.
        stream.read_to_end(&mut Vec::new())?;
    }
    Ok(())
}
