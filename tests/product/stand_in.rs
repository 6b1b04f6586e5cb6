//! A stand-in for the hub on loopback. It speaks HTTP itself, so that it can break off and stall.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use llm_dyno::units::Sha256;
use serde_json::json;
use sha1::Digest;

pub const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

#[derive(Clone, Debug)]
pub enum Trouble {
    Status(u16),
    CutBody,
    Stall,
    WrongBytes,
    IgnoresRange,
    /// Sends downloads and further pages to this address.
    Elsewhere(String),
}

#[derive(Default)]
pub struct State {
    pub files: BTreeMap<String, Vec<u8>>,
    /// Each befalls the next GET whose path holds the text, once.
    pub troubles: Vec<(&'static str, Trouble)>,
    /// The head of each request, in lower case.
    pub requests: Vec<String>,
}

pub struct StandIn {
    pub address: String,
    pub state: Arc<Mutex<State>>,
}

impl StandIn {
    pub fn serving(files: BTreeMap<String, Vec<u8>>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let state = Arc::new(Mutex::new(State { files, ..State::default() }));
        let stand_in = Self {
            address: format!("http://{}", listener.local_addr().unwrap()),
            state: state.clone(),
        };
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let state = state.clone();
                std::thread::spawn(move || answer(&stream, &state));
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

/// One file on each page.
fn page(state: &State, number: usize, host: &str) -> (String, Vec<u8>) {
    let (path, content) = state.files.iter().nth(number).unwrap();
    let git = hex::encode(sha1::Sha1::digest(
        [format!("blob {}\0", content.len()).as_bytes(), content].concat(),
    ));
    let lfs = (!path.ends_with(".json"))
        .then(|| json!({ "oid": Sha256::of(content), "size": content.len() }));
    let next = format!(
        "Link: <{host}/api/models/o/r/tree/{COMMIT}?cursor={}>; rel=\"next\"\r\n",
        number + 1
    );
    let entries =
        json!([{ "type": "file", "path": path, "oid": git, "size": content.len(), "lfs": lfs }]);
    (
        if number + 1 < state.files.len() { next } else { String::new() },
        entries.to_string().into_bytes(),
    )
}

fn answer(mut stream: &TcpStream, state: &Mutex<State>) -> std::io::Result<()> {
    let head = Vec::from_iter(
        BufReader::new(stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()),
    )
    .join("\n");
    let (is_get, path) = (head.starts_with("GET"), head.split(' ').nth(1).unwrap_or_default());
    let mut state = state.lock().unwrap();
    state.requests.push(head.to_lowercase());
    let trouble = state
        .troubles
        .iter()
        .position(|(text, _)| is_get && path.contains(text))
        .map(|index| state.troubles.remove(index).1);
    let elsewhere =
        if let Some(Trouble::Elsewhere(address)) = &trouble { address.as_str() } else { "" };
    let start = head
        .to_lowercase()
        .split_once("range: bytes=")
        .and_then(|(_, range)| range.split('-').next()?.parse().ok());
    let start = start.filter(|_| !matches!(trouble, Some(Trouble::IgnoresRange)));

    let file =
        path.split_once(&format!("/resolve/{COMMIT}/")).and_then(|(_, name)| state.files.get(name));
    let (status, (headers, mut body)) = match (&trouble, file) {
        // It echoes the request, token and all.
        (Some(Trouble::Status(code)), _) => {
            (*code, ("Retry-After: 0\r\n".into(), head.clone().into_bytes()))
        }
        (Some(Trouble::Elsewhere(_)), Some(_)) => {
            (302, (format!("Location: {elsewhere}{path}\r\n"), Vec::new()))
        }
        (_, Some(content)) => (
            if start.is_some() { 206 } else { 200 },
            (String::new(), content[start.unwrap_or(0)..].to_vec()),
        ),
        _ if path.starts_with("/api/models/o/r/revision/") => {
            (200, (String::new(), json!({ "sha": COMMIT }).to_string().into_bytes()))
        }
        _ if path.starts_with("/api/models/o/r/tree/") => (
            200,
            page(
                &state,
                path.split_once("cursor=").map_or(0, |(_, number)| number.parse().unwrap()),
                elsewhere,
            ),
        ),
        _ => (404, Default::default()),
    };
    drop(state);
    write!(
        stream,
        "HTTP/1.1 {status} X\r\nConnection: close\r\nContent-Length: {}\r\n{headers}\r\n",
        body.len()
    )?;
    match trouble {
        Some(Trouble::CutBody | Trouble::Stall) => body.truncate(body.len() / 2),
        Some(Trouble::WrongBytes) => body[100] ^= 1,
        _ => {}
    }
    stream.write_all(if is_get { &body } else { &[] })?;
    if matches!(trouble, Some(Trouble::Stall)) {
        stream.read_to_end(&mut Vec::new())?;
    }
    Ok(())
}
