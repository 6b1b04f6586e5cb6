//! A stand-in for the hub on loopback. It speaks HTTP itself, so that it can break off and stall.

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

#[derive(Clone, Debug)]
pub enum Trouble {
    Status(u16),
    /// Answers 429 to every request for this many seconds, and says so as the hub does.
    RateLimit(u64),
    /// A captive portal's page, with the status 200.
    LoginPage,
    /// Sends half of the body, and closes the connection.
    CutBody,
    /// Sends the headers, and closes the connection.
    NoBody,
    /// Sends half of the body, and then nothing more.
    Stall,
    /// Sends the headers, and then nothing more.
    Silence,
    WrongBytes,
    IgnoresRange,
    /// Marks the file as one in Xet storage, in this answer only.
    InXetStorage,
    /// Sends downloads and further pages to this address.
    Elsewhere(String),
}

/// The one repository, `o/r`.
pub struct State {
    pub files: BTreeMap<String, Vec<u8>>,
    pub branch: &'static str,
    pub commit: &'static str,
    /// Each happens once, to the next GET whose path holds the text.
    pub troubles: Vec<(&'static str, Trouble)>,
    /// The head of each request, in lower case.
    requests: Vec<String>,
    rate_limited_until: Instant,
}

pub struct StandIn {
    pub address: String,
    pub state: Arc<Mutex<State>>,
}

impl StandIn {
    pub fn serving(files: BTreeMap<String, Vec<u8>>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let state = Arc::new(Mutex::new(State {
            files,
            branch: "main",
            commit: COMMIT,
            troubles: Vec::new(),
            requests: Vec::new(),
            rate_limited_until: Instant::now(),
        }));
        let stand_in = Self {
            address: format!("http://{}", listener.local_addr().unwrap()),
            state: state.clone(),
        };
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let state = state.clone();
                std::thread::spawn(move || serve(&stream, &state));
            }
        });
        stand_in
    }

    pub fn suffer(&self, path: &'static str, trouble: Trouble, times: usize) {
        self.state.lock().unwrap().troubles.extend(vec![(path, trouble); times]);
    }

    /// The requests since this was last asked.
    pub fn requests(&self) -> Vec<String> {
        std::mem::take(&mut self.state.lock().unwrap().requests)
    }
}

/// Serves the files of one of the sandbox's folders, and makes that the sandbox's hub.
pub fn connect(mut sandbox: Sandbox, folder: &str) -> (Sandbox, StandIn) {
    let mut files = BTreeMap::new();
    for path in sandbox.files(folder) {
        let name = path.strip_prefix(sandbox.path(folder)).unwrap().display().to_string();
        files.insert(name.replace('\\', "/"), std::fs::read(path).unwrap());
    }
    let hub = StandIn::serving(files);
    sandbox.variables = vec![
        ("HF_ENDPOINT", hub.address.clone()),
        ("HF_HUB_OFFLINE", "0".into()),
        ("HF_TOKEN", TOKEN.into()),
        ("HF_HUB_DOWNLOAD_TIMEOUT", "2".into()),
    ];
    (sandbox, hub)
}

/// A repository with a whole Q4_K_M and a split Q8_0.
pub fn gguf_repository() -> (Sandbox, StandIn) {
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
    head.to_lowercase().split_once("range: bytes=")?.1.split('-').next()?.parse().ok()
}

impl State {
    fn take_trouble(&mut self, path: &str) -> Option<Trouble> {
        let index = self.troubles.iter().position(|(text, _)| path.contains(text))?;
        Some(self.troubles.remove(index).1)
    }

    fn answer(&mut self, head: &str, path: &str, trouble: Option<&Trouble>) -> Answer {
        if let Some(Trouble::RateLimit(seconds)) = trouble {
            self.rate_limited_until = Instant::now() + Duration::from_secs(*seconds);
        }
        if let Some(left) = self.rate_limited_until.checked_duration_since(Instant::now()) {
            return Answer::new(429, "")
                .with(format!("RateLimit: \"api\";r=0;t={}", left.as_secs()));
        }
        match trouble {
            // The body echoes the request, token and all.
            Some(Trouble::Status(code)) => Answer::new(*code, head).with("Retry-After: 0"),
            Some(Trouble::LoginPage) => {
                Answer::new(200, "<html>Please log in</html>").with("Content-Type: text/html")
            }
            Some(Trouble::Elsewhere(address)) if path.contains("/resolve/") => {
                Answer::new(302, "").with(format!("Location: {address}{path}"))
            }
            Some(Trouble::Elsewhere(address)) => self.tree_page(path, address),
            Some(Trouble::IgnoresRange) => self.route(path, None),
            Some(Trouble::InXetStorage) => {
                self.route(path, range_start(head)).with("X-Xet-Hash: 0")
            }
            _ => self.route(path, range_start(head)),
        }
    }

    /// The answer when nothing goes wrong.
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

    /// Each page lists one file, and links to the next page on `host`.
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

fn serve(mut stream: &TcpStream, state: &Mutex<State>) -> std::io::Result<()> {
    let lines = BufReader::new(stream).lines().map_while(Result::ok);
    let head = Vec::from_iter(lines.take_while(|line| !line.is_empty())).join("\n");
    let is_get = head.starts_with("GET");
    let path = head.split(' ').nth(1).unwrap_or_default();

    let mut state = state.lock().unwrap();
    state.requests.push(head.to_lowercase());
    let trouble = if is_get { state.take_trouble(path) } else { None };
    let Answer { status, headers, mut body } = state.answer(&head, path, trouble.as_ref());
    drop(state);

    let length = body.len();
    let headers: String = headers.iter().map(|header| format!("{header}\r\n")).collect();
    write!(
        stream,
        "HTTP/1.1 {status} X\r\nConnection: close\r\nContent-Length: {length}\r\n{headers}\r\n"
    )?;
    match trouble {
        Some(Trouble::CutBody | Trouble::Stall) => body.truncate(length / 2),
        Some(Trouble::NoBody | Trouble::Silence) => body.clear(),
        Some(Trouble::WrongBytes) => body[100] ^= 1,
        _ => {}
    }
    if is_get {
        stream.write_all(&body)?;
    }
    if matches!(trouble, Some(Trouble::Stall | Trouble::Silence)) {
        // This returns when the client gives up.
        stream.read_to_end(&mut Vec::new())?;
    }
    Ok(())
}
