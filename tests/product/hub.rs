//! Tests of `pull` and `-hf`, against the mock hub.

use crate::mock_hub::{COMMIT, Fault, MockHub, TOKEN, WEIGHTS, connect, gguf_repository};
use crate::support::{Ran, Sandbox};

fn assert_no_token(sandbox: &Sandbox, ran: &Ran) {
    assert!(!format!("{ran:?}").contains(TOKEN));
    for path in sandbox.files("") {
        let content = std::fs::read(&path).unwrap();
        assert!(!String::from_utf8_lossy(&content).contains(TOKEN), "{path:?}");
    }
}

fn has_model(sandbox: &Sandbox) -> bool {
    !sandbox.files("hf/hub/models--o--r/snapshots").is_empty()
}

#[test]
fn a_pull_is_pinned_checked_and_then_serves_offline() {
    let (sandbox, hub) = gguf_repository();
    let ran = sandbox.run("pull o/r:q8_0 --out pinned.json -o json").exits(0);
    assert_eq!(ran.json()["manifest"]["origin"]["revision"], COMMIT);
    assert!(
        sandbox
            .path(&format!("hf/hub/models--o--r/snapshots/{COMMIT}/m-Q8_0-00002-of-00002.gguf"))
            .is_file()
    );
    assert_eq!(sandbox.run("verify pinned.json -o json").exits(0).column("status"), ["ok"; 2]);
    assert!(hub.requests().iter().all(|request| request.contains(&format!("bearer {TOKEN}"))));
    assert_no_token(&sandbox, &ran);

    sandbox.run("bench -hf o/r:Q8_0 --offline --manifest pinned.json -p 4 -n 0 -r 1").exits(0);
    sandbox.run("pull o/r --offline").refuses(&["offline", "Q4_K_M"]);
    // `verify` must report a shard that is missing beside the manifest, although the cache has it.
    sandbox.write("repo/pinned.json", sandbox.read("pinned.json"));
    std::fs::remove_file(sandbox.path("repo/m-Q8_0-00002-of-00002.gguf")).unwrap();
    assert_eq!(
        sandbox.run("verify repo/pinned.json -o json").exits(1).column("status"),
        ["ok", "missing"]
    );
    assert!(hub.requests().is_empty());
    sandbox.run("pull o/r:Q6_K").refuses(&["no Q6_K", "Q4_K_M, Q8_0"]);
    sandbox.run(&format!("pull -hf o/r -hff {WEIGHTS}")).exits(0);
}

#[test]
fn safetensors_with_a_quant_are_made_once() {
    let sandbox = Sandbox::new();
    sandbox.synth("llama", "BF16", "repo");
    let (sandbox, hub) = connect(sandbox, "repo");
    let command = "bench -hf o/r:Q8_0 -e llama,candle -p 4 -n 0 -r 1 -t 1 -o json";
    let hashes = sandbox.run(command).exits(0).column("model_sha256");
    assert_eq!(hashes[0], hashes[1]);
    hub.requests();
    assert!(!sandbox.run(command).exits(0).stderr.contains("quantizing"));
    assert!(hub.requests().iter().all(|request| request.contains("/api/")));
    sandbox.run("synth o/r --out from-hub.gguf").exits(0);
    let pulled = sandbox.run("pull o/r:Q8_0 --out pinned.json -o json").exits(0).json();
    assert_eq!(pulled["manifest"]["files"][0]["path"], "model.safetensors");
    // The sandbox has an unrelated config.json beside this manifest, which `verify` must not take
    // for the model's.
    sandbox.run("verify pinned.json").exits(0);
}

#[test]
fn a_refusal_is_explained_and_stores_nothing() {
    for path in ["/api/", "/resolve/"] {
        for (code, word) in
            [(401, "token"), (403, "denied"), (404, "no such"), (429, "try again later")]
        {
            let (sandbox, hub) = gguf_repository();
            hub.inject(path, Fault::Status(code), 20);
            assert_no_token(
                &sandbox,
                &sandbox.run("pull o/r").refuses(&["o/r", &code.to_string(), word]),
            );
            assert!(!has_model(&sandbox));
        }
    }
}

#[test]
fn transient_faults_are_overcome() {
    for faults in [
        &[Fault::Status(429), Fault::Status(503)][..],
        &[Fault::CutBody],
        &[Fault::CutBody, Fault::IgnoresRange],
        &[Fault::WrongBytes],
        &[Fault::CutBody, Fault::InXetStorage],
    ] {
        let (sandbox, hub) = gguf_repository();
        for fault in faults {
            hub.inject("/resolve/", fault.clone(), 1);
        }
        let path = sandbox.run("pull o/r -o json").exits(0).json()["path"].clone();
        assert!(
            std::fs::read(path.as_str().unwrap()).unwrap() == sandbox.read("m.gguf"),
            "{faults:?}"
        );
    }
}

#[test]
fn lasting_faults_leave_no_model_and_the_next_pull_succeeds() {
    for (fault, cause, resumes) in [
        (Fault::NoBody, "keeps failing", true),
        (Fault::Silence, "stalled", true),
        (Fault::LoginPage, "login page", true),
        (Fault::WrongBytes, "expected size and hash", false),
    ] {
        let (sandbox, hub) = gguf_repository();
        hub.inject("/resolve/", Fault::CutBody, 1);
        hub.inject("/resolve/", fault, 20);
        sandbox.run("pull o/r").refuses(&[WEIGHTS, cause]);
        assert!(!has_model(&sandbox));
        hub.state.lock().unwrap().faults.clear();
        hub.requests();
        sandbox.run("pull o/r").exits(0);
        assert_eq!(hub.requests().iter().any(|request| request.contains("range: bytes=")), resumes);
    }
}

#[test]
fn a_killed_pull_leaves_no_model() {
    let (sandbox, hub) = gguf_repository();
    hub.inject("/resolve/", Fault::Stall, 1);
    let mut child =
        sandbox.command("pull o/r").stderr(std::process::Stdio::null()).spawn().unwrap();
    // Wait until a part of the download is on disk.
    while !sandbox.files("hf").iter().any(|file| file.metadata().unwrap().len() > 1000)
        && child.try_wait().unwrap().is_none()
    {
        std::thread::yield_now();
    }
    child.kill().unwrap();
    child.wait().unwrap();
    assert!(!has_model(&sandbox));
    sandbox.run("pull o/r").exits(0);
}

#[test]
fn a_corrupt_cache_is_repaired_online_and_refused_offline() {
    let (sandbox, _hub) = gguf_repository();
    let path = sandbox.run("pull o/r -o json").exits(0).json()["path"].as_str().unwrap().to_owned();
    let mut bytes = sandbox.read("m.gguf");
    *bytes.last_mut().unwrap() ^= 1;
    std::fs::write(&path, bytes).unwrap();
    sandbox.run("pull o/r --offline").refuses(&["damaged"]);
    sandbox.run("pull o/r").exits(0);
    assert!(std::fs::read(path).unwrap() == sandbox.read("m.gguf"));
}

#[test]
fn the_token_goes_to_no_other_host() {
    let (sandbox, hub) = gguf_repository();
    let other = MockHub::serving(hub.state.lock().unwrap().files.clone());
    hub.inject("/tree/", Fault::Elsewhere(other.address.clone()), 1);
    hub.inject("/resolve/", Fault::Elsewhere(other.address.clone()), 1);
    sandbox.run("pull o/r").exits(0);
    let seen = other.requests().join("\n");
    assert!(
        seen.contains("/tree/") && seen.contains("/resolve/") && !seen.contains("authorization"),
        "{seen}"
    );
}

#[test]
fn an_unreachable_hub_is_named_as_the_cause() {
    let mut sandbox = Sandbox::new();
    let closed = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    sandbox.variables =
        vec![("HF_ENDPOINT", format!("http://{closed}")), ("HF_HUB_OFFLINE", "0".into())];
    sandbox.run("bench").refuses(&["SmolLM2-135M-Instruct", "cannot reach the hub"]);
    sandbox.run("bench -hf o/r").refuses(&["o/r", "cannot reach the hub"]);
}
